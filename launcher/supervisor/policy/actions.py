"""What the policy asks for. Machines are named by their ids."""

from dataclasses import dataclass

from ...runs.policy_state import Failure


class Action:
    """Something for the `ActionExecutor` to do."""


@dataclass(frozen=True)
class Say(Action):
    """Tell the user."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Rent(Action):
    """Rent machines with these indexes. With none, bring up the run's first machines."""

    indexes: tuple[int, ...]
    elsewhere: bool = False  # In another zone.
    leaving: tuple[str, ...] = ()  # Those that a cost limit need not cover as well.


@dataclass(frozen=True)
class Prepare(Action):
    """Send these machines the code and the data, and run the set-up."""

    machines: tuple[str, ...]


@dataclass(frozen=True)
class PrepareAttempt(Action):
    """Get the next attempt ready on these machines, by node rank. With none, drop it."""

    machines: tuple[str, ...]


@dataclass(frozen=True)
class Launch(Action):
    """Restore a generation and start the workers, with the machines in this order."""

    machines: tuple[str, ...]
    is_started: bool = False  # By an earlier supervisor.


@dataclass(frozen=True)
class AskToStop(Action):
    """Write the stop file, so that the workers save and exit."""


@dataclass(frozen=True)
class CheckStopAwareness(Action):
    """Find out whether the workers would obey the stop file."""


@dataclass(frozen=True)
class AwaitSave(Action):
    """Watch the workers of a cancelled run, for as long as they may be saving."""


@dataclass(frozen=True)
class Halt(Action):
    """End the workers."""


@dataclass(frozen=True)
class Drain(Action):
    """Get the checkpoint off these machines. Their outputs are for the `OutputEvacuator`."""

    machines: tuple[str, ...]


@dataclass(frozen=True)
class Release(Action):
    """Give these machines back to their cloud."""

    machines: tuple[str, ...]


@dataclass(frozen=True)
class SetAside(Action):
    """Leave a silent machine in the job, because it is not the run's to destroy."""

    machine: str


@dataclass(frozen=True)
class Wipe(Action):
    """Delete the run's state from a machine, at the end of a rehearsed preemption."""

    machine: str


@dataclass(frozen=True)
class End(Action):
    """The run is over. The loop sees that in the state, and then collects and releases."""

    failure: Failure | None
