"""The variables of horovodrun's workers. Needs only the standard library of Python 3.8."""

import os

# `hvd.init()` corrects the last two, which differ where machines have unequal numbers of workers.
_SOURCES = {
    "HOROVOD_RANK": "RANK",
    "HOROVOD_SIZE": "WORLD_SIZE",
    "HOROVOD_LOCAL_RANK": "LOCAL_RANK",
    "HOROVOD_LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "HOROVOD_CROSS_RANK": "GPULAUNCH_MACHINE",
    "HOROVOD_CROSS_SIZE": "GPULAUNCH_MACHINES",
}


def set_all() -> None:
    """Set them from torch's, if the launcher has asked for that by setting HOROVOD_SIZE."""
    if "HOROVOD_SIZE" in os.environ:
        for name, source in _SOURCES.items():
            os.environ[name] = os.environ.get(source, "0" if name.endswith("RANK") else "1")
