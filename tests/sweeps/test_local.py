"""Sweeps on local machines: failures, scores, limits and the commands."""

import csv
import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from sweeps.stand_in import COMMAND, GRID, write_script

from support import eventually, supervisors_of, write
from testbed.webhook import Webhook

SWEEP = ("sweep", "--name", "s", "--launcher", "none")


def states(sweep):
    return [trial["state"] for trial in sorted(sweep["trials"], key=lambda t: t["trial"])]


def test_a_failure_stops_no_other_values_stay_text_and_resume_runs_the_rest(cli, tmp_path):
    values = ["010", "=1+1", "a 'b' $HOME <i>{n}", "-1e-3"]
    write(
        "train.py",
        """
        import os, sys
        value, number, starts = sys.argv[1:]
        print(value, file=open(starts, "a"))
        print("changed", file=open("made.txt", "a"))
        assert open("made.txt").read() == "made\\nchanged\\n"
        assert number != "2" or os.path.exists(starts + ".mended"), "no good"
        print(f"val_acc=9 acc=0.1\\nacc: {number}.5 acc_rate=7")
        """,
    )
    listed = [{"value": value, "n": str(n)} for n, value in enumerate(values, 1)]
    job = {"command": ["train.py", "{value}", "{n}", str(tmp_path / "starts")], "trials": listed}
    setup = "mkdir once; echo made >made.txt"
    write("job.yaml", json.dumps({**job, "maximize": "acc", "setup": setup}))
    with Webhook() as hook:
        first = json.loads(cli(*SWEEP, "job.yaml", "--json", "--notify", hook.url, status=1).stdout)
        eventually(lambda: hook.events == ["started", "failed"])
    assert [trial["score"] for trial in first["trials"]] == [4.5, 3.5, 1.5, None]
    failed = first["trials"][-1]
    assert failed["state"] == "failed" and failed["result"] is None and "no good" in failed["error"]
    assert "no good" in cli("why", failed["name"], "--run", failed["run"]).stdout
    assert "is a sweep" in cli("why", "s", status=2).stderr

    write(tmp_path / "starts.mended")
    assert "another command" in cli(*SWEEP, "job.yaml", "--resume", "--", "-v", status=2).stderr
    second = json.loads(cli(*SWEEP, "job.yaml", "--resume", "--json").stdout)
    assert (tmp_path / "starts").read_text().splitlines() == [*values, "=1+1"]
    assert [trial["parameters"] for trial in second["trials"]] == listed[::-1]
    with Path(second["output"], "trials.csv").open() as file:
        shown = [row["value"] for row in csv.DictReader(file)]
    assert shown == [
        "-1e-3",
        values[2],
        "'=1+1",
        "010",
    ]
    assert "&lt;i&gt;{n}" in Path(second["output"], "report.html").read_text()
    assert cli.json("ls") == []


def test_resume_refuses_another_environment_or_other_data(cli, tmp_path):
    for name in ("cats", "dogs"):
        write(tmp_path / name / "images.txt", name)
    env, data = ("--env", "A=1"), ("--data", tmp_path / "cats")
    trials = ("--grid", "n=1", "--", "echo", "{n}")
    cli(*SWEEP, *env, *data, *trials)
    for options, problem in [
        (("--env", "A=2", "--env", "B=1", *data), "These differ: A, B"),
        (data, "another --env"),
        ((*env, "--data", tmp_path / "dogs"), f"That was: {tmp_path / 'cats'}"),
        (env, "another --data"),
    ]:
        assert problem in cli(*SWEEP, "--resume", *options, *trials, status=2).stderr
    assert "Running 0 trials" in cli(*SWEEP, "--resume", *env, *data, *trials).stderr


def test_no_more_start_once_the_first_few_have_failed_alike(cli):
    rest = ("--json", "--grid", "n=1,2,3,4", "--", "python", "-c", "assert {n} > 3, 'bad {n}'")
    done = cli(*SWEEP, *rest, status=1)
    assert states(json.loads(done.stdout)) == ["failed"] * 3 + ["not run"]
    assert "the first 3 trials failed alike" in done.stderr and cli.json("ls") == []
    resumed = cli(*SWEEP, "--resume", *rest, status=1)  # It does not stop at the same three.
    assert states(json.loads(resumed.stdout)) == ["failed"] * 3 + ["succeeded"]

    cli("up", "s-0")  # No longer the sweep's.
    cli("down", "s")
    assert [job["name"] for job in cli.json("ls")] == ["s-0"]


