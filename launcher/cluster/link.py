"""A machine together with the connection to it."""

import os
import posixpath
import threading
import weakref
from typing import Any

from ..clouds.base import Cloud, Machine
from ..remote.channel import Channel

# The longest that one request waits on the machine, so that an abandoned one ends soon.
PATIENCE = 5.0


class Link:
    """Connects on first use, and again after the connection is lost."""

    def __init__(self, cloud: Cloud, machine: Machine) -> None:
        self.cloud = cloud
        self.machine = machine
        self.facts = machine.facts
        self.index = machine.facts.index
        self._channel: Channel | None = None
        self._connecting = threading.Lock()

    @property
    def channel(self) -> Channel:
        with self._connecting:
            if not (self._channel and self._channel.is_open):
                self._channel = Channel(self.cloud.connect(self.machine), self.machine.label)
                weakref.finalize(self, self._channel.close)
            return self._channel

    def call(self, operation: str, **arguments: Any) -> Any:
        return self.channel.call(operation, **arguments)

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def path(self, path: str | os.PathLike[str], start: str | None = None) -> str:
        """An absolute path. `~` is the machine's home, where relative paths start by default."""
        text = os.fspath(path)
        if text == "~" or text.startswith("~/"):
            text, start = text[1:].lstrip("/"), None
        return posixpath.normpath(posixpath.join(start or self.facts.home, text))

    def write(self, path: str, data: bytes, *, private: bool = False) -> None:
        self.channel.exchange("write", data, path=path, private=private)

    def read(self, path: str) -> bytes:
        return self.channel.exchange("read", path=path)[1]


def new_name() -> str:
    """A name for a command or a job that nothing else has."""
    return os.urandom(8).hex()
