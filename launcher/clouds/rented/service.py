"""What a cloud that rents machines has to provide: its API, in the words that all of them share.

A service keeps no state of a job and decides nothing. It backs off by itself when it is throttled
or busy, and raises CloudError, with the cause and a remedy, for what retrying will not mend. Its
methods may be called from several threads. Making one loads no SDK and needs no credentials.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...errors import CloudError, UsageError
from ...formatting import money_text
from ...spec.images import ImageEntry
from ...spec.rental import Rental
from ..base import Observer
from ..handover import Key
from .roles import Document, Request, Role

# An instance's states, besides those of a machine: starting, running and stopped.
STOPPING, GONE = "stopping", "gone"

# Why machines were refused.
CAPACITY = "no capacity"  # Here and now.
UNSUPPORTED = "not offered"  # In this zone, however long we wait.
PRICE = "above the price limit"
QUOTA = "over quota"  # For this type and market in the whole region.
QUOTA_HELD = "over quota for now"  # The same, until machines that are ending have gone.
QUOTA_HELD_SECONDS = 15 * 60  # How long that is waited for. GPU machines take five or more to end.


class Refusal(CloudError):
    """Nothing was rented, and another offer may do better."""

    def __init__(self, kind: str, message: str, *details: str, code: str = "") -> None:
        super().__init__(message, *details, code=code)
        self.kind = kind


class NoRoomInGroup(Refusal):
    """There is no capacity in the job's placement group. The rest of the zone may have some."""


class Unanswered(CloudError):
    """The request may or may not have been carried out."""


@dataclass(frozen=True)
class Identity:
    """Whose credentials are in use."""

    account: str
    user: str | None  # None where the credentials have no name that lasts.


@dataclass(frozen=True)
class Expiry:
    """The end of credentials that do not renew themselves."""

    what: str  # As in "the keys in AWS_ACCESS_KEY_ID".
    time: float | None  # None if they do not say.
    is_sign_in: bool = False  # They renew themselves until a sign-in ends, commonly after hours.


@dataclass(frozen=True)
class InstanceType:
    """A kind of machine, and its hardware."""

    name: str
    gpu: str = ""  # As in "H100".
    gpus: int = 0
    gpu_mib: int = 0  # Of each.
    cpus: int = 0
    memory_gib: float = 0
    fabric: int = 0  # How many EFA or eRDMA interfaces it can have.
    cards: int = 1
    arch: str = "x86_64"
    local_bytes: int | None = None  # Of its own disks together. None if not known.

    @property
    def cuda_gpus(self) -> int:
        """How many of its GPUs CUDA should find: none of other makers'."""
        makers = ("amd", "radeon", "intel", "gaudi", "ppu")
        return 0 if any(maker in self.gpu.lower() for maker in makers) else self.gpus


@dataclass(frozen=True)
class Offer:
    """An instance type in one zone and one market: the unit of failover."""

    region: str
    zone: str
    type: InstanceType
    spot: bool
    price: float | None = None  # For one machine and hour; None if unknown.
    currency: str = ""
    stock: str = ""  # A hint, in words, where the cloud gives one.
    prepaid_until: float | None = None  # The latest deadline, in a reservation with a price of 0.

    @property
    def label(self) -> str:
        if self.prepaid_until:
            return f"prepaid {self.type.name} in {self.zone}"
        price = "" if self.price is None else f" at {money_text(self.price, self.currency)}/h"
        return f"{'spot' if self.spot else 'on-demand'} {self.type.name} in {self.zone}{price}"


@dataclass(frozen=True)
class Image:
    """A machine image in one region."""

    id: str
    name: str = ""
    disk_size: int = 0  # GiB: the least that the root disk can have.
    user: str = ""  # Its usual login.
    arch: str = "x86_64"
    root_device: str = ""


