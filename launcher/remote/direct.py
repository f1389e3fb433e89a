"""Logging in with paramiko, for machines whose keys are ours. No ssh config is read."""

import logging
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass

import paramiko

from ..errors import MachineError
from . import login
from .stream import Stream, silence_seconds

_WINDOW_BYTES = 16 << 20

# Every failure reaches the user as our own error; paramiko would also print its traceback.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Direct:
    host: str
    user: str
    key_file: str
    host_key: str  # "type base64". No other is accepted.
    port: int = 22
    python: str | None = None

    def open(self, label: str) -> Stream:
        seconds = silence_seconds() * 0.75
        try:
            connection = socket.create_connection((self.host, self.port), seconds)
        except OSError as error:
            raise login.unreachable(label, error.strerror or str(error)) from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport = paramiko.Transport(connection, default_window_size=_WINDOW_BYTES)
        try:
            self._log_in(transport, label, seconds)
            transport.set_keepalive(max(1, round(seconds / 3)))
            session = transport.open_session(timeout=seconds)
            # paramiko sets no limit on its wait for the answer to this request.
            limit = threading.Timer(seconds, transport.close)
            limit.start()
            try:
                session.exec_command(login.command(self.python))
            finally:
                limit.cancel()
        except BaseException as error:
            transport.close()
            if isinstance(error, paramiko.SSHException | OSError | EOFError):
                raise login.unreachable(label, str(error) or "the connection was closed") from None
            raise
        return _Session(transport, session, label)

    def _log_in(self, transport: paramiko.Transport, label: str, seconds: float) -> None:
        kind, expected = self.host_key.split()[:2]
        changed = login.changed_host_key(label, "Release the machine, and make a new one.")
        options = transport.get_security_options()
        options.key_types = ["rsa-sha2-512", "rsa-sha2-256"] if kind == "ssh-rsa" else [kind]
        transport.banner_timeout = transport.auth_timeout = seconds
        try:
            transport.start_client(timeout=seconds)
        except paramiko.ssh_exception.IncompatiblePeer as error:
            raise changed if "host key" in str(error) else error from None
        if transport.get_remote_server_key().get_base64() != expected:
            raise changed
        try:
            key = paramiko.PKey.from_path(self.key_file)
        except (OSError, ValueError, TypeError) as error:
            raise MachineError(
                f"cannot read {self.key_file}, the key to {label}: {error}"
            ) from None
        try:
            transport.auth_publickey(self.user, key)
        except paramiko.AuthenticationException as error:
            if not transport.is_active() or "timeout" in str(error):
                raise
            remedy = f"Check that {self.key_file} is the key of its user {self.user}."
            raise login.refused_key(label, remedy) from None


class _Session:
    def __init__(
        self, transport: paramiko.Transport, session: paramiko.Channel, label: str
    ) -> None:
        self._transport = transport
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
        with suppress(OSError):
            self._transport.sock.shutdown(socket.SHUT_RDWR)
        self._transport.close()
        return login.explain_exit(self._label, status, errors.decode(errors="replace").strip())
