"""The checks of machines. nvidia-smi and dmesg are stand-ins that print those programs' formats."""

import sys
from dataclasses import replace

import pytest

import gpulaunch
from gpulaunch.diagnosis import checks, health_check, network
from gpulaunch.diagnosis.checks import HealthReport
from gpulaunch.plan.facts import Facts
from support import processes_with, unique_sleep, write

SMI = """#!/bin/sh
case $1 in
--list-gpus) for n in 0 1; do echo "GPU $n: NVIDIA H100 (UUID: GPU-$n)"; done ;;
--query-compute-apps*) cat ~/users 2>/dev/null ;;
*utilization*) for n in 0 1; do echo "$n, GPU-$n, 90, 1000, 81559"; done ;;
*) [ -e ~/stuck ] && exec sleep 600
   for n in $(cat ~/gpus 2>/dev/null || echo 0 1); do
       echo "$n, GPU-$n, NVIDIA H100, $(cat ~/driver 2>/dev/null || echo 580.1), 0"
   done ;;
esac
"""
RUN = ("run", "--name", "job", "--launcher", "none")


@pytest.fixture
def gpu_hosts(bed, cli):
    for host in bed.boot(3):
        host.write("bin/nvidia-smi", SMI, 0o755)
        host.write("bin/dmesg", "#!/bin/sh\ncat ~/kernel\n", 0o755)
        host.write(".bashrc", "PATH=~/bin:$PATH\n")
    cli("up", "job", "--hosts", bed.hosts_file())
    return bed.hosts


def faults(found):
    return {f["subject"]: (f["level"], f["machines"]) for f in found if f["level"] != "ok"}


def test_doctor_names_each_machines_faults_and_a_run_does_not_start(gpu_hosts, cli):
    first, second, third = gpu_hosts
    assert "2 x NVIDIA H100" in cli("doctor", "job").stdout
    first.write("users", "GPU-1, 4242, 70000, python\n")
    first.write("kernel", "[   12.500000] NVRM: Xid (PCI:0000:3b:00): 48, pid=1, name=python\n")
    second.write("gpus", "0")
    third.write("driver", "570.9")
    third.root("mount -t tmpfs -o size=64m none /dev/shm")
    assert faults(cli.json("doctor", "job", status=3)) == {
        "GPU count": ("failed", [1]),
        "GPUs": ("warning", [1]),
        "GPU health": ("warning", [0]),
        "GPU processes": ("warning", [0]),
        "driver": ("warning", [2]),
        "/dev/shm": ("warning", [2]),
    }
    done = cli(*RUN, "--", "echo", "trained", status=3)
    assert "error: machine 1: only 1 of its 2 GPUs" in done.stderr and "trained" not in done.stdout
    assert "warning: machine 2: it has driver 570.9, against 580.1 on machines 0-1" in done.stderr
    why = cli.json("why", "job")
    assert (why["kind"], why["machine"]) == ("gpu_fault", 1)
    assert "trained" in cli(*RUN, "--skip-checks", "--", "echo", "trained").stdout


def test_the_checks_end_when_nvidia_smi_does_not_and_packets_vanish(gpu_hosts, cli, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "6")
    gpu_hosts[0].write("stuck", "")
    gpu_hosts[1].isolate()
    gpu_hosts[2].isolate()
    found = faults(cli.json("doctor", "job", status=3))
    assert (found["GPU health"], found["network"]) == (("failed", [0]), ("failed", [2]))


@pytest.mark.full
def test_an_xid_during_the_run_is_the_cause_and_an_old_one_is_not(gpu_hosts, cli):
    gpu_hosts[0].write("kernel", "[    0.500000] NVRM: Xid (PCI:0000:10:00): 48, pid=1\n")
    script = """
        import os, time
        if os.environ["RANK"] == "2":
            line = f"[{time.monotonic():12.6f}] NVRM: Xid (PCI:0000:3b:00): 79, pid=1"
            open(os.path.expanduser("~/kernel"), "w").write(line)
            raise RuntimeError("CUDA error: unspecified launch failure")
    """
    write("train.py", script)
    run = cli.start(*RUN, "--max-restarts", 2, "--", "train.py")
    said = run.communicate()[1]
    assert run.returncode == 3
    assert "rank 2 on machine 2 has a faulty GPU" in said and "Restart" not in said


