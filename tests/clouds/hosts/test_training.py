"""Training across separate hosts, with each launcher."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpulaunch.plan.mpi import SETTINGS
from support import eventually, tool, write

ALL_REDUCE = """
    import os, socket, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor([float(dist.get_rank())])
    dist.all_reduce(total)
    print(socket.gethostname(), os.environ["LOCAL_RANK"], total.item(), os.environ["TOKEN"][::-1])
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # Gloo's threads now and then abort a process that is already finishing.
"""


@pytest.fixture(params=["torchrun", "launch", "mpirun"])
def launcher(request):
    if request.param == "mpirun":
        request.getfixturevalue("mpirun")
    return request.param


@pytest.fixture(params=["Open MPI 4", "Open MPI 5"])
def mpi(request, mpirun):
    """Options that choose a version."""
    return () if request.param[-1] == "4" else ("--env", f"PATH={tool('openmpi5')}/bin:$PATH")


@pytest.mark.full
def test_a_script_trains_across_hosts_of_different_sizes(bed, cli, launcher):
    hosts = bed.boot(2)
    before = [host.files() for host in hosts]
    write("train.py", ALL_REDUCE)
    done = cli(
        *("run", "--hosts", write("hosts.txt", "h1\nh2 slots=2"), "--venv", sys.prefix),
        *("--launcher", launcher, "--secret", "TOKEN", "--", "train.py"),
        env={"TOKEN": "secret"},
    )
    assert sorted(re.findall(r"\[m.*terces", done.stdout)) == [
        "[m0 r0] h1 0 3.0 terces",
        "[m1 r1] h2 0 3.0 terces",
        "[m1 r2] h2 1 3.0 terces",
    ]
    assert [host.files() for host in hosts] == before


@pytest.mark.long
def test_imagenet_trains_across_hosts(bed, cli, launcher):
    bed.boot(2)
    options = ("--hosts", bed.hosts_file(), "--venv", sys.prefix, "--launcher", launcher)
    # Both hosts are really this computer, so they would each claim all of its cores.
    threads = ("--env", "OMP_NUM_THREADS=1", "--", "--workers", 0)
    assert cli.json("imagenet", *options, "--epochs", 4, *threads)["result"]["top1"] > 80


def test_a_whole_run_needs_only_python_38_on_the_hosts(bed, cli, mpirun):
    for host in bed.boot(3):
        host.write(".bashrc", f"PATH={tool('python38')}/bin:$PATH\n")
    Path("large").write_bytes(os.urandom(2_000_000))
    write("train.py", "import sys; open('made', 'w').write(sys.version[:3])")
    options = ("--hosts", bed.hosts_file(), "--launcher", "mpirun", "--venv", "env")
    result = cli.json("run", *options, "--", "train.py")
    assert Path(result["output"], "outputs/made").read_text() == "3.8"
    assert bed.bytes_sent() < 3_000_000


def test_a_host_without_torch_or_mpi_is_found_before_the_launch(bed, cli):
    bed.boot(1)
    bed.boot(1, hide=["/usr/bin/mpirun"])
    options = ("run", "--hosts", bed.hosts_file(), "--launcher")
    no_mpi = cli(*options, "mpirun", "--", "hostname", status=2).stderr
    assert "machine 1: there is no program called mpirun" in no_mpi and "Install Open MPI" in no_mpi
    assert "-m pip install torch" in cli(*options, "torchrun", "--", "hostname", status=2).stderr


@pytest.mark.parametrize(
    "count", [4, pytest.param(72, marks=[pytest.mark.full, pytest.mark.alone])]
)
def test_mpirun_starts_any_executable(bed, cli, mpi, count):
    bed.boot(count)
    script = 'echo $(hostname) $OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE $RANK $GIVEN "$@"'
    options = ("--hosts", bed.hosts_file(), "--launcher", "mpirun", *mpi, "--env", "GIVEN=yes")
    done = cli("run", *options, "--", "sh", "-c", script, "sh", ":", "--mca")
    assert set(done.stdout.splitlines()[:count]) == {
        f"[m{n} r{n}] h{n + 1} {n}/{count} {n} yes : --mca" for n in range(count)
    }


def test_a_daemon_that_fails_after_its_ranks_are_done_does_not_fail_the_run(bed, cli, mpirun):
    head, other = bed.boot(2)
    other.write("bin/orted", '#!/bin/sh\n/usr/bin/orted "$@"\nexit 1\n', 0o755)
    head.write("bin/mpirun", '#!/bin/sh\n/usr/bin/mpirun "$@" && sleep 2\n', 0o755)
    for host in (head, other):
        host.write(".profile", "PATH=~/bin:$PATH\n")
    options = ("--hosts", write("hosts.txt", "h1\nh2 slots=2"), "--launcher", "mpirun")
    assert cli("run", *options, "--", "hostname").stdout.count("h2") == 2


def test_a_machine_that_finishes_early_does_not_end_the_others(bed, cli, mpi):
    bed.boot(2)
    options = ("--hosts", bed.hosts_file(), "--launcher", "mpirun", *mpi)
    done = cli("run", *options, "--", "sh", "-c", "[ $RANK = 1 ] || sleep 5; echo finished")
    assert "[m0 r0] finished" in done.stdout


def test_ranks_that_mpirun_cuts_short_fail_the_run_whatever_its_status(bed, cli, mpi):
    bed.boot(2)
    lose_daemon = "setsid sh -c 'sleep 2; pkill -x \"[op]rted\"' & sleep 1"
    script = f"if [ $RANK = 1 ]; then {lose_daemon}; else trap '' TERM; sleep 60; fi"
    options = ("--hosts", bed.hosts_file(), "--launcher", "mpirun", *mpi)
    done = cli("run", *options, "--", "sh", "-c", script, status=1)
    assert "machine 0" in done.stderr and "remote daemon" in done.stderr


def test_each_open_mpi_knows_the_settings_that_it_is_given(mpirun):
    programs = ["ompi_info", f"{tool('openmpi5')}/bin/prte_info"]
    for program, names in zip(programs, zip(*SETTINGS.values(), strict=True), strict=True):
        known = subprocess.run([program, "--all"], capture_output=True, text=True).stdout
        assert [name for name in names if f'"{name.partition("_MCA_")[2]}"' not in known] == []


@pytest.mark.full
def test_mpi_itself_works_between_the_ranks(bed, cli, mpi):
    bed.boot(2)
    bed.boot(1, port=2222, shell="/bin/dash", home="/home/My Drive")
    library = f"{tool('openmpi5')}/lib/libmpi.so.40" if mpi else "libmpi.so.40"
    write(
        "sum.py",
        f"""
        from ctypes import *
        import os
        mpi = CDLL({library!r}, RTLD_GLOBAL)
        names = ("int", "op_sum", "comm_world")
        kind, add, world = (byref(c_char.in_dll(mpi, "ompi_mpi_" + name)) for name in names)
        mine, total = c_int(10 ** int(os.environ["RANK"])), c_int()
        mpi.MPI_Init(None, None)
        mpi.MPI_Allreduce(byref(mine), byref(total), 1, kind, add, world)
        print("total", total.value)
        mpi.MPI_Finalize()
        """,
    )
    hosts = write("hosts.txt", "h1\nh2\nh3:2222")
    done = cli("run", "--hosts", hosts, "--launcher", "mpirun", *mpi, "--", "sum.py")
    assert done.stdout.count("total 111\n") == 3


def test_odd_homes_long_names_and_each_hosts_own_interface(bed, cli, mpirun, tmp_path):
    hosts = bed.boot(2, home='/home/My Drive\'s "$(touch ran)" `touch ran` %h #')
    deep = write(tmp_path / ("d" * 100) / ("e" * 100) / "file").parent
    script = (
        "echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME $OMPI_MCA_btl_tcp_if_include $MASTER_ADDR"
    )
    options = ("--name", "n" * 60, "--hosts", bed.hosts_file(), "--launcher", "mpirun")
    said = cli("run", *options, "--", "sh", "-c", script, env={"TMPDIR": str(deep)}).stdout
    for rank, host in enumerate(hosts):
        name = host.interface
        assert f"r{rank}] ={name} {name} {name} {hosts[0].address}\n" in said
    assert not list(tmp_path.rglob("ran"))


def test_the_key_between_machines_is_restricted_and_removed(bed, cli, mpirun):
    head, other = bed.boot(2)
    keys = other.home / ".ssh/authorized_keys"
    before = keys.read_text()
    options = ("--name", "job", "--keep", "--detach", "--hosts", bed.hosts_file())
    wait = "echo up; until [ -e ~/go ]; do sleep .02; done"
    cli("run", *options, "--launcher", "mpirun", "--", "sh", "-c", wait)
    eventually(lambda: cli("logs", "job").stdout.count("up") == 2)
    added = keys.read_text().removeprefix(before)
    assert re.match(r'restrict,expiry-time="\d{12}",from="10.77.0.1",command="sh \S+" ssh-', added)
    misuse = "cd $(dirname ~/.gpulaunch-jobs/*/.g*/runs/1/mpi-0/key) && ./gpulaunch-mpi-shell"
    cli("exec", "job", "--machine", 0, "--", f"{misuse} 10.77.0.2 touch ~/misused", status=1)
    for host in (head, other):
        host.write("go", "")
    cli("attach", "job")
    assert keys.read_text() == before
    assert "misused" not in other.files()
    assert not [name for name in head.files() if name.endswith("/key")]


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("no login", 3, "machine 0 cannot log in to machine 2 of hostname (h3)"),
        ("silent daemon", 3, "error: machine 2: mpirun has not started its workers after"),
    ],
)
@pytest.mark.full
def test_a_host_that_mpirun_cannot_start_is_named(bed, cli, mpirun, fault, status, message):
    *_, odd = bed.boot(3)
    if fault == "no login":
        odd.root("ip route add blackhole 10.77.0.1")
    else:
        odd.write("bin/orted", "#!/bin/sh\nexec sleep 900\n", 0o755)
        odd.write(".profile", "PATH=~/bin:$PATH\n")
    options = ("--hosts", bed.hosts_file(), "--launcher", "mpirun", "--skip-checks")
    env = {"GPULAUNCH_NETWORK_TIMEOUT": "4"}
    assert message in cli("run", *options, "--", "hostname", env=env, status=status).stderr
