"""A run's last lines, found from the ends of its journal and logs, however long those are.

A log gives its own last lines. The journal is needed only for the order among logs: a line arrived
with the first entry that reaches past its end. Entries that cannot matter, such as a day of one
progress bar's redraws, are passed over by searching blocks of bytes, and are never parsed.
"""

import heapq
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from ..lines import LONGEST_LINE, LineSplitter
from .journal import Event, Message, Output, Reader, Source, stored_logs
from .record import RunRecord

# `attach` replays a run up to these sizes. Of a longer one it shows the last lines.
_SHORT_JOURNAL_BYTES = 256 << 10
_SHORT_LOGS_BYTES = 16 << 20
_ATTACH_LINES = 200

_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 12, 1 << 19
_END = b'], "end": '  # In a log's entry this follows the source, and the log's size follows it.


class _Line(NamedTuple):
    """A line of a log. Lines sort in the order of their arrival."""

    position: int  # Of the journal entry that brought it.
    offset: int  # Of its end, in its log.
    text: str
    source: Source


def log_lines(
    record: RunRecord,
    wanted: Callable[[Source], bool],
    is_live: Callable[[], bool] | None,
    pattern: re.Pattern[str] | None = None,
    tail: int | None = None,
) -> Iterator[Output]:
    """Yield the logs' lines that match, or the last `tail`, and new ones while `is_live()`."""
    reader = Reader(record, wanted)
    if tail is None:
        yield from _matching(reader.read(is_live), pattern)
        return
    end = _End(record, wanted, pattern)
    last = [(line.source, line.text) for line in end.last_lines(tail)]
    if not is_live:
        last += end.unended_lines()
    yield from (Output(source, [text]) for source, text in last[max(0, len(last) - tail) :])
    if is_live:
        reader.skip_to(end.position, end.offsets())
        yield from _matching(reader.read(is_live), pattern)


def recent_reader(record: RunRecord, wanted: Callable[[Source], bool]) -> Reader:
    """Return a reader that leaves out most of a long run's past, and says so.

    It gives every distinct warning, the last messages and the last lines, and then what is new.
    """
    reader, end = Reader(record, wanted), _End(record, wanted, None)
    if end.position <= _SHORT_JOURNAL_BYTES and end.log_bytes <= _SHORT_LOGS_BYTES:
        return reader
    past: list[tuple[int, Event]] = [*_messages(record.files.journal, end.position)]
    past += [
        (each.position, Output(each.source, [each.text])) for each in end.last_lines(_ATTACH_LINES)
    ]
    past.sort(key=lambda item: item[0])
    notice = Message(
        f"Earlier output is left out: these are the run's warnings and its last {_ATTACH_LINES} "
        f"lines. For all of its output: gpulaunch logs {record.name}"
    )
    reader.skip_to(end.position, end.offsets(), [notice, *(event for _, event in past)])
    return reader


class _Log:
    """One log, whose lines are taken from the last to the first."""

    def __init__(self, source: Source, path: Path, pattern: re.Pattern[str] | None) -> None:
        self.source = source
        self.key = json.dumps(astuple(source)).encode()[1:-1]  # As the journal spells it.
        self.size = path.stat().st_size
        self.position = -1  # Of the earliest of its journal entries that has been met.
        self._pattern = pattern
        self._lines = _lines_backwards(path, self.size)
        self.unended = next(self._lines, (0, b""))[1]
        self._next: tuple[int, str] | None = None

    def has_line_from(self, offset: int) -> bool:
        """Return whether a line that has not been taken ends at or after `offset`."""
        while not self._next and (line := next(self._lines, None)):
            if (text := self.text_of(line[1])) is not None:
                self._next = line[0], text
        return bool(self._next and self._next[0] >= offset)

    def take(self, offset: int, most: int) -> Iterator[_Line]:
        """Yield the lines that end at or after `offset`. They came with the entry at `position`."""
        for _ in range(most):
            if not (self.has_line_from(offset) and self._next):
                return
            yield _Line(self.position, *self._next, self.source)
            self._next = None

    def text_of(self, line: bytes) -> str | None:
        """Return a line as it is shown, or None if it does not match."""
        [text] = LineSplitter().feed(line + b"\n")
        return text if not self._pattern or self._pattern.search(text) else None


class _End:
    """The end of a run's journal and logs, at one moment."""

    def __init__(
        self, record: RunRecord, wanted: Callable[[Source], bool], pattern: re.Pattern[str] | None
    ) -> None:
        self._journal = record.files.journal
        # Taken before the logs' sizes, so that a reader which goes on from both misses nothing.
        self.position = next(_blocks(self._journal), (0, b""))[0]
        self._logs: dict[bytes, _Log] = {}
        for source in filter(wanted, stored_logs(record.outputs.logs)):
            with suppress(FileNotFoundError):
                log = _Log(source, source.path(record.outputs.logs), pattern)
                self._logs[log.key] = log
        self.log_bytes = sum(log.size for log in self._logs.values())

    def offsets(self) -> dict[Source, tuple[int, int]]:
        """Return the start and the end of each log's unended line, from its last redraw on."""
        return {log.source: (log.size - len(log.unended), log.size) for log in self._logs.values()}

    def unended_lines(self) -> list[tuple[Source, str]]:
        texts = (
            (log.source, log.text_of(log.unended)) for log in self._logs.values() if log.unended
        )
        return [(source, text) for source, text in texts if text is not None]

    def last_lines(self, count: int) -> list[_Line]:
        """Return the last whole lines, in the order of their arrival. It can be called once."""
        newest: list[_Line] = []  # A heap.
        logs = dict(self._logs) if count else {}  # Those that may yet add a line.
        search = _EntrySearch()

        def keep(lines: Iterable[_Line]) -> None:
            for line in lines:
                (heapq.heappush if len(newest) < count else heapq.heappushpop)(newest, line)

        for start, block in _blocks(self._journal):
            if not logs:
                break
            for position, log, size in search.entries(block, logs):
                if log.position >= 0:
                    keep(log.take(size, count))
                log.position = start + position
            if len(newest) == count:
                logs = {k: log for k, log in logs.items() if log.position >= newest[0].position}
        for log in logs.values():
            if log.position >= 0:
                keep(log.take(0, count))
        return sorted(newest)


