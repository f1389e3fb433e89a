"""Watching one step of a run on all machines: its logs are fetched, and its end is noticed."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..cluster.commands import Ending
from ..cluster.link import Link
from ..cluster.parallel import on_all
from ..errors import JobError, MachineError
from ..plan.facts import RunPaths
from .failure import Exit
from .journal import LAUNCHER, SETUP, WORKER, Journal, Source
from .record import Record

MAIN_LOG = "main.log"

_PATIENCE = 0.25
_PAUSE_SECONDS = 0.05  # Between fetches, so that a chatty job arrives in batches.


class Watch:
    """One machine in the step "setup" or "run"."""

    def __init__(
        self, link: Link, record: Record, journal: Journal, step: str, has_command: bool = True
    ) -> None:
        paths = RunPaths(link.facts, record.number)
        self.link = link
        self.index = link.index
        self.command = record.command(step) if has_command else None
        self.folder = paths.setup_logs if step == SETUP else paths.attempt_logs
        self.source = Source(SETUP if step == SETUP else LAUNCHER, link.index)
        self.ending: Ending | None = None
        self.error: Exception | None = None
        self.exits: dict[str, Exit] = {}
        self._secrets = paths.secrets
        self._journal = journal
        self._offsets: dict[str, int] | None = None

    @property
    def has_failed(self) -> bool:
        ended_badly = self.ending is not None and self.ending.code != 0
        return ended_badly or bool(self.error) or any(e.code for e in list(self.exits.values()))

    @property
    def is_done(self) -> bool:
        return self.command is None or self.ending is not None

    def start(self, text: str, window: int, sweep: bool) -> None:
        output = f"{self.folder}/{MAIN_LOG}"
        self.link.call(
            "spawn",
            name=self.command,
            text=text,
            window=window,
            output=output,
            secrets=self._secrets,
            sweep=sweep,
        )

    def stop(self) -> None:
        if self.command:
            self.link.call("stop", name=self.command)

    def fetch(self, patience: float, final: bool = False) -> bool:
        """Store what is new. Returns whether more is waiting."""
        if self._offsets is None:
            self._offsets = self._stored_sizes()
        reply, data = self.link.channel.exchange(
            "follow",
            folder=self.folder,
            offsets=self._offsets,
            known_exits=list(self.exits),
            command=None if self.ending else self.command,
            secrets=self._secrets,
            patience=patience,
            final=final,
        )
        view = memoryview(data)
        for name, size in reply["sizes"]:
            if source := self._source(name):
                self._journal.store(source, bytes(view[:size]))
            self._offsets[name] = self._offsets.get(name, 0) + size
            view = view[size:]
        if reply["exits"]:
            skew = time.time() - self.link.call("clock")
            self.exits |= {name: self._exit(e, skew) for name, e in reply["exits"].items()}
        if reply["status"]:
            self.ending = Ending(**reply["status"])
        return bool(reply["more"])

    def drain(self) -> None:
        while self.fetch(0, final=True):
            pass

    def _stored_sizes(self) -> dict[str, int]:
        """Where a supervisor before this one got to."""
        names = [
            p.rpartition("/")[2] for p in self.link.call("matches", start=self.folder, pattern="*")
        ]
        return {name: self._journal.size(s) for name in names if (s := self._source(name))}

    def _source(self, name: str) -> Source | None:
        if found := re.fullmatch(r"rank-([0-9]+)\.log", name):
            return Source(WORKER, self.index, int(found[1]))
        return self.source if name == MAIN_LOG else None

    def _exit(self, fields: dict[str, Any], skew: float) -> Exit:
        source = Source(WORKER, self.index, int(fields["rank"]))
        return Exit(source, fields["code"], fields["stopped"], fields["time"] + skew)


def follow(watches: Sequence[Watch], record: Record, linger: float) -> bool:
    """Fetch until all are done, or `linger` seconds after the first fails or the run is cancelled.

    Returns whether it was cancelled. What then still runs is stopped, and the logs are complete.
    """
    over = threading.Event()
    threads = [threading.Thread(target=_pump, args=[w, over], daemon=True) for w in watches]
    for thread in threads:
        thread.start()
    cancelled, deadline = False, float("inf")
    while not all(w.is_done or w.error for w in watches) and time.monotonic() < deadline:
        if deadline == float("inf") and any(watch.has_failed for watch in watches):
            deadline = time.monotonic() + linger
        elif deadline == float("inf") and record.files.cancel.exists():
            cancelled = True
            deadline = time.monotonic() + _ask_to_stop(watches, record)
        time.sleep(0.01)
    over.set()
    unfinished = [watch for watch in watches if not watch.is_done]
    _attempt(unfinished, Watch.stop)
    # A watch with no command of its own may be waiting for news; its reply must land first.
    for thread in threads:
        thread.join()
    _attempt(watches, Watch.drain)
    for watch in unfinished:
        watch.ending = None  # We ended it, so its status says nothing.
    return cancelled


_SAVE_SECONDS = 5


def _ask_to_stop(watches: Sequence[Watch], record: Record) -> float:
    """Make the stop file appear. Returns how long the workers then have before a signal."""
    if watches[0].source.kind == SETUP:
        return 0
    with suppress(JobError):
        on_all(
            watches, lambda w: w.link.write(RunPaths(w.link.facts, record.number).stop_file, b"")
        )
    return _SAVE_SECONDS


def _pump(watch: Watch, over: threading.Event) -> None:
    retried = False
    while not (over.is_set() or watch.ending):
        try:
            if not watch.fetch(_PATIENCE):
                over.wait(_PAUSE_SECONDS)
            retried = False
        except Exception as error:
            if retried or not isinstance(error, MachineError):
                watch.error = error
                return
            retried = True  # The next request connects again.


def _attempt(watches: Sequence[Watch], action: Callable[[Watch], None]) -> None:
    try:
        on_all(watches, action)
    except JobError as failed:
        for watch in watches:
            watch.error = watch.error or failed.failures.get(watch.index)
