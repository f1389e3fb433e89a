"""Runs on the local cloud that lose machines."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from gpulaunch.cluster import machines
from support import processes_with, tree, write

STYLES = pytest.mark.parametrize("style", [(), ("--plain",)], ids=["committed", "plain"])


@STYLES
@pytest.mark.sample("plain")
def test_after_a_notice_no_step_is_repeated(drill, home, style):
    drill.start("--machines", 3, script=(*style, "--stop-status", 1)).training()
    before = [conn.machine for conn in machines.find("job")]
    drill.preempt(0)
    assert not os.path.exists(before[0].facts.home)
    assert drill.training(1) > 0
    drill.wait(lambda: len(machines.find("job")) == 3)
    after = [conn.machine for conn in machines.find("job")]
    assert [machine.index for machine in after] == [0, 1, 2]
    assert after[0].id != before[0].id and after[1:] == before[1:]
    run = drill.finish()
    drill.check_no_step_was_repeated()
    assert (run["attempts"], run["released"]) == (2, True)
    assert not processes_with(str(home)) and not list(home.glob("local/*"))
    assert sorted(os.listdir(run["output"])) == [
        *(".gpulaunch-output", "checkpoints", "checkpoints.json", "logs", "outputs", "report.html"),
        *("run.json", "task-0.cmd", "task-1.cmd", "task-2.cmd"),
    ]


@STYLES
@pytest.mark.sample("committed")
def test_a_loss_in_mid_save_goes_back_to_the_last_whole_one(drill, style):
    drill.start("--machines", 3, "--backup-limit", 0, script=style).training()
    drill.save()
    saved_by = max(drill.steps()) + 1
    drill.wait(lambda: max(drill.steps()) > saved_by + 2)
    drill.flag("stall", 1)
    drill.flag("save")
    drill.wait(Path(drill.conn(1).facts.scratch, "stalled").exists)
    time.sleep(2.5 * bool(style))  # Long enough for files that were not open to count as settled.
    drill.preempt(1, "--no-notice")
    assert 0 < drill.training(1) <= saved_by
    drill.finish()


@pytest.mark.full
def test_two_at_once_need_no_copy_on_this_computer(drill):
    drill.start("--machines", 4, "--backup-limit", 0).training()
    drill.save()
    for conn in machines.find("job")[:2]:
        conn.cloud.destroy(conn.machine)
    assert drill.training(1) > 0
    assert not drill.record.outputs.checkpoints.exists()
    drill.finish()


def test_the_copy_is_renewed_after_a_supervisor_was_killed_while_renewing_it(drill):
    drill.start().training()
    for _ in range(2):  # A copy is known to be finished once the one before it has gone.
        drill.save()
        drill.backed_up()
    outputs = drill.record.outputs
    for folder in ("old", "new"):  # As that supervisor leaves them.
        shutil.copytree(outputs.checkpoints, outputs.generations / folder)
    drill.save()
    drill.wait(lambda: "cannot copy" in drill.said or not (outputs.generations / "old").exists())
    assert "cannot copy" not in drill.said
    drill.backed_up()
    drill.finish()


def test_all_at_once_are_covered_by_the_copy_in_the_output_folder(drill):
    drill.start("--machines", 2).training()
    drill.save()
    drill.backed_up()
    assert len(list(drill.record.outputs.checkpoints.glob("step-*/shard-*"))) == 2
    drill.kill_supervisor()
    for conn in machines.find("job"):
        conn.cloud.destroy(conn.machine)
    drill.cli.start("attach", "job")
    assert drill.training(1) > 0
    drill.finish()


@pytest.mark.full
def test_a_lone_machine_hands_over_a_checkpoint_that_is_too_large_to_back_up(drill):
    drill.start("--backup-limit", "1kB", script=("--padding", 3_000_000)).training()
    drill.save()
    drill.wait(lambda: "over --backup-limit" in drill.said)
    drill.preempt(0)
    drill.training(1)
    drill.finish()
    drill.check_no_step_was_repeated()


def test_a_notice_reaches_all_machines_with_no_supervisor(drill):
    drill.start("--machines", 3).training()
    drill.kill_supervisor()
    conns = machines.find("job")
    preempting = drill.cli.start("preempt", "job", "--machine", 0, "--yes")
    roots = [Path(conn.facts.state, "runs/1") for conn in conns]
    drill.wait(lambda: all((root / "stop-0").exists() for root in roots))
    drill.wait(lambda: any((root / "uncollected").exists() for root in roots[1:]))
    drill.wait(
        lambda: (
            "generation" in (roots[0] / "news").read_text()
            if (roots[0] / "news").exists()
            else False
        )
    )
    preempting.kill()
    conns[0].cloud.destroy(conns[0].machine)
    assert "unsupervised" in drill.cli("status", "job").stdout
    drill.cli.start("attach", "job")
    assert drill.training(1) > 0
    assert not (roots[1] / "uncollected").exists()
    drill.finish()


def test_a_replacement_gets_the_code_of_the_launch_the_set_up_and_a_survivors_secret(drill, home):
    write("version", "as launched")
    setup = 'cp version ~/seen; printf %s "$KEY" | rev >~/key'
    drill.start("--machines", 2, "--secret", "KEY", "--setup", setup, env={"KEY": "hunter-two"})
    write("version", "edited")
    write("lockstep.py", "raise SystemExit('edited')")
    drill.training()
    drill.kill_supervisor()
    drill.preempt(1, "--no-notice")
    drill.cli.start("attach", "job")
    drill.training(1)
    new = Path(drill.conn(1).facts.home)
    assert [(new / name).read_text() for name in ("seen", "key")] == ["as launched", "owt-retnuh"]
    kept = [*tree(home / "runs").values(), *tree("gpulaunch-runs").values()]
    assert not [text for text in kept if "hunter-two" in text]
    drill.finish()
    assert not drill.record.files.snapshot.exists() and not drill.record.files.key.exists()


@pytest.mark.full
def test_a_secret_that_went_with_all_machines_is_asked_for_before_any_is_made(drill):
    drill.start("--secret", "KEY", env={"KEY": "hunter-two"}).training()
    drill.save()
    drill.backed_up()
    drill.kill_supervisor()
    drill.preempt(0, "--no-notice")
    assert "Export KEY" in drill.cli("attach", "job", status=2).stderr
    assert "joined" not in drill.said
    drill.start("--secret", "KEY", "--resume", env={"KEY": "hunter-two"})
    assert drill.training() > 0
    drill.finish()


@pytest.mark.full
def test_a_machine_that_is_lost_during_set_up_is_replaced(drill, tmp_path):
    gate = tmp_path / "gate"
    setup = f"echo ran >>~/count; until [ -e {gate} ]; do sleep .05; done"
    drill.start("--machines", 2, "--setup", setup)
    drill.wait(
        lambda: len(list(Path(os.environ["GPULAUNCH_HOME"]).glob("local/job/*/home/count"))) == 2
    )
    drill.preempt(0, "--no-notice")
    drill.wait(lambda: "set-up on machine 2" in drill.said)
    drill.kill_supervisor()
    drill.cli.start("attach", "job")
    gate.touch()
    drill.training()
    assert [Path(k.facts.home, "count").read_text() for k in machines.find("job")] == ["ran\n"] * 2
    assert drill.finish()["attempts"] == 1


def test_a_run_goes_on_smaller_at_once_and_grows_at_a_checkpoint(drill, tmp_path):
    gate = write(tmp_path / "gate")
    setup = f"until [ -e {gate} ]; do sleep .05; done"
    drill.start("--machines", "2:3", "--setup", setup, script=["--elastic"]).training(size=3)
    gate.unlink()
    drill.preempt(0)
    drill.training(1, size=2)
    assert drill.cli.json("status", "job")["run"]["machines"] == 2
    gate.touch()
    drill.training(2, size=3)
    drill.finish(has_same_size=False)
    drill.check_no_step_was_repeated()


@pytest.mark.full
def test_a_script_that_ignores_the_notice_keeps_its_regular_saves_and_is_told(drill):
    drill.start("--machines", 2, script=("--deaf", "--every", 10)).training()
    drill.wait(lambda: (drill.record.newest_generation or "") >= "000000-000000002")
    drill.preempt(1, "--notice", "1s")
    assert drill.training(1) >= 10
    assert "did not save and exit within the notice" in drill.said
    drill.finish()


@pytest.mark.full
def test_the_outputs_of_a_machine_that_goes_are_fetched_first(drill):
    drill.start("--machines", 2).training()
    conn = drill.conn(1)
    write(f"{conn.facts.state}/runs/1/outputs/curve.csv", "so far")
    drill.preempt(1)
    drill.training(1)
    assert tree(drill.finish()["output"])["outputs/attempt-0-machine-1/curve.csv"] == "so far"


@pytest.mark.full
def test_slow_outputs_delay_the_release_of_their_machine_and_not_the_restart(drill):
    drill.start("--machines", 2).training()
    conn = drill.conn(1)
    root = f"{conn.facts.state}/runs/1"
    write(f"{root}/outputs/curve.csv", "so far")
    drill.kill_supervisor()
    conn.agent.give_notice(root=root, seconds=120, returns=False)
    drill.wait(lambda: os.path.exists(f"{root}/uncollected"))
    # The run daemon is done with this file. A fetch reads it too, and waits while the pipe is open.
    os.remove(f"{root}/baseline")
    os.mkfifo(f"{root}/baseline")
    with open(f"{root}/baseline", "r+b", buffering=0) as pipe:
        drill.pick_up()
        drill.training(1)
        assert len(machines.find("job")) == 3
        pipe.write(b"null")
    drill.wait(lambda: len(machines.find("job")) == 2)
    assert tree(drill.finish()["output"])["outputs/attempt-0-machine-1/curve.csv"] == "so far"


@pytest.mark.full
def test_a_run_that_got_only_a_part_of_a_leaving_machines_outputs_does_not_exit_0(drill):
    drill.start("--machines", 1).training()
    outputs = f"{drill.conn(0).facts.state}/runs/1/outputs"
    write(f"{outputs}/curve.csv", "so far")
    write(f"{outputs}/samples/large", "x" * 100)
    folder = drill.record.outputs.outputs / "attempt-0-machine-0"
    write(folder / "samples", "in the way, so the fetch breaks off here")
    drill.preempt(0)
    drill.training(1)
    drill.flag("finish")
    error = drill.cli("attach", "job", status=3).stderr
    assert "only a part came back of outputs/attempt-0-machine-0" in error
    assert {"result.json", "attempt-0-machine-0/curve.csv"} <= tree(folder.parent).keys()
    assert drill.cli.json("ls") == []


@pytest.mark.full
def test_losses_have_a_budget_and_the_last_whole_checkpoint_is_downloaded(drill):
    drill.start("--machines", 2, "--max-recoveries", 1, "--backup-limit", 0).training()
    drill.preempt(1, "--no-notice")
    drill.training(1)
    drill.save()  # Progress refills the budget.
    drill.preempt(0, "--no-notice")
    start = drill.training(2)
    drill.preempt(0, "--no-notice")
    error = drill.cli("attach", "job", status=3).stderr
    assert "lost machine 0 of job" in error and "already recovered 1 time since" in error
    assert drill.cli.json("ls") == []
    assert drill.start("--machines", 2, "--resume").training() == start
    drill.finish()


def test_nothing_is_made_after_a_cancel(drill):
    drill.start("--machines", 2).training()
    drill.save()
    drill.kill_supervisor()
    drill.preempt(0, "--no-notice")
    drill.cli("down", "job")
    assert drill.record.state == "cancelled" and "joined" not in drill.said
    assert len(list(drill.record.outputs.checkpoints.glob("step-*/shard-*"))) == 2
    assert drill.cli.json("ls") == []


@pytest.mark.full
def test_a_job_from_up_is_whole_again_and_keeps_its_other_machines(drill):
    drill.cli("up", "job", "--machines", 3)
    bystander = drill.conn(2).machine
    drill.start("--machines", 2).training()
    drill.preempt(1)
    drill.training(1)
    drill.finish()
    assert [conn.index for conn in machines.find("job")] == [0, 1, 2]
    assert drill.conn(2).machine == bystander
    assert (
        drill.cli("run", "--name", "job", "--launcher", "none", "--", "echo", "hi").stdout.count(
            "hi"
        )
        == 3
    )


def test_a_replacement_that_cannot_be_set_up_is_not_rented_for_ever(drill, tmp_path):
    gate = write(tmp_path / "gate")
    drill.start("--machines", 2, "--setup", f"test -e {gate}").training()
    gate.unlink()
    drill.preempt(1, "--no-notice")
    assert "set-up failed with status 1" in drill.cli("attach", "job", status=1).stderr
    assert drill.said.count("joined") == 2
    assert drill.cli.json("ls") == []


@pytest.mark.full
def test_the_timeline_shows_boot_set_up_training_and_lost_work(drill):
    drill.start("--machines", 2).training()
    drill.save()
    drill.preempt(0, "--no-notice")
    drill.training(1)
    spans = json.loads(Path(drill.finish()["output"], "run.json").read_text())["timeline"]
    assert [span["phase"] for span in spans] == ["boot", "set-up", "training"] * 2
    assert [len(span["machines"]) for span in spans] == [2, 2, 2, 1, 1, 2]
    first, second = spans[2], spans[5]
    assert first["began"] < first["kept"] == second["restored"] < first["ended"] <= second["began"]


@pytest.mark.full
def test_preempt_asks_and_refuses_what_makes_no_sense(drill):
    cli = drill.cli
    assert "no job called job" in cli("preempt", "job", "--machine", 0, status=2).stderr
    drill.start().training()
    assert "pass --yes" in cli("preempt", "job", "--machine", 0, status=2).stderr
    assert "has no machine 3" in cli("preempt", "job", "--machine", 3, "-y", status=2).stderr
    assert "--notice" in cli("preempt", "job", "--machine", 0, "--notice", "5", status=2).stderr
    assert drill.finish()["attempts"] == 1


def test_fetching_again_for_a_run_from_before_recoveries_starts_nothing(drill):
    script = 'echo 1 >"$GPULAUNCH_CHECKPOINT_DIR/state"'
    drill.cli("run", "--name", "job", "--keep", "--launcher", "none", "--", "sh", "-c", script)
    path, checkpoints = drill.record.files.record, drill.record.outputs.checkpoints
    stored = json.loads(path.read_text())
    for key in ("policy", "attempts", "seats", "timeline"):
        del stored[key]
    path.write_text(json.dumps({**stored, "may_fetch_more": True}))
    (checkpoints / "state").unlink()
    drill.cli("attach", "job")
    assert tree(checkpoints) == {"state": "1\n"}
    assert drill.record.attempts == 1 and not drill.record.timeline
