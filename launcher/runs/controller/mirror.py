"""The client's copy of a run that is on its controller, and the requests that go the other way.

Commands bring the copy up to date, and then read it as they read any run. Others can log in to a
controller, so what it sends is stored only under names that are chosen here.
"""

import glob
import os
import re
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ... import records, state_dir
from ...clouds import mirrored_jobs, registry
from ...clouds.base import Machine, Observer
from ...cluster import commands
from ...cluster.connection import Connection
from ...common import confinement, file_tree
from ...common.protocol.mirror import Export, ExportRequest
from ...common.state_files import write_private
from ...errors import GpulaunchError, MachineError, UnreadableRecord
from ...lines import last_lines
from ...remote.client import AgentClient
from ...remote.selection import NO_SYNC_MARK
from ...spec.run import is_name
from .. import cancelling
from ..record import RunFiles, RunRecord
from . import access, loss, mirrored_logs, replicas, stored_results
from .access import ControllerGone, ControllerStopped
from .location import Controller

_RECORDS = ("controller.json", "run.json", "model.json", "cancel", "may-save")
_REPLACED = ("deadline.json", "restored.json")  # These are stored as they come.
_PASSING = ("gpus.json", "cause-*.json")  # So are these, which may also go again.
_PASSING_NAME = re.compile(r"gpus\.json|cause-[0-9]{1,9}\.json")
_RESULT = "outputs/result.json"
_VISIT_SECONDS = 1


def in_charge(files: RunFiles) -> Controller | None:
    """Return the run's controller, if what this computer has of the run is only a mirror."""
    controller = Controller.load(files)
    if controller and controller.is_in_charge and not controller.is_this_computer:
        return controller
    return None


def lacks_keys(record: RunRecord) -> bool:
    """Return whether the run's job is rented, and the keys to it are not on this computer."""
    job = registry.rented_job(record.spec.cloud, record.name)
    if not job or job.rental:
        return False
    # A job that this computer has begun also has no rental, for as long as making keys takes.
    return record.files.connected.exists() or job.has_machines or bool(job.bill.spans)


def is_own(record: RunRecord) -> bool:
    """Return whether this computer has the run's code and logins, as the one that started it."""
    return not (record.files.connected.exists() or lacks_keys(record))


