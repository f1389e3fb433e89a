"""The contract of a task's shell."""

import subprocess
import sys

import pytest

import gpulaunch
from support import eventually, processes_with, unique_sleep


@pytest.mark.default_cloud("aliyun")
def test_the_shell_starts_at_home_and_keeps_its_state(task):
    assert task.run("pwd") == f"{task.homedir}\n"
    task.run("mkdir 'a b' && cd 'a b' && plain=1 && { export SHARED=2; }; declare -a list=(x y)")
    task.run("greet() { echo hello $1; }; echo 'sourced=3' >vars; source vars")
    assert task.run('basename "$PWD"; greet $plain $SHARED; echo $sourced ${list[1]}') == (
        "a b\nhello 1\n3 y\n"
    )
    assert task.run("bash -c 'echo ${plain-unset} $SHARED'") == "unset 2\n"


@pytest.mark.parametrize(
    ("text", "output", "status"),
    [
        ('echo "a#b" # remark', "a#b\n", 0),
        ("# only a remark", "", 0),
        ("", "", 0),
        ("true & wait; echo after", "after\n", 0),
        ("true &", "", 0),
        ("echo x;", "x\n", 0),
        ("echo 'one\ntwo'\necho three", "one\ntwo\nthree\n", 0),
        ("cat <<END\nkept $kept\nEND", "kept yes\n", 0),
        ("echo out; echo err >&2", "out\nerr\n", 0),
        ("false | true", "", 0),
        ("false; echo on", "on\n", 0),
        ("cat; read line", "", 1),
        ("echo a!b", "a!b\n", 0),
        ("printf 'é█'", "é█", 0),
        ("exit 3", "", 3),
        ("exec sh -c 'exit 4'", "", 4),
        ("set -e; false; echo never", "", 1),
        ("exec >/dev/null 2>&1 </dev/null", "", 0),
        ("IFS=x; PATH=; set -uC", "", 0),
        ("trap 'echo noise' DEBUG; trap - DEBUG", "noise\n", 0),
        ("enable -n compgen; exit", "", 0),
        ("kill -9 $$", "", 137),
        ("echo a; set -n; echo never", "a\n", 2),
        ("enable -n echo", "", 2),
        ("if then", None, 2),
        ('echo "open', None, 2),
        ("echo $(", None, 2),
        ("echo $((1/0))", None, 1),
        ("break", None, 0),
        ("-x", None, 127),
    ],
)
def test_text_has_the_shells_own_meaning_and_the_task_lives_on(task, text, output, status):
    task.run("kept=yes; cd /")
    written = task.run(text, ignore_errors=True)
    assert task.last_status == status
    assert output is None or written == output
    assert task.run('echo "$kept" "$PWD"') == "yes /\n"


def test_state_set_just_before_exit_is_kept_and_what_was_unset_stays_so(task):
    task.run("late='a\nb'; f() { echo f; }; unset PYTHONUNBUFFERED; exit")
    assert task.run('echo "$late"; f; echo ${PYTHONUNBUFFERED-gone}') == "a\nb\nf\ngone\n"


def test_a_failure_names_the_command_and_carries_status_and_output(task):
    with pytest.raises(
        RuntimeError, match=r"`echo why; \(exit 7\)` failed with status 7"
    ) as caught:
        task.run("echo why; (exit 7)")
    assert (caught.value.status, caught.value.output) == (7, "why\n")
    assert "| why" in str(caught.value)


def test_a_sanitized_command_stays_out_of_the_error(task):
    with pytest.raises(gpulaunch.CommandError) as caught:
        task.run("false hunter2", sanitized=True)
    assert "hunter2" not in str(caught.value)


def test_a_list_stops_at_its_first_failure(task):
    output = task.run(
        ["false || echo a # remark", "x=1", "(exit 5)", "echo never"], False, False, True
    )
    assert (output, task.last_status) == ("a\n", 5)
    assert task.run(["echo $x", "false && echo no || echo own"]) == "1\nown\n"


def test_output_of_many_megabytes_is_whole(task):
    assert task.run("seq 500000") == "".join(f"{n}\n" for n in range(1, 500001))


def test_a_command_longer_than_any_argument_runs(task):
    assert task.run(f"x={'a' * 300_000}; echo ${{#x}}") == "300000\n"


