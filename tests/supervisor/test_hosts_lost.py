"""Runs on the user's own hosts, which are never destroyed."""

import pytest

from gpulaunch.cluster import machines
from testbed.bed import LAPTOP


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "4")


def has_workers(host):
    return any("lockstep" in line for line in host.processes())


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.sample("1")
def test_a_rehearsal_wipes_the_runs_state_and_nothing_else(bed, drill, count):
    hosts = bed.boot(count)
    before = [host.files() for host in hosts]
    options = ("--hosts", bed.hosts_file(), "--backup-limit", 0, "--setup", "echo ran >>count")
    drill.start(*options).training()
    conn = drill.conn(0)
    marker = f"{conn.facts.state}/runs/1/marker"
    conn.agent.write(marker, b"")
    drill.preempt(0)
    assert drill.training(1) > 0
    drill.check_no_step_was_repeated()
    assert conn.agent.file_kinds([marker]) == [None]
    assert conn.agent.read(f"{conn.facts.workdir}/count") == b"ran\n"
    assert drill.conn(0).machine.id == conn.machine.id
    if count > 1:
        drill.preempt(1, "--no-notice")
        assert drill.training(2) > 0
    conn.close()
    drill.finish()
    assert [host.files() for host in hosts] == before


@pytest.mark.long
def test_a_spare_takes_the_place_of_a_silent_host_whose_old_work_is_then_refused(bed, drill, hasty):
    first, _, spare = bed.boot(3)
    drill.start("--hosts", bed.hosts_file(), "--machines", 2, script=("--every", 5)).training()
    drill.wait(lambda: (drill.record.newest_generation or "") >= "000000-000000001")
    first.cut()
    assert drill.training(1) > 0
    assert has_workers(spare) and drill.conn(0).machine.host == spare.name
    assert has_workers(first)
    first.heal()
    drill.wait(lambda: not has_workers(first))
    assert drill.finish()["attempts"] == 2
    assert drill.cli.json("ls") == []


@pytest.mark.full
def test_a_host_that_restarts_is_waited_for(bed, drill, hasty):
    _, host = bed.boot(2)
    drill.start("--hosts", bed.hosts_file()).training()
    drill.save()
    host.freeze()
    drill.wait(lambda: "no replacement yet" in drill.said)
    assert drill.cli.json("status", "job")["run"]["attempts"] == 1
    host.start()
    assert drill.training(1) > 0
    assert [conn.index for conn in machines.find("job")] == [0, 1]
    drill.finish()


@pytest.mark.full
@pytest.mark.parametrize("is_new", [False, True], ids=["same-supervisor", "new-supervisor"])
def test_a_host_that_only_this_computer_cannot_reach_goes_on_training(bed, drill, hasty, is_new):
    _, host = bed.boot(2)
    drill.start("--hosts", bed.hosts_file()).training()
    if is_new:
        drill.kill_supervisor()
    host.root(f"ip route add blackhole {LAPTOP}")
    if is_new:
        drill.cli.start("attach", "job")
    drill.wait(lambda: "trying again" in drill.said)
    seen = max(drill.steps())
    drill.wait(
        lambda: max(drill.steps()) > seen + 120
    )  # Over 6 s: longer than finding a loss takes.
    host.root(f"ip route delete blackhole {LAPTOP}")
    assert drill.finish()["attempts"] == 1


@pytest.mark.full
def test_a_checkpoint_goes_through_this_computer_to_a_host_that_cannot_fetch_it(bed, drill):
    hosts = bed.boot(2)
    script = """
        cd "$GPULAUNCH_CHECKPOINT_DIR"; echo has $(cat * 2>/dev/null)
        [ $GPULAUNCH_ATTEMPT = 0 ] || exit 0
        echo $RANK >part-$RANK; until [ -e ~/go ]; do sleep .05; done; exit 1
    """
    options = ("--name", "job", "--launcher", "none", "--max-restarts", 1, "--backup-limit", 0)
    drill.cli("run", *options, "--detach", "--hosts", bed.hosts_file(), "--", "sh", "-c", script)
    drill.wait(lambda: drill.record.newest_generation)
    conn = drill.conn(1)
    blobs = f"{conn.facts.state}/runs/1/generations/blobs"
    theirs = [
        e.path
        for e in conn.agent.scan(blobs)
        if e.path and conn.agent.read(f"{blobs}/{e.path}") == b"0\n"
    ]
    conn.agent.remove([f"{blobs}/{name}" for name in theirs])
    assert len(theirs) == 1
    hosts[1].root(f"ip route add unreachable {hosts[0].address}")
    hosts[0].write("go", "")
    assert drill.cli("attach", "job").stdout.count("has 0 1\n") == 2


def test_under_mpirun_any_survivor_can_lead(bed, drill, mpirun):
    hosts = bed.boot(2)
    drill.start("--hosts", bed.hosts_file(), "--launcher", "mpirun").training()
    drill.preempt(0)
    drill.training(1)
    drill.finish()
    drill.check_no_step_was_repeated()
    assert not [
        host for host in hosts if "restrict" in (host.home / ".ssh/authorized_keys").read_text()
    ]


@pytest.mark.full
def test_out_of_memory_is_said_only_with_evidence(bed, cli, tmp_path):
    [host] = bed.boot(1)
    host.write("vmstat", "oom_kill 3\n")
    host.root("mount --bind /home/ubuntu/vmstat /proc/vmstat; mount -t tmpfs none /sys/fs")
    run = ("run", "--launcher", "none", "--hosts", bed.hosts_file(), "--", "sh", "-c")
    error = cli(*run, "kill -9 $$", status=1).stderr
    assert "rank 0 on machine 0 was killed by SIGKILL" in error
    assert "out of memory" not in error.lower()
    error = cli(*run, "echo oom_kill 4 >~/vmstat; kill -9 $$", status=1).stderr
    assert "rank 0 on machine 0" in error and "out of memory" in error.lower()


def test_copies_do_not_fill_a_disk(bed, cli):
    [host] = bed.boot(1)
    folder = "/home/ubuntu/.gpulaunch-jobs"
    host.root(f"mkdir {folder}; mount -t tmpfs -o size=12m,uid=1000 none {folder}")
    script = """
        cd "$GPULAUNCH_CHECKPOINT_DIR"; [ $GPULAUNCH_ATTEMPT = 0 ] || exit 0
        head -c 5000000 /dev/zero >state; exit 1
    """
    options = ("--launcher", "none", "--max-restarts", 1, "--hosts", bed.hosts_file())
    assert "too full for another copy" in cli("run", *options, "--", "sh", "-c", script).stderr
