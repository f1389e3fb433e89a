"""Imported as `horovod`, this makes Horovod's modules mean those of `gpulaunch_training.horovod`.

A real Horovod, if one is installed, serves the other modules. `gpulaunch python` uses `Finder` too.
"""

from __future__ import annotations

import functools
import os
import sys
from importlib import import_module, metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

__version__ = "0.28.1"  # The release whose interface is followed.
__path__: list[str] = []

_OURS = "gpulaunch_training.horovod"
_TORCH = {"horovod.torch": _OURS, "horovod.common.exceptions": f"{_OURS}.exceptions"}
_KERAS = dict.fromkeys(("horovod.keras", "horovod.tensorflow.keras"), f"{_OURS}.keras")
_TOWARDS_KERAS = ("horovod.keras", "horovod.tensorflow")
_SUBMODULES = ("torch", "common", "keras", "tensorflow", "mxnet", "ray", "runner", "spark")


class Finder(MetaPathFinder, Loader):
    """Finds the modules below `horovod`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("horovod."):
            return None
        is_keras = name.startswith(_TOWARDS_KERAS) and _has_keras_3()
        for alias, module in (_KERAS if is_keras else _TORCH).items():
            if f"{name}.".startswith(f"{alias}."):
                if not find_spec(ours := module + name.removeprefix(alias)):
                    raise _not_provided(name)
                return ModuleSpec(name, self, loader_state=ours)
        # These are imported on the way to ours, and the real ones may not even load.
        if name == "horovod.common" or (name == "horovod.tensorflow" and is_keras):
            return ModuleSpec(name, self, is_package=True)
        if not (real := _real_spec(name)):
            raise _not_provided(name)
        _guard_real_init(name)
        return real

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        if ours := module.__spec__.loader_state:
            # One module under both names, so that there is one copy of its state and its classes.
            sys.modules[module.__name__] = import_module(ours)
        else:
            vars(module)["__getattr__"] = functools.partial(_from_real_package, module)


def __getattr__(name: str) -> ModuleType:
    if name in _SUBMODULES:
        return import_module(f"horovod.{name}")
    advice = "; start the script with `gpulaunch python`" if name == "run" else ""
    raise AttributeError(f"gpulaunch does not provide horovod.{name} to a worker{advice}")


def _not_provided(name: str) -> ModuleNotFoundError:
    lacks_keras = name.startswith(_TOWARDS_KERAS) and not _has_keras_3()
    advice = "its Keras interface needs Keras 3" if lacks_keras else "see docs/horovod.md"
    return ModuleNotFoundError(f"gpulaunch does not provide {name}; {advice}", name=name)


def _has_keras_3() -> bool:
    if os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true"):
        return False
    try:
        return int(metadata.version("keras").partition(".")[0]) >= 3
    except metadata.PackageNotFoundError:
        return False


def _real_spec(name: str) -> ModuleSpec | None:
    """Return where a real Horovod has this module."""
    # As a package, it is neither this file nor a folder that merely has the name.
    roots = (PathFinder.find_spec("horovod", [folder]) for folder in sys.path)
    root = next((r for r in roots if r and r.origin and r.submodule_search_locations), None)
    if root is None:
        return None
    assert root.origin
    folder = os.path.join(os.path.dirname(root.origin), *name.split(".")[1:-1])
    return PathFinder.find_spec(name, [folder])


def _from_real_package(module: ModuleType, name: str) -> Any:
    """Turn a stand-in into the real package, now that the script wants something from it."""
    if name.startswith("__"):
        raise AttributeError(name)
    if f"{module.__name__}.{name}" in {**_TORCH, **_KERAS}:
        return import_module(f"{module.__name__}.{name}")
    real = _real_spec(module.__name__)
    if not (real and real.loader):
        raise AttributeError(_not_provided(f"{module.__name__}.{name}").msg)
    _guard_real_init(module.__name__)
    del vars(module)["__getattr__"]
    vars(module).update(__file__=real.origin, __path__=real.submodule_search_locations)
    real.loader.exec_module(module)
    return getattr(module, name)


_is_guarded = False


def _guard_real_init(importing: str) -> None:
    """Under any launcher but its own, a real Horovod gives each worker a world of one."""
    global _is_guarded
    # Not on the way to that module itself, which would then be loaded twice.
    if (
        _is_guarded
        or importing.startswith("horovod.common")
        or not _real_spec("horovod.common.basics")
    ):
        return
    _is_guarded = True
    basics = import_module("horovod.common.basics").HorovodBasics
    init = basics.init

    @functools.wraps(init)
    def checked_init(self: Any, comm: Any = None, *args: Any, **kwargs: Any) -> None:
        init(self, comm, *args, **kwargs)
        workers = int(os.environ.get("WORLD_SIZE", "1"))
        if comm is None and self.size() != workers:
            raise RuntimeError(
                f"the installed Horovod has found {self.size()} of the {workers} workers\n"
                "  It needs mpirun: pass --launcher mpirun, or set `launcher` in the config."
            )

    basics.init = checked_init


if __name__ == "horovod":
    sys.meta_path.insert(0, Finder())
