"""What every cloud provides."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from ..plan.facts import Facts
from ..plan.shell import Placeholder
from ..spec.rental import Rental
from .billing import Bill, Limits
from .capabilities import Capabilities

if TYPE_CHECKING:
    from ..remote.channel import Channel
    from ..remote.openssh import OpenSsh

STARTING, RUNNING, STOPPED = "starting", "running", "stopped"

# In the id of a sweep's job, before the sweep's token. It is stored data, as the tags are.
SWEEP_MARK = "-of-"


@dataclass(frozen=True)
class Request:
    """The machines that a job wants."""

    count: int | None = None  # None leaves it to the cloud.
    hosts: Sequence[str] = ()  # Lines of a hosts file.
    rental: Rental = field(default_factory=Rental)
    has_fallback: bool = False  # With no capacity, the same new job is asked for with fewer.
    on_demand_only: bool = False  # The user said so, and a job of spot machines will not do.
    has_controller: bool = False  # One is rented beside the machines.

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Request":
        return cls(
            count=settings.get("machines"),
            hosts=settings.get("hosts", ()),
            rental=Rental.of(settings),
            on_demand_only=settings.get("spot") is False,
        )


@dataclass(frozen=True)
class Machine:
    """One machine of a job, as its cloud describes it at one moment."""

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
    id: str = ""  # Tells it from another that had, or will have, its index.
    region: str = ""
    spot: bool = False
    price: float | None = None  # For an hour, when it was rented. None if unknown or free.
    currency: str = ""
    note: str = ""  # What its cloud says of its state.
    is_stopping: bool = False  # It counts as stopped, but may be on its way to being gone.
    bills: bool = False  # It is stopped, and bills as if it ran.
    is_controller: bool = False  # It supervises the job, and `job_id` is an id of its own.

    @property
    def index(self) -> int:
        return self.facts.index

    @property
    def label(self) -> str:
        host = f" ({self.host.split()[0]})" if self.host else ""
        if self.is_controller:
            return f"the controller of {self.job}{host}"
        return f"machine {self.facts.index} of {self.job}{host}"


@dataclass(frozen=True)
class RentedJob:
    """What the client knows of a job on a cloud that bills, at one moment."""

    cloud: str
    job: str
    job_id: str
    account: str
    owner: str
    regions: Sequence[str]  # Where it may have something.
    # What it was made with. None if its keys are not on this client, or not made yet.
    rental: Rental | None
    has_machines: bool  # As last listed.
    bill: Bill
    limits: Limits
    idle_timeout: float | None
    ssh_ranges: Sequence[str] = ()  # Who may reach port 22.


@dataclass(frozen=True)
class Lapse:
    """Why a job's limit enforcer cannot do its work, and what follows from that."""

    text: str
    remedy: str
    since: float


class ClientLine(str):
    """A line of a `Preview` that holds only if this computer supervises."""

    instead: str  # What holds with a controller, if anything does.

    def __new__(cls, text: str, instead: str = "") -> "ClientLine":
        line = super().__new__(cls, text)
        line.instead = instead
        return line


@dataclass(frozen=True)
class Preview:
    """What `create` would do."""

    machines: Sequence[Facts]
    requests: Sequence[Mapping[str, Any]] = ()
    notes: Sequence[str] = ()
    placeholders: Sequence[Placeholder] = ()
    cost: Sequence[str] = ()  # The price and the limits, to which the user has to agree.
    disk: int | None = None  # The bytes of the largest disk that any of them may get, if known.
    # For the environment of a process that soon calls `create`, which then need not ask again.
    variables: Mapping[str, str] = field(default_factory=dict)
    architectures: Sequence[str] = ()  # Those that they may have, if known, by Docker's names.
    has_nat_gateway: bool = False  # `create` makes one only if the `Rental` then says so.


@dataclass(frozen=True)
class Needs:
    """What a run is sure to need of its machines."""

    modules: Sequence[str] = ()
    programs: Sequence[str] = ()
    memory: int = 0  # Bytes, on all machines together.


def _log(text: str) -> None:
    import logging  # Slow to import, and only the Python API needs it.

    logging.getLogger("gpulaunch").warning("%s", text)


