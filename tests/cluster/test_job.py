"""The contract of jobs: acting on all tasks, set-up, reuse and the end of life."""

import json

import pytest

import gpulaunch
from support import eventually, processes_with, unique_sleep, write


@pytest.mark.default_cloud("aws")
def test_tasks_are_separate_machines(job):
    assert [task.name for task in job.tasks] == ["0.test", "1.test", "2.test"]
    job.write("same", "all")
    job.tasks[1].write("same", "one")
    assert job.read("same") == job.run("cat ~/same") == ["all", "one", "all"]


def test_job_methods_act_on_all_tasks_at_once(job):
    job.run("touch started; until [ -e go ]; do sleep .02; done", non_blocking=True)
    eventually(lambda: all(task.exists("started") for task in job.tasks))
    job.upload(write("go"))
    assert job.join() == [0, 0, 0]
    assert job.run_with_output("echo a; echo b >&2") == [("a\n", "b\n")] * 3


def test_every_failure_is_reported_after_all_have_ended(make_job):
    job = make_job(num_tasks=4)
    for task, status in zip(job.tasks, (3, 3, 0, 4), strict=True):
        task.run(f"status={status}")
    with pytest.raises(gpulaunch.JobError) as caught:
        job.run("[ $status != 0 ] || { sleep .3; touch slow; }; (exit $status)")
    assert {i: error.status for i, error in caught.value.failures.items()} == {0: 3, 1: 3, 3: 4}
    assert [line.split(":")[0] for line in str(caught.value).splitlines()] == [
        "machines 0-1",
        "machine 3",
    ]
    assert job.tasks[2].exists("slow")


def test_the_install_script_runs_once_until_it_is_edited(make_job):
    script = "cat >>runs <<END\r\nran\r\nEND\r\nexport LEAK=1\r\ncd /\r\n"
    make_job(install_script=script)
    task = make_job(install_script=script).tasks[0]
    assert task.run("cat runs; echo ${LEAK-none}") == "ran\nnone\n"
    assert make_job(install_script=script + "true").read("runs") == ["ran\nran\n"]


@pytest.mark.parametrize("line", ["false", "false | tee log", "f() { false; }; f", "x=$(false)"])
def test_a_failing_install_script_shows_its_line_once_and_is_tried_again(make_job, line):
    for _ in range(2):
        with pytest.raises(gpulaunch.JobError) as caught:
            make_job(num_tasks=2, install_script=f"echo x >>tries\n{line}\ntouch after")
    assert str(caught.value).startswith("machines 0-1: the install script failed with status 1")
    assert str(caught.value).count(f"set-up stopped at line 2: {line}") == 1
    task = gpulaunch.get_job("test").tasks[0]
    assert task.read("tries") == "x\nx\n"
    assert not task.exists("after")


def test_reuse_keeps_the_files_and_replaces_the_shell(make_job):
    sleep, old = unique_sleep(), make_job().tasks[0]
    old.run("x=1; touch file")
    old.run(sleep, non_blocking=True)
    eventually(lambda: processes_with(sleep))
    task = make_job().tasks[0]
    assert not processes_with(sleep)
    assert task.run("ls file; echo ${x-none}") == "file\nnone\n"


def test_skip_setup_and_get_job_keep_the_shell(make_job):
    make_job().run("x=1")
    assert make_job(skip_setup=True, install_script="false").run("echo $x") == ["1\n"]
    assert gpulaunch.get_job("test").run("echo $x") == ["1\n"]


@pytest.mark.sample("local", "hosts")
def test_a_smaller_job_reuses_machines_and_still_releases_them_all(make_job, job):
    job.write("mark", "x")
    smaller = make_job(num_tasks=2)
    assert smaller.read("mark") == ["x", "x"]
    smaller.kill()
    with pytest.raises(gpulaunch.UsageError, match="no job called test"):
        gpulaunch.get_job("test")


