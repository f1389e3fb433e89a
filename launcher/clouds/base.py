"""What every cloud provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..plan.facts import Facts
from ..plan.shell import Placeholder
from ..remote.channel import Channel
from ..remote.openssh import OpenSsh

RUNNING, STOPPED = "running", "stopped"


@dataclass(frozen=True)
class Request:
    """The machines that a job wants."""

    count: int | None = None  # None leaves it to the cloud.
    instance_type: str = ""
    image: str = ""
    disk_size: int | None = None
    spot: bool = False
    hosts: Sequence[str] = ()  # Lines of a hosts file.


@dataclass(frozen=True)
class Machine:
    job: str
    job_id: str  # Random, so that a later job of the same name is never mistaken for this one.
    state: str
    created: float
    public_address: str
    zone: str
    instance_type: str
    image: str
    facts: Facts
    host: str = ""  # Its line in the hosts file.
    ssh_port: int = 22  # At its private address.
    access: Mapping[str, Any] = field(default_factory=dict)  # For its cloud alone to read.

    @property
    def label(self) -> str:
        host = f" ({self.host.split()[0]})" if self.host else ""
        return f"machine {self.facts.index} of {self.job}{host}"


@dataclass(frozen=True)
class Preview:
    """What `create` would do."""

    machines: Sequence[Facts]
    requests: Sequence[Mapping[str, Any]] = ()
    notes: Sequence[str] = ()
    placeholders: Sequence[Placeholder] = ()


@dataclass(frozen=True)
class Needs:
    """What a run is sure to need of its machines."""

    modules: Sequence[str] = ()
    programs: Sequence[str] = ()
    memory: int = 0  # Bytes, on all machines together.


class Cloud(Protocol):
    name: str

    def machines(self, job: str | None = None) -> list[Machine]:
        """The machines that exist, of one job or of all, ordered by job and index."""

    def preview(self, job: str, request: Request, *, online: bool) -> Preview:
        """Changes nothing. Unless `online`, it needs no credentials and no network."""

    def check(self, needs: Needs) -> None:
        """Raise UsageError if new machines are known to lack something."""

    def create(self, job: str, job_id: str, request: Request) -> list[Machine]:
        """Make all of a new job's machines, or none."""

    def connect(self, machine: Machine) -> Channel:
        """Start the agent. Raises MachineError if the machine is stopped or gone."""

    def ssh(self, machine: Machine) -> OpenSsh | None:
        """How a person logs in. None if the machine is this computer."""

    def start(self, machine: Machine) -> None: ...

    def stop(self, machine: Machine) -> None:
        """End its processes and keep its files."""

    def release(self, machine: Machine) -> None:
        """Give it up for good. Releasing what is gone succeeds."""

    def forget(self, machine: Machine) -> None:
        """Drop a machine that cannot be reached from the list, leaving what is on it."""

    def logdir_root(self, machine: Machine) -> str:
        """Where the log folders of `Task.logdir` are made."""
