"""A sweep on a controller, from the client: copying its journal, and fetching its results."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from .. import records, state_dir
from ..clouds import mirrored_jobs, registry
from ..clouds.base import Observer
from ..cluster.connection import Connection
from ..cluster.progress import Show
from ..common.file_tree import FILE, LINK
from ..errors import GpulaunchError, MachineError, SupervisorStuck
from ..runs.controller import access, login_key, stored_results
from ..runs.controller.location import RELEASED, Controller
from ..runs.controller.results import fetch_missing
from ..runs.record import OutputFolder, RunFiles, RunRecord
from ..runs.snapshot import Snapshot
from ..spec.run import is_name
from ..timeouts import stuck_seconds
from . import results
from .record import SweepFiles, SweepJournal, SweepRecord

_IN_TRIAL = re.compile(r"trial-\d+(/|$)")
_NOTIFY_SECONDS = 10


class SweepMirror:
    """The client's connection to the controller that is in charge of a sweep."""

    def __init__(self, sweep: SweepRecord, controller: Controller, observer: Observer) -> None:
        self.controller = controller
        self._sweep = sweep
        self._theirs = SweepFiles(sweep.name, sweep.number, Path(controller.paths.home))
        self._observer = observer
        self._conn: Connection | None = None
        self._checked = time.monotonic()
        self._has_restarted = False  # And the journal has had nothing new since.

    def update(self) -> None:
        """Pass on a request to cancel, and copy what is new in the journal."""
        files, theirs = self._sweep.files, self._theirs
        with self._connected() as conn, state_dir.lock(f"mirror-{self._sweep.name}"):
            if (request := files.cancel_request()) is not None:
                conn.agent.write(str(theirs.cancel), request.encode())
            [entry], have = conn.agent.scan(str(theirs.journal)), files.journal.stat().st_size
            if entry.size > have:
                rest = ("", entry.inode, have, entry.size - have)
                data = conn.agent.read_pieces(str(theirs.journal), [rest])
                with files.journal.open("ab") as file:
                    file.write(data)
                self._has_restarted = False
            elif time.monotonic() > self._checked + stuck_seconds():
                self._revive(conn)
                self._checked = time.monotonic()

    def run(self, *arguments: str) -> str:
        """Run a gpulaunch command there, and return its output."""
        with self._connected() as conn:
            return access.run(conn, self.controller.paths.python, "-m", "gpulaunch", *arguments)

    def collect(self, journal: SweepJournal, show: Show | None) -> None:
        """Fetch the results, and only then release the controller. Safe to repeat."""
        name, files = self._sweep.name, self._sweep.files
        self.controller = Controller.load(files) or self.controller
        self._fetch_all(journal, show)
        if (
            journal.ending
            and journal.ending.kept
            and registry.capabilities(self.controller.cloud).bills
        ):
            self._observer.say(
                "The controller stays, as this computer has no keys to the machines. "
                f"To release all: gpulaunch down {name}"
            )
        else:
            self.controller = self.controller.save(files, is_fetched=True)
            self.release()

    def fetch_outputs(self, show: Show | None) -> None:
        """Fetch what the trials have left so far, of a sweep that will not end."""
        with self._connected() as conn:
            self._fetch_outputs(conn, show)

    def release(self, forget: bool = False) -> None:
        """Release the controller with all that it has. With `forget`, a silent host is dropped."""
        self._close()
        say, files = self._observer.say, self._sweep.files
        try:
            access.release(self.controller, files, lambda text: say(f"warning: {text}"))
        except MachineError:
            if not (forget and self.controller.host):
                raise
            left = login_key.revoke(self.controller, self.controller.authorized, say)
            self.controller.save(files, stage=RELEASED, authorized=left)
            say(f"warning: {self.controller.label} keeps {self.controller.paths.root}")
        Snapshot(self._sweep).remove()

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        try:
            if not self._conn:
                self._conn = self._connect()
            self._visit()
            yield self._conn
        except MachineError:
            self._close()
            raise

    def _connect(self) -> Connection:
        """Log in, and see to it that the dispatcher runs. A stopped controller is started."""
        try:
            conn = access.connect(self.controller)
        except access.ControllerStopped:
            self._observer.say(f"Starting {self.controller.label}, which had stopped.")
            self.controller = access.start(self.controller, self._sweep.files, self._observer)
            conn = access.connect(self.controller)
        conn.waits_for_reconnect = False
        if not access.is_claimed(self.controller, conn):
            conn.close()
            raise access.ControllerGone(f"{self.controller.label} has lost the sweep's files")
        access.run(conn, self.controller.paths.start, "accept")
        return conn

    def _revive(self, conn: Connection) -> None:
        """Start the dispatcher again if it has died. Raises if that did not help the last time."""
        lock, log = self._theirs.supervisor_lock, self._theirs.supervisor_log
        if "free" in access.run(conn, "sh", "-c", 'flock -ns "$0" echo free || true', str(lock)):
            if self._has_restarted:
                problem = f"the dispatcher of {self._sweep.name} keeps failing"
                raise SupervisorStuck(problem, f"See {log} on {self.controller.label}")
            access.run(conn, self.controller.paths.start, "accept")
            self._has_restarted = True

    def _close(self) -> None:
        if self._conn:
            self._conn.close()
        self._conn = None

    def _visit(self) -> None:
        """Keep a controller whose sweep is over from stopping."""
        assert self._conn
        with suppress(OSError):  # Its disk may be full.
            self._conn.agent.write(str(self._theirs.visited))

    def _fetch_all(self, journal: SweepJournal, show: Show | None) -> None:
        name = self._sweep.name
        try:
            with self._connected() as conn:
                self._fetch_outputs(conn, show)
                self._fetch_records(conn, journal)
                results.write(journal)
                self._await_notifications(conn)
        except (GpulaunchError, OSError) as error:
            if isinstance(error, access.ControllerGone) and self.controller.is_fetched:
                return  # An earlier command was killed as it released it.
            problem = f"the results of {name} are still on its controller: {error}"
            raise MachineError(problem, f"To try again: gpulaunch attach {name}") from None

    def _fetch_outputs(self, conn: Connection, show: Show | None) -> None:
        source = self.controller.paths.output
        entries = [entry for entry in conn.agent.scan(source) if _IN_TRIAL.match(entry.path)]
        for entry in entries:
            if entry.kind == LINK:
                stored_results.check_link(entry.path.partition("/")[2])
        fetch_missing(conn, source, entries, Path(self._sweep.output), show, self._visit)

    def _fetch_records(self, conn: Connection, journal: SweepJournal) -> None:
        """Make the trials' runs and their jobs known here, for `logs`, `why`, `cost` and `down`."""
        sweep, home = self._sweep, self.controller.paths.home
        job_ids = set()
        for trial in journal.trials.values():
            if sweep.is_resumed(trial) or not (trial.run and trial.job and trial.job in sweep.jobs):
                continue
            self._visit()
            files, output = RunFiles(trial.job, int(trial.run)), sweep.output_of(trial)
            folder = f"{home}/{files.folder.relative_to(state_dir.home())}"
            if not OutputFolder(output).record.exists():
                continue
            theirs = records.read_record(OutputFolder(output).record, RunRecord)
            job_ids.add((trial.job, theirs.job_id or theirs.token))
            if files.record.exists() or not theirs.is_over:
                continue
            files.folder.mkdir(parents=True, exist_ok=True)
            for name in [files.journal.name, *(f"cause-{n}.json" for n in range(theirs.attempts))]:
                with suppress(FileNotFoundError):
                    (files.folder / name).write_bytes(conn.agent.read(f"{folder}/{name}"))
            # Nothing that the controller sends may choose a path here, or say how to log in.
            spec = replace(
                sweep.spec, name=trial.job, command=theirs.spec.command, sweep=sweep.name
            )
            own = replace(theirs, name=trial.job, number=int(trial.run), spec=spec)
            replace(own, output=str(output), resume_from=None).save()
        for job, job_id in job_ids:
            patterns = mirrored_jobs.patterns(sweep.spec.cloud, job)
            paths = [path for each in patterns for path in conn.agent.match_paths(home, each)]
            texts = {path.removeprefix(f"{home}/"): conn.agent.read(path) for path in paths}
            if is_name(job_id):
                mirrored_jobs.store(sweep.spec.cloud, job, job_id, texts)

    def _await_notifications(self, conn: Connection) -> None:
        """Give the controller a moment for the last one. It deletes the URLs after that."""
        urls, end = str(self._theirs.notify_urls), time.monotonic() + _NOTIFY_SECONDS
        while conn.agent.file_kinds([urls]) == [FILE] and time.monotonic() < end:
            self._visit()
            time.sleep(0.1)
