"""Making `import ncluster` and its like find the front ends, in this process alone."""

import re
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# The first pattern that matches the start of a module's name says what stands in for that part.
_STAND_INS = {
    r"(ncluster|fastgpu)\.u": f"{__package__}.ncluster.aws_util",
    r"fastgpu\.fastgpu_globals": f"{__package__}.ncluster.ncluster_globals",
    r"fastgpu(?=\.)": f"{__package__}.ncluster",
    r"horovod(?=$|\.spark$)": f"{__package__}.horovod",
    **{name: f"{__package__}.{name}" for name in ("ncluster", "fastgpu", "sparkdl")},
}


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        # It serves the rest of Horovod, as it does under `gpulaunch run --horovod`.
        horovod = import_module("gpulaunch_training.aliases.horovod")
        sys.meta_path[:0] = [_Finder(), horovod.Finder()]


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for pattern, stand_in in _STAND_INS.items():
            if match := re.match(rf"{pattern}\b", name):
                real = stand_in + name[match.end() :]
                if real not in sys.modules and not find_spec(real):
                    raise not_provided(name)
                return ModuleSpec(name, self, loader_state=real)
        return None

    def exec_module(self, module: ModuleType) -> None:
        # One module under both names, so that there is one copy of its state and its classes.
        assert module.__spec__
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


def not_provided(name: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"gpulaunch does not provide {name}; docs/migrating.md lists what it has", name=name
    )
