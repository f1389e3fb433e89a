"""A sweep's dispatcher, which runs where a supervisor would: on the client or a controller.

It submits each trial as an ordinary run on a pool of ordinary jobs, so recovery, logs and `why`
know nothing of sweeps.
"""
