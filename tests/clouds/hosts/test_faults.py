"""Hosts that are full, odd, slow or away for a while."""

import os
from pathlib import Path

import pytest

from support import eventually, tree, write

NONE = ("run", "--name", "job", "--launcher", "none")


@pytest.mark.full
def test_a_host_that_comes_back_is_cleaned_and_its_results_fetched(bed, cli, mpirun, monkeypatch):
    _, away = bed.boot(2)
    before = away.files()
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "4")
    monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", "1")
    script = 'touch "$GPULAUNCH_CHECKPOINT_DIR/$RANK"; echo up; sleep 900'
    options = ("--name", "job", "--keep", "--detach", "--launcher", "mpirun", "--secret", "KEY")
    cli(
        "run",
        *options,
        "--hosts",
        bed.hosts_file(),
        "--",
        "sh",
        "-c",
        script,
        env={"KEY": "s3cr3t"},
    )
    eventually(lambda: cli("logs", "job").stdout.count("up") == 2)
    away.cut()
    assert "may still be running on machine 1" in cli("attach", "job", status=3).stderr
    away.heal()
    cli("cancel", "job")
    assert sorted(os.listdir("gpulaunch-runs/job/1/checkpoints")) == ["0", "1"]
    assert "sleep 900" not in away.processes()
    assert not [name for name, text in tree(away.home).items() if "s3cr3t" in text]
    assert "restrict" not in (away.home / ".ssh/authorized_keys").read_text()
    cli("down", "job")
    assert away.files() == before


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.sample("1")
def test_cancel_does_not_wait_for_a_transfer(bed, cli, count):
    bed.boot(count)
    Path("large").write_bytes(os.urandom(60 << 20))
    bed.limit_uplink("20mbit")
    terminal = cli.start(*NONE, "--hosts", bed.hosts_file(), "--", "true")
    while "sending [" not in (line := terminal.stderr.readline()):
        assert line
    assert cli.json("cancel", "job")["error"] == "the run was cancelled"
    assert bed.bytes_sent() < 30 << 20
    assert cli.json("ls") == []


def test_a_disk_that_fills_during_a_run_is_named(bed, cli):
    [host] = bed.boot(1)
    folder = "/home/ubuntu/.gpulaunch-jobs"
    host.root(f"mkdir {folder}; mount -t tmpfs -o size=3m,uid=1000 none {folder}")
    fill = ("--", "sh", "-c", 'cat /dev/zero >"$GPULAUNCH_SCRATCH_DIR/z"')
    assert (
        "filled the machine's disk"
        in cli(*NONE, "--hosts", bed.hosts_file(), *fill, status=3).stderr
    )
    assert host.root(f"ls -A {folder}") == ""


def test_a_home_that_cannot_be_written_is_named_and_can_be_given_up(bed, cli):
    [host] = bed.boot(1)
    host.home.chmod(0o555)
    refusal = cli("up", "job", "--hosts", bed.hosts_file(), status=3).stderr
    assert "cannot store files on machine 0 of job (h1)" in refusal and "writable" in refusal
    cli("down", "job")
    assert cli.json("ls") == []


def test_what_cannot_be_read_is_listed_and_the_rest_is_downloaded(bed, cli):
    script = (
        'touch "$GPULAUNCH_CHECKPOINT_DIR/model" open shut; mkdir private; chmod 0 private shut'
    )
    result = cli.json(*NONE, "--hosts", bed.hosts_file(bed.boot(1)), "--", "sh", "-c", script)
    assert [line.split("/")[-1].split()[0] for line in result["left_behind"]] == ["private", "shut"]
    assert {"checkpoints/model", "outputs/open"} <= set(tree(result["output"]))
    cli("down", "job", "--yes")


def test_a_missing_gpu_low_locked_memory_and_a_fall_back_from_efa_get_warnings(bed, cli):
    for host, gpus in zip(bed.boot(2), (8, 7), strict=True):
        host.write("bin/nvidia-smi", f"#!/bin/sh\nseq -f 'GPU %g: Some' {gpus}\n", 0o755)
        host.write(".bashrc", "PATH=~/bin:$PATH; ulimit -l 64\n")
        device = "/sys/class/infiniband/rdmap0/device"
        host.root(f"mount -t tmpfs none /sys/class; mkdir -p {device}; ln -s /efa {device}/driver")
    script = 'echo "h1:7:7 [0] NCCL $NCCL_DEBUG Using network Socket"'
    said = cli(*NONE, "--hosts", bed.hosts_file(), "--", "sh", "-c", script).stderr
    assert "fewer GPUs on machine 1 than the 8" in said
    assert "(h2): `ulimit -l` is only 64 kB" in said
    assert "(h1) HAS EFA, BUT NCCL FELL BACK TO TCP" in said
    why = cli.json("why", "job")
    assert (why["kind"], why["evidence"]) == ("efa_fallback", ["NCCL INFO Using network Socket"])


def test_a_stuck_nvidia_smi_is_not_waited_for(bed, cli):
    [host] = bed.boot(1)
    host.write("bin/nvidia-smi", "#!/bin/sh\nexec sleep 900\n", 0o755)
    host.write(".bashrc", "PATH=~/bin:$PATH\n")
    env = {"GPULAUNCH_NETWORK_TIMEOUT": "8"}
    refusal = cli("up", "job", "--hosts", write("hosts", "h1"), env=env, status=3).stderr
    assert "nvidia-smi does not answer on h1" in refusal


@pytest.mark.full
def test_a_late_fetch_overwrites_nothing_of_a_machine_that_is_gone(bed, cli, monkeypatch):
    _, away = bed.boot(2)
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "4")
    monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", "1")
    script = 'printf $RANK >"$GPULAUNCH_CHECKPOINT_DIR/state"; echo up; sleep 900'
    cli(*NONE, "--detach", "--hosts", bed.hosts_file(), "--", "sh", "-c", script)
    eventually(lambda: cli("logs", "job").stdout.count("up") == 2)
    away.kill()
    cli("down", "job", "--yes", status=3)
    away.start()
    cli("down", "job")
    assert tree("gpulaunch-runs/job/1/checkpoints") == {"state": "0", "machine-1/state": "1"}
