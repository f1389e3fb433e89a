"""The recovery policy alone, with a clock that the tests turn."""

import json
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulaunch import records
from gpulaunch.runs import policy_state
from gpulaunch.runs.policy_state import PREPARING, Member, PolicyState, Rules
from gpulaunch.supervisor.policy import actions, events
from gpulaunch.supervisor.policy.decide import _prepared, decide

CRASH = policy_state.Failure(1, "rank 0 failed")


class Policy:
    """A run whose first machines, m0, m1 and so on, are training."""

    def __init__(self, least=2, most=None, is_preexisting=False, **rules):
        self.is_preexisting = is_preexisting
        self.state, self.now, self.tick = (
            PolicyState(Rules(least, most or least, **rules)),
            1000,
            events.Tick(),
        )
        assert self(events.Opened()) == [actions.Rent(())]
        assert self.arrive(*range(most or least)) == [actions.Launch(names(*range(most or least)))]

    def __call__(self, event):
        before = asdict(self.state)
        state, taken = decide(self.state, event, self.now)
        assert asdict(self.state) == before
        self.state = records.decode(PolicyState, json.loads(json.dumps(records.encode(state))))
        assert self.state == state
        return [action for action in taken if not isinstance(action, actions.Say)]

    def after(self, seconds):
        self.now += seconds
        return self(self.tick)

    def rented(self, *indexes):
        return self(
            events.Rented(dict(zip(names(*indexes), indexes, strict=True)), 0, self.is_preexisting)
        )

    def arrive(self, *indexes):
        assert actions.Prepare(names(*indexes)) in self.rented(*indexes)
        return self(events.Prepared(indexes))

    def lose(self, index, how=events.GONE):
        return self(events.Lost(f"m{index}", how, "it is gone"))

    def notice(self, index, **options):
        return self(events.Noticed(f"m{index}", self.now + 120, **options))


def names(*indexes):
    return tuple(f"m{index}" for index in indexes)


def status(taken):
    [end] = taken
    return end.failure.status if end.failure else 0


def test_a_notice_asks_for_a_save_and_a_replacement_at_once_and_keeps_the_survivor():
    run = Policy()
    assert run.notice(0) == [
        actions.AskToStop(),
        actions.Rent((2,), leaving=names(0)),
    ]
    assert run.notice(0) == run.arrive(2) == run.after(119) == []
    assert run(events.Ended(was_asked=True)) == [actions.Drain(names(0))]
    assert run(events.Drained(names(0))) == [
        actions.Release(names(0)),
        actions.Launch(names(2, 1)),
    ]


def test_workers_are_ended_only_when_the_notice_runs_out():
    run = Policy()
    run.notice(1)
    assert run.after(119.9) == [] and run.after(0.1) == [actions.Halt()]


def test_the_last_machine_is_kept_until_another_can_take_its_checkpoint():
    run = Policy(1)
    run.notice(0)
    assert run(events.Ended(was_asked=True)) == run.after(500) == []
    assert actions.Drain(names(0)) in run.rented(1)


@pytest.mark.parametrize(
    ("ended", "expected"),
    [
        (events.Ended(), 0),
        (events.Ended(CRASH), 1),
        (events.Ended(was_asked=True), None),
        (events.Ended(CRASH, was_asked=True), None),
        (events.Ended(was_asked=True, is_complete=True), 0),
        (events.Ended(CRASH, was_asked=True, is_complete=True), 1),
        (events.Ended(is_cut_off=True, was_asked=True, is_complete=True), None),
    ],
)
def test_which_ends_lead_to_a_restart(ended, expected):
    taken = Policy()(ended)
    assert taken == [actions.Launch(names(0, 1))] if expected is None else status(taken) == expected


def test_losses_and_failures_have_separate_budgets():
    run = Policy(max_restarts=1, max_recoveries=1)
    run.lose(0), run.lose(1), run(events.Ended(is_cut_off=True))
    run.arrive(2)
    assert run.arrive(3) == [actions.Launch(names(2, 3))]
    assert run(events.Ended(CRASH)) == [actions.Launch(names(2, 3))]
    assert not [action for action in run.lose(2) if isinstance(action, actions.Rent)]
    assert status(run(events.Ended(is_cut_off=True))) == 3


