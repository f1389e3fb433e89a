"""The commit file, by which each machine tells its agent that a checkpoint is whole.

One worker on each machine replaces it atomically, once all have saved. It is JSON:

    version        1
    id             the same on all machines
    sequence       grows, across attempts too
    files          this machine's, relative to the directory
    save_seconds   how long the save took
"""

from __future__ import annotations

import json
import os
import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ._errors import InputError
from ._files import replace_text
from ._placement import find_placement
from ._world import World

COMMIT_FILE = ".gpulaunch-commit"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Commit:
    """A save that the script has declared whole."""

    id: str
    sequence: int


def last_commit(world: World, directory: Path) -> Commit | None:
    """The commit in the leader's folder, on all workers."""
    return world.leader_does(lambda: _read(directory / COMMIT_FILE))


def next_commit(world: World, last: Commit | None) -> Commit:
    def make() -> Commit:
        # By the clock, so that it also passes commits which were lost with their machines.
        sequence = max(last.sequence + 1 if last else 0, time.time_ns() // 1_000_000)
        return Commit(f"{sequence}-{uuid.uuid4().hex[:8]}", sequence)

    return world.leader_does(make)


def speaks_for_machine() -> bool:
    return find_placement(os.environ).local_rank == 0


def write_commit(directory: Path, commit: Commit, files: Iterable[Path], seconds: float) -> None:
    """For one worker on each machine, once all workers have finished saving."""
    record = {
        "version": FORMAT_VERSION,
        "id": commit.id,
        "sequence": commit.sequence,
        "files": sorted(path.relative_to(directory).as_posix() for path in files),
        "save_seconds": seconds,
    }
    directory.mkdir(parents=True, exist_ok=True)
    # Outside gpulaunch, machines may share the folder.
    replace_text(directory / COMMIT_FILE, json.dumps(record), writer=uuid.uuid4().hex)


def _read(path: Path) -> Commit | None:
    try:
        record = json.loads(path.read_text())
        if record["version"] != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {record['version']}, "
                f"and this gpulaunch reads version {FORMAT_VERSION}"
            )
        if not re.fullmatch(r"[\w.-]+", record["id"]):
            raise ValueError
        return Commit(record["id"], int(record["sequence"]))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, so the last checkpoint is unknown") from None
