"""Runs that train through a notice."""

import os
from pathlib import Path

import pytest

from gpulaunch.cluster import machines
from supervisor.drill import instance, on
from support import write


def give_notice(drill, machine, seconds):
    conn = drill.conn(machine)
    conn.agent.give_notice(f"{conn.facts.state}/runs/1", seconds)
    conn.close()
    return conn


def with_gate(tmp_path):
    """Return a file without which no machine gets through its set-up, and that set-up."""
    gate = write(tmp_path / "gate")
    return gate, ("--setup", f"until [ -e {gate} ]; do sleep .05; done")


@pytest.mark.parametrize("style", [(), ("--plain",)], ids=["committed", "plain"])
@pytest.mark.sample("plain")
def test_the_workers_train_until_the_replacement_is_set_up_and_has_the_checkpoint(
    drill, tmp_path, style
):
    gate, setup = with_gate(tmp_path)
    drill.start("--machines", 2, *setup, script=style).training()
    drill.save()
    gate.unlink()
    give_notice(drill, 0, 3600)
    drill.wait(lambda: "train on until" in drill.said and "set-up on machine 2" in drill.said)
    noticed_at = drill.await_steps()
    drill.flag("stall", 1)  # So that the first attempt does not end.
    blobs = Path(drill.conn(2).facts.state, "runs/1/generations/blobs")
    gate.touch()
    drill.wait(Path(drill.conn(1).facts.scratch, "stalled").exists)
    assert os.listdir(blobs)
    drill.unflag("stall")
    assert drill.training(1) > noticed_at
    drill.finish()
    drill.check_no_step_was_repeated()


def test_with_no_supervisor_the_machines_stop_in_time_for_the_stated_save(drill):
    drill.start("--machines", 2, "--save-time", "1495s").training()
    drill.kill_supervisor()
    roots = [Path(conn.facts.state, "runs/1") for conn in machines.find("job")]
    doomed = give_notice(drill, 1, 3600)  # The margin is 3590 s.
    drill.wait(lambda: all((root / "stop-0").exists() for root in roots))
    until = doomed.agent.daemon_status(str(roots[1]), None, 0)["status"]["notice"]["until"]
    assert min((root / "stop-0").stat().st_mtime for root in roots) > until - 3590.1
    drill.cli.start("attach", "job")
    assert drill.training(1) > 0
    drill.finish()
    drill.check_no_step_was_repeated()


@pytest.mark.full
def test_a_machine_that_goes_early_costs_only_the_work_since_the_last_save(drill, tmp_path):
    gate, setup = with_gate(tmp_path)
    drill.start("--machines", 2, "--backup-limit", 0, *setup).training()
    gate.unlink()
    drill.save()
    doomed = give_notice(drill, 0, 3600)
    drill.wait(lambda: "train on until" in drill.said)
    noticed_at = drill.await_steps()
    drill.save()
    doomed.cloud.destroy(doomed.machine)
    drill.wait(lambda: "before the end of the notice" in drill.said)
    gate.touch()
    assert drill.training(1) >= noticed_at
    assert drill.finish()["attempts"] == 2 and "did not save" not in drill.said


@pytest.mark.full
@pytest.mark.parametrize("style", [(), ("--plain",)], ids=["committed", "plain"])
def test_a_last_save_that_outlasts_the_machine_leaves_the_one_before_it(drill, style):
    drill.start("--machines", 2, "--backup-limit", 0, script=style).training()
    saved_after = drill.await_steps()
    drill.save()
    saved_before = max(drill.steps()) + 1
    drill.flag("stall", 0)
    doomed = give_notice(drill, 0, 3600)
    drill.wait(Path(doomed.facts.scratch, "stalled").exists)
    assert "train on until" in drill.said
    doomed.cloud.destroy(doomed.machine)
    assert saved_after < drill.training(1) <= saved_before
    assert drill.finish()["attempts"] == 2


@pytest.mark.full
def test_a_script_that_finishes_during_the_notice_is_done_and_its_replacement_goes(drill, aws):
    drill.start(*on(aws), "--machines", 2, "--save-time", "1s").training()
    aws.boot_delay = 3600
    aws.notice(instance(aws, 1), 3600)
    drill.wait(lambda: "train on until" in drill.said and len(aws.instances) == 3)
    assert drill.finish()["attempts"] == 1
    assert aws.leftovers() == []
