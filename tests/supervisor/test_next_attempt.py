"""The policy of training through a notice, and of spares."""

import pytest

from gpulaunch.supervisor.policy import actions, events
from gpulaunch.supervisor.policy.decide import decide
from supervisor.test_policy import Policy, names

DRY = events.Refused("none left", no_capacity=True)


def training(least=2, most=None, spares=0, **rules):
    """A run that has saved. Its spares have the next indexes, and are ready."""
    run = Policy(least, most, prepares_ahead=True, spares=spares, **rules)
    run(events.Saved(True, 1))
    if spares:
        assert run.arrive(*run.state.pending_indexes) == []
    return run


def notice(run, index, trains_for=90):
    return run.notice(index, stop_at=run.now + trains_for)


def said(run, event):
    taken = decide(run.state, event, run.now)[1]
    return "\n".join(action.text for action in taken if isinstance(action, actions.Say))


def test_the_workers_stop_only_once_the_next_attempt_is_prepared():
    run = training()
    assert notice(run, 0) == [actions.Rent((2,), leaving=names(0))]
    assert run.after(30) == []
    assert run.arrive(2) == [actions.PrepareAttempt(names(2, 1))]
    assert run.after(30) == run(events.AttemptPrepared(names(9, 1))) == []
    assert run(events.AttemptPrepared(names(2, 1))) == [actions.AskToStop()]
    assert run(events.Ended(was_asked=True)) == [actions.Drain(names(0))]
    assert run(events.Drained(names(0)))[-1] == actions.Launch(names(2, 1))


@pytest.mark.parametrize("has_come", [False, True])
def test_they_stop_at_the_margin_whatever_is_not_ready(has_come):
    run = training()
    notice(run, 0)
    if has_come:
        run.arrive(2)
    assert run.after(89) == [] and run.after(1) == [actions.AskToStop()]
    assert run.after(29) == [] and run.after(1) == [actions.Halt()]


def test_the_earliest_of_several_stop_times_holds():
    run = training(3)
    notice(run, 0), notice(run, 1, trains_for=40)
    assert run.after(39) == [] and run.after(1) == [actions.AskToStop()]


def test_they_stop_soon_if_the_machine_never_names_its_stop_time():
    run = training()
    run.notice(0, stop_at=None)
    assert run.after(4) == run.notice(0, stop_at=None) == []
    assert run.after(1) == [actions.AskToStop()]


def test_they_stop_at_once_if_no_replacement_can_come_before_the_machine_goes():
    run = training()
    notice(run, 0)
    assert run(DRY) == [actions.AskToStop()]
    host = training(may_destroy=False)
    assert host.notice(0, returns=True, stop_at=host.now + 90) == [actions.AskToStop()]


def test_a_range_waits_for_the_replacement_and_without_one_prepares_to_shrink():
    run = training(2, 3)
    assert notice(run, 0) == [actions.Rent((3,), leaving=names(0))]
    assert run(DRY) == [actions.PrepareAttempt(names(2, 1))]
    assert run(events.AttemptPrepared(names(2, 1))) == [actions.AskToStop()]


def test_a_prepared_attempt_is_dropped_with_its_newcomer():
    run = training()
    notice(run, 0), run.arrive(2)
    assert actions.PrepareAttempt(()) in run.lose(2)
    assert run(events.AttemptPrepared(names(2, 1))) == []
    assert run.arrive(3) == [actions.PrepareAttempt(names(3, 1))]


def test_a_new_supervisor_prepares_again_and_keeps_the_stop_time():
    run = training()
    notice(run, 0), run.arrive(2)
    assert run(events.Opened())[1:] == [actions.PrepareAttempt(names(2, 1))]
    assert run.after(90) == [actions.AskToStop()]


def test_a_machine_that_goes_early_is_one_loss_and_the_script_is_not_blamed():
    run = training()
    notice(run, 0), run.after(10)
    assert run.lose(0) == [actions.Release(names(0)), actions.Halt()]
    assert "cut off before the end of the notice" in said(run, events.Ended(is_cut_off=True))
    run.after(110)
    assert "did not save" in said(run, events.Ended(is_cut_off=True))
    assert (run.state.recoveries, run.state.sudden_losses) == (1, 0)


def test_the_time_that_workers_took_to_stop_counts_as_a_save():
    run = training()
    notice(run, 0, trains_for=0), run.after(40), run(events.Ended(was_asked=True))
    assert run.state.longest_save == 40
    never_saved = Policy()
    never_saved.notice(0), never_saved.after(1), never_saved(events.Ended(was_asked=True))
    assert never_saved.state.longest_save == 0


def test_a_spare_takes_over_after_a_notice_and_another_is_rented():
    run = training(spares=1)
    assert notice(run, 0) == [
        actions.PrepareAttempt(names(2, 1)),
        actions.Rent((3,), leaving=names(0)),
    ]
    assert run(events.AttemptPrepared(names(2, 1))) == [actions.AskToStop()]
    run(events.Ended(was_asked=True))
    assert run(events.Drained(names(0)))[-1] == actions.Launch(names(2, 1))
    assert run.arrive(3) == run(events.Saved(True, 1)) == []
    assert run.state.rented_spares == ["m3"]


def test_a_spare_is_prepared_while_a_silence_is_checked_and_the_workers_are_left_alone():
    run = training(spares=1)
    assert run(events.Suspected("m1", True)) == [actions.PrepareAttempt(names(0, 2))]
    assert run(events.AttemptPrepared(names(0, 2))) == []
    assert run(events.Suspected("m1", False)) == [actions.PrepareAttempt(())]
    run(events.Suspected("m1", True))
    assert actions.PrepareAttempt(()) not in run.lose(1, events.SILENT)
    assert run(events.Suspected("m1", False)) == []
    assert run(events.Ended(is_cut_off=True)) == [actions.Launch(names(0, 2))]


def test_a_spare_that_goes_costs_no_stop_and_no_recovery():
    run = training(spares=1)
    assert notice(run, 2, trains_for=0) == [
        actions.Drain(names(2)),
        actions.Rent((3,), leaving=names(2)),
    ]
    assert run.state.recoveries == 0 and not run.state.is_asked


def test_a_replacement_does_not_wait_out_the_pause_between_requests_for_a_spare():
    run = Policy(prepares_ahead=True, spares=1)
    assert "no spare yet" in said(run, DRY)
    assert run(DRY) == []
    assert [type(action) for action in notice(run, 0)] == [actions.Rent]


def test_a_machine_at_risk_is_swapped_for_a_spare():
    run = training(spares=1)
    run(events.AtRisk("m0"))
    assert run(events.StopAwareness(True)) == [actions.PrepareAttempt(names(2, 1))]
    assert run(events.AttemptPrepared(names(2, 1))) == [actions.AskToStop()]
    assert actions.Drain(names(0)) in run(events.Ended(was_asked=True))
    assert run(events.Drained(names(0)))[-1] == actions.Launch(names(2, 1))
    assert run.state.recoveries == 0
