"""Watching one step of a run on all machines: its logs are fetched, and its end is noticed."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..cluster.commands import Ending
from ..cluster.link import PATIENCE, Link
from ..errors import (
    GpulaunchError,
    JobError,
    MachineError,
    RunCancelled,
    Unreachable,
    machines_text,
)
from ..parallel import combine, on_all
from ..plan.facts import RunPaths
from ..remote.stream import silence_seconds
from .journal import LAUNCHER, SETUP, WORKER, Journal, Source
from .record import RUN, Record

_MAIN_LOG = "main.log"
_PAUSE_SECONDS = 0.05  # Between fetches, so that a chatty job arrives in batches.
_SAVE_SECONDS = 5  # From the stop file to the first signal.


class OutOfTouch(GpulaunchError):
    """No machine of the run can be reached. What runs on them has been left running."""


@dataclass(frozen=True)
class Exit:
    source: Source
    code: int  # Negative for a signal.
    was_stopped: bool  # It had been sent a signal to stop.
    time: float  # By this computer's clock.


class Watch:
    """One machine in one step: the run itself, or a script before it."""

    def __init__(self, link: Link, record: Record, journal: Journal, step: str) -> None:
        self.link = link
        self.index = link.index
        self.paths = RunPaths(link.facts, record.number)
        self.is_run = step == RUN
        self.source = Source(LAUNCHER if self.is_run else SETUP, link.index)
        # Under mpirun, the script of any other machine than 0 only waits until it is stopped.
        self.only_serves = self.is_run and record.spec.launcher == "mpirun" and link.index > 0
        self.ending: Ending | None = None
        self.error: Exception | None = None
        self.exits: dict[str, Exit] = {}
        self.has_workers = False
        self.command = record.command(step)
        self._expects_efa = link.facts.efa and record.machines > 1
        self._window = record.window
        self._folder = self.paths.attempt_logs if self.is_run else self.paths.setup_logs
        self._journal = journal
        self._offsets: dict[str, int] | None = None

    @property
    def has_failed(self) -> bool:
        ended_badly = self.ending is not None and self.ending.code != 0
        return ended_badly or bool(self.error) or any(e.code for e in list(self.exits.values()))

    def start(self, text: str) -> None:
        self.link.call(
            "spawn",
            name=self.command,
            text=text,
            window=self._window,
            output=f"{self._folder}/{_MAIN_LOG}",
            secrets=self.paths.secrets,
            sweep=self.is_run,
        )

    def stop(self) -> None:
        self.link.call("stop", name=self.command)

    def fetch(self, patience: float, final: bool = False) -> bool:
        """Store what is new. Returns whether more is waiting."""
        if self._offsets is None:
            self._offsets = self._stored_sizes()
        reply, data = self.link.exchange(
            "follow",
            folder=self._folder,
            offsets=self._offsets,
            known_exits=list(self.exits),
            command=None if final else self.command,
            secrets=self.paths.secrets,
            patience=patience,
            final=final,
        )
        view = memoryview(data)
        for name, size in reply["sizes"]:
            source = self._source(name)
            if source and size:
                self._journal.store(source, bytes(view[:size]))
                self._check_efa(view[:size])
            self.has_workers |= bool(source and source.kind == WORKER)
            self._offsets[name] = self._offsets.get(name, 0) + size
            view = view[size:]
        if reply["exits"]:
            skew = time.time() - reply["time"]
            self.exits |= {name: self._exit(e, skew) for name, e in reply["exits"].items()}
        if reply["status"]:
            self.ending = Ending(**reply["status"])
        return bool(reply["more"])

    def drain(self) -> None:
        while self.fetch(0, final=True):
            pass

    def _check_efa(self, output: memoryview) -> None:
        if self._expects_efa and re.search(rb"NCCL INFO Using network Socket", output):
            self._expects_efa = False
            self._journal.warn(
                f"{self.link.machine.label} HAS EFA, BUT NCCL FELL BACK TO TCP, "
                "which is far slower. It could not load or start the aws-ofi-nccl plug-in: "
                "look for NET/OFI and NET/Plugin in the log, and try `fi_info -p efa` there."
            )

    def _stored_sizes(self) -> dict[str, int]:
        """Where an earlier step or supervisor got to."""
        paths = self.link.call("matches", start=self._folder, pattern="*")
        names = (path.rpartition("/")[2] for path in paths)
        return {name: self._journal.size(s) for name in names if (s := self._source(name))}

    def _source(self, name: str) -> Source | None:
        if found := re.fullmatch(r"rank-([0-9]+)\.log", name):
            return Source(WORKER, self.index, int(found[1]))
        return self.source if name == _MAIN_LOG else None

    def _exit(self, fields: dict[str, Any], skew: float) -> Exit:
        source = Source(WORKER, self.index, int(fields["rank"]))
        return Exit(source, fields["code"], fields["stopped"], fields["time"] + skew)


def follow(watches: Sequence[Watch], record: Record, linger: float) -> None:
    """Fetch until all have ended, or for `linger` seconds more once one has failed.

    What then still runs is stopped, and the logs are complete. Raises if the run was cancelled or
    a machine failed; how the commands ended is in the watches.
    """
    over = threading.Event()
    threads = [threading.Thread(target=_pump, args=[w, over], daemon=True) for w in watches]
    for thread in threads:
        thread.start()
    was_cancelled = _wait(watches, record, linger)
    over.set()
    lost = {w.index: w.error for w in watches if isinstance(w.error, Unreachable)}
    if lost and not was_cancelled and not any(w.link.is_connected for w in watches):
        raise OutOfTouch(str(combine(lost)))
    unfinished = [watch for watch in watches if not watch.ending]
    _attempt(unfinished, Watch.stop)
    for thread in threads:
        thread.join()
    _attempt(watches, Watch.drain)
    for watch in unfinished:
        watch.ending = None  # We ended it, so its status says nothing.
    errors = {w.index: w.error for w in watches if w.error}
    lost = {index: error for index, error in errors.items() if isinstance(error, Unreachable)}
    doubt = lost and (
        f"Its processes may still be running on {machines_text(lost)}. Once that is back, "
        f"`gpulaunch cancel {record.name}` ends them and fetches the results."
    )
    if was_cancelled:
        raise RunCancelled("the run was cancelled", str(combine(errors)), doubt or "")
    if errors:
        raise JobError(f"{combine(errors)}\n  {doubt or ''}".strip(), errors)


def _wait(watches: Sequence[Watch], record: Record, linger: float) -> bool:
    """Returns whether the run was cancelled."""
    was_cancelled, deadline = False, None
    limit = 3 * silence_seconds() + len(watches)
    must_have_started = time.monotonic() + limit
    while not all(w.ending or w.error for w in watches if not w.only_serves):
        now = time.monotonic()
        if deadline:
            if now > deadline:
                break
        elif record.files.cancel.exists():
            was_cancelled, deadline = True, now + _ask_to_stop(watches)
        elif any(watch.has_failed for watch in watches):
            deadline = now + linger
        elif now > must_have_started and all(w.link.is_connected for w in watches):
            _blame_idle(watches, limit)
        time.sleep(0.01)
    # Cancelling ends the wait for a lost machine, and that error can be seen first.
    return was_cancelled or (any(w.error for w in watches) and record.files.cancel.exists())


def _blame_idle(watches: Sequence[Watch], limit: float) -> None:
    """mpirun starts no rank until every daemon has called back, and waits for ever for one."""
    idle = [watch for watch in watches if watch.only_serves and not watch.has_workers]
    joined = on_all(idle, lambda w: w.link.call("is_connected", name=w.command))
    for watch in [w for w, has_joined in zip(idle, joined, strict=True) if not has_joined] or idle:
        watch.error = MachineError(
            f"mpirun has not started its workers after {limit:g} s",
            "Check that it and machine 0 reach each other on all ports, with the same Open MPI.",
        )


def _ask_to_stop(watches: Sequence[Watch]) -> float:
    """Make the stop file appear. Returns how long the workers then have before a signal."""
    if not watches[0].is_run:
        return 0
    with suppress(JobError):
        on_all(watches, lambda watch: watch.link.write(watch.paths.stop_file, b""))
    return _SAVE_SECONDS


def _pump(watch: Watch, over: threading.Event) -> None:
    try:
        while not (over.is_set() or watch.ending):
            if not watch.fetch(PATIENCE):
                over.wait(_PAUSE_SECONDS)
    except Exception as error:
        _fail(watch, error)


def _attempt(watches: Sequence[Watch], action: Callable[[Watch], None]) -> None:
    def attempt(watch: Watch) -> None:
        try:
            action(watch)
        except Exception as error:
            _fail(watch, error)

    on_all(watches, attempt)


def _fail(watch: Watch, error: Exception) -> None:
    watch.error = watch.error or error
    if isinstance(error, Unreachable):
        watch.link.given_up = error  # Or each later step would wait for it all over again.
