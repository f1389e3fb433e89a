"""The variables with which Lightning and Accelerate join all workers in one world.

Without them, each machine or each worker would train its own copy of the model.
"""

from collections.abc import Sequence

from ..spec.run import RunSpec
from .facts import Facts

_USE_CPU = "ACCELERATE_USE_CPU"
# Accelerators that nvidia-smi does not count: AMD's, Gaudi, TPU, Trainium and Ascend.
_OTHER_DEVICES = "/dev/kfd /dev/accel /dev/accel0 /dev/neuron0 /dev/davinci0"


def environment(spec: RunSpec, machine: Facts, workers: Sequence[int]) -> dict[str, str]:
    """Return the variables for one machine. `workers` has the number on each machine."""
    if spec.launcher == "none" or sum(workers) == 1:
        return {}
    machines, own = str(len(workers)), str(workers[machine.index])
    env = {"PL_TRAINER_NUM_NODES": machines, "PL_TRAINER_DEVICES": own, "LT_NUM_NODES": machines}
    if not machine.gpus:
        # Fabric's LT_DEVICES overrides the script, so with GPUs it could undo a choice of them.
        env |= {"LT_DEVICES": own, _USE_CPU: "true"}
    return env


def preamble(spec: RunSpec, machine: Facts, workers: Sequence[int]) -> list[str]:
    """Return shell text that keeps Accelerate off the CPU where there is another accelerator."""
    if _USE_CPU in spec.env or _USE_CPU not in environment(spec, machine, workers):
        return []
    return [f'[ -z "$(ls -d {_OTHER_DEVICES} 2>/dev/null)" ] || unset {_USE_CPU}']
