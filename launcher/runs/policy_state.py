"""All that the recovery policy knows. It is in the run's record, so a new supervisor can go on."""

from dataclasses import dataclass, field

from ..records import stored_as

# A member's stages.
NEW = "new"
PREPARING = "furnishing"
READY = "ready"
RELEASING = "releasing"
WIPING = "wiping"  # After `gpulaunch preempt`, it is being cleared to join again.
AWAY = "away"  # It does not answer, and is not the run's to destroy.
UNFIT = "unfit"  # It could not be prepared, and is not the run's to destroy.


@dataclass(frozen=True)
class Failure:
    """Why a run or an attempt has failed: an exit status, and a message for the user."""

    status: int
    message: str


@dataclass(frozen=True)
class Rules:
    """What the user's settings and the cloud allow a recovery to do."""

    min_machines: int = field(metadata=stored_as("least"))
    max_machines: int = field(metadata=stored_as("most"))
    max_restarts: int = 0
    max_recoveries: int = 10
    # The longest wait for enough machines.
    recovery_timeout: float = field(default=1800, metadata=stored_as("patience"))
    can_move: bool = False  # To another zone.
    may_destroy: bool = True  # Not the user's own hosts.
    spares: int = 0
    # The next attempt is prepared while the workers train. Not so in an earlier release's run.
    prepares_ahead: bool = False

    @property
    def machines_to_hold(self) -> int:
        return self.max_machines + self.spares


@dataclass
class Member:
    """One of the run's machines, as the policy sees it."""

    index: int
    stage: str = NEW
    # The job had it before the run, so it may hold the user's files.
    is_preexisting: bool = field(default=False, metadata=stored_as("is_borrowed"))
    # It trains in the present attempt, or did in the last. Its index is then its node rank.
    is_active: bool = field(default=False, metadata=stored_as("is_seated"))
    is_leaving: bool = False
    notice_ends: float | None = field(default=None, metadata=stored_as("until"))
    stop_at: float | None = 0  # If it is leaving: when the workers must stop. None is no limit.
    has_named_stop_at: bool = False  # Until it has, that is when its answer is overdue.
    returns: bool = False  # Its notice is a rehearsal, after which it can be used again.
    is_at_risk: bool = False  # It has had a rebalance recommendation.
    is_suspected: bool = False  # It has just fallen silent, and other machines are trying it.
    # It may have the only copy of the checkpoint of one that has left.
    may_hold_last_replica: bool = field(default=False, metadata=stored_as("is_refuge"))
    # It was rented to probe, from close by, the machines that do not answer the client.
    is_probe: bool = field(default=False, metadata=stored_as("is_witness"))

    @property
    def is_alive(self) -> bool:
        return self.stage in (NEW, PREPARING, READY)

    @property
    def is_staying(self) -> bool:
        return self.is_alive and not self.is_leaving

    @property
    def is_in_doubt(self) -> bool:
        return self.is_at_risk or self.is_suspected

    @property
    def is_preempted(self) -> bool:
        """Whether it has had a notice that is no rehearsal."""
        return self.notice_ends is not None and not self.returns