@pytest.mark.full
def test_versions_of_torch_are_compared_without_importing_it(bed, cli):
    for host, version in zip(bed.boot(3), ("2.9.1", "2.4.0", "2.9.1"), strict=True):
        host.write("site/torch/__init__.py", "raise SystemExit(1)")
        host.write("site/torch/version.py", f"__version__ = '{version}'\ncuda = '12.8'\n")
        host.write(".bashrc", "export PYTHONPATH=~/site\n")
    said = cli(*RUN, "--hosts", bed.hosts_file(), "--", "true").stderr
    assert "warning: machine 1: it has torch 2.4.0, against 2.9.1 on machines 0, 2" in said
    assert "CUDA" not in said


@pytest.mark.parametrize("means", [pytest.param("Gloo", marks=pytest.mark.full), "TCP"])
@pytest.mark.full
def test_all_reduces_find_the_machine_with_the_limited_link(bed, cli, means):
    slow = bed.boot(3)[1]
    cli("up", "job", "--hosts", bed.hosts_file())
    if means == "Gloo":
        cli(*RUN, "--venv", sys.prefix, "--", "true")
    slow.root(f"tc qdisc add dev {slow.interface} root tbf rate 8mbit burst 32kb latency 400ms")
    found = cli.json("doctor", "job", "--network", status=3)
    assert faults(found) == {"all-reduce": ("failed", [1])}
    assert "Mbit/s against the usual" in found[-1]["text"] and means in found[-1]["text"]


@pytest.mark.parametrize("count", [2, 3, 4, 7, 64])
def test_no_machine_is_in_two_pairs_at_once(count):
    rounds = network.rounds(range(count))
    for pairs in rounds:
        assert len({machine for pair in pairs for machine in pair}) == 2 * len(pairs)
    assert sum(map(len, rounds)) == (count if count > 2 else 1)


def test_efa_locked_memory_and_disk_are_judged():
    facts = Facts(0, "", "", "", "", "", "", gpus=0, cpus=1, efa=True)
    well = {"disk": [10**11] * 2, "shm": [], "rdma": 4, "efa": 4, "efa_down": []}
    changes = [{}, {}, {"efa": 3, "efa_down": ["rdmap0"]}, {"disk": [0, 10**11]}]
    limits = ["unlimited", "64", "unlimited", "unlimited"]
    reports = [
        HealthReport(replace(facts, index=n), well | changes[n], software={"locked": limits[n]})
        for n in range(4)
    ]
    found = {f.subject: (f.level, *f.machines) for f in checks.findings(reports) if f.level != "ok"}
    assert found == {
        "locked memory": ("warning", 1),
        "EFA": ("warning", 2),
        "EFA devices": ("warning", 2),
        "disk": ("failed", 3),
    }


@pytest.mark.full
def test_doctor_refuses_what_makes_no_sense(cli):
    assert "needs the NAME" in cli("doctor", "--network", status=2).stderr
    assert "takes no NAME" in cli("doctor", "job", "--region", "x", status=2).stderr
    cli("up", "job")
    assert "two machines or more" in cli("doctor", "job", "--network", status=2).stderr


def test_a_check_that_does_not_end_is_stopped(project):
    job, sleep = gpulaunch.make_job("job"), unique_sleep()
    conn = job.tasks[0]._conn
    assert health_check.run_bounded(conn, "echo a; sleep .3; echo b", 600) == "a\nb\n"
    assert health_check.run_bounded(conn, sleep, 1) == "\nit did not end within 1 s"
    assert not processes_with(sleep)
    job.kill()
