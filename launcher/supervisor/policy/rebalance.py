"""Saving early, when AWS says that a spot machine may soon be taken back.

That recommendation has no deadline, and may come to nothing. So the workers are asked to stop but
are never ended, and use up no budget. They start again with a spare in that machine's place, or
else on the same machines. And only a script that commits its saves is asked: any other may not
resume, or may be trained again after it has finished.
"""

from collections.abc import Iterator

from ...runs.policy_state import PolicyState
from . import actions, events, next_attempt
from .actions import Action, Say

# A restart idles all machines, and a large job may get one recommendation after another.
_SPACING_SECONDS = 600


def at_risk(state: PolicyState, event: events.AtRisk, now: float) -> Iterator[Action]:
    member = state.members.get(event.machine)
    if not member or member.is_at_risk or not member.is_staying:
        return
    member.is_at_risk = True
    yield Say(f"Machine {member.index} may soon be taken back, says its cloud.")
    is_due = now >= state.early_save_at + _SPACING_SECONDS
    if is_due and member.is_active and _may_interrupt(state, now):
        yield actions.CheckStopAwareness()


def stop_awareness(state: PolicyState, event: events.StopAwareness, now: float) -> Iterator[Action]:
    if not _may_interrupt(state, now):
        return
    if event.heeds:
        state.is_saving_early = True
        state.early_save_at = now
        machines = "a spare" if next_attempt.to_swap(state) else "the same machines"
        yield Say(f"The workers are asked to save, and will then go on with {machines}.")
    else:  # It would train on, and its end might then be taken for a stop.
        yield Say("The workers are not asked to save, as none has read $GPULAUNCH_STOP_FILE.")


def swap_for_spares(state: PolicyState) -> None:
    """Between two attempts, let machines that are at risk go if spares can take their places."""
    for key in next_attempt.to_swap(state):
        if not state.members[key].is_suspected:
            state.members[key].is_leaving = True


def _may_interrupt(state: PolicyState, now: float) -> bool:
    is_stopping = state.is_asked or state.is_halting or state.is_closing(now)
    may_restart = state.commits and state.rules.max_recoveries > 0
    return state.is_training and not is_stopping and may_restart
