"""Waiting until CUDA starts on a rented machine, and finds every GPU that is billed."""

import time
from collections.abc import Callable

from ..common.protocol.host import CudaStatus
from ..formatting import duration_text
from ..timeouts import cuda_seconds
from .connection import Connection

_NOT_READY = 802  # Until Fabric Manager has set up the NVSwitches. nvidia-smi looks healthy.
_CALL_SECONDS = 180
_SHORT_WAIT = 1 / 5  # Of the time limit, for an error that is less likely to pass.


def wait(
    conn: Connection,
    say: Callable[[str], None] = lambda text: None,
    check: Callable[[], None] = lambda: None,
) -> str:
    """Wait for CUDA while there is hope. Return what is wrong, or "" if all billed GPUs work.

    `check` may raise, to end the waiting.
    """
    if not (billed := conn.facts.billed_gpus):
        return ""
    began, found = time.monotonic(), status(conn)
    if found["error"]:
        how_long = duration_text(_seconds_to_wait(conn, found))
        say(f"Waiting up to {how_long} for CUDA on {conn.machine.label}: {found['error']}")
    while found["error"] and time.monotonic() < began + _seconds_to_wait(conn, found):
        check()
        time.sleep(1)
        found = status(conn)
    if found["code"] == _NOT_READY:
        return f"CUDA does not start: {found['error']}. NVIDIA's Fabric Manager may not be running."
    if found["error"]:
        return f"CUDA does not start: {found['error']}. The image may lack a driver for these GPUs."
    if found["devices"] < billed and not found["has_mig"]:
        return f"CUDA finds only {found['devices']} of the {billed} GPUs that it is billed for."
    return ""


def status(conn: Connection) -> CudaStatus:
    """Return what the machine's driver says now."""
    return conn.agent.cuda_status(_CALL_SECONDS)


def _seconds_to_wait(conn: Connection, found: CudaStatus) -> float:
    # Where nvidia-smi showed nothing at the first login, the image may be installing its driver.
    is_starting = found["code"] == _NOT_READY or not conn.facts.gpus
    return cuda_seconds() * (1 if is_starting else _SHORT_WAIT)
