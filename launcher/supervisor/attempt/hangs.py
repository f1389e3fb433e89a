"""Beside a running attempt: notices when it is stuck, and notes how busy the GPUs are."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from ... import records
from ...cluster.connection import Connection
from ...common.threads import in_background
from ...diagnosis import cause as causes
from ...diagnosis import stacks
from ...diagnosis.cause import Cause
from ...diagnosis.health_check import gpu_use
from ...diagnosis.stacks import NOT_STARTED, UNREACHABLE, Stack
from ...errors import GpulaunchError
from ...formatting import duration_text
from ...parallel import on_all
from ...runs.journal import Source
from ...timeouts import hang_warning_seconds
from ..context import RunContext

_START_SECONDS = 120  # For the launcher's own start and for imports, however short the limit.
_TICK_SECONDS = 0.25
_GPU_SECONDS = 5


class HangMonitor:
    """Watches for a hang while it is entered. It warns, or with --hang-timeout sets `hang`."""

    def __init__(self, ctx: RunContext, conns: Sequence[Connection]) -> None:
        self.hang: Cause | None = None  # Set when the attempt is to be stopped for it.
        self._ctx = ctx
        self._conns = conns
        self._limit = ctx.spec.hang_timeout or hang_warning_seconds()
        self._progressed = self._sampled = ctx.clock.now()
        self._sample: tuple[list[Stack], list[float]] | None = None
        self._warned: float | None = None
        self._detectors: dict[Source, ProgressDetector] = defaultdict(ProgressDetector)
        self._over = threading.Event()

    def note_progress(self) -> None:
        self._progressed = self._ctx.clock.now()

    def note_output(self, source: Source, data: bytes) -> None:
        if self._detectors[source].is_news(data):
            self.note_progress()

    def __enter__(self) -> None:
        self.note_progress()
        in_background(self._repeat, self._look, _TICK_SECONDS)
        if any(conn.facts.gpus for conn in self._conns):
            in_background(self._repeat, self._note_gpus, _GPU_SECONDS)

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def _repeat(self, action: Callable[[], None], seconds: float) -> None:
        while not self._over.wait(seconds):
            with suppress(GpulaunchError, OSError):
                action()

    def _look(self) -> None:
        """Sample a quiet run twice before it is judged, since a script may work in silence."""
        now = self._ctx.clock.now()
        if self._warned and self._warned < self._progressed:
            self._warned = None
            causes.drop(self._ctx.record, self._ctx.record.attempts - 1)
            self._ctx.journal.say("The run is making progress again.")
        if now < max(self._progressed, self._sampled) + self._limit / 2:
            return
        before = self._sample if self._sampled >= self._progressed else None
        self._sampled = now
        self._sample = None
        found = stacks.take(self._ctx.record, self._conns)
        if any(stack.state == UNREACHABLE for stack in found):
            self.note_progress()  # What cannot be seen is not counted.
            return
        self._sample = found, on_all(self._conns, self._newest_change)
        if before and (before[1] != self._sample[1] or stacks.have_moved(before[0], found)):
            self._progressed = max(self._progressed, now)
        elif before:
            self._judge(found, now - self._progressed)

    def _judge(self, found: list[Stack], quiet: float) -> None:
        is_starting = any(stack.state == NOT_STARTED or stack.is_importing for stack in found)
        limit = max(self._limit, _START_SECONDS) if is_starting else self._limit
        if quiet < limit or self._over.is_set() or self._warned is not None:
            return
        opening = f"the workers have made no progress for {duration_text(self._limit)}"
        cause = stacks.hang(found, opening)
        self._ctx.record.note_hang(cause.for_job(self._ctx.record.name).text())
        if self._ctx.spec.hang_timeout:
            self.hang = replace(cause, notes=[*cause.notes, "--hang-timeout stopped the workers."])
            return
        self._warned = self._ctx.clock.now()
        advice = "The run goes on. With --hang-timeout it would be stopped."
        self._ctx.journal.warn(f"{causes.keep(self._ctx.record, cause).text()}\n  {advice}")

    def _newest_change(self, conn: Connection) -> float:
        paths = self._ctx.paths(conn)
        return conn.channel.agent.newest_change([paths.checkpoints, paths.outputs])

    def _note_gpus(self) -> None:
        use = on_all(self._conns, gpu_use)
        known = {str(conn.index): row for conn, row in zip(self._conns, use, strict=True) if row}
        records.write_record(self._ctx.record.files.gpus, {"machines": known})


_REMEMBERED = 1000
_LONGEST_LINE = 4096
_TIME = re.compile(
    rb"\b[IWEF]\d{4}\b|\d{4}[-/]\d\d[-/]\d\dT?|\d+:\d\d(:\d\d)?([.,]\d+)?|\b1\d{9}(\.\d+)?\b"
)
# A bare "error" is no complaint, since it is also what training measures.
_COMPLAINT = re.compile(
    rb"(?i:warn|retry|timed? ?out|waiting)|\wError|ERROR|\[[WE][\d ]|^[WE]\d{4}"
)
_ADVANCE = re.compile(rb"(?i:step|epoch|iter(?:ation)?|episode|batch|loss)\W{0,3}\d[\d.]*")


class ProgressDetector:
    """Tells whether the new output of one log shows progress.

    A line is news unless a recent one differs from it only in its time stamp. A complaint is no
    news either if only its numbers differ, as with a count of retries, unless they are those of a
    step or a loss. A line that grows, as a row of dots does, is news.
    """

    def __init__(self) -> None:
        self._seen: dict[bytes, None] = {}
        self._rest = b""

    def is_news(self, data: bytes) -> bool:
        if len(data) > 2 * _LONGEST_LINE:  # The end of a flood says enough.
            self._rest = b""
            data = re.split(rb"[\r\n]", data[-2 * _LONGEST_LINE :], maxsplit=1)[-1]
        *lines, rest = re.split(rb"[\r\n]", self._rest + data)
        is_news = bool(data and self._rest and not lines and not _COMPLAINT.search(rest))
        self._rest = rest[-_LONGEST_LINE:]
        for line in lines[-_REMEMBERED:]:
            gist = _TIME.sub(b"", line[:_LONGEST_LINE])
            if _COMPLAINT.search(line):
                gist = b" ".join([re.sub(rb"\d+", b"", gist), *_ADVANCE.findall(gist)])
            is_news |= gist not in self._seen
            self._seen.pop(gist, None)
            self._seen[gist] = None
            if len(self._seen) > _REMEMBERED:
                del self._seen[next(iter(self._seen))]
        return is_news
