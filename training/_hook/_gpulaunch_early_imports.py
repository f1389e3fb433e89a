"""Notes which of torch's modules a standby worker may import ahead of this script.

torch reads hundreds of variables as it is imported, so an import may move ahead of the script only
if the script does nothing before it that could matter. The file `.imports`, beside the rank's log,
lists the modules for which that held. Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import os
import sys
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder

TYPE_CHECKING = False  # typing is slow to import.
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType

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
        self._path, self._settings, self._before_torch = list(sys.path), _settings(), []

    def follows(self, name: str) -> bool:
        """Note that Python looks for a module. Return whether it is to run inside `importing`."""
        is_early = "." not in name and "torch" not in sys.modules and name not in _INDIFFERENT
        if is_early and not _is_called_by_indifferent(sys._getframe()):
            self._before_torch.append(name)
        return name in _MODULES

    @contextmanager
    def importing(self, name: str) -> Iterator[None]:
        """List the module that runs in this block, if nothing before it could have mattered."""
        if name not in _MODULES or self._is_importing:
            yield
            return
        is_unchanged = self._settings == _settings() and os.getpid() == self._pid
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
                self._settings = _settings()  # What an import sets, it sets when early too.

    def _hides_a_module(self) -> bool:
        """Return whether the script's search path gives another file than Python's own would."""
        for name, module in list(sys.modules.items()):
            spec = None if "." in name else getattr(module, "__spec__", None)
            if spec and spec.name == name and spec.has_location and name != "sitecustomize":
                usual = PathFinder.find_spec(name, self._path)
                if usual and usual.has_location and not _is_same(usual.origin, spec.origin):
                    return True
        return False


def _settings() -> tuple[object, ...]:
    """Return what a script can set in its process that a library may read as it is loaded."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    # Not through os.environ, where a copy counts as reading the stop file's path.
    return dict(os.environ._data), cores, sys.getdlopenflags()  # type: ignore[attr-defined]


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


def _is_same(first: str | None, second: str | None) -> bool:
    return first == second or os.path.samefile(str(first), str(second))