@dataclass(frozen=True)
class LaunchRequest:
    """One all-or-nothing request for machines. Variables, and its tag, call it an order."""

    job: str
    job_id: str
    owner: str
    count: int
    offer: Offer
    image: Image
    rental: Rental
    fabric: bool  # With EFA or eRDMA.
    is_cluster: bool  # The job has, or will have, several machines.
    user_data: str  # Plain text.
    public_key: str  # The job's. The user data installs it too.
    tags: Mapping[str, str]  # For the instances and their disks.
    token: str
    expiry: float | None = None  # When the cloud itself should end them, if it can.
    allowed_ranges: Sequence[str] = ()  # They may reach port 22 too, besides the `rental`'s.


@dataclass(frozen=True)
class Instance:
    """A machine as the cloud lists it."""

    id: str
    region: str
    zone: str
    type: str
    state: str
    tags: Mapping[str, str]
    position: int  # Among those of its order, from 0.
    created: float
    spot: bool = False
    image: str = ""
    private_address: str = ""
    public_address: str = ""
    reason: str = ""  # Why it stopped or went, if the cloud says.
    ended: float | None = None  # And when.
    bills: bool = False  # It is stopped, and bills as if it ran.
    expires: float | None = None  # When the cloud is to end it by itself.
    remedy: str = ""  # What to do, if it went through a fault of the account.
    details: Mapping[str, Any] = field(default_factory=dict)  # For its service alone to read.
    network: str = ""  # The id of its VPC.


@dataclass(frozen=True)
class Resource:
    """Something of ours that is not an instance, and does not go with one."""

    kind: str  # As in "elastic address".
    id: str
    region: str
    tags: Mapping[str, str]
    bills: bool = False
    holder: str = ""  # The instance that it was made for, if only one.
    in_use: bool = False  # As far as the listing shows.
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """One line of `gpulaunch doctor`."""

    subject: str
    ok: bool | None  # None: it could not be checked.
    text: str


def try_action(subject: str, action: Callable[[], object], text: str = "allowed") -> Finding:
    """Try something for `Service.diagnose`. Both clouds answer a good dry run with an error."""
    try:
        action()
    except (CloudError, UsageError) as error:
        if getattr(error, "code", "") != "DryRunOperation":
            return Finding(subject, False, str(error))
    return Finding(subject, True, text)


def step(action: str, parameters: Mapping[str, Any], when: str = "") -> dict[str, Any]:
    """Return a request of a dry run, by the API's own names. `when` is its condition, in words."""
    return {"action": action, "parameters": parameters, **({"when": when} if when else {})}


@dataclass(frozen=True)
class Volume:
    """A data disk."""

    id: str
    name: str  # Of its set.
    zone: str
    size: int  # GiB.
    state: str
    holder: str  # The instance that it is attached to.
    snapshot: str
    serial: str  # As its machine sees it.
    device: str = ""  # Its name on a machine that shows no serials.


@dataclass(frozen=True)
class Recipe:
    """How the data disks of a set are made."""

    name: str
    zone: str
    snapshot: str
    size: int | None  # None: the snapshot's.
    is_fast: bool
    is_encrypted: bool = True  # On AWS they always are.
    tags: Mapping[str, str] = field(default_factory=dict)  # The user's own.


@dataclass(frozen=True)
class FileSystem:
    """A shared file system."""

    id: str
    state: str
    size: int  # Bytes in use.


class Storage(Protocol):
    """The data disks and shared file systems of one region."""

    def preview_attach(self, disk: str) -> list[dict[str, Any]]:
        """As `Service.preview_requests`, for `attach`."""

    def preview_share(self, owner: str, tags: Mapping[str, str]) -> list[dict[str, Any]]:
        """As `Service.preview_requests`, for `share`."""

    def volumes(self, tags: Mapping[str, str]) -> list[Volume]: ...

    def create_volume(self, recipe: Recipe, tags: Mapping[str, str], token: str) -> str: ...

    def attach(self, volume: Volume, instance: str) -> None:
        """Attach a disk, which outlives the instance. The cloud refuses one that is in use."""

    def delete_volume(self, volume: Volume) -> None: ...

    def file_systems(self, owner: str) -> list[FileSystem]: ...

    def share(
        self, owner: str, instance: str, tags: Mapping[str, str], observer: Observer
    ) -> tuple[str, str]:
        """Find or make the one for the instance's network. Returns what to mount, and how."""

    def delete_file_system(self, id: str) -> None: ...


