"""A byte stream to a Python process on a machine, and the first words said over it."""

import io
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ..errors import MachineError, Unreachable

_MOST_CHATTER = 4 << 20
_READY = str(7**20).encode()
# Says that it is there, then runs the first line of its input that is not blank. It has no quotes,
# backslashes or "!", so that it means the same to every login shell.
STARTER = (
    "import sys;print(chr(10)+str(7**20),flush=True);"
    "exec(next(line for line in sys.stdin.buffer if line.strip()))"
)


class Stream(Protocol):
    """The input and output of `python -c STARTER` on a machine."""

    def recv(self, size: int, /) -> bytes: ...

    def sendall(self, data: bytes, /) -> None: ...

    def close(self) -> MachineError:
        """End the connection, waking any reader or writer. Returns why it had ended, if known."""


class ProcessStream:
    """A stream through a child process. `explain` turns its status and stderr into an error."""

    def __init__(
        self,
        argv: Sequence[str],
        explain: Callable[[int | None, str], MachineError],
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self._explain = explain
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # A socket, unlike a pipe, can be shut while another process still holds its far end.
        self._socket, far_end = socket.socketpair()
        self._has_ended = False
        with far_end:
            # In its own session, Ctrl-C at the terminal does not cut what clean-up needs.
            self._process = subprocess.Popen(
                argv,
                stdin=far_end.fileno(),
                stdout=far_end.fileno(),
                stderr=self._errors,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )

    def recv(self, size: int) -> bytes:
        try:
            data = self._socket.recv(size)
        except ConnectionResetError:
            data = b""
        self._has_ended = not data
        return data

    def sendall(self, data: bytes) -> None:
        self._socket.sendall(data)

    def close(self) -> MachineError:
        if self._has_ended:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
        status = self._process.poll()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        threading.Thread(target=self._reap, daemon=True).start()
        with self._errors:
            self._errors.seek(0)
            return self._explain(status, self._errors.read().decode(errors="replace").strip())

    def _reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # It tidies up and ends, unless the network is down.
        self._process.kill()
        self._process.wait()


class WatchedStream:
    """A stream that is closed when nothing has come over it for too long."""

    def __init__(self, stream: Stream, label: str, silence: float) -> None:
        self.label = label
        self.reader = io.BufferedReader(_Reader(stream, self._heard), 1 << 16)
        self.error: MachineError | None = None
        self._stream = stream
        self._silence = silence
        self._quiet_since = time.monotonic()
        self._closing = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._quiet_since

    def start(self, program: str) -> None:
        """Have the Python process at the far end run a program."""
        self.send(b"\n" * 8)  # For a start-up file that reads its input.
        self.read_until(_READY)
        self.send(f"exec({program!a})\n".encode())

    def send(self, data: bytes) -> None:
        with suppress(OSError, EOFError):  # The reader finds out why.
            self._stream.sendall(data)

    def read_until(self, *wanted: bytes) -> bytes:
        """Skip lines up to one that starts with any of these, and return that one."""
        room = _MOST_CHATTER
        try:
            while not (line := self.reader.readline(_MOST_CHATTER)).startswith(wanted):
                if not line:
                    raise EOFError
                if (room := room - len(line)) <= 0:
                    raise self.close(
                        MachineError(
                            f"{self.label} printed over 4 MiB at the login",
                            "Look for a shell start-up file there that prints without end.",
                        )
                    )
            return line
        except (EOFError, OSError):
            raise self.close() from None  # The error that explains the stream's end.

    def close(self, reason: MachineError | None = None) -> MachineError:
        """Close it, and return the error that explains its end. The first reason given stays."""
        with self._closing:
            if self.error is None:
                own = self._stream.close()
                self.error = reason or own
                self._closed.set()
            return self.error

    def detach(self) -> None:
        """Stop watching, and leave the stream open for another user. Nothing may be unread."""
        self._closed.set()

    def _heard(self) -> None:
        self._quiet_since = time.monotonic()

    def _watch(self) -> None:
        while not self._closed.wait(self._silence / 10):
            if self.silent_seconds > self._silence:
                self.close(
                    Unreachable(
                        f"{self.label} has not answered for {self._silence:g} s",
                        "Check that it is up, that the network reaches it, and that no shell "
                        "start-up file there waits for something.",
                    )
                )


class _Reader(io.RawIOBase):
    def __init__(self, stream: Stream, heard: Callable[[], None]) -> None:
        self._stream = stream
        self._heard = heard

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.recv(min(len(buffer), 1 << 18))
        buffer[: len(data)] = data
        self._heard()
        return len(data)
