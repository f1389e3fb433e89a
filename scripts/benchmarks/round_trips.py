"""How many round trips a short run on two test hosts waits for, logins included.

That is its time over a slow link, less its time over one with no delay.
"""

import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from measuring import medians, missed, report, scratch, together

from testbed import Bed, Host, why_not

ROUND_TRIP_SECONDS = 0.3


class Link:
    """A local port that leads to a host's sshd, with a delay. Not every kernel has netem."""

    def __init__(self, host: Host) -> None:
        self.round_trip = 0.0
        self._host = host
        self._server = socket.create_server(("127.0.0.1", 0))
        self.ssh_config = (
            f"Host {host.name}\n  HostName 127.0.0.1\n  Port {self._server.getsockname()[1]}\n"
        )
        _in_thread(self._accept)

    def _accept(self) -> None:
        while True:
            near = self._server.accept()[0]
            time.sleep(self.round_trip)  # TCP's handshake.
            far = socket.create_connection((self._host.address, 22))
            for source, target in ((near, far), (far, near)):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                on_the_way: queue.Queue[tuple[float, bytes]] = queue.Queue()
                _in_thread(self._take, source, on_the_way)
                _in_thread(self._deliver, on_the_way, target)

    def _take(self, source: socket.socket, on_the_way: queue.Queue) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                on_the_way.put((time.monotonic() + self.round_trip / 2, data))
        on_the_way.put((0, b""))

    def _deliver(self, on_the_way: queue.Queue, target: socket.socket) -> None:
        with suppress(OSError):
            for due, data in iter(on_the_way.get, (0, b"")):
                time.sleep(max(0, due - time.monotonic()))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def main(bed: Bed) -> None:
    links = [Link(host) for host in bed.boot(2)]
    bed.configure_ssh("".join(link.ssh_config for link in links))
    Path("train.py").touch()
    command = ["gpulaunch", "run", "--hosts", bed.hosts_file(), "--launcher", "none", "--", "true"]

    def run(round_trip: float) -> None:
        for link in links:
            link.round_trip = round_trip
        together(command)

    slow, fast = medians(3, lambda: run(ROUND_TRIP_SECONDS), lambda: run(0))
    count = (slow - fast) / ROUND_TRIP_SECONDS
    figures = f"{slow:.2f} s at 300 ms; with no delay {fast:.2f} s; {count:.1f} round trips"
    report("a run of `true` on 2 hosts", figures, "at most 25", count <= 25)


if __name__ == "__main__":
    if why_not():
        sys.exit(f"not measured: {why_not()}")
    with scratch() as folder, Bed(folder / "bed") as bed:
        os.environ["PATH"] = f"{bed.bin}:{os.environ['PATH']}"
        main(bed)
    sys.exit(bool(missed))
