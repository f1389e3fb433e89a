"""One long-lived connection to a machine's agent, shared by any number of threads."""

import hashlib
import itertools
import json
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, Protocol

from .. import agent
from ..agent import wire
from ..errors import MachineError

# The agent's source is the first line of its input. It is unpacked once for each version, because
# the processes that outlive the connection need it on disk.
_LOADER = """\
import json, os, sys
root = os.path.expanduser(sys.argv[1])
version, sources = json.loads(sys.stdin.buffer.readline())
code = os.path.join(root, "code", version)
if not os.path.isdir(code):
    if not os.path.isdir(root):
        os.mkdir(root, 0o700)
    partial = "%s.%d" % (code, os.getpid())
    os.makedirs(partial + "/gpulaunch_agent")
    for name, text in sources.items():
        with open(partial + "/gpulaunch_agent/" + name, "wb") as file:
            file.write(text.encode())
    try:
        os.rename(partial, code)
    except OSError:
        import shutil
        shutil.rmtree(partial)
sys.path.insert(0, code)
from gpulaunch_agent.server import serve
serve(root)
"""

STATE_FOLDER = ".gpulaunch-agent"
AGENT_ARGUMENTS = ("-I", "-S", "-c", _LOADER, f"~/{STATE_FOLDER}")


class Stream(Protocol):
    """The input and output of `python *AGENT_ARGUMENTS` on a machine."""

    reader: IO[bytes]
    writer: IO[bytes]

    def close(self) -> str:
        """End the connection. Returns what the far side said on its error output."""


class ProcessStream:
    """A stream through a child process."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: Path) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # In its own session, Ctrl-C at the terminal does not cut the link that clean-up needs.
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        assert self._process.stdout and self._process.stdin
        self.reader, self.writer = self._process.stdout, self._process.stdin

    def close(self) -> str:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self.writer.close()
        with self._errors:
            self._errors.seek(0)
            return self._errors.read().decode(errors="replace")[-2000:].strip()


class Channel:
    def __init__(self, stream: Stream, label: str) -> None:
        self.label = label
        self._stream = stream
        self._ids = itertools.count()
        self._pending: dict[int, Future[tuple[Any, bytes]]] = {}
        self._sending = threading.Lock()
        self._closing = threading.Lock()
        self._lost: str | None = None
        with suppress(OSError):  # The reader reports why.
            stream.writer.write(_agent_source())
            stream.writer.flush()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self._lost is None

    def call(self, operation: str, **arguments: Any) -> Any:
        """Run one of the agent's operations. A file error there is an OSError here."""
        return self.exchange(operation, **arguments)[0]

    def exchange(self, operation: str, data: bytes = b"", **arguments: Any) -> tuple[Any, bytes]:
        """`call`, with bytes in both directions."""
        reply: Future[tuple[Any, bytes]] = Future()
        number = next(self._ids)
        request = {"id": number, "operation": operation, "arguments": arguments}
        with self._closing:
            if self._lost is not None:
                raise self._error()
            self._pending[number] = reply
        try:
            with self._sending:
                wire.send(self._stream.writer, request, data)
        except (OSError, ValueError):
            self.close()
        except KeyboardInterrupt:
            self.close()  # Half a frame may have gone.
            raise
        return reply.result()

    def close(self) -> None:
        with self._closing:
            if self._lost is None:
                self._lost = self._stream.close()
            pending, self._pending = self._pending, {}
        for reply in pending.values():
            reply.set_exception(self._error())

    def _read(self) -> None:
        with suppress(EOFError, OSError, ValueError), self._stream.reader as reader:
            while reader.readline() not in (wire.GREETING, b""):
                pass
            while True:
                self._deliver(*wire.receive(reader))
        self.close()

    def _deliver(self, header: dict[str, Any], data: bytes) -> None:
        with self._closing:
            reply = self._pending.pop(header["id"], None)
        if reply is None:
            return
        if "value" in header:
            reply.set_result((header["value"], data))
        elif "fault" in header:
            reply.set_exception(MachineError(f"the agent failed on {self.label}", header["fault"]))
        else:
            number, reason = header["os_error"]
            reason = f"{reason} on {self.label}"
            reply.set_exception(
                OSError(number, reason, header["path"]) if number else OSError(reason)
            )

    def _error(self) -> MachineError:
        return MachineError(f"lost the connection to {self.label}", self._lost or "")


@cache
def _agent_source() -> bytes:
    folder = Path(agent.__file__).parent
    paths = sorted(path for path in folder.iterdir() if path.suffix in (".py", ".bash"))
    sources = {path.name: path.read_text("utf-8") for path in paths}
    version = hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:16]
    return json.dumps([version, sources]).encode() + b"\n"