def test_a_stop_that_nothing_explains_has_a_budget_that_no_save_refills():
    run = Policy(max_recoveries=1)
    (
        run.notice(0),
        run.arrive(2),
        run(events.Ended(was_asked=True)),
        run(events.Drained(names(0))),
    )
    run(events.Saved(True, 1))
    assert run(events.Ended(was_asked=True)) == [actions.Launch(names(2, 1))]
    run(events.Saved(True, 1))
    assert status(run(events.Ended(was_asked=True))) == 3


@pytest.mark.parametrize(
    ("cause", "has_deadline", "rentals"),
    [("lose", False, 3), ("lose", True, 9), ("notice", False, 9)],
)
def test_a_script_that_saves_and_kills_its_machine_is_not_replaced_for_ever(
    cause, has_deadline, rentals
):
    run = Policy(1, max_recoveries=1)
    run(events.Tick(1e6, 1e6) if has_deadline else events.Tick())
    used = [0]
    for _ in range(9):
        index = used[-1]
        (
            run(events.Saved(True, 1)),
            getattr(run, cause)(index),
            run(events.Ended(is_cut_off=True)),
        )
        if run.state.is_over:
            assert "3 losses with no notice" in run.state.failure.message
            break
        used += run.state.pending_indexes
        run.arrive(used[-1]), run(events.Drained(names(index)))
    assert len(used) - 1 == rentals


def test_spares_that_keep_dying_are_given_up_while_the_workers_go_on():
    run = Policy(1, 2, max_recoveries=1)
    run(events.Saved(False, 1)), run.lose(1), run(events.Ended(is_cut_off=True))
    while order := run.state.pending_indexes:
        assert order[0] < 9
        run.rented(*order), run.lose(*order)
    assert run.state.is_training and not run.state.failure


def test_a_silent_machine_is_released_only_if_it_is_the_runs_own():
    assert actions.Release(names(1)) in Policy().lose(1, events.SILENT)
    assert Policy().lose(1, events.STOPPED) == [
        actions.SetAside("m1"),
        actions.Halt(),
    ]
    assert actions.SetAside("m1") in Policy(is_preexisting=True).lose(1, events.SILENT)
    assert not Policy(is_preexisting=True, can_move=True).state.rules.can_move
    run = Policy(may_destroy=False)
    assert run.lose(1, events.SILENT)[:2] == [
        actions.SetAside("m1"),
        actions.Halt(),
    ]
    (
        run(events.Refused("no spare", no_capacity=True)),
        run(events.Ended(is_cut_off=True)),
    )
    assert run(events.Returned("m1")) == [actions.Prepare(names(1))]


def test_a_lone_silent_machine_is_given_up_only_on_the_word_of_a_probe_machine():
    run = Policy(1)
    assert run(events.PartitionSuspected()) == [actions.Rent((1,), leaving=names(0))]
    assert run.arrive(1) == run(events.PartitionSuspected()) == run.after(9999) == []
    assert run.lose(0, events.SILENT) == [
        actions.Release(names(0)),
        actions.Halt(),
    ]
    assert run(events.PartitionResolved()) == []
    assert run(events.Ended(is_cut_off=True)) == [actions.Launch(names(1))]
    assert Policy(1, max_recoveries=0)(events.PartitionSuspected()) == []


@pytest.mark.parametrize("comes_late", [False, True])
def test_a_probe_machine_that_is_not_needed_is_released(comes_late):
    run = Policy(1)
    run(events.PartitionSuspected())
    steps = [lambda: run.rented(1), lambda: run(events.PartitionResolved())][
        :: -1 if comes_late else 1
    ]
    assert [step() for step in steps][1] == [actions.Drain(names(1))]
    assert run(events.Drained(names(1))) == [actions.Release(names(1))]


@pytest.mark.parametrize(("size", "no_capacity"), [(1, True), (1, False), (2, True)])
def test_with_no_probe_machine_only_a_lone_machine_is_given_up_and_only_if_the_cloud_had_none(
    size, no_capacity
):
    run = Policy(size, recovery_timeout=600)
    taken = run(events.PartitionSuspected())
    for _ in range(100):
        if run.state.is_renting and not run.state.is_halting:
            taken += run(events.Refused("no", no_capacity))
        taken += run.after(60)
    assert (actions.Release(names(0)) in taken) == (no_capacity and size == 1)
    assert no_capacity or len(taken) < 8


