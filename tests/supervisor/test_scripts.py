"""What scripts can count on: the stop request, restarts, checkpoint folders and limits."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pexpect
import pytest

from gpulaunch import records
from gpulaunch.runs import limits
from support import eventually, processes_with, tree, unique_sleep, write

NONE = ("run", "--name", "job", "--launcher", "none")
WAIT = 'until [ -e "$GPULAUNCH_STOP_FILE" ]; do sleep .02; done'


def start(drill, script, *options):
    drill.cli(*NONE, "--detach", *options, "--", "bash", "-c", script)
    drill.wait(lambda: "up\n" in drill.log(0))


def test_a_failing_script_is_restarted_only_as_often_as_allowed(cli):
    script = 'cd "$GPULAUNCH_CHECKPOINT_DIR"; printf $GPULAUNCH_ATTEMPT >>state; cat state; exit 7'
    assert "] 0\nRun 1" in cli(*NONE, "--", "sh", "-c", script, status=1).stdout
    done = cli(*NONE, "--fresh", "--max-restarts", 2, "--", "sh", "-c", script, status=1)
    assert "] 012\n" in done.stdout and "3 attempts" in done.stdout
    assert "Restart 2 of 2" in done.stderr
    assert tree("gpulaunch-runs/job/2/checkpoints") == {"state": "012"}
    assert cli("logs", "job", "--attempt", 1).stdout == "[m0 r0] 01\n"
    assert json.loads(cli("logs", "job", "--attempt", 2, "--json").stdout)["attempt"] == 2


def test_a_file_that_a_killed_worker_was_writing_is_never_restored(cli):
    script = """
        cd "$GPULAUNCH_CHECKPOINT_DIR"; echo has $(cat state)
        case $GPULAUNCH_ATTEMPT in
            0) echo whole >state; exit 1 ;;
            1) printf ha >state; kill -9 $$ ;;
        esac
    """
    done = cli(*NONE, "--max-restarts", 2, "--", "sh", "-c", script)
    assert done.stdout.count("has whole\n") == 2


@pytest.mark.parametrize(
    ("tear", "restarts"),
    [("kill -9 $$", 0), ("exit 1", 0), ("sleep 2; exit 1", 1)],
    ids=["killed", "raises", "raises, exits slowly and restarts"],
)
@pytest.mark.sample("killed")
def test_a_torn_save_is_kept_beside_the_whole_one(drill, tear, restarts):
    script = f"""
        cd "$GPULAUNCH_CHECKPOINT_DIR"; [ $GPULAUNCH_ATTEMPT = 0 ] || exit 1
        printf whole >state; echo up
        until [ -e "$GPULAUNCH_SCRATCH_DIR/tear" ]; do sleep .02; done
        printf ha >state; {tear}
    """
    start(drill, script, "--max-restarts", restarts)
    drill.wait(lambda: drill.record.newest_generation)
    drill.flag("tear")
    assert "unconfirmed-checkpoint/attempt-0" in drill.cli("attach", "job", status=1).stderr
    assert tree("gpulaunch-runs/job/1/checkpoints") == {"state": "whole"}
    assert tree("gpulaunch-runs/job/1/outputs") == {"unconfirmed-checkpoint/attempt-0/state": "ha"}


@pytest.mark.parametrize(
    ("ending", "is_torn"),
    [
        ("with open(path, 'w') as f:\n    f.write('12345')\n    1 / 0", True),
        ("f = open(path, 'wb')\npickle.dump([bytes(1 << 20), lambda: 0], f)", True),
        ("def save_it():\n    open(path, 'w')\n    1 / 0\nsys.excepthook = print\nsave_it()", True),
        ("with open(path, 'w') as f:\n    f.write('12345')\n1 / 0", False),
        ("open(path, 'w')\nwith open(path) as f:\n    1 / 0", False),
    ],
    ids=["with", "pickle", "own hook", "after the save", "while reading"],
)
def test_the_hook_tells_an_exception_in_a_save_from_one_after_it(
    tmp_path, monkeypatch, ending, is_torn
):
    monkeypatch.chdir(tmp_path)
    write("train.py", f"import pickle, sys\npath = 'saves/state'\n{ending}\n")
    os.mkdir("saves")
    env = {"RANK": "0", "GPULAUNCH_LOG_DIR": str(tmp_path), "GPULAUNCH_CHECKPOINT_DIR": "saves"}
    shim = [sys.executable, "-m", "gpulaunch_training.worker", sys.executable, "train.py"]
    assert subprocess.run(shim, env=os.environ | env).returncode == 1
    assert "Error" in (tmp_path / "rank-0.log").read_text()
    assert (tmp_path / "rank-0.torn").exists() == is_torn


def test_a_save_that_raises_is_not_restored_though_it_is_the_first_or_as_large(cli):
    script = """
        import os
        attempt = os.environ["GPULAUNCH_ATTEMPT"]
        os.chdir(os.environ["GPULAUNCH_CHECKPOINT_DIR"])
        print("has", [open(name).read() for name in os.listdir()])
        with open("state", "w") as file:
            file.write(attempt)
            assert attempt == "1"
        raise RuntimeError("long after the save")
    """
    write("train.py", script)
    done = cli(*NONE, "--max-restarts", 2, "--", "train.py", status=1)
    assert re.findall("has (\\[.*)", done.stdout) == ["[]", "[]", "['1']"]
    assert tree("gpulaunch-runs/job/1/checkpoints") == {"state": "1"}
    assert sorted(tree("gpulaunch-runs/job/1/outputs/unconfirmed-checkpoint").values()) == [
        "0",
        "2",
    ]


def test_a_killed_run_with_no_generation_brings_its_folder_home(cli):
    script = 'printf whole >"$GPULAUNCH_CHECKPOINT_DIR/state"; kill -9 $$'
    assert "perhaps while it saved" in cli(*NONE, "--", "sh", "-c", script, status=1).stderr
    assert tree("gpulaunch-runs/job/1/checkpoints") == {"state": "whole"}


def test_a_signal_that_comes_before_a_machine_goes_is_no_failure(drill):
    script = """
        [ $GPULAUNCH_ATTEMPT = 0 ] || exit 0
        echo up; until [ -e "$GPULAUNCH_SCRATCH_DIR/go" ]; do sleep .02; done
        kill $PPID $$
    """
    start(drill, script)
    drill.flag("go")
    drill.wait(lambda: "is shutting down" in drill.said)
    supervisor = drill.supervisor()
    os.kill(supervisor, signal.SIGSTOP)  # However slow this machine is, the loss comes in time.
    try:
        drill.preempt(0, "--no-notice")
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert drill.cli.json("attach", "job")["attempts"] == 2


@pytest.mark.full
def test_files_that_never_made_a_whole_save_are_put_aside_and_not_deleted(drill):
    script = """
        cd "$GPULAUNCH_CHECKPOINT_DIR"; [ $GPULAUNCH_ATTEMPT = 0 ] || exec ls
        exec 3>open; printf half >&3; echo up; sleep 900
    """
    start(drill, script, "--machines", 2)
    eventually(lambda: drill.cli("logs", "job").stdout.count("up") == 2)
    drill.preempt(1, "--no-notice")
    done = drill.cli("attach", "job")
    assert "] open" not in done.stdout and "start over" in done.stderr
    assert tree("gpulaunch-runs/job/1/outputs") == {"unconfirmed-checkpoint/open": "half"}


@pytest.mark.full
def test_links_logs_and_files_of_one_name_are_restored_to_their_machines(drill):
    script = f"""
        cd "$GPULAUNCH_CHECKPOINT_DIR"
        echo has $(cat same latest/w best train.log 2>/dev/null) $(ls -d step-* 2>/dev/null)
        [ $GPULAUNCH_ATTEMPT = 2 ] && exit
        exec 3>>train.log; echo log$RANK >&3; echo up; {WAIT}
        echo own$RANK >same
        [ $RANK = 1 ] || [ $GPULAUNCH_ATTEMPT = 1 ] || echo first >best
        [ $RANK = 0 ] || [ $GPULAUNCH_ATTEMPT = 0 ] || echo second >best
        if [ $RANK = 0 ]; then
            rm -rf step-*; step=step-$GPULAUNCH_ATTEMPT
            mkdir $step; echo w$GPULAUNCH_ATTEMPT >$step/w; ln -sfn "$PWD/$step" latest
        fi
    """
    start(drill, script, "--machines", 2)
    drill.preempt(0)
    drill.wait(lambda: "up\n" in drill.log(1))
    drill.preempt(1)
    shown = drill.cli("attach", "job").stdout
    for rank in (0, 1):
        assert f"r{rank}] has own{rank} w0 first log{rank} step-0\n" in shown
        assert f"r{rank}] has own{rank} w1 second log{rank} log{rank} step-1\n" in shown


def test_what_lies_beside_a_commit_survives_too(drill):
    commit = '{"version": 1, "id": "a", "sequence": 1, "files": ["a"], "save_seconds": 500}'
    script = f"""
        cd "$GPULAUNCH_CHECKPOINT_DIR"; [ $GPULAUNCH_ATTEMPT = 0 ] || exec cat a/w best.pt *_*
        echo part >a_part-0.pt; echo temp >best_temp.pt; echo draft >c_d.tmp; echo up; {WAIT}
        mkdir a; echo weights >a/w; echo '{commit}' >.tmp; mv .tmp .gpulaunch-commit
        echo best >best.pt
    """
    start(drill, script)
    drill.preempt(0)
    done = drill.cli("attach", "job")
    assert "] weights\n[m0 r0] best\n[m0 r0] part\n[m0 r0] temp\n" in done.stdout
    assert "] draft" not in done.stdout and "c_d.tmp is named like a draft" in done.stderr
    assert "takes 8 min 20 s, and a notice gives only 2 min" in done.stderr


def test_only_two_generations_are_kept(drill):
    drill.start("--machines", 2, script=("--every", 3)).training()
    drill.wait(lambda: (drill.record.newest_generation or "") >= "000000-000000005")
    folder = Path(drill.conn(1).facts.state, "runs/1/generations")
    drill.flag("stall")
    eventually(lambda: len(list(folder.glob("*.json"))) == 2)
    # Two files of each of two machines, twice, and this machine's last few commits.
    assert len(list(folder.glob("blobs/*"))) <= 8 + 2 * 6 + 4
    drill.unflag("stall")
    drill.finish()


def test_a_commit_that_points_outside_is_refused_with_a_warning(drill):
    commit = '{"version": 1, "id": "a", "sequence": 1, "files": ["../secrets"]}'
    start(
        drill,
        f"""echo '{commit}' >"$GPULAUNCH_CHECKPOINT_DIR/.gpulaunch-commit"; echo up; {WAIT}""",
    )
    drill.wait(lambda: "../secrets is not inside the checkpoint folder" in drill.said)


@pytest.mark.parametrize(
    ("mark", "attempts"), [("true", 2), ('touch "$GPULAUNCH_COMPLETE_FILE"', 1)]
)
def test_after_a_notice_a_clean_exit_is_a_restart_unless_marked_complete(drill, mark, attempts):
    start(drill, f"[ $GPULAUNCH_ATTEMPT = 0 ] || exit 0; echo up; {WAIT}; {mark}")
    drill.preempt(0)
    assert drill.cli.json("attach", "job")["attempts"] == attempts
    assert drill.cli.json("ls") == []


@pytest.mark.parametrize("seconds", [7, pytest.param(45, marks=pytest.mark.full)])
def test_a_slow_save_gets_the_whole_notice_and_only_the_rank_gets_the_signal(drill, seconds):
    write(
        "train.py",
        f"""
        import multiprocessing, os, pathlib, signal, sys, time
        state = pathlib.Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"], "state")
        if os.environ["GPULAUNCH_ATTEMPT"] != "0":
            sys.exit(print("resumed from", state.read_text()))
        loader = multiprocessing.Process(target=time.sleep, args=[900], daemon=True)
        loader.start()
        def save(*_):
            if os.environ["RANK"] == "0":
                time.sleep({seconds})
                state.write_text(f"a save with its loader alive: {{loader.is_alive()}}")
            sys.exit(143)
        signal.signal(signal.SIGTERM, save)
        pathlib.Path(os.environ["GPULAUNCH_SCRATCH_DIR"], os.environ["RANK"]).touch()
        time.sleep(900)
        """,
    )
    options = ("--name", "job", "--nproc-per-node", 2, "--stop-signal", "term", "--detach")
    drill.cli("run", *options, "--", "train.py")
    drill.wait(lambda: drill.record.launched)
    drill.wait(lambda: len(list(Path(drill.conn(0).facts.scratch).iterdir())) == 2)
    drill.preempt(0)
    assert drill.cli("attach", "job").stdout.count("its loader alive: True") == 2


def test_a_warning_that_is_repeated_for_ever_is_not_progress(cli):
    script = """
        for step in 1 2 3 4 5 6 7 8 9 10 11 12; do echo step $step; sleep .5; done
        while :; do echo "[W$(date +'%m%d %T.%N')] store is slow, try $((++n))"; sleep .1; done
    """
    done = cli(*NONE, "--hang-timeout", "4s", "--", "bash", "-c", script, status=1)
    assert "step 12\n" in done.stdout and "try 5\n" in done.stdout
    assert "no progress for 4.0 s" in done.stderr


def bring_deadline_near(record):
    """So that the request to save comes at once, and the end a few seconds later."""
    replace(record, started=record.started - 60).save()
    records.write_record(record.files.deadline, {"deadline": time.time() + 15})


@pytest.mark.full
def test_one_deadline_holds_across_a_recovery_and_a_checkpoint_is_downloaded(drill):
    drill.start("--machines", 2, "--max-time", "1h").training()
    first = limits.deadline(drill.record)
    assert first == drill.record.started + 3600
    drill.preempt(0)
    drill.training(1)
    on_machine = json.loads(Path(drill.conn(0).facts.state, "runs/1/deadline").read_text())
    assert on_machine["ask"] == pytest.approx(first - 300, abs=30)
    drill.kill_supervisor()
    bring_deadline_near(drill.record)
    assert "limit" in drill.cli("attach", "job", status=4).stderr
    commit = json.loads((drill.record.outputs.checkpoints / ".gpulaunch-commit").read_text())
    assert commit["sequence"] == max(drill.steps()) + 1
    assert drill.record.attempts == 2 and drill.cli.json("ls") == []


def test_the_machines_hold_the_deadline_with_no_supervisor(drill):
    sleep = unique_sleep()
    write("wait.sh", f'echo up; {WAIT}; echo saved >"$GPULAUNCH_CHECKPOINT_DIR/state"; {sleep}')
    start(drill, "bash wait.sh", "--max-time", "1h")
    drill.kill_supervisor()
    bring_deadline_near(drill.record)
    limits.send_deadline(drill.record, drill.conn(0))
    eventually(lambda: processes_with(sleep))
    eventually(lambda: not processes_with(sleep))
    drill.cli("attach", "job", status=4)
    assert tree(drill.record.outputs.checkpoints) == {"state": "saved\n"}


def test_the_deadline_also_ends_a_set_up(cli):
    sleep = unique_sleep()
    cli(*NONE, "--max-time", "3s", "--setup", sleep, "--", "true", status=4)
    assert not processes_with(sleep) and cli.json("ls") == []


def test_ctrl_c_on_a_terminal_offers_to_detach_or_cancel(drill):
    start(drill, f"echo up; {WAIT}")
    for answer, status, state in (("d", 0, "running"), ("c", 130, "cancelled")):
        terminal = pexpect.spawn(drill.cli.program[0], ["attach", "job"], timeout=60)
        terminal.expect_exact("] up")
        terminal.sendintr()
        terminal.expect_exact("[d/c/W]")
        terminal.sendline(answer)
        terminal.expect(pexpect.EOF)
        assert (terminal.wait(), drill.record.state) == (status, state)