def test_a_job_that_lacks_machines_gets_them(make_job, job, request):
    job.write("mark", "x")
    job.tasks[1].kill()
    is_kept = request.node.callspec.params["make_job"] == "hosts"  # A host's home is the user's.
    assert [task.exists("mark") for task in make_job(num_tasks=3).tasks] == [True, is_kept, True]


@pytest.mark.default_cloud("aws")
def test_stop_ends_processes_and_keeps_files(make_job):
    sleep, job = unique_sleep(), make_job()
    job.run(f"touch file; (env -i setsid {sleep} &)")
    eventually(lambda: processes_with(sleep))
    job.stop()
    assert not processes_with(sleep)
    with pytest.raises(gpulaunch.JobError, match="is stopped"):
        job.run("true")
    assert make_job().tasks[0].exists("file")


@pytest.mark.sample("hosts")
def test_kill_ends_everything_and_spares_a_later_job_of_the_same_name(make_job):
    sleeps = [unique_sleep() for _ in range(3)]
    old = make_job(install_script=f"{sleeps[0]} &")
    old.sync()
    old.run(f"touch file; mkdir -p sealed/in; chmod 500 sealed; nohup {sleeps[1]} &")
    old.run(f"trap '' TERM; {sleeps[2]}", non_blocking=True)
    eventually(lambda: all(map(processes_with, sleeps)))
    old.kill()
    assert not any(map(processes_with, sleeps))
    new = make_job()
    old.kill()
    with pytest.raises(gpulaunch.MachineError, match="gone"):
        old.tasks[0].run("true")
    assert not new.tasks[0].exists(old.tasks[0].workdir)


def test_a_command_whose_runner_is_killed_is_reported_and_the_task_recovers(task):
    task.run("x=1")
    with pytest.raises(gpulaunch.MachineError, match="cut off"):
        task.run("kill -9 $PPID")
    assert task.run("echo $x") == "1\n"


def test_the_logdir_is_new_and_the_same_on_every_task(make_job):
    job = make_job(num_tasks=2, run_name="exp")
    assert job.logdir.endswith("/exp")
    assert [task.logdir for task in job.tasks] == [job.logdir] * 2
    assert all(task.isdir(job.logdir) for task in job.tasks)


@pytest.mark.sample("local")
def test_launch_runs_in_the_shells_directory_and_environment(job):
    write("show.sh", '#!/bin/sh\necho "$RANK $FROM_SHELL $(cat made)" >"$1/$RANK"\n', 0o755)
    job.sync()
    job.run("export FROM_SHELL=yes; echo prepared >made")
    run = job.launch(["./show.sh", "{output_dir}"], launcher="none").wait()
    assert run.state == "succeeded"
    assert (run.output / "outputs/2").read_text() == "2 yes prepared\n"
    limits = {"hang_timeout": 90, "max_time": "1h", "backup_limit": 5000, "min_machines": 2}
    run = job.launch("false", launcher="none", max_restarts=1, max_cost=5, **limits)
    with pytest.raises(gpulaunch.CommandError, match="failed with status 1"):
        run.wait()
    record = json.loads((run.output / "run.json").read_text())
    assert [record["spec"][key] for key in limits] == [90, 3600, 5000, 2]
    assert record["attempts"] == 2 and record["spec"]["rental"]["max_cost"] == 5
    assert job.run("echo still up") == ["still up\n"] * 3


@pytest.mark.sample("local")
def test_killing_a_job_cancels_its_run(job):
    sleep = unique_sleep()
    script = f'{sleep} & until [ -e "$GPULAUNCH_STOP_FILE" ]; do sleep .02; done'
    job.sync()
    run = job.launch(["bash", "-c", script], launcher="none")
    eventually(lambda: run.state == "running")
    for sync in (job.sync, job.tasks[1].sync, lambda: job.sync(".", job.tasks[0].workdir + "/lib")):
        with pytest.raises(gpulaunch.UsageError, match="must not change under it"):
            sync()
    job.sync(".", "~/other")
    job.kill()
    assert not processes_with(sleep)
    with pytest.raises(gpulaunch.RunCancelled):
        run.wait()