@dataclass
class PolicyState:
    """A run's machines, attempt, budgets and pending rental. Times are the client's wall clock."""

    rules: Rules
    members: dict[str, Member] = field(default_factory=dict)  # By the machine's id.
    # A machine that joins gets an index that none has had, and a node rank only at a launch.
    spare_index: int = 0
    has_machines: bool = False
    has_launched: bool = False
    is_over: bool = False
    failure: Failure | None = None  # Why the run is to end.
    is_cancelled: bool = False
    ask_at: float | None = None  # Ahead of the deadline: when the workers are asked to stop.
    end_at: float | None = None  # And when they are ended.
    # Until then, what happens may only be the late news of what happened while the client slept.
    wake_grace_until: float = field(default=0, metadata=stored_as("wary_until"))

    # The attempt:
    is_training: bool = False
    is_asked: bool = False  # The workers have been asked to save and stop.
    asked_at: float = 0
    is_halting: bool = False  # They are being ended.
    is_growing: bool = False  # It is to end so that more machines can join.
    is_saving_early: bool = False  # It is to end so that the workers save, as a machine is at risk.
    had_notice: bool = False
    first_notice_ends: float | None = None
    halt_at: float | None = None
    is_draining: bool = field(default=False, metadata=stored_as("is_securing"))

    # The next attempt, while this one trains:
    next_machines: list[str] = field(default_factory=list)  # By node rank.
    is_next_prepared: bool = False

    # Checkpoints and budgets:
    has_saved: bool = False
    # Seconds, with its copies, and from the request if there was one. 0 until one has been timed.
    longest_save: float = 0
    commits: bool = False  # The script uses the helper, so it saves when it is asked to.
    early_save_at: float = 0  # When the workers were last asked to save early.
    restarts: int = 0
    recoveries: int = 0  # Since the last new generation.
    sudden_losses: int = 0  # In the whole run: recoveries that no notice announced.
    # In the whole run: stop files with no notice, growth or deadline behind them.
    unexplained_stops: int = field(default=0, metadata=stored_as("stray_stops"))
    is_counted: bool = False  # Machines that are lost together are one recovery.
    last_loss: str = ""
    # Replacements in a row that could not be prepared.
    failed_setups: int = field(default=0, metadata=stored_as("unfit"))
    # Why no more machines are rented.
    replacement_failure: Failure | None = field(default=None, metadata=stored_as("unfit_failure"))

    # Renting:
    # The indexes being rented. Kept until the outcome is known, so that it can be asked again.
    pending_indexes: list[int] | None = field(default=None, metadata=stored_as("order"))
    is_moving: bool = False  # They are to be in another zone.
    is_renting: bool = False
    refusals: int = 0
    retry_at: float = 0
    short_since: float | None = None  # Since then there have been too few machines to train.
    # Since then no machine has answered, though their cloud does.
    partition_since: float | None = field(default=None, metadata=stored_as("doubted_since"))

    def having(self, stage: str) -> list[str]:
        """Return the ids of the members at this stage."""
        return [key for key, member in self.members.items() if member.stage == stage]

    @property
    def active(self) -> list[str]:
        """The ids of the machines of the present or last attempt, by node rank."""
        return self._by_index([key for key, member in self.members.items() if member.is_active])

    @property
    def ready(self) -> list[str]:
        """The ids of the machines that could train now, by index."""
        return self._by_index([key for key in self.having(READY) if self.members[key].is_staying])

    @property
    def expected(self) -> int:
        """How many machines the next attempt can count on."""
        members = self.members.values()
        return sum(m.is_staying or m.stage == WIPING or (m.is_alive and m.returns) for m in members)

    @property
    def rented_spares(self) -> list[str]:
        """The ids of the spares that the run has added to its job."""
        staying = self._by_index([key for key, m in self.members.items() if m.is_staying])
        spares = staying[self.rules.max_machines :] if self.rules.spares else []
        return [key for key in spares if not self.members[key].is_preexisting]

    @property
    def wants_probe(self) -> bool:
        """Whether a probe machine should be rented, to tell a partition from hung machines."""
        has_one = any(member.is_probe and member.is_staying for member in self.members.values())
        return self.partition_since is not None and self.rules.max_recoveries > 0 and not has_one

    @property
    def may_restart(self) -> bool:
        return self.restarts < self.rules.max_restarts

    def is_closing(self, now: float) -> bool:
        """Return whether no further attempt will start."""
        return bool(self.failure) or (self.ask_at is not None and now >= self.ask_at)

    def may_destroy(self, key: str) -> bool:
        return self.rules.may_destroy and not self.members[key].is_preexisting

    def start_over(self, key: str) -> None:
        """Have a machine prepared again, as if it had just joined."""
        old = self.members[key]
        self.members[key] = Member(
            self.take_index(),
            is_preexisting=old.is_preexisting,
            may_hold_last_replica=old.may_hold_last_replica,
        )

    def take_index(self) -> int:
        """Return an index that no machine has had."""
        self.spare_index += 1
        return self.spare_index - 1

    def _by_index(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=lambda key: self.members[key].index)
