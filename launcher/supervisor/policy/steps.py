"""What is to be done in a state. Each step marks the state, so that it is asked for only once."""

from collections.abc import Iterator

from ...errors import LimitReached
from ...runs.policy_state import NEW, PREPARING, WIPING, Failure, PolicyState
from . import actions, next_attempt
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


def rental_choices(state: PolicyState) -> list[tuple[int, bool]]:
    """Return what to ask the cloud for, in turn: how many machines, and whether in another zone."""
    rules, expected = state.rules, state.expected
    missing = rules.min_machines - expected
    if state.wants_probe and missing <= 0 and not state.replacement_failure:
        return [(1, False)]
    if expected >= rules.machines_to_hold or state.replacement_failure:
        return []
    if expected >= rules.max_machines:
        return list(dict.fromkeys([(rules.machines_to_hold - expected, False), (1, False)]))
    # A run that never saves would lose all its work by growing, unless it has to restart anyway.
    will_restart = state.had_notice or state.is_asked or state.is_halting
    if missing <= 0 and state.is_training and not (state.has_saved or will_restart):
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
    if not next_attempt.can_grow(state):
        state.is_growing &= state.is_asked  # The machines that it waited for have gone again.
    elif state.commits:
        state.is_growing = True
    times = [state.halt_at, state.end_at, *(member.notice_ends for member in active)]
    should_halt = any(time is not None and now >= time for time in times)
    if should_halt and not state.is_halting:
        state.is_halting = True
        yield actions.Halt()
    is_more_coming = _is_more_coming(state, now)
    yield from next_attempt.prepare(state, now, is_more_coming)
    should_ask = state.is_closing(now) or next_attempt.should_stop(state, now, is_more_coming)
    if should_ask and not (state.is_asked or state.is_halting):
        state.is_asked, state.asked_at = True, now
        yield actions.AskToStop()


def _is_more_coming(state: PolicyState, now: float) -> bool:
    """Return whether machines are being rented or set up, or are about to be."""
    is_setting_up = any(
        m.is_staying and m.stage in (NEW, PREPARING) for m in state.members.values()
    )
    will_rent = now >= state.retry_at and bool(rental_choices(state))
    return is_setting_up or state.is_renting or will_rent


def _dismiss_probes(state: PolicyState) -> None:
    """Once a partition is resolved, let a probe machine go unless it has a node rank to fill."""
    if state.partition_since is not None:
        return
    for member in state.members.values():
        if member.is_probe:
            member.is_probe = False
            if state.expected > state.rules.machines_to_hold:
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
    is_awaited = state.is_renting or state.having(PREPARING)
    is_early = not state.has_launched and is_awaited and len(state.ready) < state.rules.max_machines
    if state.is_training or is_early or not is_tidy or len(state.ready) < state.rules.min_machines:
        return
    chosen = next_attempt.by_node_rank(state)
    for key, member in state.members.items():
        member.is_active = key in chosen
        if not member.is_active and member.index < len(chosen):
            member.index = state.take_index()
    for rank, key in enumerate(chosen):
        state.members[key].index = rank
    state.next_machines, state.is_next_prepared = [], False
    state.is_training = state.has_launched = True
    state.is_counted = False
    state.wake_grace_until = 0
    yield actions.Launch(tuple(state.active))
