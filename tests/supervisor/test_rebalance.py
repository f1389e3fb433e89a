"""A rebalance recommendation: AWS says that a spot machine may soon be taken back."""

import time

import pytest

from gpulaunch.runs.policy_state import READY, Member, PolicyState, Rules
from gpulaunch.supervisor.policy import actions, events
from gpulaunch.supervisor.policy.decide import decide
from supervisor.drill import instance, on
from support import eventually, write


def test_the_workers_save_once_and_go_on_with_the_same_machines(drill, aws):
    drill.start(*on(aws), "--machines", 2, "--max-recoveries", 1).training()
    drill.save()
    drill.wait(lambda: drill.record.policy_state.commits)
    instance(aws, 1).metadata.at_risk_since = time.time()
    assert drill.training(1) > 0
    instance(aws, 0).metadata.at_risk_since = time.time()
    drill.wait(lambda: drill.said.count("may soon be taken back") == 2)
    state = drill.record.policy_state
    assert (state.recoveries, state.restarts, state.unexplained_stops) == (0, 0, 0)
    assert drill.finish()["attempts"] == 2
    drill.check_no_step_was_repeated()
    assert len(aws.instances) == 2 and aws.leftovers() == []


@pytest.mark.full
def test_a_script_that_knows_no_stop_file_is_left_alone(drill, aws):
    script = """
        import json, os, pathlib, time
        variables = dict(os.environ)
        folder = pathlib.Path(variables["GPULAUNCH_CHECKPOINT_DIR"])
        (folder / "state").write_text("1")
        commit = {"version": 1, "id": "one", "sequence": 1, "files": ["state"]}
        (folder / ".draft.tmp").write_text(json.dumps(commit))
        (folder / ".draft.tmp").replace(folder / ".gpulaunch-commit")
        while not os.path.exists(variables["GPULAUNCH_SCRATCH_DIR"] + "/finish"):
            time.sleep(0.1)
    """
    write("lockstep.py", script)
    drill.start(*on(aws)).wait(lambda: (state := drill.record.policy_state) and state.commits)
    instance(aws, 0).metadata.at_risk_since = time.time()
    drill.wait(lambda: "none has read" in drill.said)
    drill.flag("finish")
    eventually(lambda: drill.record.is_over)
    assert (drill.record.exit_status, drill.record.attempts) == (0, 1)


class Run:
    """The policy of a run that trains on machines a, b and c, and has the spare d."""

    def __init__(self, commits=True, **rules):
        members = {key: Member(i, READY, is_active=i < 3) for i, key in enumerate("abcd")}
        self.state = PolicyState(Rules(3, 3, **rules), members, 4, True, True, is_training=True)
        self.state.has_saved, self.state.commits = True, commits

    def tell(self, event, now=1e6):
        self.state, todo = decide(self.state, event, now)
        return [type(action) for action in todo if not isinstance(action, actions.Say)]


def test_each_machine_causes_one_restart_at_most_and_they_are_spaced():
    run = Run()
    assert run.tell(events.AtRisk("d")) == []
    assert run.tell(events.AtRisk("a")) == [actions.CheckStopAwareness]
    assert run.tell(events.StopAwareness(True)) == [actions.AskToStop]
    assert run.tell(events.Tick(), 1e6 + 500) == []  # They are never ended for it.
    assert run.tell(events.Ended(was_asked=True), 1e6 + 500) == [actions.Launch]
    assert run.tell(events.AtRisk("b"), 1e6 + 510) == []
    assert run.tell(events.AtRisk("a"), 2e6) == run.tell(events.AtRisk("b"), 2e6) == []
    assert run.tell(events.AtRisk("c"), 2e6) == [actions.CheckStopAwareness]


def test_a_new_supervisor_knows_why_the_workers_stop():
    run = Run()
    run.tell(events.AtRisk("a"))
    run.tell(events.StopAwareness(True))
    assert run.tell(events.Opened(), 1e6) == [actions.Launch, actions.AskToStop]
    assert run.tell(events.Ended(was_asked=True), 2e6) == [actions.Launch]
    assert run.state.unexplained_stops == 0


def test_a_run_that_may_not_recover_is_not_stopped():
    assert Run(max_recoveries=0).tell(events.AtRisk("a")) == []


def test_a_script_that_commits_no_saves_is_not_stopped():
    """It may not resume, or may be finishing, and would then be trained again for a mere hint."""
    run = Run(commits=False)
    assert run.tell(events.AtRisk("a")) == []
    assert run.tell(events.Ended()) == [actions.End]
