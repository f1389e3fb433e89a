"""The system's ssh and paramiko, held to the same tests."""

import os
import shutil
import threading
from dataclasses import replace

import pytest

from gpulaunch import MachineError
from gpulaunch.clouds.base import Observer, Request
from gpulaunch.clouds.hosts.cloud import HostsCloud
from gpulaunch.cluster.connection import Connection
from gpulaunch.cluster.task import Task
from gpulaunch.remote.channel import Channel
from gpulaunch.remote.paramiko_ssh import ParamikoSsh
from support import eventually, require, tool
from testbed.bed import new_key


class OverParamiko(HostsCloud):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def _connect(self, machine):
        return Channel(self.target.open(machine.label), machine.label, machine.facts)


@pytest.fixture(params=["ssh", "paramiko"])
def task_on(request, bed):
    """Records a host as a job, and returns a task that has not connected yet."""

    def make(host, spoil=lambda: None):
        cloud = HostsCloud()
        [machine] = cloud.create("job", "id", Request(hosts=[host.name]), Observer())
        cloud.ssh(machine).hang_up()
        if request.param == "paramiko":
            cloud = OverParamiko(ParamikoSsh(host.address, "ubuntu", str(bed.key), host.host_key))
        spoil()
        # With no Python on record, the search for one is tested too.
        machine = replace(machine, access={"ssh": {**machine.access["ssh"], "python": None}})
        return Task(Connection(cloud, machine), "task", "run")

    return make


@pytest.fixture
def impatient(monkeypatch):
    """Call it once the hosts are up, since a loaded computer may be slow to get that far."""

    def set_limits(reconnect):
        monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "4")
        monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", str(reconnect))

    return set_limits


@pytest.mark.parametrize("shell", ["bash", "dash", "zsh", "tcsh", "fish"])
def test_any_login_shell_and_start_up_file_will_do(bed, task_on, shell):
    require(shutil.which(shell), f"needs {shell}")
    [host] = bed.boot(1, shell=shutil.which(shell), home="/home/My Drive's")
    noise = "echo welcome; printf 'no line end'\nsh -c 'read x; echo warning >&2'\n"
    for name in (".bashrc", ".zshenv", ".cshrc", ".config/fish/config.fish"):
        host.write(name, noise)
    host.write(".profile", "export FROM_PROFILE=yes\n")
    assert task_on(host).run("echo $FROM_PROFILE; pwd") == "yes\n/home/My Drive's\n"


def test_bytes_cross_unchanged(bed, task_on):
    task, data = task_on(*bed.boot(1)), os.urandom(5 << 20) + b"\n~.\n" * (1 << 20)
    task.write("blob", data)
    assert task.download("blob").read_bytes() == data


def test_the_agent_runs_under_python_38(bed, task_on):
    [host] = bed.boot(1)
    host.write(".bashrc", f"PATH={tool('python38')}/bin:$PATH\n")
    task = task_on(host)
    assert task.run("readlink /proc/$PPID/exe") == f"{tool('python38')}/bin/python3.8\n"
    task.sync()
    assert task.run_with_output("pwd") == (f"{task.workdir}\n", "")


def test_a_changed_host_key_is_refused(bed, task_on):
    [host] = bed.boot(1)
    task = task_on(host, spoil=lambda: (host.kill(), host.new_host_key(), host.start()))
    with pytest.raises(MachineError, match=r"host key of machine 0 of job \(h1\) has changed"):
        task.run("touch ran")
    assert "ran" not in host.files()


def test_a_wrong_key_is_named(bed, task_on):
    task = task_on(*bed.boot(1), spoil=lambda: new_key(bed.key))
    with pytest.raises(MachineError, match=r"\(h1\) refused the login.*\n.*key"):
        task.run("true")


def test_a_host_without_python_is_named(bed, task_on):
    [host] = bed.boot(1)
    hide = 'mount --bind /dev/null "$(realpath /usr/bin/python3)"'
    task = task_on(host, spoil=lambda: host.root(hide))
    with pytest.raises(MachineError, match=r"\(h1\) has no Python 3.8 or later\n.*Install"):
        task.run("true")


@pytest.mark.parametrize("fault", ["no sshd", "no power", "stuck start-up file"])
def test_waiting_for_a_host_is_bounded(bed, task_on, impatient, fault):
    [host] = bed.boot(1)
    spoil = {
        "no sshd": host.stop_sshd,
        "no power": host.freeze,
        "stuck start-up file": lambda: host.write(".bashrc", "sleep 900\n"),
    }[fault]
    task = task_on(host, spoil)
    impatient(reconnect=900)
    cause = {"no sshd": "refused", "no power": "timed out|No route"}.get(fault, "not answered")
    with pytest.raises(MachineError, match=rf"\(h1\).*({cause}).*\n.*Check"):
        task.run("true")


@pytest.mark.sample("paramiko")
def test_a_quiet_connection_is_kept_and_a_dead_one_is_noticed(bed, task_on, impatient):
    [host] = bed.boot(1)
    task = task_on(host)
    impatient(reconnect=1)
    task.run("true")
    channel = task._conn.channel
    threading.Event().wait(6)
    assert channel.is_open
    threading.Timer(0.5, host.freeze).start()
    with pytest.raises(MachineError, match="h1"):
        task.run("sleep 900")


@pytest.mark.parametrize("fault", ["reset", "silence"])
def test_reconnecting_loses_no_output_and_repeats_no_command(bed, task_on, impatient, fault):
    [host] = bed.boot(1)
    task = task_on(host)
    impatient(reconnect=120)
    first = task._conn.channel

    def interrupt():
        eventually((host.home / "runs").exists)
        if fault == "reset":
            host.root("pkill -KILL -u ubuntu sshd")
        else:
            host.cut()
        eventually(lambda: not first.is_open)
        host.heal()
        host.write("go", "")

    threading.Thread(target=interrupt).start()
    output = task.run("seq 1000; echo x >>runs; until [ -e go ]; do sleep .02; done; seq 1001 2000")
    assert output == "".join(f"{n}\n" for n in range(1, 2001))
    assert task.read("runs") == "x\n"
