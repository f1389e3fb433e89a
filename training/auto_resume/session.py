"""One call of a framework's `train` or `fit`: finding its checkpoint, saving, and stopping.

A committed folder, `_auto-resume-ID`, has a folder `training-N` for the script's Nth such call:

    settings.json   the format's version, and what must be the same to go on from here
    rank-R.pt       what the framework does not save of rank R, such as its random state
    best/           copies of the script's best checkpoints, which it may load when it ends
    anything else   the framework's own checkpoint
"""

from __future__ import annotations

import atexit
import gc
import io
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from .._commits import Commit, last_commit, speaks_for_machine
from .._errors import InputError, TrainingError
from .._folders import delete_all_but, saving_as
from .._world import current_world
from .eligibility import clear_risk, say, warn_of_risk
from .schedule import Schedule

FORMAT_VERSION = 1
# Not "checkpoint": Trainer's save_total_limit deletes all folders of its own that are named so.
# Its push_to_hub uploads all other folders in its output_dir, but for those that start with "_".
_PREFIX = "_auto-resume"
_EARLIER_PREFIX = "auto-resume"  # Such saves are still resumed.

Writer = Callable[[Path], "dict[str, Any]"]
"""Writes the framework's checkpoint in a folder, and returns this rank's further state."""


class Session:
    """All workers make one, and call its methods, together."""

    def __init__(self, framework: str) -> None:
        self._world = world = current_world()
        self._root = Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"])
        self._name = f"training-{_count_training(world.rank)}"
        Path(os.environ["GPULAUNCH_LOG_DIR"], "auto-resume.on").touch()  # For the run daemon.
        self._settings: dict[str, Any] = {}
        self._schedule = Schedule(world)
        commit = last_commit(world, self._root)
        self._last = _find_save(self._root, commit) if commit else None
        self.folder: Path | None = None  # To resume from.
        self._saved_settings: dict[str, Any] = {}
        if self._last and world.leader_does((self._last / self._name).is_dir):
            self.folder = self._last / self._name
            self._saved_settings = json.loads((self.folder / "settings.json").read_text())
        self.require({"version": FORMAT_VERSION, "framework": framework, "world size": world.size})

    def require(self, settings: dict[str, Any]) -> None:
        """Note settings on which the data position depends. Raise if the checkpoint's differ."""
        self._settings.update(settings)
        for name, value in settings.items():
            if (saved := self._saved_settings.get(name, value)) != value:
                raise InputError(
                    f"auto-resume cannot go on: the checkpoint's {name} is {saved}, "
                    f"and this run's is {value}"
                )

    def announce(self, step: int) -> None:
        clear_risk()
        if self.folder:
            say(f"auto-resume goes on from step {step}")
        else:
            say("auto-resume is on: it saves on a notice and on a timer (see --no-auto-resume)")

    def load_rank_state(self) -> dict[str, Any]:
        """Return what this rank's `Writer` returned, or {} if there is no checkpoint."""
        if not self.folder:
            return {}
        path = self.folder / f"rank-{self._world.rank}.pt"
        return dict(torch.load(path, map_location="cpu", weights_only=False))

    def before_step(
        self, step: int, write: Writer, flush: Callable[[], None] | None = None
    ) -> None:
        """Save if it is time, and exit if a machine is asked to. `flush` runs before the exit."""
        agreed = self._schedule.ask()
        is_saved = agreed.save and self._save(write)
        if agreed.stop:
            say(f"auto-resume {'saved and ' if is_saved else ''}stopped at step {step}")
            if flush:
                flush()
            _exit_at_once(_note_stop() if is_saved else 1)

    def finish(self) -> None:
        """Delete all saves but the last, since the training has ended and they are downloaded."""
        if self._last:
            self._delete_all_but(self._last)

    def note_own_save(self, folder: str) -> None:
        """A save of the script's in the checkpoint folder is replicated only with our next one."""
        if Path(folder).resolve().is_relative_to(self._root.resolve()):
            self._schedule.hurry()

    def put_back_best(self, key: str, path: str) -> None:
        """Put a checkpoint that `keep_best` kept at `path`, unless it is there."""
        if self.folder and speaks_for_machine():
            _add_missing(self.folder / "best" / key, Path(path), shutil.copy2)
        self._world.wait_for_all()

    def _save(self, write: Writer) -> bool:
        """Return whether the save was committed. Training can go on after one that was not."""
        began = time.monotonic()
        try:
            with saving_as(_PREFIX, self._root, shares_errors=True) as folder:
                if problem := next(
                    filter(None, self._world.collect(self._fill(folder, write))), ""
                ):
                    raise TrainingError(problem)
        except TrainingError as error:
            self._drop_failed_save()
            warn_of_risk(
                f"auto-resume could not save, so a lost machine costs more work: {error}",
                "It tries again when the next save is due.",
            )
            return False
        finally:
            self._schedule.note_save(time.monotonic() - began)
        self._last = folder
        clear_risk()
        return True

    def _drop_failed_save(self) -> None:
        """Free its room. If only some machines could commit it, the leader's commit counts."""
        with suppress(TrainingError):  # The commit file cannot be read, so all is kept.
            earlier, commit = self._last, last_commit(self._world, self._root)
            self._last = _find_save(self._root, commit) if commit else None
            self._delete_all_but(earlier, self._last)

    def _delete_all_but(self, *kept: Path | None) -> None:
        if speaks_for_machine():
            with suppress(OSError):
                for prefix in (_PREFIX, _EARLIER_PREFIX):
                    delete_all_but(self._root, prefix, set(filter(None, kept)))

    def _fill(self, folder: Path, write: Writer) -> str:
        """Write this rank's part of a save. Return what went wrong, or ""."""
        own = folder / self._name
        try:
            own.mkdir(exist_ok=True)
            torch.save(write(own), own / f"rank-{self._world.rank}.pt")
            if self._world.is_leader:
                (own / "settings.json").write_text(json.dumps(self._settings))
            if self._last and speaks_for_machine():
                for other in self._last.glob("training-*"):
                    if other.name != self._name:
                        _add_missing(other, folder / other.name, _link)
        except Exception as error:
            return f"rank {self._world.rank}: {error!r}"
        return ""