class _EntrySearch:
    """Finds the entries that matter in one block of the journal after another."""

    def __init__(self) -> None:
        self._met: set[bytes] = set()  # The keys of all sources so far.
        self._busy: set[bytes] = set()  # Those of the last block.

    def entries(self, block: bytes, logs: dict[bytes, _Log]) -> list[tuple[int, _Log, int]]:
        """Return the position, log and size of these logs' entries, the last first.

        Of a log that ended no line in this block, the first entry stands for all.
        """
        found: list[re.Match[bytes]] = []
        sought = set(logs)
        for key in self._busy & sought:
            at = block.find(b"[" + key + _END)
            first = _entry_pattern(b"").match(block, at) if at >= 0 else None
            if first and not logs[key].has_line_from(int(first[2])):
                found.append(first)
                sought.remove(key)
        if sought:
            others = self._met - sought
            # Each entry is compared with each key, so the shorter list is the quicker.
            form, keys = (b"(?=%s)", sought) if len(sought) <= len(others) else (b"(?!%s)", others)
            choice = b"|".join(re.escape(key + b"]") for key in sorted(keys))
            found += _entry_pattern(form % choice if keys else b"").finditer(block)
        self._busy = {entry[1] for entry in found}
        self._met |= self._busy
        entries = [(e.start(), logs[e[1]], int(e[2])) for e in found if e[1] in logs]
        return sorted(entries, key=lambda entry: -entry[0])


def _entry_pattern(condition: bytes) -> re.Pattern[bytes]:
    """Match a log's entry from its `[` on. A message cannot match, since its quotes are escaped."""
    return re.compile(rb'\[%s("[^\]\n]*)%s([0-9]+)\}\n' % (condition, re.escape(_END)))


def _messages(journal: Path, end: int) -> Iterator[tuple[int, Message]]:
    """Yield the last messages before `end`, and the last time that each warning was given."""
    warned = set()
    for start, block in _blocks(journal, end):
        is_recent = start + len(block) > end - _SHORT_JOURNAL_BYTES
        pattern = rb'\{"(?:warn|say)": .*' if is_recent else rb'\{"warn": .*'
        if not (is_recent or b'{"warn"' in block):
            continue
        for found in reversed(list(re.finditer(pattern, block))):
            with suppress(ValueError):  # A killed supervisor left it half written.
                entry = json.loads(found[0])
                if "say" in entry:
                    yield start + found.start(), Message(entry["say"])
                elif entry["warn"] not in warned:
                    warned.add(entry["warn"])
                    yield start + found.start(), Message(entry["warn"], is_warning=True)


def _blocks(journal: Path, end: int | None = None) -> Iterator[tuple[int, bytes]]:
    """Yield the journal in blocks of whole entries, each with its position, the last first.

    The very first is what follows the last whole entry: nothing, or one that is being written.
    """
    rest: bytes | None = None
    for start, block in _read_backwards(journal, journal.stat().st_size if end is None else end):
        if rest is None:
            if start and b"\n" not in block:
                continue
            block, rest = block[: block.rfind(b"\n") + 1], b""
            yield start + len(block), b""
        block += rest
        cut = (block.find(b"\n") + 1 or len(block)) if start else 0
        rest = block[:cut]
        yield start + cut, block[cut:]


def _lines_backwards(log: Path, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield where each line ends, and its bytes from its last redraw on, the last line first.

    The very first is what follows the last line end, which may be nothing.
    """
    end, line, is_given = size, b"", False
    for start, block in _read_backwards(log, size):
        stop = len(block)
        while stop >= 0:
            newline = block.rfind(b"\n", 0, stop)
            if not is_given:
                line = block[newline + 1 : stop] + line
                redraw = line.rstrip(b"\r").rfind(b"\r")
                if is_given := redraw >= 0 or newline >= 0:
                    yield end, line[max(0, redraw) :]
                elif len(line) > LONGEST_LINE and start:  # It comes in parts.
                    yield end, line
                    end, line = start, b""
            if newline >= 0:
                end, line, is_given = start + newline, b"", False
            stop = newline
    if not is_given:
        yield end, line


def _read_backwards(path: Path, end: int) -> Iterator[tuple[int, bytes]]:
    """Yield ever larger blocks with their positions. No file stays open: there may be thousands."""
    size = _FIRST_BLOCK
    while end:
        start = max(0, end - size)
        try:
            with path.open("rb", buffering=0) as file:
                block = os.pread(file.fileno(), end - start, start)
        except FileNotFoundError:
            return
        yield start, block
        end, size = start, min(2 * size, _LARGEST_BLOCK)


def _matching(events: Iterable[Event], pattern: re.Pattern[str] | None) -> Iterator[Output]:
    outputs = (event for event in events if isinstance(event, Output))
    if not pattern:
        return outputs
    return (Output(o.source, list(filter(pattern.search, o.lines))) for o in outputs)
