"""Commands on a run that is on its controller, from the computer that started it and others."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from controller.away import Away, flag

from gpulaunch import get_run, records
from gpulaunch.clouds import registry
from gpulaunch.runs.controller.location import Controller
from supervisor import lockstep
from supervisor.drill import Drill, on
from support import eventually, find, write
from testbed.bed import USER, new_key

CANARY = "canary-4hTn81KqZv"


class Computer:
    """Another computer: an empty GPULAUNCH_HOME and working folder, and perhaps its own key."""

    def __init__(self, cli, bed, name, has_own_key=False):
        self._cli = cli
        self.folder = bed.folder.parent / name
        self.folder.mkdir()
        self.home = self.folder / "home"
        self.output = self.folder / "gpulaunch-runs/job/1"
        self.env = {"GPULAUNCH_HOME": str(self.home)}
        if has_own_key:
            key = self.folder / "key"
            self.public_key = new_key(key)
            text = bed.ssh_config.read_text().replace(str(bed.key), str(key))
            config = write(self.folder / "config", text)
            write(
                self.folder / "bin/ssh",
                f'#!/bin/sh\nexec /usr/bin/ssh -F "{config}" -i "{key}" "$@"\n',
                0o755,
            )
            self.env["PATH"] = f"{self.folder / 'bin'}:{os.environ['PATH']}"

    def __call__(self, *arguments, **options):
        return self._cli(*arguments, env=self.env, cwd=self.folder, **options)

    def json(self, command, *arguments):
        return json.loads(self(command, "--json", *arguments).stdout)

    def python(self, code):
        """Returns what it prints, and then its warnings and errors."""
        command = [sys.executable, "-c", f"import gpulaunch; {code}"]
        where = {"env": os.environ | self.env, "cwd": self.folder}
        done = subprocess.run(command, capture_output=True, text=True, **where)
        return done.stdout + done.stderr

    def holds(self, *words):
        """The files here that have any of these words."""
        files = [*find(self.home), *find(self.output)]
        return [
            p for p in files if p.is_file() and any(w.encode() in p.read_bytes() for w in words)
        ]


@pytest.fixture
def drill(cli, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "6")
    monkeypatch.setenv("TOKEN", CANARY)
    return Drill(cli)


def start_on_hosts(bed, drill, *options, machines=1):
    *workers, boss = bed.boot(machines + 1)
    where = ("--hosts", bed.hosts_file(workers), "--controller", boss.name)
    drill.start(*where, *options, script=("--every", 10))
    away = Away(boss)
    away.training()
    return workers, away


def is_training(hosts):
    return any("lockstep" in line for host in hosts for line in host.processes())


def check_results(output, size):
    result = json.loads((output / "outputs/result.json").read_text())
    assert result["weights"] == lockstep.undisturbed(result["steps"], size)
    commit = json.loads((output / "checkpoints/.gpulaunch-commit").read_text())
    assert len(list((output / "checkpoints" / commit["id"]).iterdir())) == size
    assert commit["sequence"] == result["steps"]
    assert (output / "report.html").exists()


@pytest.mark.long
def test_a_teammate_does_everything_with_their_own_key(bed, drill, cli):
    mate = Computer(cli, bed, "mate", has_own_key=True)
    stranger = Computer(cli, bed, "stranger", has_own_key=True)
    options = (
        "--team-keys",
        write("team", mate.public_key).absolute(),
        "--secret",
        "TOKEN",
        "--max-time",
        "1h",
    )
    workers, away = start_on_hosts(bed, drill, *options, machines=2)
    login = f"{USER}@{away.host.name}"

    assert "refused the login" in stranger("connect", "job", "--controller", login, status=3).stderr
    assert (
        "no controller of a job called jb"
        in mate("connect", "jb", "--controller", login, status=2).stderr
    )
    assert (
        "Connected to run 1 of job: running" in mate("connect", "job", "--controller", login).stdout
    )
    mate("connect", "job", "--controller", login)

    away.backed_up()
    job = mate.json("status", "job")
    assert (job["state"], job["machines"], job["risks"]) == ("running", 2, [])
    assert job["run"]["supervised"] and job["run"]["controller"] == login
    assert job["run"]["checkpoint"]["off_machines"]["controller"]
    assert [job["name"] for job in mate.json("ls")] == ["job"]
    assert [run["state"] for run in mate.json("runs")] == ["running"]
    assert "[m0 r0] step 0\n" in mate("logs", "job").stdout
    assert mate.json("why", "job")["kind"] == "running"
    assert sorted(r for g in mate.json("stacks", "job")["groups"] for r in g["ranks"]) == [0, 1]
    assert "no such worker" in mate("stacks", "job", "--rank", 9, status=2).stderr
    assert mate("ssh", "job", "--machine", 1, input="hostname; exit 7\n", status=7).stdout == "h2\n"
    assert mate("exec", "job", "--machine", 0, "--", "echo", "a 'b' $c").stdout == "a 'b' $c\n"

    before = cli.json("extend", "job")["run_deadline"]
    assert mate.json("extend", "job", "--time", "30m")["run_deadline"] == before + 1800
    assert records.read_record(away.folder / "deadline.json")["deadline"] == before + 1800
    assert "pass --yes" in mate("preempt", "job", "--machine", 1, status=2).stderr
    mate("preempt", "job", "--machine", 1, "--notice", "20s", "--yes")
    away.training(1)
    assert cli.json("status", "job")["run"]["attempts"] == 2

    flag(workers, "finish")
    assert "step" in mate("logs", "job", "--follow", "--tail", 1).stdout
    assert "to download the results: gpulaunch attach job" in mate("status", "job").stdout
    assert mate.json("runs")[0]["result"]["size"] == 2
    blocker = write(mate.output / "checkpoints")
    assert "still on its controller" in mate("attach", "job", status=3).stderr
    blocker.unlink()
    assert mate.json("attach", "job")["state"] == "succeeded"
    check_results(mate.output, 2)
    assert mate.json("ls") == [] and mate.holds(CANARY, "PRIVATE KEY") == []
    assert not away.root.parent.exists()
    assert mate.public_key not in (away.host.home / ".ssh/authorized_keys").read_text()

    # The owner's mirror still says that the run is going, and must not train it again.
    assert "not known here how it ended" in cli("attach", "job", status=3).stderr
    assert cli.json("ls") == [] and not is_training(workers) and not away.root.parent.exists()


def test_the_python_run_fetches_and_the_next_run_resumes(bed, drill, cli):
    workers, away = start_on_hosts(bed, drill)
    run = get_run("job")
    stale = write(run.output / "checkpoints/step-0-0/from-before-the-hand-over")
    assert run.state == "running"

    run.cancel()

    assert run.state == "cancelled" and not away.root.exists() and not stale.exists()
    assert not drill.record.files.snapshot.exists()
    where = ("--hosts", bed.hosts_file(workers), "--controller", away.host.name)
    drill.start(*where, "--resume")
    away = Away(away.host, 2)
    away.training()
    assert "starts at 0\n" not in away.log(0)
    flag(workers, "finish")
    check_results(get_run("job").wait().output, 1)
    assert not away.root.exists()


@pytest.mark.parametrize("end", ["wait", "cancel"])
@pytest.mark.sample("wait")
def test_the_python_run_works_on_a_computer_that_has_connected(bed, drill, cli, end):
    workers, away = start_on_hosts(bed, drill)
    other = Computer(cli, bed, "other")
    assert "gpulaunch connect job" in other.python("gpulaunch.get_run('job')")
    other("connect", "job", "--controller", away.host.name)
    assert other.python("print(gpulaunch.get_run('job').state)") == "running\n"
    away.backed_up()
    if end == "wait":
        flag(workers, "finish")

    said = other.python(f"run = gpulaunch.get_run('job'); run.{end}(); print(run.state)")

    assert said.splitlines()[0] == {"wait": "succeeded", "cancel": "cancelled"}[end], said
    assert find(other.output / "checkpoints", "shard-0")
    assert not away.root.exists() and not is_training(workers)


@pytest.mark.parametrize("fault", ["unreachable", "gone"])
@pytest.mark.parametrize("command", ["cancel", "down"])
@pytest.mark.sample("down-unreachable")
def test_a_run_is_ended_without_its_controller(bed, drill, cli, monkeypatch, command, fault):
    workers, away = start_on_hosts(bed, drill)
    away.backed_up()
    away.host.kill()
    if fault == "gone":
        shutil.rmtree(away.root)
        away.host.start()
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "3")
    monkeypatch.setenv("GPULAUNCH_STUCK_TIMEOUT", "8")
    if fault == "unreachable":
        assert "as it was last seen" in cli("status", "job").stderr

    said = cli(command, "job").stderr

    assert ("no longer has the run" if fault == "gone" else ".gpulaunch-controllers/job") in said
    assert drill.record.state == "cancelled" and not is_training(workers)
    assert find(drill.record.outputs.checkpoints, "shard-0")
    assert cli.json("ls") == []


def test_what_a_controller_sends_stays_in_the_runs_folders(bed, drill, cli, tmp_path):
    workers, away = start_on_hosts(bed, drill)
    outside = write(tmp_path / "outside/file", "mine")
    flag(workers, "finish")
    eventually(lambda: away.record.is_over and not away.supervisors())
    record = json.loads((away.folder / "run.json").read_text())
    record |= {"name": "../..", "output": str(outside.parent), "resume_from": str(outside.parent)}
    record["spec"]["rental"]["proxy_command"] = "a command"

    def store(**changes):
        (away.folder / "run.json").write_text(json.dumps(record | changes))

    store(salvaged={"id": "../../../../outside"})
    assert "outside its folder" in cli("status", "job").stderr
    store(job_id="../../outside/file")
    assert "is not of run 1 of job" in cli("status", "job").stderr
    store()
    link = away.output / "task-9.cmd"
    link.symlink_to(outside)
    assert "a link in place of a result" in cli("attach", "job", status=3).stderr
    link.unlink()

    other = Computer(cli, bed, "other")
    other("connect", "job", "--controller", away.host.name)
    theirs = write(away.output / "outputs/folder/file", "theirs")
    os.chown(theirs.parent, away.host.uid, away.host.uid)
    (other.output / "outputs/folder").symlink_to(outside.parent)
    assert "leads through the link" in other("attach", "job", status=3).stderr
    (other.output / "outputs/folder").unlink()
    other("attach", "job")

    check_results(other.output, 1)
    assert "may be on another computer" in cli("attach", "job", status=3).stderr
    for home, output in [(other.home, other.output), (Path(os.environ["GPULAUNCH_HOME"]), None)]:
        stored = records.read_record(home / "runs/job/1/run.json")
        assert stored["output"] == str(output or Path.cwd() / "gpulaunch-runs/job/1")
        assert (stored["name"], stored["resume_from"]) == ("job", None)
        assert stored["spec"]["rental"]["proxy_command"] == ""
    assert list(outside.parent.iterdir()) == [outside] and outside.read_text() == "mine"


@pytest.mark.full
def test_a_port_is_forwarded_and_a_second_cancel_comes_from_elsewhere(bed, drill, cli):
    *workers, boss = bed.boot(2)
    where = ("--hosts", bed.hosts_file(workers), "--controller", boss.name)
    drill.start(*where, script=("--deaf",))
    away = Away(boss)
    away.training()
    other = Computer(cli, bed, "other")
    other("connect", "job", "--controller", boss.name)

    command = [*cli.program, "ssh", "job", "-L", "2222:127.0.0.1:22"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | other.env, **pipes) as shell:
        print("echo in", file=shell.stdin, flush=True)
        assert shell.stdout.readline() == "in\n"
        with socket.create_connection(("127.0.0.1", 2222)) as tunnel:
            assert tunnel.recv(4) == b"SSH-"
        shell.stdin.close()

    ours, theirs = os.openpty()
    with subprocess.Popen(command[:-2], env=os.environ | other.env, stdin=theirs) as shell:
        os.write(ours, b"test -t 0; exit $((7 + $?))\n")
    assert shell.returncode == 7
    for end in (ours, theirs):
        os.close(end)

    boss.kill()
    follower = cli.start("logs", "job", "--follow")
    boss.start()  # It has no cron, so only a client starts its supervisor again.
    away.training()
    follower.kill()

    for name in ("may-save", "cancel"):
        (drill.record.files.folder / name).touch()
    cli("status", "job")
    assert (away.folder / "cancel").exists()
    assert "A save may finish" not in other("cancel", "job").stderr
    assert other.json("status", "job")["run"]["state"] == "cancelled"


def start_on(cloud, drill, *options, env=None):
    cloud.add_controller_role()
    drill.start(*on(cloud), "--controller", "cloud", *options, script=("--every", 10), env=env)
    controller = Controller.load(drill.record.files)
    assert controller.is_in_charge, drill.said
    boss = cloud.instances[controller.machine.id]
    away = Away(boss.host)
    away.training()
    return boss, away


def workers_of(cloud, boss):
    return [each.host for each in cloud.living() if each is not boss]


@pytest.mark.long
@pytest.mark.default_cloud("aws")
def test_a_second_computer_starts_a_stopped_controller_and_releases_it(cloud, bed, drill, cli):
    other = Computer(cli, bed, "other", has_own_key=True)
    stranger = Computer(cli, bed, "stranger", has_own_key=True)
    user = write(other.folder / "user/.ssh/id_ed25519.pub", other.public_key).parents[1]
    boss, away = start_on(cloud, drill, "--secret", "TOKEN", env={"HOME": str(user)})
    connect = ("connect", "job", "--cloud", cloud.name, "--region", cloud.region)

    assert "--team-keys" in stranger(*connect, status=3).stderr
    assert "bob has no controller" in other(*connect, "--owner", "bob", status=2).stderr
    other(*connect)
    cloud.calls.clear()
    job = other.json("status", "job")
    assert (job["machines"], job["run"]["controller"], job["risks"]) == (1, "cloud", [])
    assert job["run"]["receipt"]["cost"] > 0
    assert [call.action for call in cloud.calls if not call.machine] == []
    assert other.json("extend", "job", "--idle-timeout", "2h", "--yes")["idle_timeout"] == 7200
    other("preempt", "job", "--machine", 0, "--notice", "20s", "--yes")
    away.training(1)
    for computer in (cli, other):  # The first has never logged in to the replacement.
        assert computer("exec", "job", "--", "echo", "there").stdout == "there\n"

    flag(workers_of(cloud, boss), "finish")
    eventually(lambda: boss.state.lower() == "stopped", 180)
    assert "probably ended" in other("ls").stderr and boss.state.lower() == "stopped"
    assert "[m0 r0] step 0\n" in other("logs", "job").stdout
    assert cloud.living() == [boss]
    run = other.json("attach", "job")

    check_results(other.output, 1)
    assert run["receipt"]["cost"] > job["run"]["receipt"]["cost"]
    assert cloud.living() == [] and other.json("ls") == []
    assert other.holds(CANARY, "PRIVATE KEY") == []
    cloud.calls.clear()
    assert "not known here how it ended" in cli("attach", "job", status=3).stderr
    assert cloud.LAUNCH not in [call.action for call in cloud.calls]
    assert cli.json("ls") == []


@pytest.mark.full
@pytest.mark.parametrize("fault", ["none", "unreachable", "gone"])
@pytest.mark.parametrize("who", ["owner", "teammate"])
def test_down_leaves_nothing_billing(cloud, bed, drill, cli, monkeypatch, who, fault):
    mate = Computer(cli, bed, "mate", has_own_key=True)
    boss, away = start_on(cloud, drill, "--team-keys", mate.public_key)
    mate("connect", "job", "--cloud", cloud.name, "--region", cloud.region)
    computer, output = (cli, drill.record.outputs.root) if who == "owner" else (mate, mate.output)
    away.backed_up()
    if fault == "unreachable":
        boss.host.cut()
    elif fault == "gone":
        registry.service(cloud.name).terminate(cloud.region, [boss.id])
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "3")
    monkeypatch.setenv("GPULAUNCH_STUCK_TIMEOUT", "8")
    monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", "8")
    if fault == "unreachable":
        assert "not downloaded" in computer("down", "job", status=2).stderr
        assert boss in cloud.living()

    computer("down", "job", "--yes")

    eventually(lambda: cloud.living() == [])
    assert computer.json("ls") == []
    assert computer.json("status", "job")["run"]["state"] == "cancelled"
    if who == "owner" or fault == "none":
        assert find(output / "checkpoints", "shard-0")


@pytest.mark.full
def test_a_controller_with_the_only_keys_to_kept_machines_stays(cloud, bed, drill, cli):
    mate = Computer(cli, bed, "mate", has_own_key=True)
    boss, _ = start_on(cloud, drill, "--keep", "--team-keys", mate.public_key)
    mate("connect", "job", "--cloud", cloud.name, "--region", cloud.region)
    flag(workers_of(cloud, boss), "finish")

    assert "The controller stays" in mate("attach", "job").stderr
    check_results(mate.output, 1)
    assert mate("exec", "job", "--", "echo", "there").stdout == "there\n"
    cli("attach", "job")

    check_results(drill.record.outputs.root, 1)
    eventually(lambda: boss not in cloud.living())
    assert cli("exec", "job", "--", "echo", "there").stdout == "there\n"
    assert cli.json("status", "job")["risks"] == []