def folder_obstacle() -> str:
    """Return why saves cannot go to the checkpoint folder, or "". All workers call it together."""
    world, root = current_world(), Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"])
    commit = last_commit(world, root)
    if commit and not world.leader_does(_find_save(root, commit).is_dir):
        return "the last commit in the checkpoint folder is not one of its saves"
    # With a save to go on from, it is better to fail at a change of size than to start over.
    if not commit and os.getenv("GPULAUNCH_RESIZABLE"):
        return "its saves fit only one world size, and --machines MIN:MAX may change that"
    return ""


def keep_best(folder: Path, key: str, path: str | None) -> None:
    """Copy one of the script's own checkpoints into a save. For use in a `Writer`."""
    if path and speaks_for_machine():
        _add_missing(Path(path), folder / "best" / key, shutil.copy2)


def _find_save(root: Path, commit: Commit) -> Path:
    earlier = root / f"{_EARLIER_PREFIX}-{commit.id}"
    return earlier if earlier.is_dir() else root / f"{_PREFIX}-{commit.id}"


def _add_missing(source: Path, target: Path, copy: Callable[[Path, Path], object]) -> None:
    """Copy a file, or a folder's files, without replacing any. A source may be absent."""
    for file in [source, *source.rglob("*")]:
        copied = target / file.relative_to(source)
        if file.is_file() and not copied.exists():
            copied.parent.mkdir(parents=True, exist_ok=True)
            copy(file, copied)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except FileExistsError:  # Another machine, on a shared file system, was quicker.
        pass
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, target)


def _count_training(rank: int) -> int:
    """Return this training's number in the attempt. A shell script may start several Pythons."""
    with open(Path(os.environ["GPULAUNCH_LOG_DIR"], f"rank-{rank}.trainings"), "ab") as tally:
        tally.write(b"|")
        return tally.tell()


def _note_stop() -> int:
    """Tell the worker shim that this rank has saved and stopped, and return its exit status.

    That is not 0, so that `train.py && publish.sh` does not go on.
    """
    with suppress(KeyError, OSError):
        Path(os.environ["GPULAUNCH_STOPPED_MARK"]).touch()
        return os.EX_TEMPFAIL
    return 0


def _exit_at_once(status: int) -> NoReturn:
    """Run the exit handlers, flush open files and exit.

    SystemExit would run the script's `except` and `finally` blocks, which may publish the model.
    """
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                item.flush()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
