"""What the policy is told. Machines are named by their ids."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...runs.policy_state import Failure

# How a machine is lost: its cloud says so, it does not answer, it has lost the run's state, or it
# has stopped with its disk and cannot be started.
GONE, SILENT, WIPED, STOPPED = "gone", "silent", "wiped", "stopped"


class Event:
    """Something that has happened, as the policy is told it."""


@dataclass(frozen=True)
class Tick(Event):
    """Time has passed. With the deadline: when to ask for a save, and when to end the workers."""

    ask: float | None = None
    end: float | None = None


@dataclass(frozen=True)
class Opened(Event):
    """A supervisor has started. What an earlier one had begun is asked for again."""

    tick: Tick = Tick()
    is_cancelled: bool = False
    may_save: bool = False  # As in `Cancelled`.


@dataclass(frozen=True)
class Woke(Event):
    """The client has slept, and much may have happened."""


@dataclass(frozen=True)
class Cancelled(Event):
    """The user has cancelled the run, or has done so again."""

    may_save: bool = False  # The workers may finish a save first.


@dataclass(frozen=True)
class NoSaveComing(Event):
    """An `AwaitSave` has ended."""


@dataclass(frozen=True)
class Broke(Event):
    """Something failed that trying again will not mend."""

    failure: Failure


@dataclass(frozen=True)
class Rented(Event):
    """New machines are up, with these indexes by id."""

    indexes: Mapping[str, int]
    spare_index: int  # From here on, no machine of the job has an index.
    are_preexisting: bool = False


@dataclass(frozen=True)
class Refused(Event):
    """A `Rent` has failed."""

    reason: str
    no_capacity: bool  # Nothing was rented, for want of capacity. Otherwise the outcome is unknown.


@dataclass(frozen=True)
class Prepared(Event):
    """A `Prepare` has ended, for the machines with these indexes."""

    indexes: tuple[int, ...]
    failure: Failure | None = None
    was_interrupted: bool = False  # By the loss of one of them.


@dataclass(frozen=True)
class AttemptPrepared(Event):
    """A `PrepareAttempt` has ended. What it could not do is left to the `Launch`."""

    machines: tuple[str, ...]


@dataclass(frozen=True)
class Noticed(Event):
    """A machine has had a preemption notice, and goes at the time `until`."""

    machine: str
    until: float
    returns: bool = False  # It is a rehearsal, after which the same machine can be used again.
    stop_at: float | None = 0  # When it will make the stop file. None until it has worked that out.


@dataclass(frozen=True)
class AtRisk(Event):
    """A machine has had a rebalance recommendation: it may soon get a notice."""

    machine: str


@dataclass(frozen=True)
class StopAwareness(Event):
    """The answer to a `CheckStopAwareness`."""

    heeds: bool


@dataclass(frozen=True)
class Suspected(Event):
    """A machine has fallen silent and may be declared lost within seconds, or that is over."""

    machine: str
    is_suspected: bool


@dataclass(frozen=True)
class Lost(Event):
    """A machine has been declared lost."""

    machine: str
    how: str
    reason: str


@dataclass(frozen=True)
class Faulty(Event):
    """A machine answers, and its files can be saved, but its hardware is broken."""

    machine: str
    reason: str


@dataclass(frozen=True)
class PartitionSuspected(Event):
    """No machine answers, though their cloud does. They hang, or only the way to them is shut."""


@dataclass(frozen=True)
class PartitionResolved(Event):
    """Each machine answers, is reached by another, or is lost."""


@dataclass(frozen=True)
class Returned(Event):
    """A machine that was set aside answers again."""

    machine: str


@dataclass(frozen=True)
class Drained(Event):
    """The checkpoint no longer depends on these machines."""

    machines: tuple[str, ...]  # Empty if it has to be tried again.


@dataclass(frozen=True)
class Released(Event):
    """These machines have been given back."""

    machines: tuple[str, ...]


@dataclass(frozen=True)
class Saved(Event):
    """A new generation has been taken and copied."""

    is_committed: bool
    seconds: float
    write_seconds: float = 0  # Besides those, for a save that was not committed.


@dataclass(frozen=True)
class Ended(Event):
    """The attempt is over, and none of its processes is left on a machine that answers."""

    failure: Failure | None = None
    is_cut_off: bool = False  # It lost a machine, or its workers had to be ended.
    was_asked: bool = False  # The stop file was there before the workers exited.
    is_complete: bool = False

    @property
    def is_own_end(self) -> bool:
        """Whether the script ended because it was done or failed, and not on request."""
        return not self.is_cut_off and (self.is_complete or not self.was_asked)
