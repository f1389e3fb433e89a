"""A call in child processes, which have the caller's folder, variables and modules."""

import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ..calls import outcomes, payload
from ..calls.on_job import Listener
from ..calls.payload import Call
from ..clouds import computer
from ..common import probe
from ..errors import CommandError
from ..lines import LineSplitter, last_lines

_LAST_OUTPUT_SECONDS = 5


def call(wanted: Call, size: int, env: dict[str, str], listener: Listener, logs: Path) -> list[Any]:
    with tempfile.TemporaryDirectory(prefix="gpulaunch-call-") as name:
        folder = Path(name)
        payload.pack(wanted, folder, with_modules=False)
        shared = _environment(size, env) | {"GPULAUNCH_OUTPUT_DIR": name}
        ended: queue.Queue[_Worker] = queue.Queue()
        workers: list[_Worker] = []
        try:
            for rank in range(size):
                workers.append(_Worker(rank, folder, shared, logs, listener, ended))
            failed = next((w for w in (ended.get() for _ in workers) if w.process.returncode), None)
        finally:
            for worker in workers:
                worker.end()
        if failed:
            raise outcomes.cause(folder, failed.rank) or failed.error()
        return outcomes.results(folder)


def default_size() -> int:
    return len(computer.gpus()) or probe.cpus()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _environment(size: int, env: dict[str, str]) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(max(1, probe.cpus() // size)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ours = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "GROUP_RANK": "0",
        "GPULAUNCH_CALLER": str(os.getpid()),
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    return defaults | dict(os.environ) | env | ours


class _Worker:
    def __init__(
        self,
        rank: int,
        folder: Path,
        env: dict[str, str],
        logs: Path,
        listener: Listener,
        ended: "queue.Queue[_Worker]",
    ) -> None:
        self.rank = rank
        self._log = logs / f"rank-{rank}.log"
        self.process = subprocess.Popen(
            [sys.executable, "-m", payload.WORKER, folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            start_new_session=True,  # So that its own children, such as data loaders, end with it.
        )
        self._reader = threading.Thread(
            target=self._read, args=[self.process.stdout, listener], daemon=True
        )
        self._reader.start()
        threading.Thread(target=self._report, args=[ended], daemon=True).start()

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._reader.join(_LAST_OUTPUT_SECONDS)

    def error(self) -> CommandError:
        code = self.process.returncode
        how = f"failed with status {code}" if code > 0 else f"was killed by signal {-code}"
        return CommandError(
            f"rank {self.rank} {how}",
            last_lines(self._log.read_bytes()),
            f"Its whole log: {self._log}",
            status=code,
        )

    def _report(self, ended: "queue.Queue[_Worker]") -> None:
        self.process.wait()
        ended.put(self)

    def _read(self, output: IO[bytes], listener: Listener) -> None:
        splitter = LineSplitter()
        with output, self._log.open("wb", buffering=0) as log:
            while data := os.read(output.fileno(), 65536):
                log.write(data)
                listener(f"r{self.rank}", splitter.feed(data))
        listener(f"r{self.rank}", splitter.finish())
