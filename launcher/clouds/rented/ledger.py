"""What the client keeps of a rented job: its keys, its limits, and a journal of its requests.

The cloud's tags say what exists. The ledger says what is on its way, and what it has cost.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from ... import records, state_dir
from ...common.file_tree import remove_tree
from ...errors import MachineError, UnreadableRecord
from ...spec.rental import Rental
from ..base import Machine, RentedJob
from ..billing import Bill, Limits
from . import tags
from .service import Image, Instance, InstanceType, Offer

_RECORD = "job.json"
CONTROLLERS = "controllers"  # Their folder in $GPULAUNCH_HOME.
OWN_CONTROLLER = f"{CONTROLLERS}/own/{_RECORD}"  # On a controller, a copy of its ledger.


@dataclass
class Pending:
    """A request that is written down before it is sent, and kept until its machines are up."""

    offer: Offer
    indexes: list[int]
    token: str
    request: dict[str, Any]
    sent: float
    ids: list[str] = field(default_factory=list)  # Empty while there has been no answer.
    listed: float | None = None  # When a listing first showed any of them.


@dataclass
class MachineTemplate:
    """How the job's machines are made, so that later ones match."""

    rental: Rental
    image: Image
    image_name: str
    activate: str
    type: InstanceType
    fabric: bool
    is_cluster: bool


@dataclass
class Trouble:
    """What keeps the limit enforcer from its work."""

    reason: str
    since: float
    is_lease_renewed: bool = False


@dataclass
class Ledger:
    """The client's record of one rented job, in its job.json."""

    is_controller: ClassVar[bool] = False

    cloud: str
    job: str
    job_id: str
    owner: str
    bill: Bill
    account: str = ""
    regions: list[str] = field(default_factory=list)
    # None until its keys are made, or if the job was found by its tags alone.
    template: MachineTemplate | None = field(default=None, metadata=records.stored_as("build"))
    pending: Pending | None = None
    seen: dict[str, Instance] = field(default_factory=dict)  # The living, as last listed.
    released: list[str] = field(default_factory=list)
    indexes: dict[str, int] = field(default_factory=dict)  # Changed ones; a listing may lag.
    max_cost: float | None = None  # These four are its `limits`.
    ends: float | None = None
    deadline: float | None = None
    prepaid_until: float | None = None
    idle_timeout: float | None = None
    trouble: Trouble | None = None
    allowed_ranges: list[str] = field(default_factory=list)  # Added to its --ssh-range since.

    @staticmethod
    def load(cloud: str, job: str) -> "Ledger | None":
        try:
            return records.read_record(_folder(cloud, job) / _RECORD, Ledger)
        except FileNotFoundError:
            return None

    @staticmethod
    def every(cloud: str) -> list["Ledger"]:
        """Return all that can be read. `registry.damage` names the others."""
        found = []
        for path in sorted((state_dir.home() / cloud).glob(f"*/{_RECORD}")):
            with suppress(UnreadableRecord):
                found.append(Ledger.load(cloud, path.parent.name))
        return list(filter(None, found))

    def stored(self) -> "Ledger | None":
        """Return what is stored in its place now."""
        return Ledger.load(self.cloud, self.job)

    @property
    def folder(self) -> Path:
        return _folder(self.cloud, self.job)

    @property
    def tags(self) -> dict[str, str]:
        return tags.of_job(self.owner, self.job, self.job_id)

    @property
    def ssh_ranges(self) -> list[str]:
        return [*(self.template.rental.ssh_range if self.template else ()), *self.allowed_ranges]

    @property
    def limits(self) -> Limits:
        return Limits(self.deadline, self.ends, self.max_cost, self.prepaid_until)

    @limits.setter
    def limits(self, limits: Limits) -> None:
        self.deadline, self.ends, self.max_cost = limits.deadline, limits.ends, limits.max_cost
        self.prepaid_until = limits.prepaid_until

    def summary(self) -> RentedJob:
        """Return what code outside the clouds may know of it."""
        return RentedJob(
            cloud=self.cloud,
            job=self.job,
            job_id=self.job_id,
            account=self.account,
            owner=self.owner,
            regions=self.regions,
            rental=self.template.rental if self.template else None,
            has_machines=bool(self.seen),
            bill=self.bill,
            limits=self.limits,
            idle_timeout=self.idle_timeout,
            ssh_ranges=self.ssh_ranges,
        )

    def instance_tags(self, indexes: Sequence[int], token: str) -> dict[str, str]:
        """Return our tags for the instances of one request."""
        return {**self.tags, **tags.of_order(indexes, token)}

    def index_of(self, instance: Instance) -> int:
        return self.indexes.get(instance.id, tags.index_of(instance))

    def save(self) -> None:
        """Save a new ledger. One that exists is changed with `edit`."""
        state_dir.folder(*self.folder.relative_to(state_dir.home()).parts).chmod(0o700)
        records.write_record(self.folder / _RECORD, self)

    @contextmanager
    def edit(self, must_save: bool = True) -> Iterator[None]:
        """Take in what other processes have written, and save the changes of the block.

        Unless they `must_save`, changes that the disk refuses stay in this object alone.
        """
        with state_dir.lock(f"ledger-{self.cloud}-{self.job}"):
            current = self.stored()
            if not current or current.job_id != self.job_id:
                raise Closed(f"the job {self.job} has been released")
            vars(self).update(vars(current))
            before = records.encode(self)
            yield
            if records.encode(self) != before:
                with nullcontext() if must_save else suppress(OSError):
                    self.save()

    def remove(self) -> None:
        """Delete the keys, and keep the bill."""
        with state_dir.lock(f"ledger-{self.cloud}-{self.job}"), suppress(FileNotFoundError):
            if (self.bill.spans or self.bill.extras) and not self.is_controller:
                self.bill.archive()
            (self.folder / _RECORD).unlink()
            remove_tree(str(self.folder))


