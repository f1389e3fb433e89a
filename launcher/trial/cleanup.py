"""Releasing a trial's job, even if the trial's own process is killed."""

from collections.abc import Iterator
from contextlib import contextmanager

from .. import state_dir
from ..clouds import registry
from ..cluster import machines
from ..detached import spawn_detached
from ..runs import handle


def release(cloud: str, name: str) -> None:
    """End the job's run, and release all that the job has or has asked for."""
    with machines.going_down(name):
        try:
            handle.cancel_live(name)
        finally:  # The run has nothing that is worth a machine's cost.
            machines.close(registry.get(cloud), name)


@contextmanager
def guarded(cloud: str, name: str) -> Iterator[None]:
    """Have a detached process release the job once this block ends, in whatever way."""
    with state_dir.lock(name):
        folder = state_dir.folder("trials", name)
        spawn_detached(
            "gpulaunch.trial", [cloud, name], lock=folder / "lock", log=folder / "cleanup.log"
        )
        yield


def release_afterwards(cloud: str, name: str) -> None:
    """Wait for the end of `guarded`, and release what is left."""
    with state_dir.lock(name):
        if registry.begun(name):
            release(cloud, name)
