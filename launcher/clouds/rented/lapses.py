"""Times when a job's limit enforcer cannot do its work: it notes them, and commands show them."""

import time
from contextlib import suppress

from ...common.state_files import is_held
from ...errors import GpulaunchError, UnreadableRecord
from ...formatting import duration_text
from ..base import STOPPED, Lapse
from .controller_links import is_handed_over
from .ledger import Ledger, Trouble

LOCK = "overseer.lock"  # A living enforcer holds it.


def note(ledger: Ledger, reason: str, is_lease_renewed: bool = False) -> None:
    """Store what the enforcer's last look ran into, or with no `reason` that it went well."""
    # A full disk must not end the enforcer. Its next look tries again.
    with suppress(GpulaunchError, OSError), ledger.edit():
        since = ledger.trouble.since if ledger.trouble else time.time()
        trouble = Trouble(reason.split("\n")[0], since, is_lease_renewed)
        ledger.trouble = trouble if reason else None


def find(cloud: str, job: str) -> Lapse | None:
    """Return the job's lapse, if it has machines that bill and its enforcer fails or has died."""
    try:
        ledger = Ledger.load(cloud, job)
    except (UnreadableRecord, OSError):  # Whoever lists the job names the damage.
        return None
    is_elsewhere = is_handed_over(cloud, job)
    if not ledger or not (is_elsewhere or (ledger.folder / LOCK).exists()):
        return None
    trouble = ledger.trouble
    if not (is_elsewhere or is_held(str(ledger.folder / LOCK))):
        since = trouble.since if trouble else time.time()
        trouble = Trouble("the process that does so on this computer has ended", since)
    billing = [each for each in ledger.seen.values() if each.state != STOPPED or each.bills]
    if not (trouble and billing):
        return None
    stopped = ["the idle limit is not enforced"] if ledger.idle_timeout else []
    ends = min(filter(None, (each.expires for each in billing)), default=None)
    if ends and not (ledger.deadline or trouble.is_lease_renewed):
        stopped.append("the lease is not renewed")
    if not stopped:
        return None
    text = f"{' and '.join(stopped)}: {trouble.reason}"
    if ends and (ledger.deadline or not trouble.is_lease_renewed):
        left = duration_text(max(0, ends - time.time()))
        text += f"\nThe machines bill until the cloud releases them, with their files, in {left}."
    remedy = f"In a shell with good keys, run: gpulaunch exec {job} -- true"
    if trouble.is_lease_renewed:
        remedy = f"Once you have no use for the machines, run: gpulaunch down {job}"
    return Lapse(text, remedy, trouble.since)
