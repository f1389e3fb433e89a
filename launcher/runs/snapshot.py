"""The run's code as it was at the launch. Machines that join later get the same."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ..common import file_tree
from ..common.file_tree import FOLDER, remove_tree
from ..remote.selection import Selection
from ..spec.conda import is_environment_file
from ..spec.run import RunSpec
from . import planning
from .record import SupervisedFiles

PAYLOADS = "_parcels"


class Owner(Protocol):
    """The record of a run or of a sweep."""

    @property
    def spec(self) -> RunSpec: ...
    @property
    def files(self) -> SupervisedFiles: ...


class Snapshot:
    """The client's copy of a run's code, its environment file and gpulaunch_training."""

    def __init__(self, owner: Owner) -> None:
        self._spec = owner.spec
        self._root = owner.files.snapshot
        self._code = self._root / "code"
        self.library = self._root / "library"
        self.environment_file = self._root / "environment.yml"

    def take(self, selection: Selection | None) -> None:
        self.remove()
        self._code.mkdir(parents=True)
        if selection:
            _copy(selection, self._code)
        if is_environment_file(self._spec.conda_env or ""):
            shutil.copy2(str(self._spec.conda_env), self.environment_file)
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(planning.training_package(), self.library, ignore=skipped)
        if payload := self._spec.payload:
            shutil.copytree(payload, self.library / PAYLOADS / Path(payload).name)

    def share(self, other: "Snapshot") -> None:
        """Stand for another, which `remove` then leaves alone."""
        self.remove()
        self._root.symlink_to(other._root)

    @property
    def origin(self) -> Path:
        """The folder that the code came from."""
        return Path(self._spec.workdir or "/").resolve()

    def has(self, path: str) -> bool:
        """Return whether this file or folder of the code was synced."""
        return os.path.lexists(self._code / path)

    def selection(self) -> Selection | None:
        if self._spec.workdir is None:
            return None
        entries = (entry for entry in file_tree.scan(str(self._code)) if entry.kind != FOLDER)
        return Selection(self._code, tuple(sorted(entries)), ())

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if self._root.is_symlink():
                self._root.unlink()
            else:
                remove_tree(str(self._root))


def _copy(selection: Selection, target: Path) -> None:
    """Copy with times and modes, by which a machine knows that it has a file already."""
    for folder in {os.path.dirname(entry.path) for entry in selection.entries}:
        (target / folder).mkdir(parents=True, exist_ok=True)
    for entry in selection.entries:
        with suppress(FileNotFoundError):
            shutil.copy2(selection.root / entry.path, target / entry.path, follow_symlinks=False)
