"""Scripts and projects as people have them run with no edit."""

import re
import resource
import shutil
import subprocess
import sys

import pytest

from gpulaunch.spec import command
from support import require, tool, write

NONE = ("run", "--name", "job", "--launcher", "none")

OLD_TRAINER = """
    import argparse, os, resource
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, default=0)
    device = parser.parse_args().local_rank
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "9"
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    print(f"device {device!r} of {int(total)}, at the hard limit: {soft == hard}")
    dist.destroy_process_group()
"""


@pytest.fixture
def few_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1] // 2, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.sample("torchrun")
@pytest.mark.parametrize("launcher", ["torchrun", "launch", "mpirun"])
def test_an_old_script_with_its_own_port_and_local_rank_option(cli, few_files, launcher):
    require(launcher != "mpirun" or shutil.which("mpirun"), "needs Open MPI")
    write("src/train.py", OLD_TRAINER)
    for name in ("token", "select", "types", "json"):
        write(f"{name}.py", "raise SystemExit('the project was imported')")
    done = cli("run", "--nproc-per-node", 2, "--launcher", launcher, "--", "src/train.py")
    for rank in (0, 1):
        assert f"[m0 r{rank}] device {rank} of 2, at the hard limit: True\n" in done.stdout
    assert "the script asks for localhost:9" in done.stdout


@pytest.mark.full
def test_a_script_that_names_localhost_forms_one_group_on_two_hosts(bed, cli):
    bed.boot(2)
    write("train.py", OLD_TRAINER)
    venv = ("--venv", sys.prefix)
    done = cli("run", "--hosts", bed.hosts_file(), *venv, "--", "train.py")
    assert done.stdout.count("device 0 of 2") == 2


@pytest.mark.full
def test_a_script_that_spawns_its_workers_meets_at_its_own_port(cli):
    write(
        "train.py",
        """
        import socket, torch, torch.distributed as dist

        def work(rank, port):
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            dist.all_reduce(total := torch.ones(1))
            print("total", int(total))
            dist.destroy_process_group()

        if __name__ == "__main__":
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            torch.multiprocessing.set_start_method("spawn")
            (other := torch.multiprocessing.Process(target=work, args=(1, port))).start()
            torch.multiprocessing.spawn(work, (port,), nprocs=1)
            other.join()
        """,
    )
    assert cli("run", "--", "train.py").stdout.count("total") == 2


def test_a_child_process_meets_at_its_own_port_and_sees_no_hook(cli):
    write(
        "child.py",
        """
        import datetime, os, socket, torch.distributed as dist
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ["MASTER_PORT"] = str(free.getsockname()[1])
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
        print("joined", "_hook" in os.environ.get("PYTHONPATH", ""))
        dist.destroy_process_group()
        """,
    )
    write(
        "train.py",
        """
        import os, subprocess, sys
        subprocess.run([sys.executable, "child.py"], check=True)
        subprocess.run("python child.py", shell=True, env=dict(os.environ), check=True)
        assert b"_hook" not in subprocess.check_output(["printenv", "PYTHONPATH"])
        """,
    )
    assert cli("run", "--", "train.py").stdout.count("joined False") == 2


@pytest.mark.sample("torchrun --standalone --no-python true")
@pytest.mark.parametrize(
    "line",
    [
        "torchrun --standalone --no-python true",
        "python -u -m torch.distributed.run --standalone --no-python true",
        "accelerate launch --no_python true",
        "deepspeed --help",
    ],
)
def test_a_launcher_in_a_shell_script_is_no_quiet_success(cli, line):
    write("all.sh", f'[ "$RANK" != 0 ] || {line}\n')
    said = cli("run", "--nproc-per-node", 2, "--", "bash", "all.sh").stderr
    assert "each of the 2 workers starts torchrun" in said
    assert "call python in place of that launcher" in said


