"""The loss and accuracy that a run recorded: in TensorBoard's files, or else in its output."""

import itertools
import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..common.confinement import is_file_in
from ..runs.record import RunRecord

_MOST_POINTS = 600
_MOST_CURVES = 6  # Of each kind.
_MOST_EVENT_BYTES = 4096  # Larger ones hold pictures or graphs.
_MOST_EVENTS = 400_000
_MOST_LOG_BYTES = 8 << 20
_BLOCK_BYTES = 1 << 20
_ACCURACY = re.compile(r"(?<![a-z])(acc|accuracy)(?![a-z])|top-?_?[15]|losses/(train|test)_[15]$")
_LOSS = re.compile(r"loss|xent")
_PRINTED = re.compile(
    rb"\b((?:[a-z]+[_/])?(?:loss|acc|accuracy|top-?[15]))['\"]?(?: ?[:=] ?| )"
    rb"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)\b"
)
_NUMBER = (
    rb"(?:(?:tensor|array|np\.float\d+)\(\[?)?"
    rb"([-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b))"
)
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_STEP = re.compile(rb"\b(?:step|iter|iteration)['\"]?(?: ?[:=] ?| )(\d+)")

Points = list[tuple[float, float]]


@dataclass
class Chart:
    """Curves, by name, that share their axes."""

    title: str
    axis: str
    curves: dict[str, Points] = field(default_factory=dict)


def charts(record: RunRecord) -> list[Chart]:
    """Return a chart of the loss and one of the accuracy, where the run has such curves."""
    series, axis = _from_events(record.outputs.outputs), "step, from TensorBoard's files"
    if not series:
        series, axis = _from_log(record)
    loss, accuracy = Chart("Loss", axis), Chart("Accuracy", axis)
    for name, points in sorted(series.items()):
        chart = accuracy if _ACCURACY.search(name.lower()) else loss
        finite = [point for point in points if abs(point[1]) < 1e100]
        if finite and len(chart.curves) < _MOST_CURVES:
            stride = math.ceil(len(finite) / _MOST_POINTS)
            chart.curves[name] = [*finite[:-1:stride], finite[-1]]
    return [chart for chart in (loss, accuracy) if chart.curves]


def last_value(record: RunRecord, name: str) -> float | None:
    """Return the last value of this name in TensorBoard's files, or else in rank 0's output."""
    if series := _from_events(record.outputs.outputs, name):
        return series[name][-1][1]
    word = name.encode(errors="replace").lower()
    wanted = re.escape(word)
    printed = re.compile(rb"(?<![\w/.-])" + wanted + rb"['\"]?\s*[:= ]\s*['\"]?" + _NUMBER)
    for attempt in reversed(range(max(1, record.attempts))):
        for line in _lines_backwards(_first_log(record, attempt)):
            if word in line and (found := printed.findall(_COLOUR.sub(b"", line))):
                return float(found[-1])
    return None


def _is_charted(tag: str) -> bool:
    return bool(_LOSS.search(tag.lower()) or _ACCURACY.search(tag.lower()))


def _first_log(record: RunRecord, attempt: int) -> Path:
    return record.outputs.logs / f"attempt-{attempt}" / "machine-0-rank-0.log"


def _from_events(folder: Path, only: str = "") -> dict[str, Points]:
    """Return the curves that are charted, or else that of `only` this tag."""
    series: dict[str, Points] = {}
    # Path.rglob raises if a live run removes a folder meanwhile.
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = (p for p in paths if "tfevents" in p.name and is_file_in(str(folder), str(p)))
    # A file's name starts with the time at which it was begun.
    for path in sorted(found, key=lambda path: path.name):
        with suppress(OSError, ValueError, IndexError, TypeError, struct.error):  # It may be torn.
            for tag, step, value in _scalars(path, only.encode(errors="replace")):
                if (tag == only) if only else _is_charted(tag):
                    _add(series.setdefault(tag, []), step, value)
    return series


def _add(points: Points, step: float, value: float) -> None:
    """An attempt that goes back to a checkpoint takes the place of the work that was lost."""
    while points and points[-1][0] >= step:
        points.pop()
    points.append((step, value))


def _scalars(path: Path, word: bytes) -> Iterator[tuple[str, int, float]]:
    """Yield the scalars of all events that hold `word`. With no word, only of the first events.

    Each record is a length, a checksum, an Event in protobuf's encoding, and a checksum.
    """
    with path.open("rb") as file:
        for _ in itertools.count() if word else range(_MOST_EVENTS):
            size = struct.unpack("<Q4x", file.read(12))[0]
            if size > _MOST_EVENT_BYTES:
                file.seek(min(size, 1 << 40) + 4, 1)
                continue
            data = file.read(size + 4)[:size]
            if word not in data:
                continue
            event = dict(_fields(data))
            for _, encoded in _fields(event.get(5, b"")):
                value = dict(_fields(encoded))
                tensor = dict(_fields(value.get(8, b"")))
                number = value.get(2) or (tensor.get(1) == b"\x01" and tensor.get(5, tensor.get(4)))
                if number and len(number) == 4:
                    step = _varint(event.get(2, b"\0"), 0)[0]
                    yield value.get(1, b"").decode(), step, struct.unpack("<f", number)[0]


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        key, start = _varint(data, at)
        if key & 7 == 0:
            at = _varint(data, start)[1]
        elif key & 7 == 2:
            size, start = _varint(data, start)
            at = start + size
        else:
            at = start + (8 if key & 7 == 1 else 4)
        yield key >> 3, data[start:at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError("not a number")


def _from_log(record: RunRecord) -> tuple[dict[str, Points], str]:
    """Read such lines as "step 10 loss 0.5". Steps that start again each epoch are of no use."""
    rows: list[tuple[int, int | None, str, float]] = []
    for attempt in range(max(1, record.attempts)):
        for line in _lines(_first_log(record, attempt)):
            for name, value in _PRINTED.findall(line):
                step = _STEP.search(line)
                at = int(step[1][:15]) if step else None
                rows.append((attempt, at, name.decode(), float(value)))
    steps = [(attempt, step) for attempt, step, _, _ in rows if step is not None]
    has_steps = len(steps) == len(rows) and steps == sorted(steps)
    series: dict[str, Points] = {}
    for _, at, name, value in rows:
        points = series.setdefault(name, [])
        _add(points, (at or 0) if has_steps else len(points) + 1, value)
    axis = "step" if has_steps else "reading"
    curves = {name: points for name, points in series.items() if len(points) > 1}
    return curves, f"{axis}, from rank 0's output"


def _lines_backwards(log: Path) -> Iterator[bytes]:
    """Yield every line of a log in lower case, the last first."""
    with suppress(OSError), log.open("rb") as file:
        end, cut = log.stat().st_size, b""
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            cut, *lines = (file.read(end - start).lower() + cut[:_BLOCK_BYTES]).splitlines() or [
                b""
            ]
            yield from reversed(lines)
            end = start
        yield cut


def _lines(log: Path) -> Iterator[bytes]:
    """Of a long log, stretches from all along it."""
    with suppress(OSError), log.open("rb") as file:
        size, stretch = log.stat().st_size, _MOST_LOG_BYTES // 256
        if size <= _MOST_LOG_BYTES:
            yield from file.read().lower().splitlines()
            return
        for part in range(256):
            file.seek((size - stretch) * part // 255)
            yield from file.read(stretch).lower().splitlines()[1:-1]
