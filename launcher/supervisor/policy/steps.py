"""What is to be done in a state. Each step marks the state, so that it is asked for only once."""

from collections.abc import Iterator

from ...errors import LimitReached
from ...runs.policy_state import NEW, PREPARING, WIPING, Failure, PolicyState
from . import actions
from .actions import Action

Actions = Iterator[Action]

AT_LIMIT = "the run has reached its time or cost limit"


def next_steps(state: PolicyState, now: float) -> Actions:
    """Yield all that is due: steer the attempt, drain, rent, prepare, launch, or end the run."""
    is_short = not state.is_training and state.expected < state.rules.min_machines
    state.short_since = (state.short_since or now) if is_short and state.has_machines else None
    if is_short and state.replacement_failure:
        state.failure = state.failure or state.replacement_failure
    if state.is_training:
        yield from _steer(state, now)
    elif state.is_closing(now):
        limit = Failure(LimitReached.exit_status, AT_LIMIT)
        state.is_over = True
        state.failure = state.failure or limit
        yield actions.End(state.failure)
    if not state.is_closing(now):
        _dismiss_probes(state)
        yield from _drain(state)
        yield from _rent(state, now)
        yield from _prepare(state)
        yield from _launch(state)


def can_grow(state: PolicyState) -> bool:
    """Return whether spares could join. It waits for all on their way, as a restart costs time."""
    is_waiting = state.having(NEW) or state.having(PREPARING)
    return not is_waiting and len(state.active) < min(len(state.ready), state.rules.max_machines)


def rental_choices(state: PolicyState) -> list[tuple[int, bool]]:
    """Return what to ask the cloud for, in turn: how many machines, and whether in another zone."""
    rules, expected = state.rules, state.expected
    missing = rules.min_machines - expected
    if state.wants_probe and missing <= 0 and not state.replacement_failure:
        return [(1, False)]
    # A run that never saves would lose all its work by growing.
    may_grow = state.has_saved or not state.is_training or state.is_asked or state.is_halting
    if (
        expected >= rules.max_machines
        or state.replacement_failure
        or (missing <= 0 and not may_grow)
    ):
        return []
    here = [(rules.max_machines - expected, False), (max(missing, 1), False)]
    elsewhere = (
        [(rules.max_machines, True), (rules.min_machines, True)]
        if missing > 0 and rules.can_move
        else []
    )
    return list(dict.fromkeys([*here, *elsewhere]))


def _steer(state: PolicyState, now: float) -> Actions:
    active = [state.members[key] for key in state.active]
    if state.commits and can_grow(state):
        state.is_growing = True
    wants_restart = state.is_growing or state.is_saving_early
    should_ask = state.is_closing(now) or wants_restart or any(m.is_leaving for m in active)
    times = [state.halt_at, state.end_at, *(member.notice_ends for member in active)]
    should_halt = any(time is not None and now >= time for time in times)
    if should_ask and not (state.is_asked or state.is_halting or should_halt):
        state.is_asked = True
        yield actions.AskToStop()
    if should_halt and not state.is_halting:
        state.is_halting = True
        yield actions.Halt()


def _dismiss_probes(state: PolicyState) -> None:
    """Once a partition is resolved, let a probe machine go unless it has a node rank to fill."""
    if state.partition_since is not None:
        return
    for member in state.members.values():
        if member.is_probe:
            member.is_probe = False
            if state.expected > state.rules.max_machines:
                member.is_leaving = True


def _drain(state: PolicyState) -> Actions:
    """Drain machines that leave, once another that is prepared can take the checkpoint."""
    leaving = {k: m for k, m in state.members.items() if m.is_alive and m.is_leaving}
    if state.is_training:
        leaving = {key: member for key, member in leaving.items() if not member.is_active}
    if state.has_launched and not state.ready:
        # A set-up can still fail, so only those whose time runs out do not wait for it.
        leaving = {key: member for key, member in leaving.items() if member.notice_ends is not None}
    any_stays = any(member.is_staying for member in state.members.values())
    can_go = any_stays or not state.has_launched or all(m.returns for m in leaving.values())
    if leaving and can_go and not state.is_draining:
        state.is_draining = True
        yield actions.Drain(tuple(leaving))


def _rent(state: PolicyState, now: float) -> Actions:
    # After a sleep, machines may be gone only because the run was over. Its end will show that.
    is_unsure = state.is_halting and now < state.wake_grace_until
    if state.is_renting or now < state.retry_at or is_unsure:
        return
    if state.has_machines and state.pending_indexes is None:
        if not (choices := rental_choices(state)):
            return
        count, state.is_moving = choices[state.refusals % len(choices)]
        state.pending_indexes = list(range(state.spare_index, state.spare_index + count))
        state.spare_index += count
    state.is_renting = True
    going = [key for key, m in state.members.items() if not m.is_staying or state.is_moving]
    if state.wants_probe:
        # Either it or a silent machine will go, so a cost limit need not cover both.
        going += state.ready[:1]
    yield actions.Rent(tuple(state.pending_indexes or ()), state.is_moving, tuple(going))


def _prepare(state: PolicyState) -> Actions:
    if new := [key for key in state.having(NEW) if state.members[key].is_staying]:
        for key in new:
            state.members[key].stage = PREPARING
        state.is_counted = False
        yield actions.Prepare(tuple(new))


def _launch(state: PolicyState) -> Actions:
    is_leaving = any(member.is_alive and member.is_leaving for member in state.members.values())
    # A release is not waited for: a large machine takes minutes to terminate.
    is_tidy = not (is_leaving or state.is_draining or state.having(WIPING))
    # The first attempt waits for all that are on their way. A later one goes on with what it has.
    is_early = not state.has_launched and (state.is_renting or state.having(PREPARING))
    if state.is_training or is_early or not is_tidy or len(state.ready) < state.rules.min_machines:
        return
    chosen = state.ready[: state.rules.max_machines]
    free = sorted(set(range(len(chosen))) - {state.members[key].index for key in chosen})
    for key, member in state.members.items():
        member.is_active = key in chosen
        if not member.is_active and member.index < len(chosen):
            member.index = state.take_index()
    for key in chosen[len(chosen) - len(free) :]:
        state.members[key].index = free.pop(0)
    state.is_training = state.has_launched = True
    state.is_counted = False
    state.wake_grace_until = 0
    yield actions.Launch(tuple(state.active))
