"""Logging in with paramiko, for machines whose keys are ours. No ssh config is read."""

import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import paramiko
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from ..errors import MachineError
from ..timeouts import silence_seconds
from . import login
from .stream import Stream

_WINDOW_BYTES = 16 << 20

# Every failure reaches the user as our own error; paramiko would also print its traceback.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class ParamikoSsh:
    """How to log in to one machine, with one key and a pinned host key."""

    host: str
    user: str
    key_file: str
    host_key: str  # "type base64", or several such lines of one type. No other is accepted.
    port: int = 22
    python: str | None = None
    connect_timeout: float | None = None  # Seconds for the TCP connection, if fewer than usual.
    proxy: str = ""  # Shell text that connects its input and output to the machine's sshd.

    def open(self, label: str) -> Stream:
        return self.log_in(label).open(self.python, is_last=True)

    def log_in(self, label: str) -> "Login":
        seconds = silence_seconds() * 0.75
        proxy = _Proxy(self.proxy) if self.proxy else None
        try:
            connection = proxy.socket if proxy else self._dial(self.connect_timeout or seconds)
        except OSError as error:
            raise login.unreachable(label, error.strerror or str(error)) from None
        transport = paramiko.Transport(connection, default_window_size=_WINDOW_BYTES)
        opened = Login(transport, label, proxy)
        with opened.guarded():
            self._log_in(transport, label, seconds)
        transport.set_keepalive(max(1, round(seconds / 3)))
        return opened

    def _dial(self, seconds: float) -> socket.socket:
        connection = socket.create_connection((self.host, self.port), seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _log_in(self, transport: paramiko.Transport, label: str, seconds: float) -> None:
        accepted = [line.split()[:2] for line in self.host_key.splitlines()]
        kind = accepted[0][0]
        expected = [key for _, key in accepted]
        changed = login.changed_host_key(label, "Release the machine, and make a new one.")
        options = transport.get_security_options()
        options.key_types = ["rsa-sha2-512", "rsa-sha2-256"] if kind == "ssh-rsa" else [kind]
        transport.banner_timeout = transport.auth_timeout = seconds
        try:
            transport.start_client(timeout=seconds)
        except paramiko.ssh_exception.IncompatiblePeer as error:
            raise changed if "host key" in str(error) else error from None
        if transport.get_remote_server_key().get_base64() not in expected:
            raise changed
        try:
            key = _read_key(self.key_file)
        except (OSError, ValueError, TypeError) as error:
            problem = f"cannot read {self.key_file}, the key to {label}: {error}"
            raise MachineError(problem) from None
        try:
            transport.auth_publickey(self.user, key)
        except paramiko.AuthenticationException as error:
            if not transport.is_active() or "timeout" in str(error):
                raise
            remedy = f"Check that {self.key_file} is the key of its user {self.user}."
            raise login.refused_key(label, remedy) from None


def _read_key(path: str) -> paramiko.PKey:
    """Read a key that gpulaunch has made.

    paramiko would test an RSA key's primes twice at each login, which stops all other threads.
    """
    key = load_ssh_private_key(Path(path).read_bytes(), None, unsafe_skip_rsa_key_validation=True)
    if isinstance(key, RSAPrivateKey):
        return paramiko.RSAKey(key=key)
    return paramiko.PKey.from_path(path)


class Login:
    """One connection, over which several programs may be started in turn."""

    def __init__(self, transport: paramiko.Transport, label: str, proxy: "_Proxy | None") -> None:
        self._transport = transport
        self._label = label
        self._proxy = proxy

    def open(self, python: str | None = None, is_last: bool = False) -> Stream:
        """Start a Python process. With `is_last`, closing its stream closes the connection."""
        seconds = silence_seconds() * 0.75
        with self.guarded():
            session = self._transport.open_session(timeout=seconds)
            # paramiko sets no limit on its wait for the answer to this request.
            limit = threading.Timer(seconds, self._transport.close)
            limit.start()
            try:
                session.exec_command(login.command(python))
            finally:
                limit.cancel()
        return _Session(session, self._label, self.close if is_last else session.close)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Close the connection on any error, and report a network error as Unreachable."""
        try:
            yield
        except BaseException as error:
            said = self.close()
            if isinstance(error, paramiko.SSHException | OSError | EOFError):
                cause = said or str(error) or "the connection was closed"
                raise login.unreachable(self._label, cause) from None
            raise

    def close(self) -> str:
        """Close the connection. Returns the last words of the proxy command, if it had any."""
        with suppress(OSError):
            self._transport.sock.shutdown(socket.SHUT_RDWR)
        self._transport.close()
        return self._proxy.close() if self._proxy else ""


class _Proxy:
    def __init__(self, command: str) -> None:
        self.socket, far_end = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with far_end:
            self._process = subprocess.Popen(
                ["sh", "-c", command],
                stdin=far_end.fileno(),
                stdout=far_end.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )

    def close(self) -> str:
        if self._errors.closed:
            return ""
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.socket.close()
        with self._errors:
            self._errors.seek(0)
            return "; ".join(self._errors.read().decode(errors="replace").strip().splitlines()[-2:])


class _Session:
    def __init__(self, session: paramiko.Channel, label: str, end: Callable[[], object]) -> None:
        self._end = end
        self._session = session
        self._label = label

    def recv(self, size: int) -> bytes:
        return self._session.recv(size)

    def sendall(self, data: bytes) -> None:
        # paramiko copies all that is left after each packet, so it is given little at a time.
        for start in range(0, len(data), 1 << 17):
            self._session.sendall(data[start : start + (1 << 17)])

    def close(self) -> MachineError:
        session = self._session
        if session.eof_received:
            session.status_event.wait(2)
        status = session.exit_status if session.exit_status_ready() else None
        errors = b""
        with suppress(OSError):
            errors = session.recv_stderr(1 << 16) if session.recv_stderr_ready() else b""
        self._end()
        return login.explain_exit(self._label, status, errors.decode(errors="replace").strip())
