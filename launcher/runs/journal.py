"""What happened in a run, in order: the supervisor's messages, and how far each log had come.

The journal is one JSON object a line. Log text stays in its own files; replaying the journal
merges them in the order of arrival, for any number of readers, during the run or after it.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ..lines import LineSplitter
from . import deferred
from .record import RunRecord, home_risk

SETUP, LAUNCHER, WORKER = "setup", "launcher", "worker"

_POLL_SECONDS = 0.02
_PROBE_SECONDS = 3
_MOST_BYTES = 1 << 20
_MOST_UNWRITTEN = 64 << 20
_LOG_NAME = re.compile(
    r"(?:setup|attempt-([0-9]+))/machine-([0-9]+)(?:-launcher|-rank-([0-9]+))?\.log"
)


@dataclass(frozen=True)
class Source:
    """The process that wrote a log: a set-up script, a launcher or a worker."""

    kind: str
    machine: int
    rank: int | None = None
    attempt: int = 0

    @property
    def label(self) -> str:
        return f"m{self.machine} {self.kind if self.rank is None else f'r{self.rank}'}"

    def path(self, logs: Path) -> Path:
        if self.kind == SETUP:
            return logs / "setup" / f"machine-{self.machine}.log"
        name = LAUNCHER if self.rank is None else f"rank-{self.rank}"
        return logs / f"attempt-{self.attempt}" / f"machine-{self.machine}-{name}.log"


@dataclass(frozen=True)
class Message:
    """Something that the supervisor said."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Progress:
    """A transfer's progress. The text is empty when it is over."""

    text: str


@dataclass(frozen=True)
class Output:
    """New lines of a log."""

    source: Source
    lines: list[str]
    progress: str = ""  # A line that is redrawing itself, such as a progress bar.


Event = Message | Progress | Output


class Journal:
    """The journal's writing side, for the supervisor. What the disk refuses waits in memory."""

    def __init__(self, record: RunRecord) -> None:
        self._path = record.files.journal
        self._logs = record.outputs.logs
        self._writing = threading.Lock()
        self._unwritten: dict[Path, bytearray] = {}
        with suppress(OSError):
            self._path.touch()
        self._append("")  # Ends any line that a killed supervisor left half written.

    def say(self, text: str) -> None:
        self._append(json.dumps({"say": text}))

    def warn(self, text: str) -> None:
        self._append(json.dumps({"warn": text}))

    def progress(self, text: str) -> None:
        if not text or not self.is_backlogged:
            self._append(json.dumps({"progress": text}))

    @property
    def is_backlogged(self) -> bool:
        """Whether so much waits for the disk that no more logs should be fetched."""
        return sum(map(len, self._unwritten.copy().values())) > _MOST_UNWRITTEN

    def size(self, source: Source) -> int:
        """Return how much of a log has been stored, which is where fetching goes on from."""
        path = source.path(self._logs)
        with self._writing:
            written = _size(path)
            size = written + len(self._unwritten.get(path, b""))
        if written:
            self._note(source, written)
        return size

    def store(self, source: Source, data: bytes, offset: int = 0) -> bool:
        """Add to a log. Return False, and add nothing, if it is now shorter than `offset`."""
        path = source.path(self._logs)
        with self._writing:
            if offset and _size(path) + len(self._unwritten.get(path, b"")) < offset:
                self._unwritten.pop(path, None)  # It would not follow on from what is left.
                return False
            self._unwritten.setdefault(path, bytearray()).extend(data)
        deferred.write(path, partial(self._flush_log, source, path))
        return True

    def _flush_log(self, source: Source, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._note(source, self._flush(path, os.O_CREAT))

    def _note(self, source: Source, size: int) -> None:
        self._append(json.dumps({"log": astuple(source), "end": size}))

    def _append(self, line: str) -> None:
        with self._writing:
            self._unwritten.setdefault(self._path, bytearray()).extend(f"{line}\n".encode())
        # A journal that was deleted is not begun anew, as the supervisor puts the whole one back.
        deferred.write(self._path, partial(self._flush, self._path, 0))

    def _flush(self, path: Path, flags: int) -> int:
        """Write what waits for a file, and return its size. A full disk may take only a part."""
        with self._writing:
            file = os.open(path, os.O_WRONLY | os.O_APPEND | flags, 0o666)
            try:
                while data := self._unwritten.get(path):
                    del data[: os.write(file, data)]
                self._unwritten.pop(path, None)
                return os.fstat(file).st_size
            finally:
                os.close(file)


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def is_log_name(name: str) -> bool:
    """Return whether a source's log can have this path below the folder `logs`."""
    return bool(_LOG_NAME.fullmatch(name))


def stored_logs(logs: Path) -> list[Source]:
    """Return the sources that have a file in the folder `logs`: set-up first, then by attempt."""
    sources = []
    for path in logs.glob("*/*.log"):
        if found := _LOG_NAME.fullmatch(f"{path.parent.name}/{path.name}"):
            attempt, machine, rank = found.groups()
            kind = WORKER if rank else LAUNCHER if attempt else SETUP
            sources.append(
                Source(kind, int(machine), int(rank) if rank else None, int(attempt or 0))
            )
    return sorted(sources, key=_order)


def _order(source: Source) -> tuple[bool, int, int, int]:
    """Sort logs as their unended lines are shown, by a reader from either end."""
    rank = -1 if source.rank is None else source.rank
    return source.kind != SETUP, source.attempt, source.machine, rank


def tail(log: Path | str, count: int = 32768) -> bytes:
    with suppress(FileNotFoundError), open(log, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - count))
        return file.read(count)
    return b""


