"""Stacks and hangs, with plain Python for workers."""

from pathlib import Path

import pytest

from support import eventually, write

RUN = ("run", "--launcher", "none", "--machines", 3)
ODD_ONE = """
    import os, re, signal, time
    def wait_for_go():
        while not os.path.exists(os.environ["GO"]):
            time.sleep(0.5)
    print("ready")
    if os.environ["RANK"] == "1":
        {odd}
    wait_for_go()
    for step in range(30):
        print("step", step)
        time.sleep(0.1)
"""


def start(cli, tmp_path, odd):
    write("train.py", ODD_ONE.format(odd=odd))
    cli(*RUN, "--detach", "--env", f"GO={tmp_path}/go", "--", "train.py")
    eventually(lambda: cli("logs", "train").stdout.count("ready") == 3)


def test_by_default_a_hang_is_shown_and_the_run_goes_on(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_HANG_WARNING", "2")
    cli(*RUN, "--", "true", env={"GPULAUNCH_HANG_WARNING": "soon"}, status=2)
    start(cli, tmp_path, "wait_for_go()")
    why = eventually(lambda: (why := cli.json("why", "train"))["kind"] == "hang" and why)
    assert (why["machine"], why["rank"], why["certain"]) == (1, 1, False)
    (tmp_path / "go").touch()
    said = cli("attach", "train").stderr
    assert "warning: the workers have made no progress" in said
    assert "ranks 0, 2 on machines 0, 2:" in said and "making progress again" in said
    assert cli.json("why", "train")["kind"] == "none"
    assert "has no workers now" in cli("stacks", "train", status=2).stderr


@pytest.mark.full
def test_a_rank_that_holds_the_interpreters_lock_still_gives_its_stack(cli, tmp_path):
    start(cli, tmp_path, "import ctypes; ctypes.PyDLL(None).system(b'sleep 600')")
    said = cli("stacks", "train").stdout
    assert "The odd one out is rank 1, on machine 1: it is at train.py:7." in said
    assert "PyDLL" in said
    assert cli.json("stacks", "train", "--rank", 2)["groups"][0]["ranks"] == [2]
    assert "no such worker" in cli("stacks", "train", "--rank", 3, status=2).stderr


@pytest.mark.full
def test_a_suspended_rank_is_named_as_such(cli, tmp_path):
    start(cli, tmp_path, "os.kill(os.getpid(), signal.SIGSTOP)")
    assert "rank 1 on machine 1: is suspended by a signal" in cli("stacks", "train").stdout


@pytest.mark.full
def test_a_silent_script_is_stopped_only_once_it_writes_no_more_files(cli):
    script = """
        import os, time
        for step in range(40):
            open(os.environ["GPULAUNCH_OUTPUT_DIR"] + "/state", "w").write(str(step))
            time.sleep(0.2)
        time.sleep(60)
    """
    write("train.py", script)
    done = cli("run", "--launcher", "none", "--hang-timeout", "4s", "--", "train.py", status=1)
    assert "no progress for 4.0 s" in done.stderr
    assert Path("gpulaunch-runs/train/1/outputs/state").read_text() == "39"


def test_a_stack_shows_no_secret_and_no_escape_code(cli):
    write("train.py", "import time\ntime.sleep(600)  # hunter2-token \x1b]0;title\x07\n")
    options = ("--launcher", "none", "--secret", "TOKEN", "--hang-timeout", "2s")
    done = cli("run", *options, "--", "train.py", env={"TOKEN": "hunter2-token"}, status=1)
    assert "# ************* \\x1b]0;title\\x07" in done.stderr and "\x1b" not in done.stderr
    for name in ("run.json", "report.html"):
        text = Path("gpulaunch-runs/train/1", name).read_text()
        assert "*************" in text and "hunter2" not in text


def test_the_hook_leaves_no_trace_and_keeps_the_users_own_sitecustomize(cli, project):
    write("site/sitecustomize.py", "MARK = 'mine'")
    script = """
        import os, signal, sitecustomize, sys, threading
        assert "/_hook" not in str([sys.path, os.environ]) and "GPULAUNCH_STACKS" not in os.environ
        assert threading.active_count() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        print(sitecustomize.MARK)
    """
    write("train.py", script)
    options = ("--launcher", "none", "--env", f"PYTHONPATH={Path('site').absolute()}")
    assert "[m0 r0] mine\n" in cli("run", *options, "--", "train.py").stdout
