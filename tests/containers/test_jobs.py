"""A job's own container, and what else must go on working inside one."""

import json
import os
import pty
import subprocess
from pathlib import Path

import pytest

import gpulaunch
from supervisor.test_warm_starts import COMPILES, WAITING
from support import AWKWARD_ARGUMENTS, write
from testbed.containers import ADDRESS, TORCH

IMAGE = f"{ADDRESS}/train:1"
IN_IMAGE = ("--container", IMAGE)


def test_up_gives_a_job_a_container_that_exec_ssh_and_runs_share(cli, bed, engines, registry):
    registry.push("train:1")
    # The engines read a mount as CSV, and a shell reads the rest.
    (host,) = engines.boot(1, home="/home/a,b $c")
    host.write("sets/words", "mounted")
    options = (*IN_IMAGE, "--container-mount", "~/sets:/sets:ro")
    cli("up", "job", "--hosts", bed.hosts_file(), *options)
    container = engines.docker(host, "ps -q")

    said = cli(
        "exec", "job", "--", "cat /sets/words /etc/edition; id -un; touch ~/a /sets/b", status=1
    )
    assert said.stdout.startswith("mounted1ubuntu\n") and "Read-only" in said.stdout
    assert not (host.home / "a").exists()
    assert "in yes" in cli("ssh", "job", input="echo in $OF_IMAGE; exit 7\n", status=7).stdout

    write("show.py", "import json, sys; print(json.dumps(sys.argv[1:]))")
    run = ("run", "--name", "job", "--launcher", "none", *options, "--setup", "touch /installed")
    arguments = [*AWKWARD_ARGUMENTS, "a\nGPULAUNCH_END\nb"]
    assert json.dumps(arguments) in cli(*run, "--", "show.py", *arguments).stdout
    write("fail.py", "open('/installed'); raise KeyError('no such key')")
    assert "Skipping set-up" in cli(*run, "--", "fail.py", status=1).stderr
    assert "KeyError" in cli("why", "job").stdout
    assert engines.docker(host, "ps -aq") == container

    cli("stop", "job")
    assert engines.docker(host, "ps -aq") == ""
    cli("start", "job")
    assert "is gone" in cli("exec", "job", "--", "test $OF_IMAGE -a ! -e /installed").stdout
    engines.docker(host, "rm -f $(/usr/local/bin/docker ps -q)")
    engines.docker(host, "rmi $(/usr/local/bin/docker images -q)")
    assert "repeat `gpulaunch up`" in cli("exec", "job", "--", "true", status=1).stdout
    cli("up", "job", *options)
    assert cli("exec", "job", "--", "echo $OF_IMAGE").stdout == "yes\n"
    cli("down", "job")
    assert engines.docker(host, "ps -aq") == "" and engines.docker(host, "images -q")
    assert not [path for path in host.files() if "gpulaunch" in path or "docker" in path]


def test_a_half_written_save_is_seen_even_in_a_home_that_is_a_link(bed, drill, engines, registry):
    registry.push("train:1")
    (host,) = engines.boot(1, home="/home/real")
    host.root("ln -s real /home/link; sed -i s,/home/real,/home/link, /etc/passwd")
    options = ("--hosts", bed.hosts_file(), *IN_IMAGE)
    drill.start(*options, script=("--plain",)).training()
    drill.save()
    whole = drill.record.newest_generation
    drill.flag("stall")
    drill.flag("save")
    conn = drill.conn(0)
    drill.wait(lambda: conn.agent.file_kinds([f"{conn.facts.scratch}/stalled"]) != [None])

    said = drill.cli("cancel", "job", "--now").stderr + drill.said
    assert "in the middle of a save" in said
    assert drill.record.newest_generation == whole
    (shard,) = drill.record.outputs.checkpoints.rglob("shard-0")
    assert len(shard.read_text().split()) == 2
    assert engines.docker(host, "ps -aq") == "" and "lockstep" not in str(host.processes())


def test_a_cancelled_set_up_leaves_no_process_or_file_of_root(cli, bed, drill, engines, registry):
    registry.push("train:1")
    (host,) = engines.boot(1)
    setup = "mkdir -p made/by; touch made/by/root; env -i sleep 901 & sleep 902"
    drill.start("--hosts", bed.hosts_file(), *IN_IMAGE, "--setup", setup, "--keep")
    drill.wait(lambda: "sleep 902" in host.root("ps -u root -o args="))
    cli("cancel", "job")

    assert "sleep 90" not in host.root("ps -e -o args=")
    assert host.root("find /home/ubuntu ! -user ubuntu") == "" and "root" in str(host.files())
    assert engines.docker(host, "ps -aq") == ""
    write("host.py", "import os; print('in', os.environ.get('OF_IMAGE'))")
    done = cli("run", "--name", "job", "--launcher", "none", "--fresh", "--", "host.py")
    assert "in None" in done.stdout and "no --container" in done.stderr
    assert cli("exec", "job", "--", "echo in $OF_IMAGE").stdout == "in\n"