def test_a_dry_zone_leads_to_another_and_then_to_pauses_and_an_end():
    run = Policy(can_move=True, recovery_timeout=100)
    run.lose(0), run(events.Released(names(0))), run(events.Ended(is_cut_off=True))
    dry = events.Refused("none left", no_capacity=True)
    assert run(dry) == [actions.Rent((3, 4), elsewhere=True, leaving=names(1))]
    assert run(dry) == [] and run.after(2) == [actions.Rent((5,))]
    run.now += 100
    assert run(dry)[0].elsewhere
    assert status(run(dry)) == 3


def test_a_move_gives_up_the_survivors_once_their_checkpoint_is_safe():
    run = Policy(can_move=True)
    (
        run.lose(0),
        run(events.Ended(is_cut_off=True)),
        run(events.Refused("none left", no_capacity=True)),
    )
    assert run.rented(3, 4) == [actions.Prepare(names(3, 4))]
    assert run(events.Prepared((3, 4), CRASH))[0] == actions.Release(names(3, 4))
    assert run.arrive(5, 6) == [actions.Drain(names(1))]
    assert run(events.Drained(names(1))) == [
        actions.Release(names(1)),
        actions.Launch(names(5, 6)),
    ]


@pytest.mark.parametrize("fails_first", [False, True])
def test_a_replacement_that_took_the_checkpoint_is_kept_though_its_set_up_fails(fails_first):
    run = Policy(1)
    run.notice(0), run(events.Ended(was_asked=True)), run.rented(1)
    both = [events.Drained(names(0)), events.Prepared((1,), CRASH)]
    taken = [action for event in both[:: -1 if fails_first else 1] for action in run(event)]
    assert [a for a in taken if not isinstance(a, actions.Rent)] == [actions.Release(names(0))]
    assert run.arrive(2) == [actions.Drain(names(1))]
    assert run(events.Drained(names(1))) == [
        actions.Release(names(1)),
        actions.Launch(names(2)),
    ]


def test_a_request_whose_outcome_is_unknown_is_repeated_exactly():
    run = Policy(can_move=True)
    order = run.lose(0)[-1]
    assert run(events.Refused("timed out", no_capacity=False)) == []
    assert run.after(60) == [order]
    run(events.Ended(is_cut_off=True))
    assert order in run(events.Opened())


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_range_shrinks_at_once_and_grows_at_a_checkpoint(is_committed):
    run = Policy(2, 3)
    run(events.Saved(is_committed, 1)), run.lose(0), run(events.Released(names(0)))
    assert run(events.Ended(is_cut_off=True)) == [actions.Launch(names(2, 1))]
    # A script that commits will save when it is asked. Another is asked just after it has saved.
    asked = run.arrive(3), run(events.Saved(is_committed, 1))
    assert asked == (([actions.AskToStop()], []) if is_committed else ([], [actions.AskToStop()]))
    assert run.after(60) == [actions.Halt()]
    assert run(events.Ended(is_cut_off=True)) == [actions.Launch(names(2, 1, 3))]


def test_the_deadline_asks_then_halts_and_allows_no_restart():
    run = Policy(max_restarts=5)
    run.tick = events.Tick(run.now + 100, run.now + 150)
    assert run.after(99) == [] and run.after(1) == [actions.AskToStop()]
    assert run.lose(0, events.GONE) == [
        actions.Release(names(0)),
        actions.Halt(),
    ]
    assert status(run(events.Ended(is_cut_off=True))) == 4


def test_a_deadline_that_is_moved_after_the_request_leads_to_a_restart():
    run = Policy()
    (
        run(events.Tick(run.now, run.now + 50)),
        run(events.Tick(run.now + 1000, run.now + 1050)),
    )
    assert run(events.Ended(was_asked=True)) == [actions.Launch(names(0, 1))]


