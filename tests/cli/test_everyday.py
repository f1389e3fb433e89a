"""sync, cp, ssh, ssh-config, tensorboard and completion."""

import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pexpect
import pytest

import gpulaunch
from support import eventually, write


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode()


def test_sync_and_cp_meet_in_the_synced_folder(bed, cli):
    hosts = bed.boot(2)
    cli("up", "job", "--hosts", bed.hosts_file())
    write("code/a.txt", "synced\n")
    assert cli.json("sync", "job", "code")["files"] == 1
    cli("cp", write("b c.txt", "copied\n"), "job/1:")
    cli("cp", "b c.txt", "job:~/x y")
    assert cli("exec", "job", "--fold", "--", "cat *").stdout == (
        "[m0] synced\n[m1] synced\n[m1] copied\n"
    )
    assert all("x y" in host.files() for host in hosts)
    cli("cp", "job/1:.", "back")
    assert sorted(os.listdir("back")) == ["a.txt", "b c.txt"]


def test_sync_leaves_a_live_runs_code_alone(cli):
    cli("run", "--name", "job", "--launcher", "none", "--detach", "--", "sleep", "900")
    eventually(lambda: cli.json("status", "job")["run"]["state"] == "running")
    assert "must not change" in cli("sync", "job", status=2).stderr


def test_a_slow_exec_is_shown_as_it_goes(cli):
    cli("up", "job", "--machines", 2)
    running = cli.start("exec", "job", "--", "echo early; sleep 900")
    assert {running.stdout.readline(), running.stdout.readline()} == {
        "[m0] early\n",
        "[m1] early\n",
    }


@pytest.mark.parametrize("cloud", ["local", "hosts"])
def test_ssh_lands_in_the_tasks_directory_and_environment(request, cli, cloud):
    hosts = None
    if cloud == "hosts":
        bed = request.getfixturevalue("bed")
        hosts = bed.hosts_file(bed.boot(2))
    task = gpulaunch.make_job("job", num_tasks=2, hosts=hosts).tasks[1]
    task.run("mkdir 'a b'; cd 'a b'; export KEPT=yes TERM=stale")
    env = {**os.environ, "TERM": "vt100"}
    shell = pexpect.spawn(cli.program[0], ["ssh", "job", "--machine", "1"], env=env, timeout=60)
    shell.sendline('echo "at $PWD $KEPT $TERM"; exit 7')
    shell.expect_exact(f"at {task.homedir}/a b yes vt100")
    shell.expect(pexpect.EOF)
    assert shell.wait() == 7


def test_ssh_forwards_a_port(bed, cli):
    cli("up", "job", "--hosts", bed.hosts_file(bed.boot(1)))
    shell = pexpect.spawn(cli.program[0], ["ssh", "job", "-L", "8123"], timeout=60)
    shell.sendline("hostname >index.html; python -m http.server --bind 127.0.0.1 8123")
    shell.expect("Serving HTTP")
    assert get("http://127.0.0.1:8123/") == "h1\n"
    shell.close()


def test_ssh_config_is_all_that_plain_ssh_and_rsync_need(bed, cli):
    bed.boot(1)
    bed.boot(1, port=2222)
    cli("up", "job", "--hosts", write("hosts", "h1\nh2:2222"))
    config = write(bed.folder / "printed", cli("ssh-config", "job").stdout)
    for alias, name in [("job", "h1"), ("job-1", "h2")]:
        said = subprocess.check_output(["/usr/bin/ssh", "-F", config, alias, "hostname"], text=True)
        assert said == f"{name}\n"
    subprocess.run(["rsync", "-e", f"/usr/bin/ssh -F {config}", "hosts", "job-1:"], check=True)
    assert "hosts" in bed.hosts[1].files()


@pytest.mark.full
def test_tensorboard_is_served_through_a_tunnel_and_ends_with_the_command(bed, cli):
    [host] = bed.boot(1)
    write(
        "log.py",
        """
        import os
        from tensorboard.summary import Writer
        writer = Writer(os.environ["GPULAUNCH_OUTPUT_DIR"] + "/trial")
        writer.add_scalar("loss", 0.5, 1)
        writer.close()
        """,
    )
    options = ("--hosts", bed.hosts_file(), "--venv", sys.prefix, "--launcher", "none", "--keep")
    cli("run", *options, "--", "log.py")
    board = cli.start("tensorboard", "log", "--port", 6116)
    assert "http://localhost:6116/" in board.stdout.readline()
    eventually(lambda: "trial" in get("http://127.0.0.1:6116/data/runs"))
    assert "in use" in cli("tensorboard", "log", "--port", 6116, status=2).stderr
    board.send_signal(signal.SIGKILL)
    eventually(lambda: not [line for line in host.processes() if "tensorboard" in line])


@pytest.mark.parametrize(
    ("words", "expected"),
    [("ss", "ssh ssh-config"), ("run --la", "--launcher"), ("down m", "mine")],
)
def test_bash_completes_commands_options_and_names(cli, words, expected):
    cli("up", "mine")
    script = f"""
        PATH={Path(cli.program[0]).parent}:$PATH
        eval "$(gpulaunch completion bash)"
        COMP_WORDS=(gpulaunch {words}); COMP_CWORD={len(words.split())}
        _gpulaunch_completion gpulaunch; echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True) == f"{expected}\n"