@pytest.mark.parametrize(
    ("option", "typed", "workers", "expected"),
    [
        ("'--local_rank', default=-1, type=int", [], 4, 3),
        ("'--local_rank', default=0", [], 4, 3),
        ("'--local-rank', required=True, type=int", [], 4, 3),
        ("'--local_rank', default=-1", [], 1, -1),
        ("'--local_rank', type=int", ["--local-rank=0"], 1, 0),
        ("'--local-rank', type=int", ["--local_rank", "2"], 4, 2),
    ],
)
def test_the_local_rank_option_in_either_spelling(option, typed, workers, expected):
    script = f"""if True:
        import argparse, gpulaunch_training._local_rank as ours
        ours.adapt_argparse(argparse)
        parser = argparse.ArgumentParser()
        parser.add_argument({option})
        assert parser.parse_args().local_rank == {expected}
    """
    env = {"LOCAL_RANK": "3", "WORLD_SIZE": str(workers)}
    subprocess.run([sys.executable, "-c", script, *typed], env=env, check=True)


def test_a_worker_under_python_38_imports_nothing_from_the_project(cli):
    for name in ("token", "select", "types"):
        write(f"{name}.py", "raise SystemExit('the project was imported')")
    write(
        "src/train.py",
        """
        import argparse, sys
        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", type=int)
        print(sys.version_info[:2], parser.parse_args())
        """,
    )
    path = f"PATH={tool('python38')}/bin:$PATH"
    done = cli(*NONE, "--env", path, "--", "src/train.py", "--local-rank=5")
    assert "[m0 r0] (3, 8) Namespace(local_rank=5)\n" in done.stdout


def test_words_that_cannot_be_a_command_are_added_to_the_job_files(cli):
    write("train.py")
    write("job.yaml", "command: train.py data=a")
    plan = cli.json("run", "--dry-run", "job.yaml", "--", "optim.lr=1", "x")
    assert plan["name"] == "train"
    assert plan["machines"][0]["argv"][-4:] == ["train.py", "data=a", "optim.lr=1", "x"]
    assert "cannot start with optim.lr=1" in cli("run", "--", "optim.lr=1", status=2).stderr
    assert cli.json("runs") == []


def test_which_words_cannot_be_a_command(project):
    write("lr=1/train.py")
    for words in ("--lr 1", "+a=1", "~a", "db/x@y=z", "config=a.py", "LR=1 WD=2", "-m lr=1,2"):
        assert command.are_arguments(words.split(), "."), words
    for words in ("", "t.py a=1", "-m a.b c=1", "lr=1/train.py", "./a=b", "~/t", "A=1 t.py"):
        assert not command.are_arguments(words.split(), "."), words


def test_a_run_that_leaves_the_last_ones_environment_says_so(cli):
    write("venv.py", "raise SystemExit('the project was imported')")
    write("env/bin/activate")
    cli(*NONE, "--keep", "--venv", "env", "--", "true")
    note = "The last run on these machines had --venv or --conda-env"
    assert note in cli(*NONE, "--", "true").stderr
    assert note not in cli(*NONE, "--", "true").stderr


@pytest.mark.full
def test_a_virtual_environment_is_made_beside_modules_with_standard_names(cli):
    for name in ("venv", "token", "select"):
        write(f"{name}.py", "raise SystemExit('the project was imported')")
    done = cli(*NONE, "--venv", "env", "--", "sh", "-c", "command -v python")
    assert "/workdir/env/bin/python\n" in done.stdout


@pytest.mark.sample("tcsh")
@pytest.mark.parametrize("shell", ["bash", "zsh", "tcsh", "fish"])
def test_workers_find_the_python_that_ssh_finds(bed, cli, shell):
    require(shutil.which(shell), f"needs {shell}")
    [host] = bed.boot(1, shell=shutil.which(shell))
    host.write("my env/bin/python", '#!/bin/sh\nexec /usr/bin/python3 "$@"\n', 0o755)
    for name in (".bashrc", ".zshenv"):
        host.write(name, 'export PATH="$HOME/my env/bin:$PATH"\n')
    host.write(".cshrc", 'setenv PATH "${HOME}/my env/bin:${PATH}:${HOME}/last"\n')
    host.write(".config/fish/config.fish", 'set -gx PATH "$HOME/my env/bin" $PATH\n')
    host.write("last/tool", "#!/bin/sh\n", 0o755)
    if shell != "bash":
        host.write(".bashrc", "PATH=/usr/bin:$PATH\n")
    look = "command -v python" + (" && tool" if shell == "tcsh" else "")
    done = cli(*NONE, "--hosts", bed.hosts_file(), "--", "sh", "-c", look)
    assert re.search(r"r0\] /home/\w+/my env/bin/python\n", done.stdout)
