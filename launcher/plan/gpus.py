"""What makes a run use the GPUs that it pays for."""

from dataclasses import replace

from ..spec.run import RunSpec
from . import python, shell, uv
from .facts import Facts

_SEARCH_PATH = "LD_LIBRARY_PATH"
# Importing torch takes seconds, so it is asked only if its build gives reason for doubt.
_CHECK_TORCH = """\
import importlib.util, os, runpy, sys
if spec := importlib.util.find_spec("torch"):
    built = runpy.run_path(os.path.dirname(spec.origin) + "/version.py")
    if not built.get("cuda") or int(built["cuda"].split(".")[0]) > int(sys.argv[1]):
        import torch
        if not torch.cuda.is_available():
            kind = "CUDA " + built["cuda"] if built.get("cuda") else "the CPU only"
            print("gpulaunch unusable", built["__version__"], "is built for", kind)
"""


def required(spec: RunSpec, machine: Facts) -> int:
    """Return how many GPUs must work on the machine."""
    return 0 if spec.allow_missing_gpus else machine.billed_gpus


def as_checked(spec: RunSpec, machine: Facts) -> Facts:
    """Return the facts once CUDA is known to work, which may be later than the first login."""
    return replace(machine, gpus=max(machine.gpus, required(spec, machine)))


def environment(spec: RunSpec, machine: Facts) -> dict[str, str]:
    return {"GPULAUNCH_GPUS": str(count)} if (count := required(spec, machine)) else {}


def preamble(spec: RunSpec, machine: Facts) -> list[str]:
    """Return shell text that keeps an image's CUDA libraries from hiding torch's own."""
    if not machine.billed_gpus or spec.container or _SEARCH_PATH in (*spec.env, *spec.secret):
        return []
    find = shell.join([*uv.words(spec), *python.module("gpulaunch_training._cuda_libraries")])
    is_wanted = f'[ -n "${{{_SEARCH_PATH}-}}" ] && libraries=$({find})'
    return [f'if {is_wanted}; then export {_SEARCH_PATH}="${{libraries}}"; fi']


def torch_check(driver_version: int) -> str:
    """Return a command that says so, for `unusable_torch`, if torch cannot use this driver."""
    return shell.join([*python.code(_CHECK_TORCH), str(driver_version // 1000)])


def unusable_torch(output: str) -> str:
    """Return what `torch_check` found wrong, if anything."""
    return output.partition("gpulaunch unusable ")[2].partition("\n")[0]
