"""The first work on a job's machines. None waits for another to boot.

Each gets its host key, its agent and the job's install script by itself. A run's code does wait for
all, because it is sent once and broadcast.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..clouds.base import Cloud, Machine
from ..common.threads import in_background
from ..parallel import on_all
from .connection import Connection

if TYPE_CHECKING:
    from concurrent.futures import Future


class EarlySetup:
    """Connects to each machine as soon as it is up, and does some work there in the background."""

    def __init__(
        self, cloud: Cloud, work: Callable[[Connection], None] = lambda conn: None
    ) -> None:
        self._cloud = cloud
        self._work = work
        self._begun: dict[str, Future[Connection]] = {}

    def begin(self, machine: Machine) -> None:
        """Connect and do the work in the background. The machine may yet be released."""
        self._begun[machine.id] = in_background(self._do, machine)

    def finish(self, machines: Sequence[Machine]) -> list[Connection]:
        """Wait until the work is done on all, and return the connections by index."""

        def finish_one(machine: Machine) -> Connection:
            begun = self._begun.get(machine.id)
            return begun.result() if begun else self._do(machine)

        return on_all(sorted(machines, key=lambda machine: machine.index), finish_one)

    def _do(self, machine: Machine) -> Connection:
        conn = Connection(self._cloud, machine)
        conn.retry(lambda channel: None)  # This connects.
        self._work(conn)
        return conn
