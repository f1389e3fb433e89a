"""Following a run's command, or a set-up script, on each machine: its logs and how it ends."""

import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..cluster.commands import ExitStatus
from ..cluster.connection import LONG_POLL_SECONDS, Connection
from ..common.run_folder import MAIN_LOG
from ..diagnosis import signatures
from ..errors import GpulaunchError, MachineError
from ..parallel import combine, on_all
from ..runs.journal import LAUNCHER, SETUP, WORKER, Source, tail
from ..runs.record import RUN
from .context import RunContext

OnOutput = Callable[[Source, bytes], None]

_PAUSE_SECONDS = 0.05  # Between fetches, so that a chatty job arrives in batches.
# After one machine's set-up fails the others get this long, so that one report can cover them all.
_LINGER_SECONDS = 10


@dataclass(frozen=True)
class WorkerExit:
    """How one worker ended."""

    source: Source
    code: int  # Negative for a signal.
    was_stopped: bool  # It had been sent a signal to stop.
    time: float  # By the client's clock.
    was_asked: bool = False  # The stop file was there.
    is_out_of_memory: bool = False


class LogFollower:
    """Starts one step on one machine, and stores its logs. A step is RUN, or a set-up script."""

    def __init__(self, ctx: RunContext, conn: Connection, step: str) -> None:
        self._ctx = ctx
        self._is_run = step == RUN
        attempt = max(0, ctx.record.attempts - 1) if self._is_run else 0
        self.conn = conn
        self.index = conn.index
        self.paths = paths = ctx.paths(conn, attempt)
        self.source = Source(LAUNCHER if self._is_run else SETUP, conn.index, attempt=attempt)
        self.command = ctx.record.command(step, attempt if self._is_run else conn.index)
        # Under mpirun, the script of any other machine than 0 only waits until it is stopped.
        self.only_serves = self._is_run and ctx.spec.launcher == "mpirun" and conn.index > 0
        self.exit_status: ExitStatus | None = None  # Of the command.
        self.error: Exception | None = None  # Why the logs cannot be fetched.
        self.has_workers = False
        self.has_fetched = False
        self.is_dropped = False  # Another follower may take over, so a late answer is not stored.
        self._exits: dict[str, WorkerExit] = {}  # By file name.
        self._training_began: float | None = None  # By the machine's clock.
        self._expects_efa = conn.facts.efa and ctx.record.machines > 1
        span = ctx.record.last_attempt() if self.only_serves else None
        self._workers = span["workers"][conn.index] if span else 1
        self._folder = paths.attempt_logs if self._is_run else paths.setup_logs(conn.index)
        self._offsets: dict[str, int] | None = None

    @property
    def exits(self) -> list[WorkerExit]:
        return list(self._exits.values())

    @property
    def has_failed(self) -> bool:
        """Whether the command, a worker or the fetching has failed."""
        # Once its workers are done, a script that only serves may end in any way: a run daemon
        # stops it, or Open MPI's daemon sees mpirun go before it was told to. mpirun decides.
        is_done = self.only_serves and len(self._exits) >= self._workers
        ended_badly = self.exit_status is not None and self.exit_status.code != 0 and not is_done
        # A worker that was asked to stop may exit as it likes, while the others still save.
        has_raised = any(end.code and not end.was_asked for end in self.exits)
        return ended_badly or has_raised or bool(self.error)

    def start(self, script: str) -> None:
        session, log = self._ctx.record.window, f"{self._folder}/{MAIN_LOG}"
        self.conn.agent.spawn(
            self.command, script, session, log, self.paths.secrets, sweep=self._is_run
        )
        if self._is_run:  # An attempt is started once, and has logs of its own.
            self._offsets = {}

    def fetch(self, timeout: float, on_output: OnOutput | None = None, final: bool = False) -> bool:
        """Store what is new. Returns whether more is waiting."""
        if self._ctx.journal.is_backlogged:  # The logs wait on the machine.
            time.sleep(min(timeout, 1))
            self.has_fetched = True
            return False
        if self._offsets is None:
            self._offsets = self._stored_sizes()
        update, data = self.conn.agent.read_logs(
            self._folder,
            self._offsets,
            known_exits=list(self._exits),
            command=None if final else self.command,
            secrets=self.paths.secrets,
            timeout=timeout,
            final=final,
        )
        if self.is_dropped:
            return False
        start, is_deleted = 0, False
        for name, size in update["sizes"]:
            source, output = self._source(name), data[start : start + size]
            if source and output:
                offset = self._offsets.get(name, 0)
                is_deleted |= not self._ctx.journal.store(source, output, offset)
                self._check_efa(source, output)
                if on_output:
                    on_output(source, output)
            if source and source.kind == WORKER:
                self.has_workers = True
            self._offsets[name] = self._offsets.get(name, 0) + size
            start += size
        skew = time.time() - update["time"]
        if (began := update["training_began"]) and began != self._training_began:
            self._training_began = began
            self._ctx.record.note_training_began(self.source.attempt, began + skew)
        self._exits |= {
            name: WorkerExit(
                Source(WORKER, self.index, int(end["rank"]), self.source.attempt),
                end["code"],
                was_stopped=end["stopped"],
                time=end["time"] + skew,
                was_asked=end.get("asked", False),
                is_out_of_memory=end.get("out_of_memory", False),
            )
            for name, end in update["exits"].items()
        }
        if is_deleted:
            self._offsets = None  # So it is fetched again.
        elif update["status"]:
            self.exit_status = ExitStatus(**update["status"])
        self.has_fetched = True
        return update["more"] or is_deleted

    def drain(self) -> None:
        """Fetch the rest, once nothing writes to the logs any more."""
        logs = self._ctx.record.outputs.logs
        sources = (self._source(name) for name, size in (self._offsets or {}).items() if size)
        if not all(source.path(logs).exists() for source in sources if source):
            self._offsets = None  # One was deleted, and has not grown since.
        while self.fetch(0, final=True):
            pass
        if self._ctx.journal.is_backlogged:
            self._ctx.journal.warn(
                f"the logs of {self.conn.machine.label} may lack their end, as this computer had "
                "no room for it"
            )

    def last_output(self) -> bytes:
        return tail(self.source.path(self._ctx.record.outputs.logs), 8192)

    def _check_efa(self, source: Source, output: bytes) -> None:
        if self._expects_efa and b"NCCL INFO Using network Socket" in output:
            self._expects_efa = False
            record, machine = self._ctx.record, self.conn.machine
            said = signatures.efa_trouble(tail(source.path(record.outputs.logs), 2 << 20))
            text = "\n".join(said)
            record.note_incident("efa_fallback", machine.id, self.index, text, self._is_run)
            self._ctx.journal.warn(
                f"{machine.label} HAS EFA, BUT NCCL FELL BACK TO TCP, "
                "which is far slower. It could not load or start the aws-ofi-nccl plug-in: "
                "try `fi_info -p efa` there." + "".join(f"\n  | {line}" for line in said)
            )

    def _stored_sizes(self) -> dict[str, int]:
        """Return where an earlier step or supervisor got to in each log."""
        paths = self.conn.agent.match_paths(self._folder, "*")
        names = (path.rpartition("/")[2] for path in paths)
        return {name: self._ctx.journal.size(s) for name in names if (s := self._source(name))}

    def _source(self, name: str) -> Source | None:
        if found := re.fullmatch(r"rank-([0-9]+)\.log", name):
            return Source(WORKER, self.index, int(found[1]), self.source.attempt)
        return self.source if name == MAIN_LOG else None


