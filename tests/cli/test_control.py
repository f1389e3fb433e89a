"""Following, cancelling and inspecting runs and jobs from other terminals."""

import json
import signal
from pathlib import Path

import pexpect
import pytest

from support import eventually, kill_supervisor, processes_with, unique_sleep, write

NONE = ("run", "--name", "job", "--launcher", "none")


def gated(tmp_path):
    """A script that counts to 200, and waits half-way for the returned file."""
    gate = tmp_path / "gate"
    return gate, (
        "--",
        "bash",
        "-c",
        f"seq 100; until [ -e {gate} ]; do sleep .02; done; seq 101 200",
    )


def numbers(text, rank):
    return [int(line.split()[-1]) for line in text.splitlines() if f" r{rank}] " in line]


def test_a_run_survives_its_terminal_and_no_line_is_lost_or_repeated(cli, tmp_path):
    gate, command = gated(tmp_path)
    terminal = cli.start(*NONE, "--machines", 2, *command)
    assert terminal.stdout.readline().endswith("] 1\n")
    terminal.send_signal(signal.SIGHUP)
    terminal.wait()
    assert "one run at a time" in cli(*NONE, "--", "true", status=2).stderr
    follower = cli.start("logs", "job", "-f")
    gate.touch()
    text = follower.communicate()[0]
    assert numbers(text, 0) == numbers(text, 1) == list(range(1, 201))
    assert cli.json("ls") == []
    assert cli("logs", "job").stdout == text
    assert numbers(cli("logs", "job", "--machine", 1).stdout, 0) == []
    line = json.loads(cli("logs", "job", "--rank", 1, "--json").stdout.splitlines()[-1])
    assert line == {"kind": "worker", "machine": 1, "rank": 1, "line": "200"}


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="finds the supervisor through /proc")
def test_a_run_survives_its_supervisor_and_is_picked_up(cli, home, tmp_path):
    gate, command = gated(tmp_path)
    cli(*NONE, "--detach", *command)
    eventually(lambda: "100" in cli("logs", "job").stdout)
    kill_supervisor(home / "runs/job/1")
    eventually(lambda: "running, unsupervised" in cli("status", "job").stdout)
    gate.touch()
    assert numbers(cli("attach", "job").stdout, 0) == list(range(1, 201))
    assert cli.json("ls") == []


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="finds the supervisor through /proc")
def test_down_cleans_up_after_a_supervisor_killed_during_set_up(cli, home):
    sleep = unique_sleep()
    write("wait.sh", sleep)
    cli(*NONE, "--detach", "--setup", "bash wait.sh", "--", "true")
    eventually(lambda: processes_with(sleep))
    kill_supervisor(home / "runs/job/1")
    cli("down", "job")
    assert not processes_with(sleep)
    assert cli.json("ls") == []


def test_ctrl_c_lets_the_script_save_then_cancels(cli):
    script = 'echo up; until [ -e "$GPULAUNCH_STOP_FILE" ]; do sleep .02; done; touch saved'
    terminal = cli.start(*NONE, "--", "bash", "-c", script)
    terminal.stdout.readline()
    terminal.send_signal(signal.SIGINT)
    assert terminal.wait() == 130
    assert Path("gpulaunch-runs/job/1/outputs/saved").exists()
    assert cli.json("status", "job")["run"]["state"] == "cancelled"
    assert cli.json("ls") == []


@pytest.mark.full
def test_cancel_ends_a_run_that_ignores_the_request_and_spares_machines_from_up(cli):
    sleep = unique_sleep()
    assert cli.json("up", "job", "--machines", 2)["machines"] == 2
    terminal = cli.start(*NONE, "--", *sleep.split())
    eventually(lambda: cli.json("ls")[0]["run"] and cli.json("ls")[0]["run"]["state"] == "running")
    assert cli.json("cancel", "job")["state"] == "cancelled"
    assert terminal.wait() == 130
    assert not processes_with(sleep)
    [job] = cli.json("ls")
    assert [job[key] for key in ("name", "cloud", "state", "machines")] == [
        "job",
        "local",
        "idle",
        2,
    ]
    assert "already ended" in cli("cancel", "job").stdout


