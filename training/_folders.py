"""Checkpoints as folders, each of which counts only once every worker has finished with it."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ._commits import Commit, last_commit, next_commit, speaks_for_machine, write_commit
from ._errors import InputError, TrainingError
from ._world import World, current_world

_PREFIX = "checkpoint"


def saving(directory: str | os.PathLike[str] | None = None) -> AbstractContextManager[Path]:
    """Yield a new folder, and commit it when all workers have left the block without an error.

    The folder has the same name on every machine. The last two that were committed are kept.
    """
    return saving_as(_PREFIX, directory)


@contextmanager
def saving_as(
    prefix: str, directory: str | os.PathLike[str] | None, shares_errors: bool = False
) -> Iterator[Path]:
    """As `saving`, in folders whose names start with `prefix`.

    With `shares_errors`, one worker's OSError outside the block is a TrainingError on all.
    """
    together = _sharing_errors if shares_errors else _then_waiting
    world, root, started = current_world(), _root(directory), time.monotonic()
    last = last_commit(world, root)
    commit = next_commit(world, last)
    folder = _folder(root, commit, prefix)
    with together(world):
        folder.mkdir(parents=True, exist_ok=True)
    yield folder
    world.wait_for_all()
    with together(world):
        files = _flushed_files(folder) if speaks_for_machine() else []
    with together(world):
        if speaks_for_machine():
            write_commit(root, commit, files, time.monotonic() - started)
    if speaks_for_machine():
        delete_all_but(root, prefix, {_folder(root, c, prefix) for c in (last, commit) if c})
    world.wait_for_all()  # A worker that exits may take the others with it.


@contextmanager
def _then_waiting(world: World) -> Iterator[None]:
    yield
    world.wait_for_all()


@contextmanager
def _sharing_errors(world: World) -> Iterator[None]:
    own = ""
    try:
        yield
    except OSError as error:
        own = f"rank {world.rank}: {error!r}"
    if problem := next(filter(None, world.collect(own)), ""):
        raise TrainingError(problem)


def last_saved(directory: str | os.PathLike[str] | None = None) -> Path | None:
    """The folder of the last committed checkpoint, if any. All workers call it together."""
    world, root = current_world(), _root(directory)
    commit = last_commit(world, root)
    if commit is None:
        return None
    folder = _folder(root, commit)
    if not world.leader_does(folder.is_dir):
        raise InputError(
            f"the last checkpoint, {folder}, is missing\n"
            "  Put it back, or start afresh in an empty checkpoint folder."
        )
    return folder


def _root(directory: str | os.PathLike[str] | None) -> Path:
    return Path(directory or os.environ.get("GPULAUNCH_CHECKPOINT_DIR") or "checkpoints")


def _folder(root: Path, commit: Commit, prefix: str = _PREFIX) -> Path:
    return root / f"{prefix}-{commit.id}"


def _flushed_files(folder: Path) -> list[Path]:
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return files


def delete_all_but(root: Path, prefix: str, kept: set[Path]) -> None:
    for path in root.iterdir():
        if re.fullmatch(rf"{prefix}-\d+-[0-9a-f]{{8}}", path.name) and path not in kept:
            shutil.rmtree(path, ignore_errors=True)
