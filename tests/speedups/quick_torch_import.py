"""Pauses the garbage collector while torch is imported, which spares a third of that time.

scripts/test puts it in the environment's site-packages, where test machines find it too. Python
loads it at its start, but only where the tests have set LC_GPULAUNCH_TESTS.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            gc.freeze()  # Later collections, and the last one, pass over what is there now.
            if was_enabled:
                gc.enable()


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("torch", "torch._dynamo"):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
