"""The conditions that put a job's work or money at risk now."""

import time
from functools import lru_cache
from pathlib import Path

from ..clouds import registry
from ..errors import UnreadableRecord
from ..formatting import duration_text, money_text
from . import limits
from .controller.mirror import in_charge
from .record import BILLING, Risk, RunRecord, home_risk

_OF_THE_RESULT = ("separate_copies",)  # Kinds that stay for good, since the result is in doubt.
_PROBE_SECONDS = 5  # The live view asks far more often than the disk should be written to.


def of_job(cloud: str | None, name: str, last: RunRecord | None) -> dict[str, Risk]:
    """Return, by kind, the risks of the job's last run and that of its limits."""
    found = {}
    if last:
        found = _of_ended_run(last) if last.is_over else _of_live_run(last)
        found |= {kind: risk for kind, risk in last.risks.items() if kind in _OF_THE_RESULT}
    if cloud and (lapse := registry.lapse_of_limits(cloud, name)):
        found["limits"] = Risk(text=lapse.text, remedy=lapse.remedy, since=lapse.since)
    return found


def _of_live_run(record: RunRecord) -> dict[str, Risk]:
    """Add to the recorded risks those that a supervisor cannot record, or that its policy shows."""
    found = dict(record.risks)
    if risk := _probe(record.files.folder, time.monotonic() // _PROBE_SECONDS):
        found.setdefault("home_disk", risk)
    since = record.files.unwatched_since
    # With its disk full, a supervisor that is awake does not look it.
    if since and not (risk and record.files.is_supervised):
        text = (
            "the supervisor is asleep or has ended, so a lost machine is not replaced, "
            "and no checkpoint is copied to this computer"
        )
        remedy = f"Keep this computer awake, and run: gpulaunch attach {record.name}"
        if controller := in_charge(record.files):
            text = f"nothing has been heard from the supervisor on {controller.label}"
            remedy = f"A lost machine may not be replaced. Run: gpulaunch attach {record.name}"
        found["unwatched"] = Risk(text=text, remedy=remedy, since=since)
    policy = record.policy_state
    if policy and policy.short_since and policy.refusals and not (since or policy.is_over):
        left = max(0, policy.short_since + policy.rules.recovery_timeout - time.time())
        found["replacement"] = Risk(
            text=f"nothing trains, since no replacement can be had. The run fails in "
            f"{duration_text(left)}",
            remedy=f"Wait, or keep the checkpoint and end it: gpulaunch cancel {record.name}",
            since=policy.short_since,
        )
    return found


def _of_ended_run(record: RunRecord) -> dict[str, Risk]:
    """Return the risks of the machines that a run has left billing, while the job has any."""
    found = {kind: risk for kind, risk in record.risks.items() if kind.startswith(BILLING)}
    if not (found or record.unreleased):
        return {}
    try:
        job = limits.job_of(record)
    except (UnreadableRecord, OSError):  # Whoever lists the job names the damage.
        return found
    if not (job and job.has_machines):
        return {}
    if record.unreleased:
        rate = money_text(job.bill.rate(), job.bill.currency)
        found[f"{BILLING}_release"] = Risk(
            text=f"the run could not release its machines, and the job bills {rate} an hour",
            remedy=f"Run: gpulaunch down {record.name}",
            since=record.ended or record.started,
        )
    return found


@lru_cache(maxsize=1)
def _probe(folder: Path, period: float) -> Risk | None:
    return home_risk(folder)
