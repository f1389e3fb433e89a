"""The timeouts that environment variables can change."""

import os
from contextlib import suppress

from .common import programs
from .errors import UsageError
from .spec import units


def settle_seconds() -> float:
    """Return how far a listing may lag behind a change."""
    return seconds_from("GPULAUNCH_SETTLE_TIMEOUT", 60)


def boot_seconds() -> float:
    """Return the limit from a request to a login. The largest types take over ten minutes."""
    return seconds_from("GPULAUNCH_BOOT_TIMEOUT", 1200)


def cuda_seconds() -> float:
    """Return how long CUDA may take to start on a rented machine."""
    return seconds_from("GPULAUNCH_CUDA_TIMEOUT", 300)


def download_seconds() -> float:
    """Return how long a machine may take to get rclone, micromamba or uv."""
    return seconds_from("GPULAUNCH_DOWNLOAD_TIMEOUT", programs.SECONDS)


def pull_seconds() -> float:
    """Return how long an image's pull may show no progress. Podman shows none as it unpacks."""
    return seconds_from("GPULAUNCH_PULL_TIMEOUT", 1200)


def capacity_pause() -> float:
    """Return how long to wait before asking again for capacity."""
    return seconds_from("GPULAUNCH_CAPACITY_PAUSE", 60)


def silence_seconds() -> float:
    """Return how long a machine may say nothing before its connection counts as lost."""
    return seconds_from("GPULAUNCH_NETWORK_TIMEOUT", 20)


def reconnect_seconds() -> float:
    """Return how long a lost connection is tried again."""
    return seconds_from("GPULAUNCH_RECONNECT_TIMEOUT", 120)


def stuck_seconds() -> float:
    """Return how long `down`, `cancel` and `ls` wait for another process on the client."""
    return seconds_from("GPULAUNCH_STUCK_TIMEOUT", 30)


def controller_grace_seconds() -> float:
    """Return how long a rented controller stays on for a job that has, and awaits, no machines."""
    return seconds_from("GPULAUNCH_CONTROLLER_GRACE", 3600)


def hang_warning_seconds() -> float:
    """Return how long a run may show no progress before a warning.

    By default it is half of what NCCL waits, so that the ranks are still there to be asked.
    """
    return seconds_from("GPULAUNCH_HANG_WARNING", 300)


def seconds_from(variable: str, default: float) -> float:
    with suppress(ValueError):
        if (seconds := units.number(os.environ.get(variable) or str(default))) >= 1:
            return seconds
    raise UsageError(f"{variable}: expected a number of seconds, from 1 to 1,000,000")
