"""A trial's result and score, from its output folder."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import records
from ..common.confinement import is_file_in
from ..errors import UnreadableRecord
from ..report import curves
from ..runs.record import OutputFolder, RunRecord

_MOST_RESULT_BYTES = 16 << 20


def result(folder: Path) -> Any:
    """Return the script's `result.json`, or None. A number that JSON cannot hold becomes None."""
    outputs = OutputFolder(folder).outputs
    path = outputs / "result.json"
    with suppress(OSError, ValueError, RecursionError):
        if is_file_in(str(outputs), str(path)) and path.stat().st_size <= _MOST_RESULT_BYTES:
            return json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
    return None


def score(folder: Path, goal: str) -> float | None:
    """Return the field of `result.json`, else its last value in TensorBoard's files or the log."""
    if not goal:
        return None
    value = result(folder)
    with suppress(KeyError, TypeError):
        for key in [goal] if goal in value else goal.split("."):
            value = value[key]
        return _finite(value)
    record = run_in(folder)
    return _finite(curves.last_value(record, goal)) if record else None


def run_in(folder: Path) -> RunRecord | None:
    """Return the record in a run's output folder, which may have been written elsewhere."""
    with suppress(OSError, UnreadableRecord):
        record = records.read_record(OutputFolder(folder).record, RunRecord)
        return replace(record, output=str(folder))
    return None


def _finite(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return None
