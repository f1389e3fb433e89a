"""Finding sweeps by name. Every `status` and `logs` asks, so this module is quick to import."""

from collections.abc import Iterator
from contextlib import suppress

from ..clouds import registry
from ..clouds.base import SWEEP_MARK
from ..cluster import machines
from ..errors import UnreadableRecord
from ..runs.controller.location import RELEASED, Controller
from ..state_dir import run_numbers
from .record import SweepJournal, SweepRecord, latest_sweep, sweep_names


def find(name: str) -> SweepRecord | None:
    """Return the name's last sweep, unless that has ended and a job has taken the name since."""
    try:
        sweep = latest_sweep(name)
        is_job = sweep and (run_numbers(name) or machines.find(name, online=False))
        return None if sweep and is_job and not is_open(sweep) else sweep
    except UnreadableRecord as error:
        advice = f"Its jobs are {name}-0, {name}-1 and so on; `gpulaunch down` releases each."
        raise UnreadableRecord(str(error), advice) from None


def is_open(sweep: SweepRecord) -> bool:
    """Return whether the sweep has not ended, or still has a controller."""
    controller = Controller.load(sweep.files)
    return not SweepJournal(sweep).ending or bool(controller and controller.stage != RELEASED)


def known_jobs(sweep: SweepRecord) -> list[str]:
    """Return the sweep's jobs that this computer knows. Others may have taken some of the names."""
    return [job for job in sweep.jobs if _is_job_of(sweep, job)]


def _is_job_of(sweep: SweepRecord, job: str) -> bool:
    """A job whose records are too damaged to tell counts as the sweep's, since it may bill."""
    clouds = registry.begun(job)
    try:
        ids = [conn.machine.job_id for conn in machines.find(job, online=False)]
        ids += [each.job_id for cloud in clouds if (each := registry.rented_job(cloud.name, job))]
    except (UnreadableRecord, OSError):
        return True
    return any(each.endswith(SWEEP_MARK + sweep.token) for each in ids) if ids else bool(clouds)


def is_going(name: str) -> bool:
    """Return whether the name's last sweep was going when last seen. A damaged one is not."""
    with suppress(UnreadableRecord, OSError):
        return bool((sweep := latest_sweep(name)) and not SweepJournal(sweep).ending)
    return False


def open_names(cloud: str | None) -> Iterator[str]:
    """Yield the sweeps that go on or have a controller. A damaged one's jobs are found as jobs."""
    for name in sweep_names():
        with suppress(UnreadableRecord, OSError):
            record = find(name)
            if record and cloud in (None, record.spec.cloud) and is_open(record):
                yield name
