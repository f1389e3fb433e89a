"""What the client does when a run's controller is gone, or cannot be reached to end the run."""

from contextlib import closing, suppress
from dataclasses import replace

from ... import records
from ...clouds import registry
from ...cluster import machines
from ...cluster.connection import Connection
from ...common.file_tree import remove_tree
from ...errors import GpulaunchError, MachineError, RunCancelled, UnreadableRecord
from ...parallel import on_all
from ...plan.facts import RunPaths
from ...timeouts import reconnect_seconds
from .. import cancelling
from ..policy_state import Failure
from ..record import CANCELLED, FAILED, RunFiles, RunRecord
from . import replicas
from .location import RELEASED, Controller


def note_gone(record: RunRecord, controller: Controller) -> RunRecord:
    """Make the run this computer's again, and end it if no machine has it any more.

    Another computer may have fetched it and released the controller. A supervisor that took over
    then would rent machines, and train it all again.
    """
    if not record.is_over and not is_on_machines(record):
        if fetched := _fetched_copy(record):
            record = fetched
            record.note_released(_release_leftovers(record))
            record.save()
        else:
            _end_unknown(record, f"{controller.label} is gone, and no machine has the run")
    take_back(record, controller)
    return record


def gone_text(record: RunRecord, problem: str) -> str:
    """Add what follows from a controller's being gone."""
    if record.is_over:
        return f"{problem}. Results that were not downloaded here may be on another computer"
    return f"{problem}. Training goes on, but no lost machine is replaced"


def _end_unknown(record: RunRecord, reason: str) -> None:
    """Save that a run is over, though it is not known how it went."""
    is_cancelled = bool(cancelling.asked_at(record))
    status = (RunCancelled if is_cancelled else GpulaunchError).exit_status
    text = f"{reason}, so it is not known here how it ended"
    hint = "A computer that has downloaded its results knows."
    if store := record.spec.checkpoint_store:
        hint += f" Its checkpoints are in {store}."
    record.note_failure(Failure(status, f"{text}\n  {hint}"))
    record.note_released(_release_leftovers(record))
    record.mark_ended()
    record.enter(CANCELLED if is_cancelled else FAILED)


def give_up(record: RunRecord, controller: Controller, error: MachineError) -> str:
    """Take a cancelled run back from a controller that does not answer, and return a warning."""
    name = record.name
    if controller.host:
        fate = left_on_host(controller)
    else:
        controllers = registry.controllers(controller.cloud)
        for machine in controllers.known(name):
            if machine.job_id == controller.id:
                controllers.stop(machine)
        fate = f"It has been stopped, and its disk bills until: gpulaunch down {name}"
    flag = f"--controller {controller.host}" if controller.host else f"--cloud {controller.cloud}"
    if not is_on_machines(record):
        _end_unknown(record, f"{controller.label} does not answer, and no machine has the run")
    take_back(record, controller)
    return (
        f"{str(error).splitlines()[0]}\n  This computer ends the run without it. {fate}\n"
        f"  For results that only it has: gpulaunch connect {name} {flag}"
    )


def has_gone_silent(record: RunRecord, controller: Controller) -> bool:
    """Return whether a host that we cannot reach has left the machines too, and can be shut out."""
    if record.is_over or record.files.connected.exists() or not controller.authorized:
        return False
    return (replicas.age(record) or 0) > reconnect_seconds()


def left_on_host(controller: Controller) -> str:
    return f"The run's files and secrets stay in {controller.paths.root} on {controller.host}."


def end_if_released(record: RunRecord) -> None:
    """End the record of a run that could not be cancelled, now that its machines are gone."""
    if not (record.is_over or _machines(record)):
        _end_unknown(record, "its machines were released under it")


def take_back(record: RunRecord, controller: Controller) -> None:
    """Save that the run's files here are no longer a mirror."""
    record.files.supervised_elsewhere.unlink(missing_ok=True)
    controller.save(record.files, stage=RELEASED)


def remove_inputs(files: RunFiles) -> None:
    """Delete what only a run that is going needs here."""
    for path in (files.supervised_elsewhere, files.key, files.notify_urls, files.secrets):
        path.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        remove_tree(str(files.snapshot))


def _fetched_copy(record: RunRecord) -> RunRecord | None:
    """Return the final record, if another computer has fetched the run into the same folder."""
    with suppress(UnreadableRecord, OSError):
        copy = records.read_record(record.outputs.record, RunRecord)
        if copy.token == record.token and copy.is_over:
            return replace(copy, spec=record.spec, output=record.output)
    return None


def is_on_machines(record: RunRecord) -> bool:
    """Return False only if no machine can have the run. A host outlasts it, so it is asked."""

    def may_have_it(conn: Connection) -> bool:
        if conn.cloud.capabilities.bills:
            return True
        with suppress(MachineError), closing(conn):
            return bool(conn.agent.file_kinds([RunPaths(conn.facts, record.number).root])[0])
        return True

    conns = _machines(record)
    return bool(conns) and any(on_all(conns, may_have_it))


def _release_leftovers(record: RunRecord) -> bool:
    """Release what is left of a job that was to end with the run. Return whether all has gone."""
    if conns := _machines(record):
        if record.keep or not record.is_own_job:
            return False
        machines.release(conns)
    machines.close(registry.get(record.spec.cloud), record.name, record.job_id or record.token)
    return True


def _machines(record: RunRecord) -> list[Connection]:
    found = machines.find(record.name, record.spec.cloud)
    return [conn for conn in found if conn.machine.job_id == (record.job_id or record.token)]
