"""The run daemon: a run's own process on each machine, which needs no supervisor.

It watches for the cloud's preemption notice and passes it on, replicates checkpoints, and holds the
run to its deadline. It speaks with the supervisor through files in the run's folder.
"""

from __future__ import annotations

import errno
import io
import os
import threading
import time
import traceback
from contextlib import closing, suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Callable, NoReturn

from ...common import metadata
from ...common.checkpoints.generations import BlobStore
from ...common.file_tree import Entry
from ...common.protocol.checkpoints import (
    GenerationSummary,
    Holding,
    Manifest,
    ReplicaReport,
    StagedFiles,
    Survey,
)
from ...common.protocol.files import Extent
from ...common.protocol.run import Completion, Deadline, RunConfig, StartedAttempt, StopTime
from ...common.protocol.standby import CompileCache
from ...common.run_folder import RunFolder
from ...common.state_files import load_json, save_json
from ...common.threads import in_background
from .. import tls
from ..checkpoints import digests, replication, room, shared_fs
from ..checkpoints.coordinator import CheckpointCoordinator
from ..checkpoints.pruning import PrunedSaves
from ..checkpoints.reporter import Reporter
from ..checkpoints.uploader import CheckpointUploader
from ..checkpoints.watcher import CheckpointWatcher
from ..exec import commands, runner
from ..exec.runner import CommandRunner
from ..files import results
from ..peers import PeerClient, dispatch
from . import compile_cache, lifecycle, stranded
from .hold import Hold
from .notice import Countdown, Margin

if TYPE_CHECKING:
    import ssl

_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.1, 0.5
_METADATA_SECONDS = 1
_METADATA_FAILURES, _TICK_FAILURES = 30, 10  # In a row, until the user is warned.
_TIDY_SECONDS = 2
_LONGEST_RETRY_SECONDS = 30
_ATTEMPT_RISKS = ("replication", "disk", "commit", "store")  # Each attempt judges these anew.


def main(process: CommandRunner, root: str) -> None:
    RunDaemon(process, root).serve()


