"""A job of local machines or hosts that has become smaller takes its old settings again."""

import pytest

import gpulaunch
from gpulaunch.clouds import computer
from gpulaunch.cluster import machines


def lose_the_middle_one(name):
    """As a run leaves a kept job that went on with fewer machines."""
    _, lost, last = machines.find(name)
    machines.release([lost])
    last.cloud.renumber(last.machine, 1)


def test_a_local_job_gets_back_to_its_size(cli):
    gpulaunch.make_job("job", num_tasks=3).write("mark", "x")
    lose_the_middle_one("job")
    run = ("run", "--name", "job", "--machines", 3, "--launcher", "none")
    assert len(cli.json(*run, "--dry-run", "--", "true")["machines"]) == 3
    assert len(machines.find("job")) == 2
    assert cli(*run, "--", "echo", "here").stdout.count("here") == 3
    assert [task.exists("~/mark") for task in gpulaunch.get_job("job").tasks] == [True, True, False]


def test_a_local_job_does_not_grow_onto_gpus_that_its_machines_hold(project, monkeypatch):
    monkeypatch.setattr(computer, "gpus", lambda: ["0", "1"])
    gpulaunch.make_job("job")
    with pytest.raises(gpulaunch.UsageError, match="hold this computer's GPUs"):
        gpulaunch.make_job("job", num_tasks=2)


def test_a_hosts_job_takes_back_the_host_that_it_lost(bed):
    bed.boot(3)
    gpulaunch.make_job("job", hosts=bed.hosts_file())
    first, second, third = (conn.machine.host for conn in machines.find("job"))
    lose_the_middle_one("job")
    with pytest.raises(gpulaunch.UsageError, match="lacks machine 2, and there is no --hosts"):
        gpulaunch.make_job("job", num_tasks=3)
    for _ in range(2):
        gpulaunch.make_job("job", hosts=bed.hosts_file())
        assert [conn.machine.host for conn in machines.find("job")] == [first, third, second]