class FollowerThreads:
    """A thread for each follower, which fetches until its command ends."""

    def __init__(self) -> None:
        self._threads: dict[LogFollower, threading.Thread] = {}
        self._changed = threading.Event()
        self._over = threading.Event()

    def start(self, followers: Sequence[LogFollower], on_output: OnOutput | None = None) -> None:
        for follower in followers:
            thread = threading.Thread(target=self._follow, args=[follower, on_output], daemon=True)
            self._threads[follower] = thread
            thread.start()

    def wait(self, timeout: float) -> None:
        """Wait until a follower has more to tell than output, or until `wake`."""
        if self._changed.wait(timeout):
            self._changed.clear()

    def wake(self) -> None:
        self._changed.set()

    def stop(self) -> None:
        self._over.set()

    def join(self, follower: LogFollower) -> None:
        if follower in self._threads:
            self._threads[follower].join()

    def _follow(self, follower: LogFollower, on_output: OnOutput | None) -> None:
        try:
            while not (self._over.is_set() or follower.exit_status):
                is_first, exits = not follower.has_fetched, follower.exits
                has_more = follower.fetch(LONG_POLL_SECONDS, on_output)
                if is_first or follower.exit_status or follower.exits != exits:
                    self.wake()
                if not has_more:
                    self._over.wait(_PAUSE_SECONDS)
        except Exception as error:
            follower.error = error
            self.wake()


def follow_set_up(ctx: RunContext, followers: Sequence[LogFollower]) -> None:
    """Fetch until all have ended, or for a while more once one has failed. Then the logs are whole.

    If a machine is lost or the run is ending, the scripts are left running, to be followed again.
    """
    threads, deadline = FollowerThreads(), math.inf
    threads.start(followers)
    try:
        while not all(f.exit_status for f in followers) and time.monotonic() < deadline:
            ctx.raise_if_ending()
            if errors := {f.index: e for f in followers if (e := f.conn.given_up or f.error)}:
                raise combine(errors)
            if any(follower.has_failed for follower in followers):
                deadline = min(deadline, time.monotonic() + _LINGER_SECONDS)
            threads.wait(0.05)
    except BaseException:
        for follower in followers:
            follower.is_dropped = True
        raise
    finally:
        threads.stop()
    unfinished = [follower for follower in followers if not follower.exit_status]
    on_all(unfinished, lambda follower: follower.conn.agent.stop(follower.command))
    for follower in followers:
        threads.join(follower)
    on_all(followers, LogFollower.drain)
    for follower in unfinished:
        follower.exit_status = None  # We ended it, so its status says nothing.


def all_exits(followers: Sequence[LogFollower]) -> list[WorkerExit]:
    return [end for follower in followers for end in follower.exits]


def check_commands(followers: Sequence[LogFollower], label: str) -> None:
    """Raise if the step's own command failed on any machine."""
    errors: dict[int, Exception] = {}
    for follower in followers:
        try:
            if follower.exit_status and follower.exit_status.code != 0:
                output = follower.last_output()
                # mpirun follows this with a page of guesses.
                if ours := re.findall(rb"^gpulaunch: (.*)", output, re.MULTILINE):
                    raise MachineError(*(line.decode(errors="replace") for line in ours))
                follower.exit_status.check(label, output)
        except GpulaunchError as error:
            errors[follower.index] = error
    if errors:
        raise combine(errors)