@dataclass(frozen=True)
class NatPrices:
    """What a NAT gateway costs. A price of None is unknown."""

    hour: float | None
    gigabyte: float | None


class NatGateways(Protocol):
    """Private subnets behind a NAT gateway, on a cloud whose public addresses can run out.

    `Service.resources` lists their parts, and `Service.delete` deletes them.
    """

    def needs_addresses(self, order: LaunchRequest) -> bool:
        """Return whether each machine would take an address from the quota. Asks nothing."""

    def preview_requests(self, order: LaunchRequest) -> list[dict[str, Any]]:
        """As `Service.preview_requests`, for `make`."""

    def free_addresses(self, region: str) -> int | None:
        """Return how many the quota leaves, if it can be read."""

    def prices(self, region: str) -> NatPrices: ...

    def addresses(self, region: str, tags: Mapping[str, str]) -> list[Resource]:
        """Return the gateways' addresses with these tags. Each gateway has one while it bills."""

    def make(
        self, order: LaunchRequest, before_billing: Callable[[], None], waiting: Callable[[], None]
    ) -> None:
        """Find or make the job's gateway, and its subnet in the order's zone. Safe to repeat.

        It returns once they work, and calls `waiting` every few seconds until then.
        """


class Roles(Protocol):
    """One cloud's IAM or RAM."""

    # These need no credentials and no network.

    def jobs_policy(self, owner: str) -> Document:
        """Allow all that a supervisor does, on what has this owner's tag."""

    def pass_policy(self, role: str) -> Document:
        """Allow launching machines with this role."""

    def lookup_policy(self, role: str) -> Document:
        """Allow `exists` for this role."""

    def bucket_policy(self, name: str, folder: str, may_write: bool) -> Document:
        """Allow reading a folder or an archive in a bucket. An empty `folder` is all of it."""

    def shared_fs_policy(self, owner: str) -> Document:
        """Allow finding or making the owner's shared file system, and its mount targets."""

    def requests(self, role: Role) -> list[Request]:
        """Return what makes the role, or adds these policies to it. Its others stay."""

    def command(self, request: Request) -> list[str]:
        """Return the request as a command of the cloud's own CLI."""

    # These only read.

    def exists(self, role: str) -> bool: ...

    def try_renting(self, order: LaunchRequest) -> None:
        """Raise CloudError unless the cloud's own dry run permits this order. It needs no stock."""

    def try_releasing(self, region: str, instance: str) -> None:
        """Raise CloudError unless the cloud's own dry run permits terminating this instance."""

    # This changes things.

    def create(self, request: Request) -> bool:
        """Send a request. Returns False if what it makes exists already."""