def test_python_calls_a_function_in_a_podman_container(bed, engines, registry):
    registry.push("train:1")
    (host,) = engines.boot(1, "podman")
    job = gpulaunch.make_job("job", hosts=bed.hosts_file())
    group = f"--cgroup-parent={engines.group}/podman"

    found = job.call(lambda: os.environ["OF_IMAGE"], container=IMAGE, container_option=group)

    assert found == ["yes"]
    assert host.root("/usr/local/bin/podman ps -aq") == ""
    assert host.root("find / -xdev -name auth.json; find /run /home -name auth.json") == ""


@pytest.mark.full
def test_a_spare_starts_warm_and_with_the_compile_cache(bed, drill, engines, registry):
    registry.push("train:1")
    *_, spare = engines.boot(3)
    before = spare.files()
    cache = "import os\ndef cache_dir(): return os.environ['TORCHINDUCTOR_CACHE_DIR']"
    write("torch/_inductor/codecache.py", cache)
    write("lockstep.py", COMPILES + Path("lockstep.py").read_text())
    options = ("--hosts", bed.hosts_file(), "--spares", 1, "--save-time", "1s")
    drill.start(*options, *IN_IMAGE).training()
    drill.wait(lambda: "Ready to take over" in drill.said)
    drill.preempt(0, "--notice", "10m")
    drill.training(1)

    assert WAITING in drill.said and "Copied torch.compile's cache" in drill.said
    assert "'small.py'" in drill.log(1)
    drill.finish()
    drill.check_no_step_was_repeated()
    assert spare.files() == before and engines.docker(spare, "ps -aq") == ""


@pytest.mark.full
def test_the_stop_signal_reaches_a_worker(cli, bed, drill, engines, registry):
    registry.push("train:1")
    engines.boot(1)
    script = """
        import signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("signalled")))
        print("waiting")
        time.sleep(600)
    """
    write("lockstep.py", script)
    drill.start("--hosts", bed.hosts_file(), *IN_IMAGE, "--stop-signal", "USR1")
    drill.wait(lambda: "waiting" in drill.log(0))
    cli("cancel", "job")
    assert "signalled" in drill.log(0)


@pytest.mark.full
def test_mpirun_starts_ranks_in_two_containers(cli, bed, engines, registry, mpirun):
    registry.push("train:1")
    engines.boot(2)
    write("rank.py", "import os; print('rank', os.environ['RANK'], os.environ['OF_IMAGE'])")
    run = ("run", "--hosts", bed.hosts_file(), "--launcher", "mpirun", *IN_IMAGE, "--fresh")
    assert "lacks mpirun, ssh" in cli(*run, "--", "rank.py", status=2).stderr

    system = ("/usr", "/etc/alternatives", "/etc/openmpi")
    done = cli(*run, *(f"--container-mount={path}:ro" for path in system), "--", "rank.py")
    assert "rank 0 yes" in done.stdout
    assert "rank 1 yes" in cli("logs", "rank", "--rank", 1).stdout


@pytest.mark.full
def test_imagenet_trains_in_a_container(cli, bed, engines, registry):
    registry.push("train:1")
    engines.boot(1)
    options = ("--hosts", bed.hosts_file(), *IN_IMAGE, *TORCH)
    run = cli.json("imagenet", *options, "--epochs", 1)
    assert run["state"] == "succeeded" and run["result"]


@pytest.mark.full
def test_a_venv_is_made_inside_and_ssh_gets_a_terminal_there(cli, bed, engines, registry):
    registry.push("train:1")
    engines.boot(1)
    write("env/bin/activate", "export OF_VENV=too")
    write("show.py", "import os; print(os.environ['OF_IMAGE'], os.environ['OF_VENV'])")
    options = ("--name", "job", "--hosts", bed.hosts_file(), "--launcher", "none", "--keep")
    assert "yes too" in cli("run", *options, *IN_IMAGE, "--venv", "env", "--", "show.py").stdout

    ours, theirs = pty.openpty()
    with subprocess.Popen([*cli.program, "ssh", "job"], stdin=theirs, stdout=theirs) as ssh:
        os.write(ours, b"test -t 0 && echo $OF_IMAGE-$OF_VENV; exit\n")
        assert ssh.wait(90) == 0
    assert b"yes-too" in os.read(ours, 1 << 16)