@dataclass
class ControllerLedger(Ledger):
    """The record of a job's controller, which is rented like a job of one machine.

    Its `job_id` is the controller's own id. What it costs goes on its job's bill.
    """

    is_controller: ClassVar[bool] = True

    supervises: str = ""  # The id of its job.
    patience: float = 0  # Seconds for which it stays on while the job has no machines.

    @classmethod
    def read(cls, cloud: str, job: str, controller_id: str) -> Self | None:
        return cls._read(_controller_folder(cloud, job, controller_id) / _RECORD)

    @classmethod
    def of_job(cls, cloud: str, job: str | None) -> list[Self]:
        """Return those of a job, or of all, that can be read."""
        found = []
        for path in _controller_records(cloud, job):
            with suppress(UnreadableRecord):
                found.append(cls._read(path))
        return list(filter(None, found))

    @classmethod
    def damage(cls, cloud: str, job: str) -> dict[Path, str]:
        """Return the folder of each of a job's that cannot be read, and what is wrong with it."""
        paths = _controller_records(cloud, job)
        return {p.parent: problem for p in paths if (problem := records.why_unreadable(p, cls))}

    @classmethod
    def own(cls) -> Self | None:
        """Return that of the controller on which this process runs, if it runs on one."""
        return cls._read(state_dir.home() / OWN_CONTROLLER)

    @classmethod
    def _read(cls, path: Path) -> Self | None:
        with suppress(FileNotFoundError):
            return records.read_record(path, cls)
        return None

    def stored(self) -> Self | None:
        return self.read(self.cloud, self.job, self.job_id)

    @property
    def folder(self) -> Path:
        return _controller_folder(self.cloud, self.job, self.job_id)

    @property
    def tags(self) -> dict[str, str]:
        return tags.of_controller(self.owner, self.job, self.job_id)

    def instance_tags(self, indexes: Sequence[int], token: str) -> dict[str, str]:
        return {**self.tags, tags.SUPERVISES: self.supervises, tags.ORDER: token}


def ledger_of(cloud: str, machine: Machine) -> Ledger | None:
    if machine.is_controller:
        return ControllerLedger.read(cloud, machine.job, machine.job_id)
    return Ledger.load(cloud, machine.job)


class Closed(MachineError):
    """Another process has ended the job."""


def _folder(cloud: str, job: str) -> Path:
    return state_dir.home() / cloud / job


def _controller_records(cloud: str, job: str | None) -> list[Path]:
    return sorted(state_dir.home().glob(f"{CONTROLLERS}/{cloud}/{job or '*'}/*/{_RECORD}"))


def _controller_folder(cloud: str, job: str, controller_id: str) -> Path:
    return state_dir.home() / CONTROLLERS / cloud / job / controller_id
