"""Notes which of torch's modules a standby worker may import ahead of this script.

torch reads hundreds of variables as it is imported, so an import may move ahead of the script only
if the script does nothing before it that could matter. The file `.imports`, beside the rank's log,
lists the modules for which that held. Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import builtins
import os
import sys
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # typing is slow to import.
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

# In the order of their import. Even DistributedDataParallel and the optimizers load the second.
_MODULES = ("torch", "torch._dynamo")

# These, and whatever they import, do not mind if torch is there first. Others may: comet_ml patches
# torch as it is imported, and Isaac Gym refuses to start.
_INDIFFERENT = {
    *("numpy", "scipy", "pandas", "PIL", "matplotlib", "tqdm", "yaml", "typing_extensions"),
    *("click", "typer", "fire", "tyro", "absl", "rich", "hydra", "omegaconf", "pydantic", "wandb"),
    *("accelerate", "datasets", "evaluate", "peft", "transformers", "trl", "tiktoken", "timm"),
    *("lightning", "pytorch_lightning", "torchvision", "gpulaunch_training", "torch"),
}

# `os.environ` shows what these modules give to `os.putenv`, or they undo it at once.
_SET_AND_SEEN = ("os", "gpulaunch_training._rendezvous")

_TOO_LATE = (
    "gpulaunch: warning: the script has changed its variables or its process before `import "
    "torch`, which it did not do in the last attempt. torch was imported ahead of it, and may have "
    "missed that. Make the change in every attempt and on every rank, or use --env.\n"
)


class EarlyImports:
    """Follows this process's imports. `stem` is its log's path, less the suffix."""

    def __init__(self, stem: str) -> None:
        self._file = f"{stem}.imports"
        self._pid = os.getpid()
        self._path: list[str] = []
        self._settings: tuple[object, ...] | None = None  # None while no import can be safe.
        self._before_torch: list[str] = []  # What the script has imported by itself.
        self._is_importing = False
        self._safe: set[str] = set()

    def begin(self) -> None:
        """Note how things stand before the script, and before Python adds the script's folder."""
        self._path, self._before_torch = list(sys.path), []
        self._settings = _settings(self._path)
        self._watch_putenv()

    def check_script(self) -> None:
        """In a released standby worker: warn if the script does what the last attempt's did not."""
        original = builtins.__import__

        def checked(name: str, *args: Any, **options: Any) -> Any:
            if name.partition(".")[0] == "torch" and builtins.__import__ is checked:
                builtins.__import__ = original
                if self._settings != _settings(self._path):
                    self._settings = None
                    sys.stderr.write(_TOO_LATE)
                    with suppress(OSError):
                        os.remove(self._file)  # The next attempt starts cold.
            return original(name, *args, **options)

        if "torch" in sys.modules:
            self._settings, builtins.__import__ = _settings(self._path), checked

    def follows(self, name: str) -> bool:
        """Note that Python looks for a module. Return whether it is to run inside `importing`."""
        is_early = "." not in name and "torch" not in sys.modules and name not in _INDIFFERENT
        if is_early and not _is_called_by_indifferent(sys._getframe()):
            self._before_torch.append(name)
        return name in _MODULES or name == "ctypes"

    @contextmanager
    def importing(self, name: str) -> Iterator[None]:
        """List the module that runs in this block, if nothing before it could have mattered."""
        if name not in _MODULES or self._is_importing:
            yield
            if name == "ctypes":
                self._watch_libraries(sys.modules[name].CDLL)
            return
        is_unchanged = self._settings == _settings(self._path) and os.getpid() == self._pid
        self._settings, self._is_importing = None, True
        try:
            yield
        finally:
            self._is_importing = False
        with suppress(Exception):  # The script must run all the same.
            is_first = not any(map(_is_installed, self._before_torch))
            if is_unchanged and is_first and not self._hides_a_module():
                self._safe.add(name)
                with open(self._file, "w") as file:
                    file.write(" ".join(each for each in _MODULES if each in self._safe))
                # What an import sets, it sets when early too.
                self._settings = _settings(self._path)

    def _watch_putenv(self) -> None:
        """Note variables that are set behind the back of `os.environ`."""
        original = os.putenv

        def putenv(*args: Any) -> None:
            if sys._getframe(1).f_globals.get("__name__") not in _SET_AND_SEEN:
                self._settings = None
            original(*args)

        os.putenv = putenv

    def _watch_libraries(self, library: Any) -> None:
        """Note a native library that is loaded first, as to take the place of torch's NCCL."""
        original = library.__init__

        def load(*args: Any, **options: Any) -> None:
            if "torch" not in sys.modules and not _is_called_by_indifferent(sys._getframe()):
                self._settings = None
            original(*args, **options)

        library.__init__ = load

    def _hides_a_module(self) -> bool:
        """Return whether the script has put another module in the place of one that is there."""
        for name, module in list(sys.modules.items()):
            if "." in name or name in ("__main__", "sitecustomize"):
                continue
            spec = getattr(module, "__spec__", None)  # A stub has none, and nor does None.
            if not spec or (spec.name == name and spec.has_location):
                usual = PathFinder.find_spec(name, self._path)
                if usual and usual.has_location and not (spec and _is_same(usual, spec)):
                    return True
        return False


def _settings(path: list[str]) -> tuple[object, ...]:
    """Return what a script can set in its process that a library may read as it is loaded."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    # Not through os.environ, where a copy counts as reading the stop file's path.
    found = os.environ._data.items()  # type: ignore[attr-defined]
    # W&B's mean nothing to torch, and `_trackers` changes them as the script imports wandb.
    variables = {name: value for name, value in found if not name.startswith(b"WANDB_")}
    packages: set[str] = set()  # With their versions. A script may begin with `pip install`.
    for folder in path:
        with suppress(OSError):
            packages.update(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    return variables, cores, sys.getdlopenflags(), packages


def _is_called_by_indifferent(frame: FrameType | None) -> bool:
    """Return whether the import comes from one of those libraries, as that is being imported."""
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code.co_name == "<module>" and package in _INDIFFERENT:
            return True
        frame = frame.f_back
    return False


def _is_installed(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return "/site-packages/" in path or "/dist-packages/" in path


def _is_same(first: ModuleSpec, second: ModuleSpec) -> bool:
    return first.origin == second.origin or os.path.samefile(str(first.origin), str(second.origin))