@dataclass(frozen=True)
class Observer:
    """The callbacks of whoever waits for machines."""

    say: Callable[[str], None] = _log
    # Called often, and before each request that costs money. If it raises, all is undone.
    check: Callable[[], None] = lambda: None
    # Called as soon as a new machine accepts logins, in a thread of that machine's own.
    ready: Callable[[Machine], None] = lambda machine: None
    # Called with the hourly price of each request, and the ids that it replaces, before it is sent.
    before_renting: Callable[[float, Collection[str]], None] = lambda price, leaving: None


class Cloud(Protocol):
    """A source of machines: this computer, the user's hosts, or a provider that rents them."""

    name: str
    capabilities: Capabilities

    def machines(self, job: str | None = None, *, online: bool = True) -> list[Machine]:
        """Return the machines that exist, of one job or of all, ordered by job and index.

        Raises CloudError if the cloud cannot be asked. Unless `online`, they are as last seen.
        """

    def preview(self, job: str, request: Request, *, online: bool) -> Preview:
        """Say what `create` would do. Unless `online`, it needs no credentials and no network."""

    def preview_reuse(
        self,
        job: str,
        request: Request,
        existing: Sequence[Machine],
        missing: Sequence[int],
        online: bool,
    ) -> Preview:
        """Say what it takes to start a job that exists, and to add the machines that it lacks."""

    def why_unsuitable(self, machines: Sequence[Machine], request: Request) -> str:
        """Return how a job's machines differ from a request, or "". It follows "the job NAME"."""

    def why_cannot_add(self, beside: Machine, request: Request) -> str:
        """Return why `add` is sure to fail to bring the job to the request's size, or ""."""

    def check(self, needs: Needs) -> None:
        """Raise UsageError if new machines are known to lack something."""

    def create(self, job: str, job_id: str, request: Request, observer: Observer) -> list[Machine]:
        """Make all of a new job's machines, or none. Safe to repeat after a kill."""

    def add(
        self,
        beside: Machine,
        indexes: Sequence[int],
        request: Request,
        observer: Observer,
        *,
        leaving: Sequence[Machine] = (),
        elsewhere: bool = False,
    ) -> list[Machine]:
        """Make more machines like `beside`, which may be gone, for its job: all or none.

        They are in its zone, or with `elsewhere` together in another. The machines in `leaving`
        will be released as soon as these are up, so they do not count towards the spending rate.
        Raises NoCapacity. Safe to repeat after a kill: an index that is taken is not made again.
        """

    def check_not_released(self, job: str) -> None:
        """Raise ReleasedElsewhere if another computer has released the job."""

    def renumber(self, machine: Machine, index: int) -> Machine:
        """Give it an index that is free. Its files stay where they are."""

    def connect(self, machine: Machine) -> "Channel":
        """Start the agent. Raises MachineError if the machine is stopped or gone."""

    def ssh(self, machine: Machine) -> "OpenSsh | None":
        """Return how a person logs in. None if the machine is this computer."""

    def start_cost(self, machines: Sequence[Machine]) -> list[str]:
        """Return the price of starting those that are stopped, as `Preview.cost` has it."""

    def start(self, machines: Sequence[Machine], observer: Observer) -> None:
        """Start stopped machines. Their addresses may change."""

    def check_stop(self, machines: Sequence[Machine]) -> None:
        """Raise UsageError if `stop` would refuse them."""

    def stop(self, machines: Sequence[Machine]) -> None:
        """End their processes and keep their files."""

    def release(self, machines: Sequence[Machine]) -> None:
        """Give them up for good. Releasing what is gone succeeds.

        If only some fail, JobError has their errors.
        """

    def destroy(self, machine: Machine) -> None:
        """Release it as abruptly as a preemption would. Only if `capabilities.may_destroy`."""

    def forget(self, machine: Machine) -> None:
        """Drop a machine that cannot be reached from the list, leaving what is on it."""

    def close(self, job: str, job_id: str | None) -> None:
        """End a job, or with no id any of that name: whatever it has besides released machines."""

    def logdir_root(self, machine: Machine) -> str:
        """Return where the log folders of `Task.logdir` are made."""


def difference(machine: Machine, rental: Rental, **more: Sequence[str]) -> str:
    """Return how a machine lacks the type, the image or other attributes that are wanted, or ""."""
    images = [rental.image] if rental.image else []
    for what, wanted in {"instance_type": rental.instance_type, "image": images, **more}.items():
        found = getattr(machine, what)
        if wanted and found not in (*wanted, ",".join(wanted)):
            return f"exists with {what} {found!r}, not {','.join(wanted)!r}"
    return ""
