"""What a controller does besides supervising: it keeps a supervisor going, and ends after the run.

No terminal is there to start a supervisor after a reboot, or when one has left the run to itself.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ...clouds import registry
from ...common.state_files import load_json
from ...runs.controller import login_key, stored_results
from ...runs.controller.location import HANDED_OVER, Controller
from ...runs.handle import spawn_supervisor
from ...runs.journal import Journal
from ...runs.record import RunFiles
from ...timeouts import silence_seconds
from ..notifications.notifier import await_the_rest, send_the_rest

_POLL_SECONDS = 0.5
_PAUSES = (5, 10, 20, 60, 300)  # For which a run has had no supervisor, before each start in a row.
_HEALTHY_SECONDS = 600
_NOTIFY_SECONDS = 120
# As multiples of GPULAUNCH_NETWORK_TIMEOUT: how long a finished controller waits for a client after
# the last was there, and after a boot, since a client has most likely started it.
LINGER, LINGER_AT_BOOT = 3, 30


def accept(files: RunFiles, controller: Controller) -> Controller:
    """Take charge of the run that the client has sent. This is the step that cannot be undone."""
    if controller.is_in_charge:
        return controller
    controller = controller.save(files, stage=HANDED_OVER)
    Journal(files.load()).say(controller.announcement)
    return controller


def serve(files: RunFiles, controller: Controller, is_boot: bool) -> None:
    """Return when the run is over and a host has nothing left to do. A rented controller ends."""

    def warn(text: str) -> None:
        with suppress(OSError):
            Journal(files.load()).warn(text)

    def is_over() -> bool:
        return files.load().is_over

    rented = None if controller.host else registry.controllers(controller.cloud)
    if rented:
        rented.keep_alive(warn)
    secrets = load_json(str(files.secrets)) or {}  # The run's end deletes the file.
    wait = LINGER_AT_BOOT if is_boot and is_over() else LINGER
    while True:
        _keep_supervised(files)
        record = files.load()
        send_the_rest(record)  # A supervisor that was killed at its very end has not.
        if controller.authorized and not (record.may_fetch_more or record.unreleased):
            left = login_key.revoke(controller, controller.authorized, lambda text: None)
            controller = controller.save(files, authorized=left)
        if not rented:
            return
        await_the_rest(record, _NOTIFY_SECONDS)
        visited = Path(controller.paths.visited(record.number))
        if not await_clients(visited, wait, is_over):
            continue
        is_stored = _store_results(files, controller, secrets, warn)
        if not is_stored or await_clients(visited, 1, is_over):  # One may have come meanwhile.
            rented.retire(keep_disk=not is_stored, warn=warn)
            return


def _store_results(
    files: RunFiles, controller: Controller, secrets: Mapping[str, str], warn: Callable[[str], None]
) -> bool:
    """Put the results in the run's store if it has one, and return whether they are there."""
    assert controller.machine
    if not stored_results.may_upload(record := files.load()):
        return False
    try:
        stored_results.upload(record, secrets, controller.machine.region)
    except Exception as error:  # Whatever the cause, the controller has to stop.
        warn(f"the controller keeps the results, since they cannot be stored: {error}")
        return False
    return True


def _keep_supervised(files: RunFiles) -> None:
    """Return once the run is over. A supervisor that crashes has its own parent, who is quicker."""
    starts, started, seen = 0, time.monotonic(), time.monotonic()
    while files.is_supervised or not files.load().is_over:
        now = time.monotonic()
        if files.is_supervised:
            seen = now
            if now > started + _HEALTHY_SECONDS:
                starts = 0
        elif now > seen + _PAUSES[min(starts, len(_PAUSES) - 1)]:
            spawn_supervisor(files.load(), is_first=False)
            starts, started, seen = starts + 1, now, now
        time.sleep(_POLL_SECONDS)


def await_clients(visited: Path, first_wait: float, is_over: Callable[[], bool]) -> bool:
    """Wait until no client has come for a while. Return False if one has reopened the run."""
    until = time.time() + first_wait * silence_seconds()
    while time.time() < until:
        if not is_over():
            return False
        time.sleep(_POLL_SECONDS)
        with suppress(FileNotFoundError):
            if (last := visited.stat().st_mtime) > time.time() - 4 * _POLL_SECONDS:
                until = last + LINGER * silence_seconds()
    return True