class Service(Protocol):
    """One provider's API."""

    name: str  # As in --cloud.
    title: str  # As in a sentence.
    fabric_name: str
    region_form: str  # A pattern that each region's name matches, and no zone's.
    region_example: str
    key_kind: str  # Of the job's key: "ed25519" or "rsa".
    # Whether a machine that powers itself off stops billing. If not, `set_expiry` is used.
    power_off_ends_billing: bool
    can_stop_spot: bool
    has_topology: bool  # Whether `topology` can tell anything.
    catalog: Sequence[InstanceType]  # For dry runs; real ones ask `instance_types`.
    retired: Mapping[str, str]  # The start of a retired type's name, and its successor.
    default_type: str
    imagenet_type: str
    controller_types: Sequence[str]  # Small ones, with no GPU and at least 2 GiB.
    # Whether an owner's machines in one region share a security group, and so reach each other.
    has_shared_group: bool
    images: Sequence[ImageEntry]  # Built in. The first is the default.
    nat_gateways: NatGateways | None

    # These need no credentials and no network.

    def is_configured(self) -> bool:
        """Return whether this computer seems to have credentials."""

    def default_region(self) -> str | None: ...

    def variables(self, region: str, role: str) -> dict[str, str]:
        """Return those that give a launcher on an instance this default region, and its role."""

    def region_of(self, zone: str) -> str: ...

    def root_disk(self, rental: Rental, image: Image) -> int:
        """Return its size in GiB."""

    def check_tags(self, rental: Rental) -> None:
        """Raise UsageError for tags of the user's that the cloud would refuse."""

    def preview_requests(self, order: LaunchRequest) -> list[dict[str, Any]]:
        """Return what `prepare`, `launch` and `assign_public_ip` would ask for, on first use.

        Each is a `step`. What is known only later is a `<placeholder>`.
        """

    def storage(self, region: str) -> Storage: ...

    def roles(self) -> Roles: ...

    # These only read.

    def identity(self, region: str | None) -> Identity: ...

    def current_key(self) -> Key:
        """Return the key that this computer's settings lead to."""

    def key_expiry(self) -> Expiry | None:
        """Return when the credentials end. None if they last, or renew themselves."""

    def regions(self) -> list[str]:
        """Return those that the account can use."""

    def instance_types(self, region: str, names: Sequence[str]) -> list[InstanceType]:
        """Return the named types that the region has; with no names, all with NVIDIA GPUs."""

    def offers(
        self, region: str, types: Sequence[InstanceType], spot: bool, rental: Rental
    ) -> list[Offer]:
        """Return one for each type and zone that has it, and that the settings allow."""

    def find_image(self, region: str, source: str, owner: str) -> Image | None:
        """Find it by an id, a name pattern (the newest of that owner's) or a parameter."""

    def check(self, order: LaunchRequest) -> str | None:
        """Raise Refusal if a quota is too low, or UsageError if the user's network will not do.

        It may return a warning: that a job of this size would have no room to recover.
        """

    def instances(self, region: str, tags: Mapping[str, str]) -> list[Instance]:
        """Return all with these tags. The calls do not grow in number with them, pages aside."""

    def resources(self, region: str, tags: Mapping[str, str]) -> list[Resource]:
        """Return all with these tags, in an order in which they can be deleted."""

    def topology(self, region: str, ids: Sequence[str]) -> dict[str, list[str]]:
        """Return the network nodes above each running instance, top layer first, where known."""

    def console_output(self, region: str, instance: str) -> str:
        """Return what an instance has written to its serial console. It may hold secrets."""

    def diagnose(self, order: LaunchRequest) -> list[Finding]:
        """Check whether the permissions and quotas allow this order. Changes nothing."""

    # These change things. Each is safe to repeat, and to run beside another launcher's.

    def prepare(self, order: LaunchRequest) -> dict[str, Any]:
        """Find or make the network, tagged. Returns the request for `launch`, as plain JSON.

        What belongs to the job alone has `tags.of_job`, and what jobs share has `tags.of_owner`.
        """

    def launch(self, region: str, request: Mapping[str, Any]) -> list[str]:
        """Send the request as it is. Returns the instances' ids.

        Raises Refusal, or Unanswered if there is any doubt. Any other CloudError means that
        this call rented nothing.
        """

    def assign_public_ip(self, running: Sequence[Instance]) -> dict[str, str]:
        """Give these running instances, which lack one, a public address. Returns them by id."""

    def allow_ssh(self, order: LaunchRequest, instances: Sequence[Instance]) -> None:
        """Let the order's `allowed_ranges` reach these instances of its job, and no others."""

    def mark_released(self, region: str, name: str, tags: Mapping[str, str]) -> None:
        """Make something that costs nothing, and that `resources` lists by these tags."""

    def tag(self, region: str, instance: str, tags: Mapping[str, str]) -> None: ...

    def start(self, region: str, ids: Sequence[str]) -> None:
        """Ask stopped instances to start."""

    def stop(self, region: str, ids: Sequence[str]) -> None:
        """Stop them so that only disks bill. Raises CloudError if they go on billing."""

    def terminate(self, region: str, ids: Sequence[str]) -> list[str]:
        """Terminate them. Returns those that the cloud knows. The others are no error."""

    def set_expiry(self, region: str, ids: Sequence[str], when: float | None) -> None:
        """Have the cloud release them at that time, or as soon after as it can; None: never."""

    def delete(self, resource: Resource) -> bool:
        """Delete it. Returns False if it is still in use. Deleting what is gone succeeds."""
