"""How often a run may recover, so that nothing is rented or restarted for ever."""

from collections.abc import Iterator

from ...errors import MachineError
from ...formatting import count_text
from ...runs.policy_state import Failure, Member, PolicyState
from .actions import Action, Say

_SKEW_SECONDS = 5
_SUDDEN_PER_RECOVERY = 3  # A run's budget for losses with no notice, in --max-recoveries.


def count_loss(state: PolicyState, member: Member, what: str) -> None:
    """Count a loss against --max-recoveries. A spare costs the workers nothing, so it is free."""
    if member.is_leaving or _is_spare(state, member):
        return
    state.last_loss = what
    if not state.is_counted:
        state.recoveries += 1
    state.is_counted = True
    if state.recoveries > (most := state.rules.max_recoveries):
        times = f"{count_text(most, 'time')} since the last new checkpoint"
        problem = f"the run has already recovered {times}" if most else "none may be replaced"
        state.failure = state.failure or unrecoverable(state, f"{problem} (--max-recoveries)")


def count_sudden_loss(state: PolicyState, member: Member, what: str, now: float) -> None:
    """Count a loss with no notice. It may be the script's doing, so no save refills this budget."""
    is_spare = _is_spare(state, member)
    most = _SUDDEN_PER_RECOVERY * state.rules.max_recoveries
    # A deadline bounds the spending by itself, and a sleep may have hidden a notice.
    is_excused = state.end_at is not None or now <= state.wake_grace_until
    if not is_excused and (is_spare or not state.is_counted):
        state.sudden_losses += 1
    count_loss(state, member, what)
    if is_excused or state.sudden_losses <= most:
        return
    failure = Failure(
        MachineError.exit_status,
        f"{what}\n  The run ends, as it has already recovered from {most} losses with no notice. "
        "Check that the script does not shut its machine down or exhaust it.\n"
        "  To allow more, give a deadline (--max-time, --max-cost) or raise --max-recoveries.",
    )
    if is_spare:
        state.replacement_failure = state.replacement_failure or failure
    else:
        state.failure = state.failure or failure


def count_unexplained_stop(state: PolicyState, now: float) -> Iterator[Action]:
    """Count a stop file that appeared with no notice, growth or deadline behind it."""
    # The machines see the deadline by their own clocks, and act on it while the client sleeps.
    may_be_deadline = state.is_closing(now + _SKEW_SECONDS) or now <= state.wake_grace_until
    if state.is_asked or state.is_halting or state.had_notice or may_be_deadline:
        return
    state.unexplained_stops += 1
    most = state.rules.max_recoveries
    what = (
        "$GPULAUNCH_STOP_FILE appeared with no notice or deadline behind it. "
        "A script that is done should only exit, or create $GPULAUNCH_COMPLETE_FILE."
    )
    if state.unexplained_stops > most:
        ending = f"The run ends, as it may restart for that {count_text(most, 'time')}"
        state.failure = Failure(MachineError.exit_status, f"{what}\n  {ending} (--max-recoveries).")
    else:
        yield Say(f"{what}\n  Restart {state.unexplained_stops} of {most}.", is_warning=True)


def unrecoverable(state: PolicyState, problem: str) -> Failure:
    """Return the failure of a run that cannot recover from its last loss."""
    return Failure(MachineError.exit_status, f"{state.last_loss}\n  The run ends, as {problem}.")


def _is_spare(state: PolicyState, member: Member) -> bool:
    is_surplus = state.rules.spares > 0 and state.expected > state.rules.max_machines
    return (state.is_training or is_surplus) and not member.is_active
