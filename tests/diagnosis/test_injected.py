"""Faults injected into real runs of a torch script that knows nothing of gpulaunch."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest

from gpulaunch.cluster import machines
from gpulaunch.diagnosis import stacks
from gpulaunch.runs.record import latest_run
from support import eventually, find, write

# The faults come from outside: each host has its own `local` module, and its own disk.
TRAIN = """
    import datetime, os, time
    import torch, torch.distributed as dist
    import local

    local.prepare()
    timeout = datetime.timedelta(seconds=float(os.environ.get("GROUP_TIMEOUT", 1800)))
    dist.init_process_group("gloo")
    group = dist.new_group(timeout=timeout)
    dist.barrier()
    for step in range(100_000):
        local.load_batch(step)
        dist.all_reduce(torch.ones(4), group=group)
        print("step", step)
        time.sleep(0.1)
"""
LOCAL = """
import ctypes, os, time, warnings
def prepare():
    {prepare}
def load_batch(step):
    if step == 2:
        {fault}
"""
FULL = pytest.mark.full


def launchers(torchrun=(), mpirun=FULL):
    return pytest.mark.parametrize(
        "launcher", [pytest.param("torchrun", marks=torchrun), pytest.param("mpirun", marks=mpirun)]
    )


class Trial:
    """Machine 1 has the fault. Machine 0 is the one that a glance at the log would blame."""

    def __init__(self, bed, cli, launcher):
        self.cli = cli
        self.good, self.bad = bed.boot(2)
        write("train.py", TRAIN)
        self.options = ("--hosts", bed.hosts_file(), "--venv", sys.prefix, "--launcher", launcher)
        self.options += ("--env", "PYTHONPATH=/home/ubuntu/site")
        self.good.write("site/local.py", LOCAL.format(prepare="pass", fault="pass"))

    def inject(self, fault="pass", prepare="pass"):
        self.bad.write("site/local.py", LOCAL.format(prepare=prepare, fault=fault))

    def run(self, *options, status=1):
        run = self.cli.start("run", *self.options, *options, "--", "train.py")
        said = run.communicate()[1]
        assert run.returncode == status, said
        return said

    def start(self, *options):
        self.cli("run", "--detach", *self.options, *options, "--", "train.py")
        eventually(lambda: "step 1\n" in _log(1), 240)

    def check(self, said, kind, *words):
        """The run's end and `why` agree, and fit one screen."""
        why, text = self.cli.json("why", "train"), self.cli("why", "train").stdout
        assert (why["kind"], why["machine"], why["rank"]) == (kind, 1, 1), text
        assert why["hint"] and why["certain"], text
        assert why["message"].split(": ")[0] in said
        assert len(text.splitlines()) <= 24
        for word in words:
            assert word in text and word in said


def _log(rank):
    path = Path(f"gpulaunch-runs/train/1/logs/attempt-0/machine-{rank}-rank-{rank}.log")
    return path.read_text() if path.exists() else ""


@pytest.fixture
def trial(bed, cli, launcher, request):
    if launcher == "mpirun":
        request.getfixturevalue("mpirun")
    return Trial(bed, cli, launcher)


@launchers(mpirun=())
@pytest.mark.sample("mpirun")
def test_an_exception_on_one_rank(trial):
    trial.inject("raise ValueError('batch 2 is empty')")
    said = trial.run()
    trial.check(said, "exception", "ValueError: batch 2 is empty", "in load_batch")
    assert said.count("Traceback") == 1
    assert trial.cli.json("why", "train")["message"].endswith("ValueError: batch 2 is empty")


@launchers(torchrun=FULL)
def test_a_crash_by_signal(trial):
    trial.inject("ctypes.string_at(0)")
    trial.check(trial.run(), "crash", "SIGSEGV", "in load_batch")


@launchers()
def test_a_kill_after_stacks_were_taken_harmlessly(trial, cli):
    trial.inject()
    trial.start()
    for _ in range(3):
        groups = cli.json("stacks", "train")["groups"]
        assert sorted(rank for group in groups for rank in group["ranks"]) == [0, 1]
        assert all(group["frames"][0]["file"].endswith("train.py") for group in groups)
    take = partial(stacks.take, latest_run("train"), machines.find("train"))
    begun = take()[1].collectives
    eventually(lambda: take()[1].collectives > begun > 0)
    assert cli.json("why", "train")["kind"] == "running"
    pid = next(find(trial.bad.home, "rank-1.pid")).read_text()
    trial.bad.root(f"kill -{signal.SIGKILL} {pid}")
    said = cli("attach", "train", status=1).stderr
    trial.check(said, "killed", "SIGKILL")
    assert "out of memory" not in said


@launchers(torchrun=FULL)
def test_an_import_error_on_one_machine_only(trial):
    trial.check(trial.run(), "import_error", "No module named 'local'", "only on machine 1")


@launchers(torchrun=FULL)
def test_a_full_disk(trial):
    home = "/home/ubuntu"
    trial.bad.root(
        f"cp -a {home} /run/home; mount -t tmpfs -o size=24m,uid=1000 none {home}; "
        f"cp -a /run/home/. {home}; mkdir {home}/site; cat > {home}/site/local.py <<'END'\n"
        + LOCAL.format(prepare="pass", fault=f"open('{home}/cache', 'wb').write(bytes(1 << 25))")
        + "END"
    )
    trial.check(trial.run(status=3), "disk_full", "--disk-size")


@launchers(torchrun=FULL)
def test_a_rank_that_never_joins(trial):
    trial.inject(prepare="time.sleep(3600)")
    said = trial.run("--hang-timeout", "8s")
    trial.check(said, "never_joined", "local.py:4", "time.sleep(3600)", "Waiting for it: rank 0")


@launchers()
def test_a_rank_that_hangs_and_repeats_a_warning(trial):
    trial.inject("while True: print(f'warning: retry at {time.time()}'); time.sleep(0.5)")
    said = trial.run("--hang-timeout", "8s")
    trial.check(said, "hang", "local.py:7", "all_reduce", "Waiting for it: rank 0")


@launchers(torchrun=FULL)
def test_a_rank_that_hangs_until_the_collective_times_out(trial):
    trial.inject("time.sleep(3600)")
    said = trial.run("--env", "GROUP_TIMEOUT=10")
    trial.check(said, "collective_timeout", "local.py:7", "1 other rank failed because of it")


@launchers()
@pytest.mark.full
def test_a_lost_machine(trial, cli, monkeypatch):
    monkeypatch.setitem(os.environ, "GPULAUNCH_NETWORK_TIMEOUT", "8")
    trial.inject()
    trial.start("--max-recoveries", "0")
    trial.bad.kill()
    trial.check(cli("attach", "train", status=3).stderr, "machine_lost", "machine 1 of train (h2)")