def test_a_killed_dispatcher_repeats_no_trial_and_later_edits_reach_none(cli, home, tmp_path):
    write_script()
    gate = tmp_path / "open"
    grid = ("--grid", "rate=0.1,0.2,0.3", "--grid", "depth=1", "--parallel", 2)
    cli(*SWEEP, *grid, "--detach", *COMMAND, "--gate", gate)
    eventually(lambda: cli("logs", "s").stdout.count("begins") == 2)
    write("train.py", "raise SystemExit(1)")
    assert "has not ended" in cli(*SWEEP, *grid, *COMMAND, status=2).stderr
    for pid in supervisors_of(home / "sweeps/s/1"):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: "no dispatcher" in cli("status", "s").stderr)
    write(gate)
    assert states(cli.json("attach", "s")) == ["succeeded"] * 3
    assert len(list(home.glob("runs/*/*/run.json"))) == 3 and cli.json("ls") == []
    assert not list(home.glob("*/*/*/snapshot"))


def test_down_spares_a_job_that_took_a_name_which_the_live_sweep_gave_up(cli):
    command = ("--", "sh", "-c", 'test "$GPULAUNCH_JOB_NAME" = s-0 && sleep 999; echo {n}')
    cli(*SWEEP, "--grid", "n=1,2", "--parallel", 2, "--detach", *command)
    eventually(lambda: "succeeded" in states(cli.json("status", "s")))
    eventually(lambda: "s-1" not in [job["name"] for job in cli.json("ls")])
    cli("up", "s-1")
    cli("down", "s")
    assert [job["name"] for job in cli.json("ls")] == ["s-1"]


@pytest.mark.sample("cancel")
@pytest.mark.parametrize("how", ["cancel s", "down s", "down --all --yes", "down s-0"])
def test_ending_a_sweep_starts_no_more_and_releases_its_machines(cli, how):
    write_script()
    cli(*SWEEP, *GRID, "--detach", *COMMAND, "--gate", "/never")
    eventually(lambda: "begins" in cli("logs", "s", "--trial", 1).stdout)
    cli(*how.split())
    assert states(cli.json("attach", "s", status=130)) == ["cancelled"] + ["not run"] * 5
    assert cli.json("ls") == []


@pytest.mark.full
def test_max_time_holds_for_the_whole_sweep(cli):
    command = ("--", "sh", "-c", "sleep 2 # {n}")
    grid = "n=" + ",".join(map(str, range(50)))
    done = cli(*SWEEP, "--json", "--grid", grid, "--max-time", "20s", *command, status=4)
    assert states(json.loads(done.stdout)).count("not run") >= 40 and cli.json("ls") == []


@pytest.mark.full
def test_results_that_are_left_on_a_machine_are_neither_erased_nor_released(cli):
    command = ("--", "sh", "-c", "head -c 2000 /dev/zero >big-{n}")
    done = cli(*SWEEP, "--json", "--grid", "n=1,2", "--collect-limit", "1kB", *command, status=3)
    assert states(json.loads(done.stdout))[1] == "not run" and "s-0 stays" in done.stderr
    assert "big-1" in cli("exec", "s-0", "--", "ls").stdout
    cli("down", "s", status=2)
    cli("down", "s", "--yes")
    assert cli.json("ls") == []


@pytest.mark.full
def test_a_terminal_shows_the_table_while_trials_run(cli, tmp_path):
    write_script()
    gate, (ours, theirs), shown = tmp_path / "open", pty.openpty(), b""
    grid = ("--grid", "rate=0.1,0.3", "--grid", "depth=1", "--minimize", "loss")
    command = [*cli.program, *SWEEP, *grid, *COMMAND, "--gate", gate]
    terminal = {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    ends = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(command, env={**os.environ, **terminal}, **ends) as process:
        os.close(theirs)
        with suppress(OSError):  # The other end has been closed.
            while more := os.read(ours, 4096):
                shown += more
                if b"2 trials: 1 running, 1 waiting" in shown:
                    gate.touch()
    os.close(ours)
    assert process.returncode == 0 and re.search(rb"2 +0.3 +1 +waiting", shown), shown
    assert re.search(rb"2 +0.3 +1 +succeeded +0.21", shown), shown
