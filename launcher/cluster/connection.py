"""A machine together with the connection to it."""

from __future__ import annotations

import os
import posixpath
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ..clouds.base import Cloud, Machine
from ..errors import MachineError, Unreachable
from ..remote.client import AgentClient
from ..timeouts import reconnect_seconds

if TYPE_CHECKING:
    from ..remote.channel import Channel

T = TypeVar("T")

# The longest that one request waits on the machine, so that an abandoned one ends soon.
LONG_POLL_SECONDS = 5.0


class Connection:
    """One machine, and the channel to its agent, which is opened on first use and after a loss."""

    def __init__(self, cloud: Cloud, machine: Machine) -> None:
        self.cloud = cloud
        self.machine = machine
        self.facts = machine.facts
        self.index = machine.facts.index
        self.start = machine.facts.home  # Where relative paths start.
        # Told of each failed try, with its number from 0. It may raise, to end the waiting.
        self.on_loss: Callable[[MachineError, int], None] = lambda error, number: None
        self.given_up: MachineError | None = None  # While set, requests fail with it at once.
        self.waits_for_reconnect = False  # While set, any failure to connect is waited out.
        self._channel: Channel | None = None
        self._connecting = threading.Lock()

    @property
    def channel(self) -> Channel:
        with self._connecting:
            if self.given_up:
                raise self.given_up
            if not (self._channel and self._channel.is_open):
                self._channel = self.cloud.connect(self.machine)
                weakref.finalize(self, self._channel.close)
            return self._channel

    @property
    def is_connected(self) -> bool:
        return bool(self._channel and self._channel.is_open)

    @property
    def silent_seconds(self) -> float | None:
        """How long ago the machine was last heard. None if it never was."""
        return self._channel.silent_seconds if self._channel else None

    @property
    def agent(self) -> AgentClient:
        """A client that connects again, and repeats its request, when the channel is lost."""
        return AgentClient(self)

    @property
    def agent_if_connected(self) -> AgentClient | None:
        """A client that tries once, over the channel that is open. None if there is none."""
        return self._channel.agent_if_connected if self._channel and not self.given_up else None

    def request(self, operation: str, arguments: dict[str, Any], data: bytes) -> Any:
        """Send a request for `AgentClient`, again over a new channel if need be."""
        return self.retry(lambda channel: channel.request(operation, arguments, data))

    def retry(self, action: Callable[[Channel], T]) -> T:
        """Call `action`, which must be safe to repeat, with a new channel after each loss.

        A machine that never answered is not waited for.
        """
        deadline = None
        tries = 0
        while not self.given_up:
            channel = None
            try:
                return action(channel := self.channel)
            except MachineError as error:
                if self.given_up:
                    break
                deadline = deadline or time.monotonic() + reconnect_seconds()
                is_down = not (channel and channel.is_open)
                has_answered = self._channel is not None
                may_return = has_answered and isinstance(error, Unreachable)
                is_waiting = may_return and time.monotonic() < deadline
                if not (is_waiting or (is_down and self.waits_for_reconnect)):
                    raise
                self.on_loss(error, tries)
                time.sleep(min(0.2 * tries, 3))
                tries += 1
        raise self.given_up

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def give_up(self, error: MachineError) -> None:
        """Fail all requests, those that wait too."""
        self.refuse_requests(error)
        self.close()

    def refuse_requests(self, error: MachineError) -> None:
        """Fail all new requests. The channel stays open, and its cloud may use it."""
        self.given_up = self.given_up or error

    def rebind(self, machine: Machine) -> None:
        """Take note of the machine's new index or address."""
        self.machine = machine
        self.facts = machine.facts
        self.index = machine.index
        if self._channel:
            self._channel.label = machine.label
            self._channel.index = machine.index

    def path(self, path: str | os.PathLike[str], start: str | None = None) -> str:
        """Return an absolute path. `~` is the machine's home."""
        text = os.fspath(path)
        if text == "~" or text.startswith("~/"):
            text, start = text[1:].lstrip("/"), self.facts.home
        return posixpath.normpath(posixpath.join(start or self.start, text))


def new_name() -> str:
    """Return a name for a command or a job that nothing else has."""
    return os.urandom(8).hex()