def test_run_with_output_keeps_the_streams_of_a_whole_chain_apart(task):
    assert task.run_with_output("echo a && echo b >&2 && echo c") == ("a\nc\n", "b\n")
    with pytest.raises(gpulaunch.CommandError, match="oops"):
        task.run_with_output("echo oops >&2; false")


def test_commands_queue_behind_a_non_blocking_one(task):
    assert task.run("echo early; until [ -e go ]; do sleep .02; done; x=1", non_blocking=True) == ""
    eventually(lambda: task.output == "early\n")
    task.run("echo $x; exit 6", non_blocking=True)
    task.write("go", "")
    with pytest.raises(gpulaunch.CommandError, match="status 6"):
        task.join()
    assert (task.join(ignore_errors=True), task.last_status, task.output) == (6, 6, "1\n")


def test_join_can_give_up_waiting_and_leave_the_command_running(task):
    assert task.join() == 0
    task.run("until [ -e go ]; do sleep .02; done", non_blocking=True)
    with pytest.raises(TimeoutError, match="still running"):
        task.join(max_wait_sec=0.1)
    task.write("go", "")
    assert task.join(max_wait_sec=60) == 0


@pytest.mark.parametrize(
    "stuck", ["{sleep}; touch after", "while :; do :; done", "trap '' TERM; setsid {sleep} & wait"]
)
def test_a_time_out_ends_that_command_alone(task, stuck):
    server, sleep = unique_sleep(), unique_sleep()
    task.run(f"x=kept; {server} &")
    with pytest.raises(gpulaunch.CommandTimeout):
        task.run(stuck.format(sleep=sleep), max_wait_sec=0.5, ignore_errors=True)
    assert not processes_with(sleep)
    assert processes_with(server)
    assert task.run("echo $x") == "kept\n"
    assert not task.exists("after")


def test_a_command_that_times_out_in_the_queue_never_runs(task):
    task.run("until [ -e go ]; do sleep .02; done", non_blocking=True)
    with pytest.raises(gpulaunch.CommandTimeout):
        task.run("touch ran", max_wait_sec=0.2)
    task.write("go", "")
    task.run("true")
    assert not task.exists("ran")


def test_windows_are_independent_and_run_side_by_side(task):
    task.run("x=0; cd /")
    task.run("until [ -e ~/go ]; do sleep .02; done", non_blocking=True)
    task.switch_window(2)
    assert task.run("echo ${x-none}; pwd; touch ~/go") == f"none\n{task.homedir}\n"
    task.switch_window(0)
    assert task.run("echo $x") == "0\n"


def test_streamed_output_is_shown_and_returned(task, capsys):
    assert task.run("echo a; printf b", stream_output=True) == "a\nb"
    assert capsys.readouterr().out == "[0.test] a\n[0.test] b\n"


def test_variables_reach_the_task_only_when_propagated(task, monkeypatch):
    monkeypatch.setenv("TOKEN", "it's $x\n`y`")
    assert task.run("echo ${TOKEN-absent}") == "absent\n"
    task.propagate_env(["TOKEN", "NOT_SET_ANYWHERE"])
    assert task.run("printenv TOKEN") == "it's $x\n`y`\n"


@pytest.mark.default_cloud("aliyun")
def test_commands_outlive_the_launcher(make_job):
    make_job()
    command = "until [ -e go ]; do sleep .02; done; echo done"
    script = f"import gpulaunch; gpulaunch.get_job('test').run({command!r}, non_blocking=True)"
    subprocess.run([sys.executable, "-c", script], check=True)
    task = gpulaunch.get_job("test").tasks[0]
    task.write("go", "")
    assert (task.join(), task.output) == (0, "done\n")


@pytest.mark.parametrize(
    ("bashrc", "seen"),
    [
        ("case $- in *i*) ;; *) return;; esac\necho chatter; read x; FROM_RC=yes\n", "yes"),
        ("alias echo=false; FROM_RC=yes\n", "yes"),
        ("FROM_RC=yes; exec sh\n", "no"),
        ("exit 1\n", "no"),
    ],
)
def test_start_up_files_are_read_and_cannot_break_the_task(task, bashrc, seen):
    task.write("~/.bashrc", bashrc)
    task.switch_window(1)
    assert task.run("echo ${FROM_RC-no}") == f"{seen}\n"
