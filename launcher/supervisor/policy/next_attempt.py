"""Getting the next attempt ready while the workers train, and choosing when to stop them for it.

After a notice the policy only ever brings the stop forward. The last moment that leaves time for a
save is kept by the machine itself (`agent/run/notice.py`), and arrives here as `Member.stop_at`.
"""

from collections.abc import Iterator

from ...formatting import duration_text
from ...runs.policy_state import NEW, PREPARING, Member, PolicyState
from . import actions, events
from .actions import Action, Say

_ANSWER_SECONDS = 5  # For a machine with a notice to name its stop time. Its disk may be full.


def by_node_rank(state: PolicyState) -> list[str]:
    """Return the machines on which an attempt would start now. Each keeps its rank if it can."""
    members, passed_over = state.members, to_swap(state) if state.is_training else []
    ready = [key for key in state.ready if key not in passed_over]
    ready.sort(key=lambda key: members[key].is_in_doubt and not members[key].is_active)
    chosen = ready[: state.rules.max_machines]
    keeping = {members[key].index: key for key in chosen if members[key].index < len(chosen)}
    moving = (key for key in chosen if key not in keeping.values())
    return [keeping.get(rank) or next(moving) for rank in range(len(chosen))]


def to_swap(state: PolicyState) -> list[str]:
    """Return the active machines that may soon be lost, as far as spares can take their places."""
    if not state.rules.spares:
        return []
    ready = {key: state.members[key] for key in state.ready}
    active = {key: member for key, member in ready.items() if member.is_active}
    sound_spares = sum(not (m.is_active or m.is_in_doubt) for m in ready.values())
    free = sound_spares - (state.rules.max_machines - len(active))
    silent = [key for key, member in active.items() if member.is_suspected]
    at_risk = [
        key for key, member in active.items() if member.is_at_risk and state.may_destroy(key)
    ]
    return list(dict.fromkeys([*silent, *at_risk]))[: max(0, free)]


def can_grow(state: PolicyState) -> bool:
    """Return whether more could join. It waits for all on their way, as a restart costs time."""
    most = state.rules.max_machines
    is_waiting = len(state.ready) < most and (state.having(NEW) or state.having(PREPARING))
    return not is_waiting and len(state.active) < min(len(state.ready), most)


def is_ready(state: PolicyState) -> bool:
    """Return whether stopping the workers now would cost as little time as it can."""
    return state.is_next_prepared or not state.rules.prepares_ahead


def prepare(state: PolicyState, now: float, is_more_coming: bool) -> Iterator[Action]:
    """Have the next attempt prepared once its machines are known, or dropped if they change."""
    machines = by_node_rank(state)
    has_suspect = any(state.members[key].is_suspected for key in to_swap(state))
    is_wanted = _wants_restart(state) or can_grow(state) or has_suspect
    fewest = len(state.active) if is_more_coming else 0
    is_known = len(machines) >= max(fewest, state.rules.min_machines)
    if state.is_halting:  # It is too late to begin.
        is_due = machines == state.next_machines
    else:
        is_due = is_wanted and is_known and state.rules.prepares_ahead
    if not is_due or state.is_closing(now):
        machines = []
    if machines != state.next_machines:
        state.next_machines, state.is_next_prepared = machines, False
        yield actions.PrepareAttempt(tuple(machines))


def prepared(state: PolicyState, event: events.AttemptPrepared, now: float) -> None:
    if list(event.machines) == state.next_machines:
        state.is_next_prepared = True


def note_stop_time(
    state: PolicyState, member: Member, stop_at: float | None, now: float
) -> Iterator[Action]:
    """Take note of when a machine with a notice will stop the workers, if it knows that yet."""
    if stop_at is None:
        member.stop_at = member.stop_at or now + _ANSWER_SECONDS
        return
    trains_on = member.is_active and state.is_training and not state.is_asked
    if trains_on and stop_at >= now + 1 and not member.has_named_stop_at:
        yield Say(
            "The workers train on until their next machines are ready, "
            f"for at most {duration_text(stop_at - now)}."
        )
    member.stop_at, member.has_named_stop_at = stop_at, True


def should_stop(state: PolicyState, now: float, is_more_coming: bool) -> bool:
    """Return whether to ask the workers to stop, so that another attempt can follow."""
    leaving = [
        member for member in state.members.values() if member.is_active and member.is_leaving
    ]
    if any(member.stop_at is not None and now >= member.stop_at for member in leaving):
        return True
    is_pointless_to_wait = not (state.next_machines or is_more_coming)
    return _wants_restart(state) and (is_ready(state) or is_pointless_to_wait)


def _wants_restart(state: PolicyState) -> bool:
    is_leaving = any(member.is_active and member.is_leaving for member in state.members.values())
    return is_leaving or state.is_growing or state.is_saving_early