def test_down_straight_after_a_launch_leaves_nothing(cli, home):
    cli(*NONE, "--detach", "--keep", "--machines", 4, "--setup", "sleep 900", "--", "true")
    cli("down", "job")
    assert cli.json("ls") == []
    assert not list(home.glob("local/*"))


def test_exec_cp_stop_and_start(cli):
    cli("up", "job", "--machines", 2)
    cli("cp", write("a b.txt", "text\n"), "job:")
    assert cli("exec", "job", "--fold", "--", "cat *.txt | tr a-z A-Z").stdout == "[m0-1] TEXT\n"
    apart = cli("exec", "job", "--no-fold", "--", "cat *.txt").stdout
    assert sorted(apart.splitlines()) == ["[m0] text", "[m1] text"]
    assert cli("exec", "job", "--machine", 1, "--", "echo", "$HOME", "*").stdout == "$HOME *\n"
    assert cli("exec", "job", "--", "set -n; echo never").stdout == ""
    failed = cli("exec", "job", "--", "exit 4", status=1)
    assert failed.stderr == "error: machines 0-1: `exit 4` failed with status 4\n"
    assert cli.json("stop", "job")["state"] == "stopped"
    assert "is stopped" in cli("exec", "job", "--", "true", status=3).stderr
    cli("start", "job")
    assert cli.json("exec", "job", "--machine", 0, "--", "cat", "a b.txt") == [
        {"machine": 0, "status": 0, "output": "text\n"}
    ]
    assert cli("ls").stdout.splitlines()[1].split()[:4] == ["job", "local", "idle", "2"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_being_told_to_end_ends_an_exec(cli, number):
    sleep = unique_sleep()
    cli("up", "job")
    terminal = cli.start("exec", "job", "--", f"echo up; {sleep}")
    terminal.stdout.readline()
    terminal.send_signal(number)
    assert terminal.wait() == 130
    assert not processes_with(sleep)


def test_odd_output_is_stored_as_written_and_shown_safely(cli):
    data = b"1%\r50%\r100%\n" + b"x" * 256_000 + "\n█ \x1b[31mred\x07".encode() + b"\xff\r\nno end"
    Path("data").write_bytes(data)
    done = cli(*NONE, "--", "cat", "data", env={"PYTHONIOENCODING": "latin-1"})
    assert [line.removeprefix("[m0 r0] ") for line in done.stdout.splitlines()[:4]] == [
        "100%",
        "x" * 256_000,
        "? red\\x07?",
        "no end",
    ]
    assert Path("gpulaunch-runs/job/1/logs/attempt-0/machine-0-rank-0.log").read_bytes() == data


def test_a_progress_bar_is_live_on_a_terminal(cli, tmp_path):
    gate = tmp_path / "gate"
    script = f"printf '\\r10%%\\r40%%'; until [ -e {gate} ]; do sleep .02; done; printf '\\rall\\n'"
    terminal = pexpect.spawn(cli.program[0], [*NONE, "--", "bash", "-c", script], timeout=60)
    terminal.expect_exact("\n[m0 r0] 40%\x1b[K")
    gate.touch()
    terminal.expect_exact("Starting 1 worker.\r\n[m0 r0] all\r\n")
    terminal.expect(pexpect.EOF)


def test_with_json_stdout_holds_only_the_result(cli):
    script = 'echo chatter; echo \'{"loss": NaN, "n": 2}\' >"$GPULAUNCH_OUTPUT_DIR/result.json"'
    result = cli.json(*NONE, "--", "sh", "-c", script)
    assert (result["state"], result["exit_status"], result["released"]) == ("succeeded", 0, True)
    assert result["result"] == {"loss": None, "n": 2}