class Reader:
    """The journal's reading side."""

    def __init__(self, record: RunRecord, wanted: Callable[[Source], bool]) -> None:
        self._path = record.files.journal
        self._logs = record.outputs.logs
        self._wanted = wanted
        self._position = 0
        self._offsets: dict[Source, int] = {}
        self._splitters: dict[Source, LineSplitter] = {}
        self._first: Iterator[Event] = iter(())
        self._next_probe = time.monotonic() + _PROBE_SECONDS
        self._has_warned = False

    def skip_to(
        self, position: int, offsets: Mapping[Source, tuple[int, int]], first: Iterable[Event] = ()
    ) -> None:
        """Go on from a place in the journal, after yielding `first` in place of the past.

        `offsets` has the start and the end of each log's unended line.
        """
        self._position = position
        self._offsets = {source: start for source, (start, _) in offsets.items()}
        self._splitters = {source: LineSplitter() for source in offsets}
        unended = [self._output(source, end) for source, (_, end) in offsets.items()]
        self._first = chain(first, *unended)

    def read(self, is_live: Callable[[], bool] | None = None) -> Iterator[Event]:
        """Yield the events for as long as `is_live()`, and then the unended lines."""
        yield from self._first
        for entry in self._entries(is_live):
            if "progress" in entry:
                yield Progress(entry["progress"])
            elif "log" not in entry:
                yield Message(entry.get("say") or entry["warn"], "warn" in entry)
            elif self._wanted(source := Source(*entry["log"])):
                yield from self._output(source, entry["end"])
        for source in sorted(self._splitters, key=_order):
            yield Output(source, self._splitters[source].finish())

    def _output(self, source: Source, end: int) -> Iterator[Output]:
        path = source.path(self._logs)
        if source not in self._offsets:
            self._offsets[source] = 0
            self._splitters[source] = LineSplitter()
        splitter = self._splitters[source]
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self._offsets[source])
            while data := file.read(min(max(0, end - file.tell()), _MOST_BYTES)):
                self._offsets[source] = file.tell()
                yield Output(source, splitter.feed(data), splitter.progress)

    def _entries(self, is_live: Callable[[], bool] | None) -> Iterator[dict[str, Any]]:
        while True:
            # Asked first, so that nothing written before the end is missed.
            is_final = not is_live or not is_live()
            yield from self._new_entries()
            if is_final:
                return
            if warning := self._disk_warning():
                yield {"warn": warning}
            time.sleep(_POLL_SECONDS)

    def _new_entries(self) -> Iterator[dict[str, Any]]:
        """Open the journal anew each time, as it may have been deleted and put back."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._position)
            while (line := file.readline()).endswith(b"\n"):
                self._position += len(line)
                try:
                    entry = json.loads(line)
                except ValueError:
                    continue
                if entry:
                    yield entry

    def _disk_warning(self) -> str | None:
        """Say once that the journal's own disk is full, which the supervisor cannot."""
        if time.monotonic() < self._next_probe:
            return None
        self._next_probe = time.monotonic() + _PROBE_SECONDS
        had_warned, risk = self._has_warned, home_risk(self._path.parent)
        self._has_warned = bool(risk)
        return f"{risk['text']}\n  {risk['remedy']}" if risk and not had_warned else None
