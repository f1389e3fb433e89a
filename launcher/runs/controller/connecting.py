"""Finding a run on its controller, and making it known on this computer."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ... import records, state_dir
from ...clouds import registry, unlisted_hosts
from ...clouds.base import RUNNING, Observer
from ...cluster import machines
from ...cluster.connection import Connection
from ...errors import MachineError, Unreachable, UnreadableRecord, UsageError
from ...remote.selection import RUNS_FOLDER
from ...spec.command import Command
from ...spec.rental import Rental
from ...spec.run import RunSpec, is_name
from .. import planning, tolerant
from ..record import STARTING, OutputFolder, RunFiles, RunRecord
from . import access, stored_results
from .location import CONTROLLERS_FOLDER, HANDED_OVER, Controller
from .mirror import Mirror, in_charge, take_archive

_OTHER_HOME = "Set GPULAUNCH_HOME to another folder, for this command and for those that follow."


class NoController(UsageError):
    """The cloud has no controller of that job."""


def on_host(name: str, host: str) -> Controller:
    """Return the job's controller on a host. Its id and its job's cloud are not yet known."""
    folder = f"{CONTROLLERS_FOLDER}/{name}"
    machine = unlisted_hosts.describe(name, host, folder)
    controller = Controller(name, "", "", host, HANDED_OVER, machine)
    if not unlisted_hosts.UnlistedHosts().has_file(machine, controller.paths.claim):
        raise UsageError(
            f"{host} has no controller of a job called {name}, for the user {machine.facts.user}",
            "For somebody else's run, log in as they do: --controller USER@HOST",
            "A controller is cleared once any computer has downloaded the run's results.",
        )
    return controller


def on_cloud(
    name: str, cloud: str, rental: Rental, regions: Sequence[str], observer: Observer
) -> Controller:
    """Return the job's rented controller, found by its tags. One that has stopped is started."""
    controllers = registry.controllers(cloud)
    found = controllers.find(name, rental, regions)
    if not found:
        raise NoController(
            f"{rental.owner or 'your user'} has no controller of a job called {name} on {cloud}",
            "For somebody else's run, pass --owner.",
            "For one that has left its results in a store, pass --checkpoint-store.",
            "A controller is released once any computer has downloaded the run's results.",
        )
    machine = max(found, key=lambda machine: machine.created)
    if machine.state != RUNNING:
        observer.say(f"Starting the controller of {name}, which has the run's results.")
        machine = controllers.start(machine, observer)
    return Controller(name, cloud, machine.job_id, "", HANDED_OVER, machine)


def adopt(found: Controller, output: Path | None, observer: Observer) -> Mirror:
    """Make the controller's last run known here, and return its mirror. Safe to repeat."""
    with closing(_log_in(found)) as conn:
        theirs, number, controller_id = _last_run(conn, found)
    controller = replace(found, id=found.id or controller_id, cloud=theirs.spec.cloud)
    files = RunFiles(found.job, number)
    with state_dir.lock(f"run-{found.job}"):
        known = _known_run(files, theirs)
        if known and output and os.path.abspath(output) != known.output:
            raise UsageError(f"the run is known here already, and its results go to {known.output}")
        if not known:
            record = _begin(theirs, files, output)
        elif not in_charge(files) and (files.is_supervised or known.outputs.report.exists()):
            raise UsageError(
                f"this computer has taken run {number} of {found.job} back from that controller",
                "Its older state must not replace what is here.",
                _OTHER_HOME,
            )
        else:
            record = known
            if (before := Controller.load(files)) and before.id == controller.id:
                controller = replace(
                    before,
                    host=found.host,
                    stage=HANDED_OVER,
                    machine=found.machine,
                    is_fetched=False,
                )
        controller.save(files)  # First, so that no command takes the run for an unsupervised one.
        records.write_record(files.record, record)
    mirror = Mirror(record, controller, observer)
    mirror.update(may_start=True)
    return mirror


