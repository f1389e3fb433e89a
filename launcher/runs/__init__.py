"""A run as any process sees it: planning, submitting, its record, its logs and its limits.

The record changes only through its own methods (`record.py`). Terminals read it and the journal.
`cancel` only leaves a file (`cancelling.py`), which the supervisor obeys. Whoever attaches to a run
that has no supervisor starts a new one (`handle.py`).

Listing, cancelling and releasing must work when the client's files are damaged. So those commands
read runs through `tolerant.py`, and fall back on the cloud's tags (`clouds/by_tags.py`).

A risk is a condition that puts work or money in danger. `RunContext.warn_of_risk` or a run daemon's
`Reporter.note_risk` raises it, it stays in the record until it is cleared, and `risks.py` gathers
all for the views.
"""