def test_after_a_sleep_nothing_is_rented_until_it_is_clear_that_the_run_needs_it():
    run = Policy()
    run(events.Woke())
    assert run.lose(1) == [actions.Release(names(1)), actions.Halt()]
    assert status(run(events.Ended())) == 0


@given(st.data(), st.sampled_from([(1, 1), (2, 2), (1, 3), (3, 4)]), st.booleans())
@settings(max_examples=150)
def test_whatever_happens_node_ranks_are_whole_and_nothing_is_rented_after_a_cancel(
    data, size, own
):
    run = Policy(*size, can_move=own, may_destroy=own, max_recoveries=1000, recovery_timeout=1e9)
    pending, is_cancelled, was_partitioned = [actions.Launch(())], False, False

    def outcomes(action):
        match action:
            case actions.Rent(indexes):
                arrived = events.Rented(dict(zip(names(*indexes), indexes, strict=True)), 0)
                return [arrived, events.Refused("", True), events.Refused("", False)]
            case actions.Launch():
                return [events.Ended(is_cut_off=True)]
            case events.Prepared(indexes):
                return [action, events.Prepared(indexes, was_interrupted=True)]
            case actions.Drain(machines):
                return [events.Drained(machines), events.Drained(())]
            case actions.Release(machines):
                return [events.Released(machines)]
            case actions.Wipe(machine):
                return [events.Lost(machine, events.WIPED, "")]

    def happen(event):
        for action in run(event):
            members = run.state.members
            assert len({member.index for member in members.values()}) == len(members)
            assert not (is_cancelled and isinstance(action, actions.Rent | actions.Prepare))
            if isinstance(action, actions.Rent):
                assert not [other for other in pending if isinstance(other, actions.Rent)]
                most = size[1] + was_partitioned
                assert action.elsewhere or run.state.expected + len(action.indexes) <= most
            if isinstance(action, actions.Launch) and not action.is_started:
                assert size[0] <= len(action.machines) <= size[1] and not is_cancelled
                assert [members[k].index for k in action.machines] == [*range(len(action.machines))]
            if isinstance(action, actions.Prepare):
                action = events.Prepared(tuple(members[key].index for key in action.machines))
            pending.extend([action] if outcomes(action) else [])

    for _ in range(data.draw(st.integers(0, 30))):
        key = data.draw(st.sampled_from([*run.state.members, "other"]))
        faults = [events.Lost(key, how, "") for how in (events.GONE, events.SILENT, events.WIPED)]
        faults += [
            events.Noticed(key, run.now + 120, not own),
            events.Returned(key),
            events.Saved(own, 1),
        ]
        faults += [events.PartitionSuspected(), events.PartitionResolved()] * own
        choice = data.draw(
            st.sampled_from([*faults, events.Opened(), events.Cancelled(), *[None] * 12])
        )
        is_cancelled |= isinstance(choice, events.Cancelled)
        was_partitioned |= isinstance(choice, events.PartitionSuspected)
        if isinstance(choice, events.Opened):
            pending.clear()
        if not choice and pending:
            action = pending.pop(data.draw(st.integers(0, len(pending) - 1)))
            choice = data.draw(st.sampled_from(outcomes(action)))
        run.now += 7
        happen(choice or events.Tick())

    # Once all goes well again, the run must be training or over: it is never stuck.
    for _ in range(40):
        others = [action for action in pending if not isinstance(action, actions.Launch)]
        if action := next(
            iter(others or pending * (run.state.is_halting or run.state.is_asked)), None
        ):
            pending.remove(action)
        run.now += 61
        happen(outcomes(action)[0] if action else events.Tick())
    assert run.state.is_over if is_cancelled else run.state.is_training


@pytest.mark.parametrize("order", [[(0, 1), (2,)], [(2,), (0, 1)]], ids=["last", "first"])
def test_a_spare_is_announced_once_whenever_it_is_set_up(order):
    state = PolicyState(Rules(min_machines=2, max_machines=2, spares=1))
    state.members = {f"m{index}": Member(index, PREPARING) for index in range(3)}
    said = [
        action.text for indexes in order for action in _prepared(state, events.Prepared(indexes), 0)
    ]
    assert said == ["Ready to take over: machine 2."]