class Mirror:
    """One run's mirror, and the connection to its controller, which is opened on first use."""

    def __init__(self, record: RunRecord, controller: Controller, observer: Observer) -> None:
        self.record = record  # As of the last update.
        self.controller = controller
        self.observer = observer
        self._files = record.files
        self._folder = controller.paths.run(record.number)
        self._conn: Connection | None = None
        self._versions: dict[str, str] = {}
        self._texts: dict[str, bytes] = {}
        self._next_visit = 0.0

    @classmethod
    def of(cls, files: RunFiles, observer: Observer | None = None) -> "Mirror | None":
        """Return the run's mirror, or None if no controller is in charge of it."""
        controller = in_charge(files)
        return cls(files.load(), controller, observer or Observer()) if controller else None

    def update(self, *, logs: bool = False, may_start: bool = False) -> None:
        """Fetch the run's and the job's records, and pass on a request to cancel.

        The logs come too if `logs` is set or the run is over, so a run that is over here is whole.
        Raises ControllerStopped unless it `may_start`, and ControllerGone once that is recorded.
        From one that has left the run in its store, all results come too, and that is no error.
        A controller that is gone is no error either, if this computer had begun to release it.
        """
        try:
            self._connect(may_start)
            with self._locked() as is_mirror:
                if is_mirror:
                    self._update(logs)
        except ControllerGone as error:
            self.close()
            with self._locked() as is_mirror:
                if is_mirror and (self._is_fetched() or self._fetch_from_store()):
                    return
                if is_mirror:
                    self.record = loss.note_gone(self._files.load(), self.controller)
            raise ControllerGone(loss.gone_text(self.record, str(error))) from None
        except MachineError:
            self.close()
            raise

    @property
    def has_answered(self) -> bool:
        """Whether the last update found the controller."""
        return bool(self._conn)

    @property
    def conn(self) -> Connection:
        """The connection that the last update used."""
        assert self._conn
        return self._conn

    def start_supervisor(self) -> None:
        access.run(self.conn, self.controller.paths.start)

    def argv(self, *arguments: str) -> list[str]:
        """Return the command line with which the controller runs `gpulaunch ARGUMENTS`."""
        return [self.controller.paths.python, "-m", "gpulaunch", *arguments]

    def command(self, *arguments: str) -> str:
        """Run a command of gpulaunch there. Returns its results, or raises its error."""
        script = (
            f"{{ said=$({shlex.join(self.argv(*arguments))} 2>&1 >&3); }} 3>&1 || "
            '{ status=$?; printf %s "$said"; exit $status; }'
        )
        status, output = commands.run_script(self.conn, script)
        text = output.decode(errors="replace")
        if status.code == 0:
            return text
        said = re.search("^error: (.*)", text, re.MULTILINE | re.DOTALL)
        failed = f"`{arguments[0]}` failed on {self.controller.label}"
        error = GpulaunchError(said[1]) if said else GpulaunchError(failed, last_lines(output))
        if said and status.code:
            error.exit_status = status.code
        raise error

    def visit(self) -> None:
        """Keep the controller of a run that is over from stopping. Cheap to call often."""
        if time.monotonic() > self._next_visit:
            self._next_visit = time.monotonic() + _VISIT_SECONDS
            self.conn.agent.write(self.controller.paths.visited(self.record.number))

    def close(self) -> None:
        if self._conn:
            self._conn.close()
        self._conn = None

    def _is_fetched(self) -> bool:
        stored = Controller.load(self._files)
        return bool(stored and stored.is_fetched)

    def _fetch_from_store(self) -> bool:
        """Return whether a controller that is gone has left the run there, and it is now here."""
        record = self.record
        if self.controller.host or not record.spec.checkpoint_store:
            return False
        is_own_spec = not self._files.connected.exists()
        try:
            with stored_results.download(record.spec, record.lasting_name, is_own_spec) as archive:
                if archive:
                    self.record = take_archive(record, archive, self.observer)
                return bool(archive)
        except (GpulaunchError, OSError) as error:
            flags = f"--cloud {record.spec.cloud} --checkpoint-store {record.spec.checkpoint_store}"
            self.observer.say(
                f"warning: if the run has ended, its results are in the store: {error}\n"
                f"  To try again: gpulaunch connect {record.name} {flags}"
            )
            return False

    def _connect(self, may_start: bool) -> None:
        if self._conn and self._conn.is_connected:
            return
        try:
            self._conn = access.connect(self.controller)
        except ControllerStopped:
            if not may_start:
                raise
            self.observer.say(f"Starting {self.controller.label}, which has the run's results.")
            self.controller = access.start(self.controller, self._files, self.observer)
            self._conn = access.connect(self.controller)

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        """Keep other processes here out. Yields False if one has released the controller."""
        with state_dir.lock(f"mirror-{self.record.name}"):
            now = in_charge(self._files)
            self.record = self._files.load()
            yield bool(now and now.id == self.controller.id)

    def _update(self, with_logs: bool) -> None:
        agent = self.conn.channel.agent  # It does not wait for a controller that has gone.
        paths, record = self.controller.paths, self.record
        export = self._export(agent, with_logs)
        texts = _below(self._folder, self._texts)
        has_accepted = self._own_record(agent, texts).is_in_charge
        if not (has_accepted or self._files.connected.exists()):  # It stopped in the hand-over.
            access.run(self.conn, paths.start, "accept")
            self._update(with_logs)
            return
        theirs = made_local(self._parse(texts, "run.json", RunRecord), record)
        if not theirs.is_over:  # First, so that neither long logs nor a full disk hold it up.
            self._share_cancel(agent, texts)
        elif not with_logs:
            self._update(with_logs=True)
            return
        record.outputs.root.mkdir(parents=True, exist_ok=True)
        (record.outputs.root / NO_SYNC_MARK).touch()
        if with_logs:
            mirrored_logs.update(agent, record, paths, export["sizes"], self.visit)
        self._store_records(texts)
        job = {
            p: t for p, t in _below(paths.home, self._texts).items() if not p.startswith("runs/")
        }
        mirrored_jobs.store(record.spec.cloud, record.name, theirs.job_id or record.token, job)
        result = self._texts.get(f"{paths.output}/{_RESULT}")
        if theirs.is_over and not record.is_over and result:
            entry = file_tree.Entry(_RESULT, file_tree.FILE, len(result), time.time_ns(), 0o644)
            piece = (entry, 0, len(result))
            file_tree.write_pieces(record.output, [piece], "mirror", result, confine=True)
        if theirs != record:
            theirs.save()
        self.record = theirs
        self._note_supervisor(export)

    def _export(self, agent: AgentClient, with_logs: bool) -> Export:
        paths, record = self.controller.paths, self.record
        folder, home, output = map(glob.escape, (self._folder, paths.home, paths.output))
        of_job = mirrored_jobs.patterns(record.spec.cloud, record.name)
        request = ExportRequest(
            lock=f"{self._folder}/{self._files.supervisor_lock.name}",
            awake=f"{self._folder}/{self._files.awake.name}",
            visited=paths.visited(record.number),
            records=[
                *(f"{folder}/{name}" for name in (*_RECORDS, *_REPLACED, *_PASSING)),
                *(f"{home}/{pattern}" for pattern in of_job),
                f"{output}/{_RESULT}",
            ],
            logs=[f"{folder}/journal", f"{output}/logs/*/*.log"] if with_logs else [],
            known=self._versions,
        )
        export = agent.export_run(request)
        new = {path: t.encode(errors="surrogateescape") for path, t in export["texts"].items()}
        self._texts = {p: t for p, t in (self._texts | new).items() if p in export["versions"]}
        self._versions = export["versions"]
        return export

    def _own_record(self, agent: AgentClient, texts: Mapping[str, bytes]) -> Controller:
        """Return the controller's record of itself.

        Raises ControllerGone if a host has been cleared, or has another run by now.
        """
        name = "controller.json"
        found = self._parse(texts, name, Controller) if name in texts else None
        if found and found.id == self.controller.id:
            return found
        if not self.controller.host:
            raise UnreadableRecord(f"{self.controller.label} has lost its record of the run")
        if not agent.match_paths(self.controller.paths.root, "*"):
            agent.wipe()  # Our own login has made the folder again.
        raise ControllerGone(f"{self.controller.label} no longer has the run")

    def _parse(self, texts: Mapping[str, bytes], name: str, kind: type[records.T]) -> records.T:
        where = f"{name} on {self.controller.label}"
        if name not in texts:
            raise UnreadableRecord(f"the record {where} is missing")
        return records.parse_record(texts[name], kind, where)

    def _store_records(self, texts: Mapping[str, bytes]) -> None:
        folder = self._files.folder
        for name, text in texts.items():
            if name in _REPLACED or _PASSING_NAME.fullmatch(name):
                _write_if_changed(folder / name, text)
        for name in filter(_PASSING_NAME.fullmatch, set(os.listdir(folder)) - texts.keys()):
            (folder / name).unlink(missing_ok=True)
        if "model.json" in texts:
            replicas.store_model(self.record, self._parse(texts, "model.json", Machine))

    def _share_cancel(self, agent: AgentClient, texts: Mapping[str, bytes]) -> None:
        """Give both sides the request to cancel. A save may finish only if both allow it."""
        record, request, permission = self.record, self._files.cancel, self._files.may_save
        is_asked, may_save = request.name in texts, permission.name in texts
        if not cancelling.asked_at(record):
            if is_asked:
                cancelling.ask(record, now=not may_save)
        elif not is_asked:
            if cancelling.may_save(record):
                agent.write(f"{self._folder}/{permission.name}")
            agent.write(f"{self._folder}/{request.name}")
        elif may_save and not cancelling.may_save(record):
            agent.remove([f"{self._folder}/{permission.name}"])

    def _note_supervisor(self, export: Export) -> None:
        files = self._files
        if not export["is_supervised"]:
            files.supervised_elsewhere.unlink(missing_ok=True)
        elif not files.supervised_elsewhere.exists():
            files.supervised_elsewhere.touch()
        awake = time.time() - (export["awake_age"] or 0)
        files.awake.touch()
        os.utime(files.awake, (awake, awake))