class RunDaemon:
    """The daemon's loop, and its answers to the requests that `PeerClient` describes."""

    def __init__(self, process: CommandRunner, root: str) -> None:
        self._process = process
        self._agent_dir = process.agent_dir
        self._run = RunFolder(root)
        self._blobs = BlobStore(self._run.generations)
        self._config: RunConfig = load_json(self._run.run_config)
        self._reporter = Reporter(self._run.report, lifecycle.read_report(self._run))
        self._uploader = CheckpointUploader(self._agent_dir, self._run, process.mark)
        self._watcher: CheckpointWatcher | None = None  # That of the latest attempt.
        self._coordinator: CheckpointCoordinator | None = None
        self._pruned: PrunedSaves | None = None  # On machine 0 of several.
        self._tls: ssl.SSLContext | None = None
        self._config_version: tuple[int, int] | None = None  # Of the attempt's, when last read.
        self._margin: Margin | None = None  # On machine 0.
        self._countdown: Countdown | None = None  # Once this machine has a notice.
        self._relayed: CheckpointWatcher | None = None  # The attempt whose peers are told to stop.
        self._told: CheckpointWatcher | None = None  # The attempt in which a peer had a notice.
        self._hold: Hold | None = None  # That of the latest attempt whose workers have ended.
        self._uploaded: str | None = None  # The newest generation that the checkpoint store has.
        self._next_tidying = 0.0
        self._lock = threading.RLock()

    def serve(self) -> None:
        """Work until the run is closed, or the process is told to end."""
        _touch(self._run.knows_blob_forms)
        save_json(self._run.stop_time, StopTime(stop_at=None))
        save_json(self._run.port, self._listen())
        cloud = self._config["metadata"]
        if url := metadata.endpoint(cloud, os.environ):
            watch = partial(self._watch_metadata, metadata.Metadata(cloud, url), url)
            in_background(self._persist, "watching for a preemption notice", watch)
        in_background(self._persist, "watching for commits", self._watch_commits)
        failures = 0
        while not self._process.asked_to_stop and os.path.exists(self._run.run_config):
            self._reporter.save()
            try:
                self._tick()
                failures = 0
                self._reporter.clear_risk("daemon")
            except OSError as error:  # A full disk must not end the daemon.
                failures += 1
                if failures == _TICK_FAILURES:
                    text = f"the workers may not be asked to save before a notice or limit: {error}"
                    self._reporter.note_risk("daemon", text, "Make room on the machine's disk.")
            except Exception as error:
                self._warn_of_bug("minding notices and the deadline", error)
            self._process.wait(seconds=_TICK_SECONDS if self._watcher else _IDLE_TICK_SECONDS)
        with suppress(FileNotFoundError):
            os.remove(self._run.port)

    def ping(self) -> bool:
        return True

    def read_blob(self, blob: str) -> IO[bytes]:
        return self._blobs.open(blob)

    def read_blobs(self, sizes: dict[str, int]) -> IO[bytes]:
        return io.BytesIO(b"".join(self._blobs.read(*pair) for pair in sizes.items()))

    def read_pack(self, pack: str) -> IO[bytes]:
        return self._blobs.open_pack(pack)

    def digest_blob(self, blob: str, is_sample: bool) -> str:
        return digests.blob_digest(self._blobs, blob, is_sample)

    def list_compile_cache(self) -> CompileCache | None:
        return compile_cache.listing(self._run)

    def read_compile_cache(self, pieces: list[Extent]) -> IO[bytes]:
        return compile_cache.read(self._run, pieces)

    def upload(self, job: str, keys: dict[str, str]) -> bool:
        return self._uploader.upload(job, keys)

    def note_uploaded(self, name: str) -> None:
        self._uploaded = name

    def ask_to_stop(self, attempt: int) -> None:
        watcher = self._running(attempt)
        _touch(watcher.run.stop_file)
        with self._lock:
            if self._told is not watcher:
                self._told = watcher
                in_background(self._end_if_stranded, watcher)

    def survey(self, attempt: int) -> Survey:
        watcher = self._running(attempt)
        survey = watcher.survey(self._has_stopped(watcher))
        return {**survey, "is_crowded": replication.is_crowding(watcher)}

    def stage(self, attempt: int, commit: str | None, is_final: bool, is_lone: bool) -> StagedFiles:
        watcher = self._running(attempt)
        staged = watcher.stage(commit, is_final, is_lone)
        if saves := self._pruned:
            saves.note(Entry(*row[1]) for row in staged["files"])
            staged["pruned"] = saves.look()
        return staged

    def replicate(self, attempt: int, manifest: Manifest, holders: list[list[int]]) -> None:
        machine = self._running(attempt).machine
        owners = self.hold_replicas(attempt, manifest, holders)["owners"]
        if len(owners) < sum(machine in chosen for chosen in holders):
            raise OSError(errno.ENOSPC, room.TOO_FULL)

    def hold_replicas(
        self, attempt: int, manifest: Manifest, holders: list[list[int]]
    ) -> ReplicaReport:
        return replication.hold(self._running(attempt), manifest, holders)

    def drop_replicas(self, attempt: int) -> None:
        replication.drop_replicas(self._running(attempt))

    def discard(self, attempt: int, pruned: list[str]) -> bool:
        return self._running(attempt).discard(pruned)

    def prune(self, attempt: int, keep: list[str]) -> None:
        self._running(attempt).prune(keep)

    def flush(self, attempt: int) -> None:
        self._running(attempt)
        if self._coordinator:
            self._coordinator.flush()

    def note_completion(self, attempt: int, needed: list[int], is_done: bool) -> None:
        save_json(self._running(attempt).run.completion, Completion(needed=needed, is_done=is_done))

    def holding(self, attempt: int, blobs: list[str]) -> Holding:
        if not self._hold:
            raise OSError("its workers have not ended")
        return self._hold.holding(attempt, blobs)

    def notice_margin(self, attempt: int, machine: int, seconds: float) -> float:
        self._running(attempt)
        if not (self._margin and self._coordinator):
            raise OSError("it takes no generations")
        return self._margin.of_notice(machine, seconds, self._coordinator.newest)

    def _running(self, attempt: int) -> CheckpointWatcher:
        """Refuse a peer that was given up for lost, and is at work on an attempt that is over."""
        watcher = self._current()
        if not watcher or attempt != watcher.run.attempt or watcher.is_closed:
            raise OSError(f"attempt {attempt} is not running")
        return watcher

    def _persist(self, what: str, work: Callable[[], None]) -> None:
        """Do a thread's work. After an unexpected exception, warn the user and begin it again."""
        pause = _IDLE_TICK_SECONDS
        while True:
            try:
                return work()
            except Exception as error:
                self._warn_of_bug(what, error)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def _warn_of_bug(self, what: str, error: Exception) -> None:
        # The error's text may differ each time, so it goes to the log and not into the warning.
        text = (
            f"{what} failed with an unexpected {type(error).__name__}, and is tried again. "
            f"Please report it, with {self._agent_dir.log} from that machine."
        )
        if not self._reporter.has_warned(text):
            with suppress(OSError):  # The log's disk may be full.
                traceback.print_exc()
            self._reporter.warn(text)

    def _listen(self) -> int:
        """Return the port. A daemon that follows a killed one takes the one that the peers know."""
        try:
            server, self._tls = tls.contexts(self._run.key)
            port = load_json(self._run.port) or 0
            return tls.serve(server, self._config["address"], port, partial(dispatch, self))
        except OSError as error:
            text = f"notices and checkpoints cannot pass between the machines: {error}"
            self._reporter.note_risk("peers", text, "Mend that, and launch again with --resume.")
            return 0

    def _tick(self) -> None:
        watcher = self._current()
        deadline: Deadline | None = load_json(self._run.deadline)
        now = time.time()
        if deadline and now >= deadline["end"]:
            lifecycle.end_work(self._agent_dir, self._run.root, self._config["token"])
        if not watcher:
            return
        is_due = self._is_notice_due(watcher)
        if is_due or (deadline and now >= deadline["ask"]):
            _touch(watcher.run.stop_file)
        if is_due and self._relayed is not watcher:
            self._relayed = watcher
            for machine, peer in enumerate(self._peers(watcher)):
                if machine != watcher.machine:
                    in_background(self._relay_notice, watcher, peer)
        if time.monotonic() > self._next_tidying:
            self._next_tidying = time.monotonic() + _TIDY_SECONDS
            self._tidy(watcher)

    def _is_notice_due(self, watcher: CheckpointWatcher) -> bool:
        """Return whether this machine has a notice, and the workers can train on no longer."""
        if not self._countdown and (notice := load_json(self._run.notice)):
            self._countdown = Countdown(notice, watcher)
            in_background(self._countdown.keep_up, self._peers(watcher)[0])
        return bool(self._countdown and self._countdown.is_over())

    def _current(self) -> CheckpointWatcher | None:
        """Return the latest attempt's watcher, and begin that attempt if it is new."""
        with self._lock, suppress(FileNotFoundError):
            info = os.stat(self._run.attempt_config)
            if (info.st_ino, info.st_mtime_ns) != self._config_version:
                config: StartedAttempt = load_json(self._run.attempt_config)
                self._config_version = (info.st_ino, info.st_mtime_ns)
                if not self._watcher or config["attempt"] != self._watcher.run.attempt:
                    self._begin(CheckpointWatcher(self._run.root, config))
        return self._watcher

    def _begin(self, watcher: CheckpointWatcher) -> None:
        if self._coordinator:  # A flush may have connected again since its thread ended.
            in_background(self._coordinator.close)
        if self._pruned:
            self._pruned.close()
        self._watcher, self._coordinator, self._pruned, self._margin = watcher, None, None, None
        for kind in _ATTEMPT_RISKS:
            self._reporter.clear_risk(kind)
        last = self._blobs.newest()
        if watcher.machine != 0 or not watcher.config["takes_generations"]:
            return
        if len(watcher.config["peers"]) > 1:
            self._pruned = PrunedSaves(watcher.run.checkpoints, partial(self._outputs, watcher))
            self._pruned.note(watcher.found_files())
        is_live, reporter = partial(self._is_live, watcher), self._reporter
        self._margin = margin = Margin(watcher.config)

        def announce(generation: GenerationSummary) -> None:
            margin.note_save(generation)
            reporter.announce(generation)

        self._coordinator = coordinator = CheckpointCoordinator(
            watcher.config, self._peers(watcher), last, reporter, reporter.warn, announce
        )

        def coordinate() -> None:
            with closing(coordinator):
                coordinator.run(is_live)

        def upload() -> None:
            peers = self._peers(watcher)
            try:
                # The last generation goes after the attempt's close.
                self._uploader.keep_up(
                    peers, lambda: coordinator.newest, lambda: watcher is self._watcher, reporter
                )
            finally:
                for peer in peers:
                    peer.close()

        watch = partial(shared_fs.watch, watcher.run, reporter.announce, is_live)
        in_background(self._persist, "copying checkpoints", coordinate)
        in_background(self._persist, "uploading checkpoints", upload)
        in_background(self._persist, "watching the shared checkpoint folder", watch)

    def _outputs(self, watcher: CheckpointWatcher) -> list[Entry]:
        """Return what the run has written outside its checkpoint folder, by full path."""
        run, directory = self._run, watcher.config["directory"]
        found = {
            run.outputs: results.list_results(self._agent_dir, run.outputs),
            directory: results.changed_since_baseline(self._agent_dir, directory, run.baseline),
        }
        return [e._replace(path=f"{top}/{e.path}") for top, files in found.items() for e in files]

    def _peers(self, watcher: CheckpointWatcher) -> list[PeerClient]:
        """Return new clients for all machines of the attempt, by node rank."""
        peers = []
        for machine, address in enumerate(watcher.config["peers"]):
            if machine == watcher.machine:
                peers.append(PeerClient.within(self))
            elif self._tls and address:
                peers.append(PeerClient.over(tls.Peer(self._tls, address)))
            else:
                peers.append(PeerClient(_without_tls))
        return peers

    def _is_live(self, watcher: CheckpointWatcher) -> bool:
        return watcher is self._watcher and not watcher.is_closed

    def _relay_notice(self, watcher: CheckpointWatcher, peer: PeerClient) -> None:
        while self._is_live(watcher):
            with suppress(OSError), closing(peer):
                peer.ask_to_stop(watcher.run.attempt)
                return
            time.sleep(0.25)

    def _end_if_stranded(self, watcher: CheckpointWatcher) -> None:
        def is_training() -> bool:
            return self._is_live(watcher) and not self._has_stopped(watcher)

        if stranded.is_stranded(self._peers(watcher), is_training):
            command = watcher.config["command"]
            lifecycle.close_attempt(self._agent_dir, self._run.root, watcher.run.attempt, command)

    def _watch_commits(self) -> None:
        while True:
            watcher = self._watcher
            if watcher and not watcher.is_closed:
                with suppress(OSError):  # The coordinator's survey meets it too, and reports it.
                    watcher.note_commit()
                    watcher.watch_disk()
                time.sleep(_TICK_SECONDS)
            else:
                time.sleep(_IDLE_TICK_SECONDS)

    def _watch_metadata(self, service: metadata.Metadata, url: str) -> None:
        failures = 0
        while True:
            try:
                left = service.seconds_left()
                failures = 0
                self._reporter.clear_risk("notices")
                if left is not None:
                    lifecycle.give_notice(self._agent_dir, self._run.root, left)
                    return
                if not self._reporter.has_rebalance and service.is_at_risk():
                    self._reporter.note_rebalance()
            except OSError as error:
                failures += 1
                if failures == _METADATA_FAILURES:
                    text = f"a notice may go unseen, because {url} cannot be asked: {error}"
                    self._reporter.note_risk("notices", text, "Have the script save often.")
            time.sleep(_METADATA_SECONDS)

    def _has_stopped(self, watcher: CheckpointWatcher) -> bool:
        return os.path.exists(self._agent_dir.command(watcher.config["command"], "status"))

    def _tidy(self, watcher: CheckpointWatcher) -> None:
        """Once the workers have ended, leave nothing running and mark what must be downloaded."""
        config, run = watcher.config, self._run
        if not self._has_stopped(watcher):
            # Under mpirun the script only waits, and is done when Open MPI's daemon has gone.
            is_waiting = config["only_serves"] and len(watcher.exits()) >= config["workers"]
            if is_waiting and not commands.is_connected(self._agent_dir, config["command"]):
                runner.stop(self._agent_dir, [config["command"]])
            return
        if watcher.has_outputs is None:
            watcher.has_outputs = results.exist(run.outputs, config["directory"], run.baseline)
        if not self._hold or self._hold.attempt != run.attempt:
            self._hold = Hold(watcher, lambda: self._uploaded)
            peers = self._peers(watcher)
            keep_up = partial(self._hold.keep_up, peers, lambda: watcher is self._watcher)
            in_background(self._persist, "sharing out the checkpoint", keep_up)
        if not self._hold.is_needed():
            with suppress(FileNotFoundError):
                os.remove(run.uncollected)
        elif not os.path.exists(run.uncollected):
            _touch(run.uncollected)
            if self._current() is not watcher:  # The next attempt has begun meanwhile.
                os.remove(run.uncollected)


def _without_tls(*_: object, **__: object) -> NoReturn:
    raise OSError("it has no TLS")


def _touch(path: str) -> None:
    if not os.path.exists(path):
        open(path, "a").close()
