"""Horovod's top level: `run`, `spark`, and the bindings of gpulaunch_training.horovod."""

from importlib import import_module
from typing import Any

from .. import _aliases
from ._run import run

__all__ = ["run"]
__version__ = "0.28.1"  # The release whose interface this follows.

_MODULES = {
    "spark": f"{__name__}.spark",
    "torch": "gpulaunch_training.horovod",
}
_OTHERS = ("common", "keras", "tensorflow", "mxnet", "ray", "runner")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(_MODULES[name])
    if name in _OTHERS:
        _aliases.install()
        return import_module(f"horovod.{name}")
    raise AttributeError(f"gpulaunch does not provide horovod.{name}")