def from_store(
    name: str, cloud: str, rental: Rental, store: str, output: Path | None, observer: Observer
) -> RunRecord | None:
    """Fetch the job's last run from where its controller has left it. None if it has not."""
    spec = RunSpec(
        name, Command.parse(["true"]), cloud=cloud, rental=rental, checkpoint_store=store
    )
    with stored_results.download(spec, None, is_own=False) as archive:
        if not archive:
            return None
        theirs, files = archive.record, RunFiles(name, archive.number)
        if not (is_name(theirs.token) and theirs.spec.cloud == cloud and theirs.is_over):
            raise UsageError(f"the last run of {name} in {store} did not end on {cloud}")
        with state_dir.lock(f"run-{name}"):
            record = _known_run(files, theirs) or _begin(theirs, files, output)
            return take_archive(record, archive, observer)


def _begin(theirs: RunRecord, files: RunFiles, output: Path | None) -> RunRecord:
    """Make the folder of a run that is new here, and return its record, which is not yet saved."""
    name, number = files.folder.parent.name, int(files.folder.name)
    record = _first_record(theirs, name, number, output)
    state_dir.folder("runs", name, str(number))
    files.connected.touch()
    files.journal.touch()
    return record


def _log_in(controller: Controller) -> Connection:
    try:
        return access.connect(controller)
    except MachineError as error:
        if isinstance(error, Unreachable) or "refused the login" not in str(error):
            raise
        raise MachineError(
            str(error).splitlines()[0],
            "It takes the keys of the run's --team-keys, and its owner's ~/.ssh/id_*.pub.",
            "Load yours with ssh-add.",
        ) from None


def _last_run(conn: Connection, controller: Controller) -> tuple[RunRecord, int, str]:
    """Return the record and the number of the run that is there, and the controller's id."""
    name = controller.job
    locks = conn.agent.match_paths(controller.paths.home, f"runs/{name}/*/supervisor.lock")
    folders = (Path(lock).parent.name for lock in locks)
    numbers = [int(folder) for folder in folders if folder.isdecimal()]
    if not numbers:
        raise UsageError(f"{controller.label} has not taken the run over yet", "Try again shortly.")
    folder = controller.paths.run(max(numbers))

    def read(file: str, kind: type[records.T]) -> records.T:
        text = conn.agent.read(f"{folder}/{file}")
        return records.parse_record(text, kind, f"{file} on {controller.label}")

    record = read("run.json", RunRecord)
    can = registry.capabilities(record.spec.cloud)
    if not (is_name(record.token) and can.is_remote):
        raise UnreadableRecord(f"the record run.json on {controller.label} is damaged")
    return record, max(numbers), read("controller.json", Controller).id


def _known_run(files: RunFiles, theirs: RunRecord) -> RunRecord | None:
    """Return this computer's record of the run. Raises if the name is in use for something else."""
    name = files.folder.parent.name
    runs = tolerant.every_run(name)
    last = tolerant.last_run(name)
    if last and last.token == theirs.token and last.files.folder == files.folder:
        return last
    is_outdone = runs and int(runs[-1].folder.name) >= int(files.folder.name)
    is_busy = runs and (tolerant.may_be_live(name) or in_charge(runs[-1]))
    job_ids = {conn.machine.job_id for conn in machines.find(name, online=False)}
    if is_outdone or is_busy or job_ids - {theirs.job_id or theirs.token}:
        raise UsageError(
            f"this computer has another job or run called {name}",
            _OTHER_HOME,
        )
    return None


def _first_record(theirs: RunRecord, name: str, number: int, output: Path | None) -> RunRecord:
    """Return the record without the other computer's paths and commands, and as not yet over."""
    output = output or Path(RUNS_FOLDER, name, str(number))
    there = OutputFolder(output)
    # Another GPULAUNCH_HOME may have begun this folder. One with a report holds results.
    is_begun = records.salvage(there.record, "token") == theirs.token and not there.report.exists()
    folder = os.path.abspath(output) if is_begun else planning.check_output(output)
    rental = replace(theirs.spec.rental, proxy_command="")
    spec = replace(theirs.spec, name=name, workdir=None, payload=None, rental=rental)
    return replace(
        theirs,
        name=name,
        number=number,
        spec=spec,
        output=str(folder),
        resume_from=None,
        state=STARTING,
    )
