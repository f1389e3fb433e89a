"""The hosts cloud: the user's ssh config applies, and the machines are left as they were found."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support import eventually, tree, unique_sleep, write
from testbed.bed import new_key

NONE = ("run", "--name", "job", "--launcher", "none")


def test_every_form_of_host_connects(bed, cli):
    bed.boot(2)
    bed.boot(1, port=2222)
    bed.boot(1)
    write("hosts", "# ours\nh1 slots=2\n\nubuntu@10.77.0.2:22  # rack 2\nh3:2222\n[fd77::4]:22\n")
    cli("up", "job", "--hosts", "hosts")
    assert cli("exec", "job", "--fold", "--", "hostname").stdout == "".join(
        f"[m{n}] h{n + 1}\n" for n in range(4)
    )
    status = cli.json("status", "job")
    assert status["cloud"] == "hosts"
    assert [task["address"] for task in status["tasks"]] == [host.address for host in bed.hosts]


def test_a_jump_host_and_an_agent_work_and_the_agent_is_not_forwarded(bed, cli, monkeypatch):
    jump, inner = bed.boot(2)
    inner.root("ip route add blackhole 10.77.0.254")
    socket = bed.folder / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
            eventually(socket.exists)
            subprocess.run(["ssh-add", "-q", bed.key], check=True)
            bed.key.unlink()
            bed.known_hosts.write_text(f"{jump.address} {jump.host_key}\n")
            bed.configure_ssh("Host h2\n  ProxyJump h1\n  ForwardAgent yes\n  RequestTTY force\n")
            script = "echo $(hostname) ${SSH_AUTH_SOCK-no agent}"
            done = cli(*NONE, "--hosts", bed.hosts_file([inner]), "--", "sh", "-c", script)
        finally:
            agent.terminate()
    assert "[m0 r0] h2 no agent\n" in done.stdout
    assert bed.known_hosts.read_text() == f"{jump.address} {jump.host_key}\n"


def test_the_users_own_known_hosts_and_strictness_are_obeyed(bed, cli):
    [host] = bed.boot(1)
    bed.configure_ssh("StrictHostKeyChecking yes")
    assert "is not known" in cli("up", "job", "--hosts", bed.hosts_file(), status=3).stderr
    bed.configure_ssh()
    bed.known_hosts.write_text(f"{host.address} {new_key(bed.folder / 'other')}\n")
    refusal = cli("up", "job", "--hosts", bed.hosts_file(), status=3).stderr
    assert f"delete line 1 of {bed.known_hosts}" in refusal


def test_one_unreachable_host_is_named_and_nothing_is_left_on_the_others(bed, cli):
    good, dead = bed.boot(2)
    dead.kill()
    before = good.files()
    done = cli(*NONE, "--hosts", bed.hosts_file(), "--", "true", status=3)
    assert "machine 1: cannot reach h2" in done.stderr
    assert good.files() == before
    assert cli.json("ls", "--all") == [] and not os.listdir()


def test_a_gpu_that_a_host_lacks_is_refused_and_chosen_ones_are_used(bed, cli):
    [host] = bed.boot(1)
    host.write("bin/nvidia-smi", "#!/bin/sh\nprintf 'GPU %s: Some\\n' 0 1 2\n", 0o755)
    host.write(".bashrc", "PATH=~/bin:$PATH; export CUDA_VISIBLE_DEVICES=1\n")
    assert "GPU 3 of h1" in cli("up", "job", "--hosts", write("bad", "h1:[0,3]"), status=2).stderr
    assert cli.json("up", "job", "--hosts", write("good", "h1:[0,2]\nh1 gpus=1"))["gpus"] == 3
    shown = cli("exec", "job", "--fold", "--", "echo $CUDA_VISIBLE_DEVICES").stdout
    assert shown == "[m0] 0,2\n[m1] 1\n"


def test_down_removes_only_what_gpulaunch_put_there(bed, cli):
    [host] = bed.boot(1)
    host.write("thesis.txt", "theirs")
    theirs, ours = unique_sleep(), unique_sleep()
    subprocess.run(
        ["ssh", "-oStrictHostKeyChecking=no", "h1", f"{theirs} &>/dev/null &"], check=True
    )
    before = host.files()
    write("code.py")
    cli(*NONE, "--keep", "--hosts", bed.hosts_file(), "--setup", f"setsid {ours} &", "--", "true")
    cli("up", "other", "--hosts", bed.hosts_file())
    cli("down", "other")
    assert ours in host.processes()
    cli("down", "job")
    assert host.files() == before
    eventually(lambda: host.processes() == [theirs])


def test_a_job_keeps_its_cloud_and_its_hosts(bed, cli):
    bed.boot(2)
    cli("up", "job", "--hosts", bed.hosts_file())
    assert "[m1 r1] h2" in cli(*NONE, "--", "hostname").stdout
    assert "on the hosts cloud" in cli(*NONE, "--cloud", "local", "--", "true", status=2).stderr
    swapped = write("swapped", "h2\nh1")
    assert "h2 in place of h1" in cli(*NONE, "--hosts", swapped, "--", "true", status=2).stderr


def test_a_dry_run_contacts_no_host_and_names_what_it_cannot_know(bed, cli, home):
    write("train.py")
    before = bed.bytes_sent()
    arguments = ("--dry-run", "--hosts", write("hosts", "h1 slots=2\nh2"), "--", "train.py")
    plan = cli.json("run", *arguments)
    assert [machine["ranks"] for machine in plan["machines"]] == [[0, 1], [2]]
    assert "<address_0>" in plan["machines"][1]["argv"] and "<address_0>" in plan["placeholders"]
    subprocess.run(["bash", "-n"], input=cli("run", *arguments).stdout, text=True, check=True)
    assert not home.exists()
    assert bed.bytes_sent() - before < 1000  # The kernel's own IPv6 greetings.


@pytest.mark.full
def test_data_is_sent_or_found_on_the_machines(bed, cli):
    hosts = bed.boot(2)
    write("set/rows.txt", "from here\n")
    options = (*NONE, "--hosts", bed.hosts_file(), "--data")
    show = ("--", "cat", "{data_dir}/rows.txt")
    assert cli(*options, "set", *show).stdout.count("from here") == 2
    hosts[0].write("theirs/rows.txt", "from there\n")
    missing = cli(*options, "remote:~/theirs", *show, status=2).stderr
    assert "machine 1: --data: there is no /home/ubuntu/theirs" in missing
    hosts[1].write("theirs/rows.txt", "from there\n")
    assert cli(*options, "remote:theirs", *show).stdout.count("from there") == 2


def test_a_secret_is_in_no_process_list_and_is_left_in_no_file(bed, cli, home):
    hosts = bed.boot(2)
    script = "echo $WANDB_API_KEY | tr a-z A-Z; until [ -e ~/go ]; do sleep .02; done; env"
    options = ("--keep", "--detach", "--hosts", bed.hosts_file(), "--secret", "WANDB_API_KEY")
    cli(*NONE, *options, "--", "sh", "-c", script, env={"WANDB_API_KEY": "w4ndb-key"})
    eventually(lambda: cli("logs", "job").stdout.count("W4NDB-KEY") == 2)
    assert "w4ndb" not in subprocess.check_output(["ps", "-axww", "-o", "args"], text=True)
    for host in hosts:
        host.write("go", "")
    assert "WANDB_API_KEY=*********" in cli("attach", "job").stdout
    places = (home, ".", *(host.home for host in hosts))
    assert not [name for p in places for name, text in tree(p).items() if "w4ndb" in text]


class TestFaultsDuringARun:
    SCRIPT = "seq 100; until [ -e ~/go ]; do sleep .02; done; seq 101 200"

    @pytest.fixture
    def hosts(self, bed, cli, monkeypatch):
        monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "4")
        return bed.boot(2)

    def start(self, bed, cli, reconnect):
        env = {"GPULAUNCH_RECONNECT_TIMEOUT": str(reconnect)}
        cli(*NONE, "--detach", "--hosts", bed.hosts_file(), "--", "sh", "-c", self.SCRIPT, env=env)
        eventually(lambda: cli("logs", "job").stdout.count(" 100\n") == 2)

    def check_logs(self, cli):
        for rank in (0, 1):
            lines = cli("logs", "job", "--rank", rank, "--json").stdout.splitlines()
            assert [int(json.loads(line)["line"]) for line in lines] == list(range(1, 201))

    def test_logs_resume_after_the_connection_drops(self, bed, cli, home, hosts):
        self.start(bed, cli, reconnect=120)
        for host in hosts:
            host.cut()
            host.write("go", "")
        eventually(lambda: "trying again" in Path(home, "runs/job/1/journal").read_text())
        for host in hosts:
            host.heal()
        cli("attach", "job")
        self.check_logs(cli)

    @pytest.mark.full
    def test_a_laptop_long_off_the_network_leaves_the_run_going(self, bed, cli, hosts):
        self.start(bed, cli, reconnect=1)
        for host in hosts:
            host.cut()
        assert "may well be going on" in cli("attach", "job", status=3).stderr
        assert "running, unsupervised" in cli("status", "job").stdout
        for host in hosts:
            host.heal()
            host.write("go", "")
        cli("attach", "job")
        self.check_logs(cli)

    @pytest.mark.full
    def test_a_dead_host_ends_the_run_and_can_be_forgotten(self, bed, cli, hosts):
        self.start(bed, cli, reconnect=1)
        hosts[1].freeze()
        assert "machine 1 of job (h2)" in cli("attach", "job", status=3).stderr
        assert not [line for line in hosts[0].processes() if "seq" in line]
        assert "--forget" in cli("down", "job", "--yes", status=3).stderr
        assert cli.json("ls")[0]["machines"] == 1
        cli("down", "job", "--yes", "--forget")
        assert cli.json("ls") == []
