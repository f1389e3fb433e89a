"""What is particular to the local cloud."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpulaunch
from gpulaunch.clouds import computer
from gpulaunch.errors import UsageError
from gpulaunch.runs import planning
from gpulaunch.spec import settings
from support import eventually, processes_with, write


@pytest.fixture
def four_gpus(project, monkeypatch):
    listing = "".join(f"GPU {i}: Some GPU (UUID: GPU-{i})\n  MIG 1g Device 0\n" for i in range(4))
    write("bin/nvidia-smi", f"#!/bin/sh\nprintf '{listing}'\n", 0o755)
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def test_a_machine_uses_the_launchers_python(project):
    task = gpulaunch.make_task("one")
    assert task.name == "one"
    assert task.run("python -c 'import sys; print(sys.prefix)'") == f"{sys.prefix}\n"


@pytest.mark.parametrize(
    ("visible", "count", "shares"),
    [
        (None, 1, ["0,1,2,3"]),
        (None, 2, ["0,1", "2,3"]),
        (None, 3, ["0", "1", "2"]),
        ("3,1", 2, ["3", "1"]),
        ("2,7,1", 2, ["2", "2"]),
        ("", 2, ["", ""]),
    ],
)
def test_each_machine_has_its_share_of_the_gpus(four_gpus, monkeypatch, visible, count, shares):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    job = gpulaunch.make_job("gpus", num_tasks=count)
    assert job.run('printf %s "$CUDA_VISIBLE_DEVICES"') == shares
    assert [task.num_gpus for task in job.tasks] == [len(s.split(",")) * bool(s) for s in shares]


def test_workers_default_to_one_a_gpu(four_gpus, cli):
    plan = cli.json("imagenet", "--machines", 2, "--dry-run")
    assert [machine["ranks"] for machine in plan["machines"]] == [[0, 1], [2, 3]]


def test_machines_that_share_a_gpu_are_different_hosts_to_nccl(four_gpus):
    job = gpulaunch.make_job("many", num_tasks=5)
    assert len(set(job.run("printenv NCCL_HOSTID"))) == 5


def test_too_little_memory_is_found_before_anything_is_made(project, home, monkeypatch):
    monkeypatch.setattr(computer, "free_memory", lambda: 2 * 10**9)
    spec = settings.run_spec({"command": ["-m", "train"], "machines": 16})
    with pytest.raises(UsageError, match=r"need about 5\.76 GB of memory, and 2 GB is free"):
        planning.check_ready(planning.plan(spec))
    assert not home.exists()


def test_launchers_that_race_for_a_name_get_one_job(project):
    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(lambda _: gpulaunch.make_job("race", skip_setup=True), range(6)))
    jobs[0].write("mark", "x")
    assert [job.read("mark") for job in jobs] == [["x"]] * 6


def test_a_different_instance_type_is_not_reused(project):
    gpulaunch.make_task("typed", instance_type="small")
    with pytest.raises(UsageError, match="instance_type 'small', not 'large'"):
        gpulaunch.make_task("typed", instance_type="large")


def test_unknown_keywords_and_bad_values_are_refused(project, home):
    with pytest.raises(TypeError, match="nproc"):
        gpulaunch.make_job("x", nproc=2)
    for options in ({"num_tasks": 0}, {"name": "../x"}, {"run_name": "a b"}, {"cloud": "moon"}):
        with pytest.raises(UsageError):
            gpulaunch.make_job(**{"name": "x", **options})
    assert not home.exists()


def test_a_script_finds_its_unnamed_task_again_and_gets_a_new_logdir(project):
    write("launch.py", "import gpulaunch; t = gpulaunch.make_task(); print(t.name, t.logdir)")
    first, second = (
        subprocess.check_output([sys.executable, "launch.py"], text=True).strip() for _ in range(2)
    )
    assert first.startswith("launch-task-0-")
    assert second == first + ".01"


def test_a_long_name_and_a_deep_temporary_folder_work(project, monkeypatch):
    deep = project / ("d" * 100) / ("e" * 100)
    deep.mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(deep))
    assert gpulaunch.make_task("n" * 60).run("echo ok") == "ok\n"


def test_release_leaves_no_file_and_no_process(project, home):
    job = gpulaunch.make_job("brief", num_tasks=2)
    job.run("true")
    assert processes_with(f"{home}/local/brief")
    job.kill()
    assert not list((home / "local").iterdir())
    eventually(lambda: not processes_with(f"{home}/local/brief"))


def test_sudo_runs_the_whole_text_in_a_root_shell(project):
    if os.geteuid():
        pytest.skip("would use this computer's own sudo")
    task = gpulaunch.make_task("root")
    assert task.run("x='it'\\''s'; echo $x $EUID >f; cat f", sudo=True) == "it's 0\n"
    assert task.run("echo ${x-none}") == "none\n"
