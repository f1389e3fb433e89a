"""What is asked of a cloud that rents machines, with the rows of those settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from . import kinds
from .table import LIMITS, MACHINES, NETWORK, NO_FLAG, TO_RENT, rows, setting

PAID_CLOUDS = ("aws", "aliyun")


@dataclass(frozen=True)
class Rental:
    """The machines to rent, and their limits. Times are seconds; a limit of None is no limit."""

    # fmt: off
    region: tuple[str, ...] = setting((), kinds.LOCATIONS, TO_RENT,
        help="Or `all`. Several are tried, cheapest first. [default: the cloud's own setting]")
    zone: tuple[str, ...] = setting((), kinds.LOCATIONS, TO_RENT,
        help="Only these zones. Implies the region.")
    gpus: str = setting("", kinds.GPUS, TO_RENT, help="The GPUs of each machine, such as H100:8.")
    instance_type: tuple[str, ...] = setting((), kinds.INSTANCE_TYPES, TO_RENT,
        help="Several are tried, cheapest first.")
    spot: bool = setting(False, kinds.SWITCH, TO_RENT, negatable=True,
        help="Spot or on-demand machines. [default: spot for runs, on-demand for `up`]")
    max_price: float | None = setting(None, kinds.PRICE_LIMIT, TO_RENT, never_blank=True,
        help="The most for one machine and hour.")
    on_demand_fallback: bool = setting(False, kinds.SWITCH, TO_RENT,
        help="Take on-demand machines if there are no spot ones.")
    wait_for_capacity: float = setting(0, kinds.WAIT, TO_RENT,
        help="Keep trying this long, such as 2h.")
    reservation: str = setting("", kinds.LINE, TO_RENT, "ID",
        help="A capacity reservation or block.")
    owner: str = setting("", kinds.OWNER, NO_FLAG,
        help="Whose machines these are. [default: the credentials' user name]")

    max_cost: float | None = setting(None, kinds.COST_LIMIT, LIMITS, never_blank=True,
        help="The most to spend on compute in all.")
    max_time: float | None = setting(None, kinds.TIME_LIMIT, LIMITS, never_blank=True,
        help="The longest to go on, boot included, such as 1h30m.")
    idle_timeout: float | None = setting(4 * 3600, kinds.TIME_LIMIT, LIMITS, "TIME|off",
        never_blank=True,
        help="End rented machines that are idle this long. [default: 30m; 4h with `up` or --keep]")
    lease: float | None = setting(24 * 3600, kinds.TIME_LIMIT, NO_FLAG, never_blank=True,
        help="On Alibaba Cloud, how long machines last once this computer stops renewing them.")

    image: str = setting("", kinds.MACHINE_IMAGE, MACHINES, "NAME|ID",
        help="What they boot; see `gpulaunch images`.")
    disk_size: int | None = setting(None, kinds.DISK_SIZE, MACHINES,  # GiB.
        help="The root disk, such as 500GB.")
    fast_disk: bool = setting(False, kinds.SWITCH, MACHINES, help="Pay for a faster root disk.")
    encrypt_disk: bool = setting(True, kinds.SWITCH, NO_FLAG,
        help="Encrypt the root disk. [default: {default}]")
    role: str = setting("", kinds.LINE, MACHINES, help="Their instance profile or RAM role.")
    volumes: str = setting("", kinds.LINE, MACHINES,
        help="Mount these data disks at /data; see `gpulaunch volumes`.")
    shared_fs: bool = setting(False, kinds.SWITCH, MACHINES, negatable=True,
        help="Mount EFS or NAS at /ncluster.")
    tag: tuple[str, ...] = setting((), kinds.TAGS, MACHINES,
        help="Your own tag, for all that is rented. Repeatable.")
    controller_type: tuple[str, ...] = setting((), kinds.INSTANCE_TYPES, NO_FLAG,
        help="The instance type of a rented controller. [default: the cheapest with 2 GiB]")
    controller_disk_size: int = setting(100, kinds.DISK_SIZE, NO_FLAG,  # GiB.
        help="Its disk, which holds the run's inputs and results. [default: {default}GB]")
    login: str = setting("", kinds.LOGIN, NO_FLAG,
        help="The user to log in as, in place of the image's.")
    key_pair: str = setting("", kinds.LINE, NO_FLAG,
        help="A key pair that the cloud stores, which can log in besides the job's key.")
    pip_mirror: str = setting("", kinds.MIRROR, NO_FLAG, help="The index for the machines' pip.")
    conda_mirror: str = setting("", kinds.MIRROR, NO_FLAG,
        help="The mirror for the machines' conda.")

    efa: bool | None = setting(None, kinds.SWITCH, NETWORK, negatable=True,
        help="EFA or eRDMA. [default: on for several machines, if the type has it]")
    efa_cards: int | None = setting(None, kinds.CARD_COUNT, NETWORK,
        help="How many network cards to use. [default: all]")
    subnet: tuple[str, ...] = setting((), kinds.IDS, NETWORK, help="Your own subnets or vSwitches.")
    security_group: tuple[str, ...] = setting((), kinds.IDS, NETWORK,
        help="Your own groups, which are never changed.")
    ssh_range: tuple[str, ...] = setting(("0.0.0.0/0",), kinds.IP_RANGES, NETWORK, never_blank=True,
        help="Who may reach port 22. [default: anyone]")
    private_ip: bool = setting(False, kinds.SWITCH, NETWORK, negatable=True,
        help="Give them no public address, and reach their private ones, as over a VPN.")
    jump_host: str = setting("", kinds.JUMP_HOST, NETWORK,
        help="Reach private addresses through this host.")
    proxy_command: str = setting("", kinds.LINE, NETWORK, "COMMAND",
        help="Reach them through this command: %h is the address, %p the port, "
        "%i the instance's id.")
    nat_gateway: bool | None = setting(None, kinds.SWITCH, NETWORK, negatable=True,
        help="On AWS, make a private subnet with a NAT gateway for them. "
        "[default: for a run with a controller, if elastic addresses are too few]")
    placement_group: bool = setting(True, kinds.SWITCH, NO_FLAG,
        help="Place the machines close together. [default: {default}]")
    bandwidth: int = setting(100, kinds.BANDWIDTH, NO_FLAG,
        help="On Alibaba Cloud, Mbit/s to the internet. [default: {default}]")
    protected_hour: bool = setting(True, kinds.SWITCH, NO_FLAG,
        help="On Alibaba Cloud, pay for a spot machine's safe first hour. [default: {default}]")
    # fmt: on

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Rental":
        """Make one from those of the resolved settings that are about renting."""
        return cls(**{name: settings[name] for name in rows(cls) if name in settings})

    @property
    def tags(self) -> dict[str, str]:
        """The user's own tags, by key."""
        return {key: value for key, _, value in (text.partition("=") for text in self.tag)}

    @property
    def is_private(self) -> bool:
        """Whether the machines are reached at their private addresses."""
        return self.has_own_way_in or bool(self.nat_gateway)

    @property
    def has_own_way_in(self) -> bool:
        """Whether the user has said how to reach private addresses."""
        return self.private_ip or self.is_proxied

    @property
    def jumps_through_controller(self) -> bool:
        """Whether the job's controller is the jump host."""
        return self.is_private and not self.has_own_way_in

    @property
    def is_proxied(self) -> bool:
        """Whether logins go through a jump host or a command."""
        return bool(self.jump_host or self.proxy_command)

    @property
    def wanted_gpus(self) -> tuple[str, int | None]:
        """The GPU's name, which may be empty, and how many a machine has."""
        if self.gpus.isdigit():
            return "", int(self.gpus)
        name, _, count = self.gpus.partition(":")
        return name, int(count) if count else None


class RentalOptions(TypedDict, total=False):
    """The settings that `make_job` takes as further keywords. Times are text, such as "2h"."""

    region: str | Sequence[str]
    zone: str | Sequence[str]
    gpus: str
    controller_type: str | Sequence[str]
    controller_disk_size: str
    login: str
    key_pair: str
    fast_disk: bool
    encrypt_disk: bool
    role: str
    volumes: str
    shared_fs: bool
    tag: Mapping[str, str] | Sequence[str]
    on_demand_fallback: bool
    wait_for_capacity: str
    efa: bool
    efa_cards: int
    placement_group: bool
    reservation: str
    subnet: str | Sequence[str]
    security_group: str | Sequence[str]
    ssh_range: str | Sequence[str]
    private_ip: bool
    jump_host: str
    proxy_command: str
    nat_gateway: bool
    bandwidth: int
    protected_hour: bool
    pip_mirror: str
    conda_mirror: str
    owner: str
    max_price: float
    max_cost: float
    max_time: str
    idle_timeout: str
    lease: str
