"""The watchdog: ends a rented machine at its deadline, or when its job has been idle too long.

It is a boot service that arrives in the user data, so it needs neither the launcher nor a login.
It runs as root, by itself, and imports nothing of ours.

    python3 watchdog.py SETTINGS.json
"""

from __future__ import annotations

import glob
import hmac
import json
import os
import select
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

LIMITS_FILE = ".gpulaunch-limits.json"  # In the login's home. It overrules the settings.
DUE_FILE = "/run/gpulaunch-guard.due"
HOLD_SECONDS = 12 * 3600  # For which a spot machine keeps results that exist nowhere else.

_PORT = 19317
_RESTART_SECONDS = 300  # For the launcher to bring new limits to a machine that was stopped.
_BOOTED = "/etc/gpulaunch/booted"
_INSTANCE_ID = "/sys/class/dmi/id/board_asset_tag"
_AGENT = b"gpulaunchd"  # The name of its processes, and of the command runners.
_TRANSFER_BYTES = 200_000
# With nobody logged in, these only wait.
_WAITERS = (b"bash", b"sh", b"dash", b"zsh", b"fish", b"screen", b"SCREEN", b"ssh-agent")


class Activity:
    """Watches for use of the machine: by a command, a run, a transfer, a login or a GPU process."""

    def __init__(self, state: str) -> None:
        self._standby = f"{glob.escape(state)}/runs/*/standby"
        self._commands = os.path.join(state, "commands")
        self._last_command = self._changed()
        self._moved: dict[int, int] = {}

    def is_busy(self) -> bool:
        last, self._last_command = self._last_command, self._changed()
        return self._has_processes() or last != self._last_command or _uses_gpu()

    def _changed(self) -> float:
        with suppress(OSError):
            return os.stat(self._commands).st_mtime
        return 0

    def _waiting(self) -> list[bytes]:
        """Return how the marks of standby workers end. They do no work."""
        with suppress(ValueError, KeyError):
            found = [json.loads(_text(path)) for path in glob.glob(self._standby)]
            return [f"/{each['command']}\0".encode() for each in found]
        return []

    def _has_processes(self) -> bool:
        names, parents = {}, {}
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            name, _, rest = _proc(pid, "stat").partition(b"(")[2].rpartition(b")")
            if rest:
                names[pid], parents[pid] = name, int(rest.split()[1])
        moved, is_busy, waiting = {}, False, self._waiting()
        for pid, name in names.items():
            env = b"\0" + _proc(pid, "environ")
            is_ours = b"\0GPULAUNCH_KEEPER=" in env
            is_logged_in = names.get(parents[pid], b"").startswith(b"sshd")
            if name.startswith((b"sshd", b"tmux")) or not (
                is_ours or is_logged_in or b"\0SSH_CONNECTION=" in env
            ):
                continue
            if any(mark in env for mark in waiting):
                continue
            if name == _AGENT:
                # An agent that is only connected moves next to nothing.
                counts = _proc(pid, "io").split()[1:4:2] if is_logged_in else []
                moved[pid] = sum(map(int, counts))
                is_busy |= moved[pid] - self._moved.get(pid, moved[pid]) > _TRANSFER_BYTES
            else:
                is_script = is_ours and b"/window-" not in env
                is_busy |= is_logged_in or is_script or name not in _WAITERS
        self._moved = moved
        return is_busy


class Peers:
    """The job's other watchdogs. Each says now and then for how long its machine has been idle."""

    def __init__(self, key: str) -> None:
        self._key = key.encode()
        self._heard_from: set[str] = set()
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError):  # The deadline must hold even so.
            self._socket.bind(("", _PORT))

    def tell(self, addresses: list[str], idle: float) -> None:
        message = json.dumps([time.time(), idle]).encode()
        for address in {*addresses, *self._heard_from}:
            with suppress(OSError):
                self._socket.sendto(self._sign(message) + message, (address, _PORT))

    def listen(self, seconds: float) -> float:
        """Wait that long. Returns when, by the monotonic clock, any of them was last busy."""
        end, busy = time.monotonic() + seconds, -float("inf")
        while end > time.monotonic():
            if select.select([self._socket], [], [], max(0, end - time.monotonic()))[0]:
                data, (address, _) = self._socket.recvfrom(512)
                if hmac.compare_digest(data[:32], self._sign(data[32:])):
                    sent, idle = json.loads(data[32:])
                    if abs(time.time() - sent) < 600:
                        self._heard_from.add(address)
                        busy = max(busy, time.monotonic() - idle)
        return busy

    def _sign(self, message: bytes) -> bytes:
        return hmac.new(self._key, message, "sha256").digest()


def main(path: str) -> None:
    """Enforce the settings in a file. Returns when it should be started again."""
    first = _text(path)
    settings = json.loads(first)
    home = os.path.expanduser(f"~{settings['user']}")
    state = os.path.join(home, ".gpulaunch-agent")
    activity, peers, booted = Activity(state), Peers(settings["key"]), time.time()
    order, _, machine = _text(_BOOTED).partition(" ")
    is_restart, this_machine = order == settings["order"], _text(_INSTANCE_ID)
    if is_restart and machine.startswith("i-") and machine != this_machine:
        return time.sleep(10)  # It was made from an image of the machine that these limits are for.
    with suppress(OSError), open(_BOOTED, "w") as file:
        file.write(f"{settings['order']} {this_machine}")
    own_busy = job_busy = time.monotonic()
    while _text(path) in (first, ""):
        settings.update(_limits(os.path.join(home, LIMITS_FILE), settings["job_id"]))
        deadline, idle = settings["deadline"] or float("inf"), settings["idle"] or float("inf")
        if is_restart and deadline < booted:
            deadline = booted + _RESTART_SECONDS
        pause = max(0.2, min(5, idle / 10, deadline - time.time()))
        if settings["spot"] and glob.glob(f"{glob.escape(state)}/runs/*/uncollected"):
            idle = max(idle, HOLD_SECONDS)
        if time.time() < deadline and activity.is_busy():
            own_busy = job_busy = time.monotonic()
        _judge(time.time() >= deadline or time.monotonic() > job_busy + idle, settings)
        peers.tell(settings.get("peers", []), time.monotonic() - own_busy)
        job_busy = max(job_busy, peers.listen(pause))


def _judge(is_due: bool, settings: dict[str, Any]) -> None:
    with suppress(OSError):
        if not is_due:
            os.remove(DUE_FILE)
        elif settings["power_off"]:
            subprocess.call(["systemctl", "poweroff"])
        else:
            open(DUE_FILE, "w").close()


def _limits(path: str, job_id: str) -> dict[str, Any]:
    """A file that is damaged, or that came with the image, changes nothing."""
    with suppress(OSError, ValueError, TypeError, KeyError), open(path) as file:
        given = json.load(file)
        times = {key: given[key] and float(given[key]) for key in ("deadline", "idle")}
        if given["job_id"] == job_id:
            return {**times, "peers": [str(address) for address in given["peers"]]}
    return {}


def _uses_gpu() -> bool:
    with suppress(OSError, subprocess.TimeoutExpired):
        query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
        smi = subprocess.Popen(query, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        try:
            return any(
                line.strip().isdigit() for line in smi.communicate(timeout=10)[0].splitlines()
            )
        finally:
            smi.kill()  # Not waited for: stuck in the driver, it may never end.
    return False


def _text(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read().strip()
    return ""


def _proc(pid: int, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


if __name__ == "__main__":
    main(sys.argv[1])
