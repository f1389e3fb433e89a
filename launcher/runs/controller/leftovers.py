"""What the runs' records say of a rented controller that is still there."""

from contextlib import suppress

from ...clouds.base import STOPPED, Machine
from ...errors import UnreadableRecord
from .. import tolerant
from .location import COPYING, PREPARING, RELEASED, Controller


def of_runs(job: str) -> list[Controller]:
    """Return the controller of each of a job's runs, oldest first, as far as they can be read."""
    found = []
    for files in tolerant.every_run(job):
        with suppress(UnreadableRecord, OSError):
            found.append(Controller.load(files))
    return list(filter(None, found))


def may_hold_results(machine: Machine) -> bool:
    """Return False only if it is known never to have had a run, or to have given it back."""
    stages = [each.stage for each in of_runs(machine.job) if each.id == machine.job_id]
    if stages[-1:] == [RELEASED]:  # One that did not answer is stopped, with all that it has.
        return machine.state == STOPPED
    return not stages or stages[-1] not in (PREPARING, COPYING)
