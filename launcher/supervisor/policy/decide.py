"""From an event to the next state: what each event changes. `steps` says what follows from that."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

from ...errors import CommandError, LimitReached, RunCancelled
from ...formatting import duration_text, machines_text
from ...runs.policy_state import (
    AWAY,
    NEW,
    PREPARING,
    READY,
    RELEASING,
    UNFIT,
    WIPING,
    Failure,
    Member,
    PolicyState,
)
from . import actions, budgets, events, next_attempt, rebalance, steps
from .actions import Action, Say
from .events import Event

CANCEL_SECONDS = 5  # From the stop file to the first signal.
SAVE_SECONDS = 120  # The same, when the run must end for another reason.
_LONGEST_SAVE_SECONDS = 3600  # The same, after a cancel, for workers that go on saving.
_WAKE_GRACE_SECONDS = 60
_MOST_FAILED_SETUPS = 2
_MAY_BE_DONE = (
    "The workers exited with 0 after the stop file appeared, so they count as stopped. "
    "A script that is done should create $GPULAUNCH_COMPLETE_FILE before it exits."
)
_DID_NOT_SAVE = (
    "the workers did not save and exit within the notice, so the work since their last "
    "save is lost. A script should save and exit when $GPULAUNCH_STOP_FILE appears."
)
_WENT_EARLY = (
    "the workers were cut off before the end of the notice, so the work since their last "
    "save is lost."
)

Actions = Iterator[Action]


def decide(state: PolicyState, event: Event, now: float) -> tuple[PolicyState, list[Action]]:
    """Return the state after an event, and what to do about it. `state` is not changed."""
    if state.is_over:
        return state, []
    state = deepcopy(state)
    todo = list(_HANDLERS[type(event)](state, event, now) or ())
    if not state.is_over:
        todo += steps.next_steps(state, now)
    return state, todo


def _opened(state: PolicyState, event: events.Opened, now: float) -> Actions:
    _tick(state, event.tick, now)
    _woke(state, events.Woke(), now)
    state.is_renting = state.is_draining = state.is_asked = state.is_halting = False
    state.next_machines, state.is_next_prepared = [], False
    for member in state.members.values():
        member.is_suspected = False
    for key in state.having(PREPARING):
        state.members[key].stage = NEW
    if releasing := state.having(RELEASING):
        yield actions.Release(tuple(releasing))
    yield from map(actions.Wipe, state.having(WIPING))
    if state.is_training:
        yield actions.Launch(tuple(state.active), is_started=True)
    if event.is_cancelled:
        yield from _cancelled(state, events.Cancelled(event.may_save), now)


def _woke(state: PolicyState, event: events.Woke, now: float) -> None:
    state.retry_at = 0
    state.short_since = None
    state.wake_grace_until = now + _WAKE_GRACE_SECONDS


def _cancelled(state: PolicyState, event: events.Cancelled, now: float) -> Actions:
    seconds = 0 if state.is_cancelled else CANCEL_SECONDS
    if event.may_save and state.is_training:
        seconds = _LONGEST_SAVE_SECONDS
        yield actions.AwaitSave()
    state.halt_at = min(state.halt_at or math.inf, now + seconds)
    if not state.is_cancelled:
        state.is_cancelled = True
        state.failure = Failure(RunCancelled.exit_status, "the run was cancelled")


def _no_save_coming(state: PolicyState, event: events.NoSaveComing, now: float) -> None:
    state.halt_at = now


def _tick(state: PolicyState, event: events.Tick, now: float) -> None:
    state.ask_at, state.end_at = event.ask, event.end


def _broke(state: PolicyState, event: events.Broke, now: float) -> None:
    state.failure = state.failure or event.failure
    state.halt_at = min(state.halt_at or math.inf, now + SAVE_SECONDS)


def _rented(state: PolicyState, event: events.Rented, now: float) -> Actions:
    if state.is_moving:
        for member in state.members.values():
            if not member.is_leaving:
                member.is_leaving, member.stop_at = True, None
        yield Say("The job moves to another zone.")
    # A probe machine may come up only after the partition has been resolved.
    is_surplus = state.rules.may_destroy and state.expected >= state.rules.machines_to_hold
    is_probe = state.wants_probe or is_surplus
    for key, index in event.indexes.items():
        new = Member(index, is_preexisting=event.are_preexisting, is_probe=is_probe)
        state.members.setdefault(key, new)
    beyond = (index + 1 for index in event.indexes.values())
    state.spare_index = max(state.spare_index, event.spare_index, state.rules.max_machines, *beyond)
    state.pending_indexes = None
    state.is_moving = state.is_renting = False
    state.refusals = 0
    state.has_machines = True
    if event.are_preexisting:
        state.rules = replace(state.rules, can_move=False)


def _refused(state: PolicyState, event: events.Refused, now: float) -> Actions:
    state.is_renting = False
    if event.no_capacity:
        state.pending_indexes = None
        state.is_moving = False
    if state.is_closing(now):
        return
    if not state.refusals:
        is_for_spare = state.rules.max_machines <= state.expected < state.rules.machines_to_hold
        wanted = "spare" if is_for_spare else "replacement"
        yield Say(f"no {wanted} yet: {event.reason}", is_warning=True)
    state.refusals += 1
    if state.wants_probe and state.expected >= state.rules.min_machines:
        yield from _do_without_probe(state, event, now)
        return
    rounds, choice = divmod(state.refusals, len(steps.rental_choices(state)) or 1)
    if event.no_capacity and choice:
        return
    state.retry_at = now + min(2.0 ** min(rounds, 10), 60)
    if state.short_since is not None:
        state.retry_at = min(state.retry_at, state.short_since + state.rules.recovery_timeout)
        if now >= state.retry_at:
            waited = duration_text(state.rules.recovery_timeout)
            problem = f"no machine took its place within {waited}: {event.reason}"
            state.failure = state.failure or budgets.unrecoverable(state, problem)


def _do_without_probe(state: PolicyState, event: events.Refused, now: float) -> Actions:
    # One that came up and could not be reached either points at the client, and costs money.
    state.retry_at = now + (60 if event.no_capacity else 60 * 2.0 ** min(state.refusals, 10))
    is_overdue = now >= (state.partition_since or now) + state.rules.recovery_timeout
    alive = [key for key, member in state.members.items() if member.is_alive]
    # That several hang at once is far less likely than that a VPN or a firewall is in the way.
    if event.no_capacity and is_overdue and len(alive) == 1:
        state.retry_at = 0
        state.partition_since = None
        waited, index = duration_text(state.rules.recovery_timeout), state.members[alive[0]].index
        reason = f"machine {index}: it has been silent for over {waited}"
        yield from _lost(state, events.Lost(alive[0], events.SILENT, reason), now)


def _partition_suspected(
    state: PolicyState, event: events.PartitionSuspected, now: float
) -> Actions:
    is_new = state.partition_since is None
    state.partition_since = state.partition_since or now
    if is_new and state.wants_probe and not state.is_closing(now):
        yield Say(
            "no machine answers, though the cloud does. One more is rented to try them from "
            "there, and takes the place of one that hangs.",
            is_warning=True,
        )


def _partition_resolved(state: PolicyState, event: events.PartitionResolved, now: float) -> None:
    if state.partition_since is not None:
        state.partition_since = None
        state.retry_at = state.refusals = 0


def _prepared(state: PolicyState, event: events.Prepared, now: float) -> Actions:
    keys = [key for key in state.having(PREPARING) if state.members[key].index in event.indexes]
    failure = event.failure
    if failure and not state.has_launched:
        state.failure = state.failure or failure
    elif failure and keys:
        state.failed_setups += 1
        for key in keys:
            member = state.members[key]
            if not state.may_destroy(key):
                member.stage = UNFIT
            elif member.may_hold_last_replica or state.is_draining:
                member.stage = NEW
                member.is_leaving = True
            else:
                member.stage = RELEASING
        if going := tuple(key for key in keys if state.members[key].stage == RELEASING):
            yield actions.Release(going)
        yield Say(f"a replacement could not be set up: {failure.message}", is_warning=True)
        if state.failed_setups >= _MOST_FAILED_SETUPS:
            state.replacement_failure = failure
    elif not failure:
        if not event.was_interrupted:
            state.failed_setups = 0
        # One that is set up before the others is a spare only once they are too.
        known = state.ready[state.rules.max_machines :]
        for key in keys:
            state.members[key].stage = NEW if event.was_interrupted else READY
        spares = state.ready[state.rules.max_machines :] if state.rules.spares else []
        if new := [state.members[key].index for key in spares if key not in known]:
            yield Say(f"Ready to take over: {machines_text(new)}.")


def _noticed(state: PolicyState, event: events.Noticed, now: float) -> Actions:
    member = state.members.get(event.machine)
    if not (member and member.is_alive):
        return
    if member.notice_ends is None:
        left = duration_text(max(0, event.until - now))
        yield Say(f"Machine {member.index} has had its notice, and goes in {left}.")
        budgets.count_loss(state, member, f"{machines_text([member.index])} was taken back")
        _hurry_rental(state, member)
        if member.is_active and state.is_training:
            state.had_notice = True
            state.first_notice_ends = min(state.first_notice_ends or math.inf, event.until)
        member.is_leaving = True
        member.notice_ends, member.returns = event.until, event.returns
    yield from next_attempt.note_stop_time(state, member, event.stop_at, now)


def _hurry_rental(state: PolicyState, member: Member) -> None:
    """A replacement must not wait out the pauses between the requests for a spare."""
    if member.is_active and state.rules.spares:
        state.retry_at = state.refusals = 0


def _suspected(state: PolicyState, event: events.Suspected, now: float) -> None:
    if member := state.members.get(event.machine):
        member.is_suspected = event.is_suspected


def _lost(state: PolicyState, event: events.Lost, now: float) -> Actions:
    member = state.members.get(event.machine)
    if not member or member.stage == RELEASING:
        return
    if member.stage in (AWAY, UNFIT) and event.how != events.GONE:
        return
    if member.is_active and state.is_training:
        state.halt_at = now
    if member.is_staying:
        yield Say(f"lost {event.reason}", is_warning=True)
        budgets.count_sudden_loss(state, member, f"lost {event.reason}", now)
        _hurry_rental(state, member)
    may_destroy = (
        event.how == events.SILENT and state.may_destroy(event.machine) and not state.is_cancelled
    )
    if event.how == events.WIPED and (member.returns or not member.is_leaving):
        state.start_over(event.machine)
    elif (
        event.how in (events.GONE, events.WIPED)
        or (member.is_preempted and event.how != events.STOPPED)
        or may_destroy
    ):
        member.stage = RELEASING
        yield actions.Release((event.machine,))
    else:
        member.stage = AWAY
        if event.how == events.STOPPED and not state.is_closing(now):
            # Its disk may hold the finished run, which a restart elsewhere would only repeat.
            state.failure = budgets.unrecoverable(state, "its disk cannot be read until it starts")
        yield actions.SetAside(event.machine)


def _faulty(state: PolicyState, event: events.Faulty, now: float) -> Actions:
    member = state.members.get(event.machine)
    if member and member.is_staying:
        budgets.count_sudden_loss(state, member, event.reason, now)
        if not state.failure:
            yield Say(
                f"{event.reason}\n  Machine {member.index} is being replaced.", is_warning=True
            )
            member.is_leaving = True


def _returned(state: PolicyState, event: events.Returned, now: float) -> Actions:
    if event.machine in state.having(AWAY):
        yield Say(f"Machine {state.members[event.machine].index} answers again.")
        state.start_over(event.machine)


def _drained(state: PolicyState, event: events.Drained, now: float) -> Actions:
    state.is_draining = False
    members = {key: state.members.get(key) for key in event.machines}
    leaving = {key: m for key, m in members.items() if m and m.is_alive and m.is_leaving}
    if leaving:
        for member in state.members.values():
            member.may_hold_last_replica = True
    for key, member in leaving.items():
        if member.returns:
            member.stage = WIPING
            yield actions.Wipe(key)
        else:
            member.stage = RELEASING
    if going := tuple(key for key, member in leaving.items() if not member.returns):
        yield actions.Release(going)


def _released(state: PolicyState, event: events.Released, now: float) -> None:
    for key in event.machines:
        state.members.pop(key, None)
    state.retry_at = 0  # It may have been what used up the quota.


def _saved(state: PolicyState, event: events.Saved, now: float) -> None:
    state.has_saved = True
    state.commits = event.is_committed
    state.recoveries = 0
    state.longest_save = max(state.longest_save, event.seconds + event.write_seconds)
    if state.is_cancelled and state.halt_at and event.is_committed:
        # There is time for one more save, and not for a script that only trains on.
        state.halt_at = min(state.halt_at, now + SAVE_SECONDS + 3 * event.seconds)
    if state.is_training and next_attempt.can_grow(state) and next_attempt.is_ready(state):
        # A script that heeds the stop file saves once more. Any other loses only this much.
        state.is_growing = True
        state.halt_at = state.halt_at or now + 2 * CANCEL_SECONDS + 3 * event.seconds


def _ended(state: PolicyState, event: events.Ended, now: float) -> Actions:
    if event.was_asked and not event.is_own_end:
        yield from budgets.count_unexplained_stop(state, now)
    if state.is_asked and state.longest_save and now > state.wake_grace_until:
        # A script with long steps needs more time to stop than its saves show.
        state.longest_save = max(state.longest_save, now - state.asked_at)
    state.is_training = state.is_asked = state.is_halting = state.is_growing = False
    # After a sleep, a machine is gone even if its workers saved in good time.
    if (
        state.had_notice
        and event.is_cut_off
        and not state.is_cancelled
        and now > state.wake_grace_until
    ):
        is_early = now < (state.first_notice_ends or 0)
        yield Say(_WENT_EARLY if is_early else _DID_NOT_SAVE, is_warning=True)
    state.halt_at = state.first_notice_ends = None
    state.had_notice = state.is_saving_early = False
    failure = event.failure
    # A script that commits its saves knows of the stop file, and of how to say that it is done.
    if not (event.is_own_end or event.is_cut_off or failure or state.failure or state.commits):
        if state.is_closing(now):
            state.failure = Failure(LimitReached.exit_status, f"{steps.AT_LIMIT}\n  {_MAY_BE_DONE}")
        else:
            yield Say(_MAY_BE_DONE)
    if not event.is_own_end:
        rebalance.swap_for_spares(state)
    if not event.is_own_end or state.is_cancelled:
        return
    may_restart = state.may_restart and not state.is_closing(now)
    if failure and failure.status == CommandError.exit_status and may_restart:
        state.restarts += 1
        count = f"Restart {state.restarts} of {state.rules.max_restarts}."
        yield Say(f"{failure.message}\n  {count}", is_warning=True)
        return
    state.is_over = True
    state.failure = failure
    yield actions.End(failure)


_HANDLERS: dict[type[Event], Callable[[PolicyState, Any, float], Actions | None]] = {
    events.Opened: _opened,
    events.Woke: _woke,
    events.Cancelled: _cancelled,
    events.NoSaveComing: _no_save_coming,
    events.Tick: _tick,
    events.Broke: _broke,
    events.Rented: _rented,
    events.Refused: _refused,
    events.Prepared: _prepared,
    events.AttemptPrepared: next_attempt.prepared,
    events.Noticed: _noticed,
    events.AtRisk: rebalance.at_risk,
    events.StopAwareness: rebalance.stop_awareness,
    events.Suspected: _suspected,
    events.Lost: _lost,
    events.Faulty: _faulty,
    events.PartitionSuspected: _partition_suspected,
    events.PartitionResolved: _partition_resolved,
    events.Returned: _returned,
    events.Drained: _drained,
    events.Released: _released,
    events.Saved: _saved,
    events.Ended: _ended,
}
