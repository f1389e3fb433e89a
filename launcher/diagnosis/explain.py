"""A run's one cause, from what its supervisor has stored. No machine is asked."""

import re
from dataclasses import replace

from ..errors import LimitReached, RunCancelled
from ..runs import risks
from ..runs.record import SUCCEEDED, Incident, RunRecord
from . import cause as causes
from .cause import Cause

_STUCK = ("hang", "never_joined")
_LOSSES = ("lost", "notice")  # Kinds of incident.


def explain(record: RunRecord) -> Cause:
    """Return what ended the run or holds it up, or a cause of the kind "none" or "running"."""
    last = max(0, record.attempts - 1)
    error = record.error or ""
    known = history(record)
    if ending := [cause for cause in known if cause.message in error]:
        return ending[-1]
    losses = [incident for incident in record.incidents if incident["kind"] in _LOSSES]
    if ending_losses := [loss for loss in losses if loss["text"] in error]:
        return replace(_loss(ending_losses[-1]), notes=_rest(error))
    was_cut_short = record.exit_status in (RunCancelled.exit_status, LimitReached.exit_status)
    stuck = [cause for cause in known if cause.attempt == last and cause.kind in _STUCK]
    if stuck and (was_cut_short or not record.is_over):
        return replace(stuck[0], notes=[*stuck[0].notes, *([f"Then {error}."] if error else [])])
    if error:
        return _from_error(record, error)
    if fallback := next((i for i in record.incidents if i["kind"] == "efa_fallback"), None):
        hint = "Try `fi_info -p efa` there, and use an image with the aws-ofi-nccl plug-in."
        message = f"machine {fallback['machine']} has EFA, but NCCL fell back to TCP"
        where = (fallback["machine"], fallback["rank"])
        return Cause("efa_fallback", message, hint, *where, fallback["text"].splitlines())
    if record.state == SUCCEEDED:
        return Cause("none", "the run succeeded")
    if at_risk := next(iter(risks.of_job(record.spec.cloud, record.name, record).values()), None):
        message = f"the run is {record.state}, but at risk: {at_risk['text'].splitlines()[0]}"
        return Cause("running", message, at_risk["remedy"])
    hint = f"`gpulaunch stacks {record.name}` shows where each rank is."
    return Cause("running", f"the run is {record.state}, and nothing has been found wrong", hint)


def history(record: RunRecord) -> list[Cause]:
    """Return what ended each attempt that did not end well, in order."""
    active = [i for i in record.incidents if i["kind"] in _LOSSES and i["rank"] is not None]
    losses = {incident["attempt"]: _loss(incident) for incident in reversed(active)}
    # A machine that leaves for a fault of its GPU may be lost afterwards.
    kept = {n: c for n, c in causes.kept(record).items() if n not in losses or c.is_machine_fault}
    return [cause for _, cause in sorted({**losses, **kept}.items())]


def _loss(incident: Incident) -> Cause:
    hint = (
        "This is no fault of the script. Launch again with --resume to go on from its checkpoint."
    )
    where = (incident["machine"], incident["rank"])
    return Cause("machine_lost", incident["text"], hint, *where, attempt=incident["attempt"])


def _from_error(record: RunRecord, error: str) -> Cause:
    kinds = {RunCancelled.exit_status: "cancelled", LimitReached.exit_status: "limit"}
    is_setup = not record.launched and record.exit_status in (1, 2)
    kind = kinds.get(record.exit_status or 0, "setup" if is_setup else "other")
    hints = {
        "cancelled": "--resume goes on from its checkpoint, if it has one.",
        "limit": "Launch again with --resume and a higher limit.",
    }
    hint = hints.get(kind, f"`gpulaunch logs {record.name} --all` has all that was printed.")
    named = re.match(r"(?:rank (\d+) on )?machines? (\d+)", error)
    rank = int(named[1]) if named and named[1] else None
    machine = int(named[2]) if named else None
    return Cause(kind, error.split("\n")[0], hint, machine, rank, notes=_rest(error))


def _rest(error: str) -> list[str]:
    return [line.strip() for line in error.split("\n")[1:]]
