"""What each rank returned or raised, read from the files that the workers left."""

import json
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.confinement import is_file_in
from ..common.masking import SHORTEST_SECRET
from ..errors import CommandError, GpulaunchError, UsageError
from .payload import PYTHON


@dataclass(frozen=True)
class _Outcome:
    path: Path
    attempt: int
    rank: int
    size: int
    traceback: str = ""
    python: str = ""  # The worker's version, if it is not ours.
    executable: str = ""

    def load(self) -> Any:
        with self.path.open("rb") as file:
            file.readline()
            return pickle.load(file)


def results(folder: Path) -> list[Any]:
    """Return what each rank of the last attempt returned, in rank order."""
    found = {outcome.rank: outcome for outcome in _last_attempt(folder) if not outcome.traceback}
    size = max((outcome.size for outcome in found.values()), default=1)
    if missing := [rank for rank in range(size) if rank not in found]:
        raise CommandError(f"rank {missing[0]} exited before its function returned")
    try:
        return [found[rank].load() for rank in range(size)]
    except Exception as error:
        raise GpulaunchError(
            f"the function's result cannot be unpickled here: {error!r}",
            f"It is kept in {folder}: each file is a line of JSON, and then the pickle.",
        ) from error


def cause(folder: Path, rank: int | None, secrets: Sequence[str] = ()) -> Exception | None:
    """Return why the call failed, if the rank that failed first could say. `secrets` are names."""
    found = _last_attempt(folder)
    if other := next((outcome for outcome in found if outcome.python), None):
        return UsageError(
            f"the function comes from Python {PYTHON}, and rank {other.rank} has Python "
            f"{other.python} ({other.executable})",
            "A function can be sent only to the same minor version.",
            f"Give the machines Python {PYTHON} with conda_env or venv, "
            f"or call from Python {other.python}.",
        )
    raised = [outcome for outcome in found if outcome.traceback]
    first = next((outcome for outcome in raised if rank in (None, outcome.rank)), None)
    error = _exception(first, secrets) if first else None
    for outcome in raised:
        outcome.path.unlink()  # Unlike the log, it has no secrets masked.
    return error


def _exception(outcome: _Outcome, secrets: Sequence[str]) -> Exception:
    text = outcome.traceback.rstrip()
    for value in (os.environ.get(name, "") for name in secrets):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, "***")
    try:
        error = outcome.load()
    except Exception:
        error = None
    # SystemExit and its like would end the caller, and not just the call.
    if not isinstance(error, Exception):
        return CommandError(f"the function raised on rank {outcome.rank}", text)
    error.add_note(f"\nRaised on rank {outcome.rank}:\n{text}")
    return error


def _last_attempt(folder: Path) -> list[_Outcome]:
    found = []
    for path in sorted(folder.rglob("attempt-*-rank-*.outcome")):
        if is_file_in(str(folder), str(path)):
            with path.open("rb") as file:
                found.append(_Outcome(path, **json.loads(file.readline())))
    last = max((outcome.attempt for outcome in found), default=0)
    return [outcome for outcome in found if outcome.attempt == last]
