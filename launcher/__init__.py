"""Launch distributed training on a cluster of GPU machines."""

from typing import TYPE_CHECKING, Any

from .errors import (
    CommandError,
    CommandTimeout,
    GpulaunchError,
    JobError,
    MachineError,
    RunCancelled,
    UsageError,
)

if TYPE_CHECKING:
    from .api import Job, get_job, get_run, make_job, make_task
    from .cluster.task import Task
    from .runs.handle import Run

__version__ = "0.1.0"

__all__ = [
    "CommandError",
    "CommandTimeout",
    "GpulaunchError",
    "Job",
    "JobError",
    "MachineError",
    "Run",
    "RunCancelled",
    "Task",
    "UsageError",
    "get_job",
    "get_run",
    "make_job",
    "make_task",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `gpulaunch --help` does not pay for it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)