def take_archive(
    record: RunRecord, archive: stored_results.Archive, observer: Observer
) -> RunRecord:
    """End a mirror with what its controller has left in the store. Returns the final record."""
    final = made_local(archive.record, record)
    observer.say(f"Downloading the results from {stored_results.address(final)}.")
    archive.unpack(record)
    (final.outputs.root / NO_SYNC_MARK).touch()
    final.save()
    if controller := Controller.load(final.files):
        loss.take_back(final, controller)
    loss.remove_inputs(final.files)
    return final


def made_local(theirs: RunRecord, ours: RunRecord) -> RunRecord:
    """Return the controller's record with this computer's paths and settings."""
    if theirs.token != ours.token or not is_name(theirs.job_id or theirs.token):
        raise UnreadableRecord(
            f"the controller's record is not of run {ours.number} of {ours.name}"
        )
    for folder in (*theirs.evacuation_folders.values(), *theirs.incomplete):
        confinement.check(folder)
    own = ("name", "number", "spec", "output", "resume_from")
    error = theirs.error and theirs.error.replace(f"{theirs.output}/", f"{ours.output}/")
    return replace(theirs, error=error, **{name: getattr(ours, name) for name in own})


def _below(folder: str, texts: Mapping[str, bytes]) -> dict[str, bytes]:
    start = f"{folder}/"
    return {path.removeprefix(start): t for path, t in texts.items() if path.startswith(start)}


def _write_if_changed(path: Path, text: bytes) -> None:
    with suppress(FileNotFoundError):
        if path.read_bytes() == text:
            return
    write_private(str(path), text)
