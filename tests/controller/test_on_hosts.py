"""Runs on the user's hosts that another of their hosts supervises."""

import json
import re
import shutil

import pytest
from controller.away import Away, boot_with_cron, flag, give_cron, hand_over

from gpulaunch.runs.controller import login_key, replicas, results
from gpulaunch.runs.controller.location import Controller
from gpulaunch.runs.controller.mirror import Mirror
from supervisor import lockstep
from supervisor.drill import Drill
from support import eventually, write
from testbed.bed import LAPTOP
from testbed.webhook import Webhook

CANARY = "canary-7fQx92LmWp"


@pytest.fixture
def drill(cli, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "6")
    return Drill(cli)


def keys_of(host):
    return (host.home / ".ssh/authorized_keys").read_text()


@pytest.mark.long
def test_a_run_recovers_finishes_and_reports_with_the_laptop_gone(bed, drill, cli, tmp_path):
    first, second, spare, boss = bed.boot(4)
    workers = [first, second, spare]
    give_cron(boss)
    before = [(host.files(), keys_of(host)) for host in workers]
    write("../data/words", "from the laptop")
    setup = 'test "$TOKEN" && test "$(cat "$GPULAUNCH_DATA_DIR/words")" = "from the laptop"'
    away = Away(boss)
    with Webhook(LAPTOP) as hook:
        started = cli(
            *("run", "--name", "job", "--launcher", "none", "--detach", "--machines", 2),
            *("--hosts", bed.hosts_file(workers), "--controller", boss.name, "--notify", hook.url),
            *("--secret", "TOKEN", "--data", "../data", "--setup", setup),
            *("--", "lockstep.py", "--every", 10),
            env={"TOKEN": CANARY},
        )
        assert "h4 has taken over. It is safe to shut the laptop." in started.stderr, drill.said
        eventually(lambda: not drill.supervisors())
        with bed.laptop_cut_off(hook.server_port):
            away.training()
            away.backed_up()
            first.kill()
            away.training(1)
            assert any("lockstep" in line for line in spare.processes())

            away.backed_up()
            second.kill()
            spare.kill()
            away.wait(lambda: "trying again" in away.said.rpartition("Restored")[2])
            for host in workers:
                host.start()
            away.training(2)
            flag(workers, "finish")
            eventually(lambda: hook.first("succeeded"), 180)
            eventually(lambda: [(host.files(), keys_of(host)) for host in workers] == before)

    assert hook.events.count("started") == 1 and hook.events.count("recovered") >= 2
    assert CANARY not in json.dumps(hook.taken)
    stored = [path for path in away.root.rglob("*") if path.is_file()]
    assert [path for path in stored if CANARY.encode() in path.read_bytes()] == []
    assert "Traceback" not in (away.folder / "supervisor.log").read_text()

    elsewhere = {"GPULAUNCH_HOME": str(tmp_path / "other-home")}
    cli("connect", "job", "--controller", boss.name, env=elsewhere, cwd=tmp_path)
    assert "step 0" in cli("logs", "job", "--attempt", 0, env=elsewhere).stdout
    cli("attach", "job", env=elsewhere)
    result = cli.json("status", "job", env=elsewhere)["run"]["result"]
    assert result["weights"] == lockstep.undisturbed(result["steps"], 2)
    assert cli.json("ls", env=elsewhere) == []
    eventually(lambda: boss.files() == before[0][0] and not boss.processes())


@pytest.mark.long
def test_the_controller_carries_on_after_its_own_faults(bed, drill, cli):
    first, second, spare, boss = bed.boot(4)
    give_cron(boss)
    boss.write("table", "0 3 * * * backup\n")
    away = hand_over(drill, [first, second, spare], boss, "--machines", 2)
    away.training()
    boss.kill()
    boot_with_cron(boss)
    away.training()
    [supervisor] = eventually(away.supervisors)
    parent = boss.root(f"ps -o ppid= -p {supervisor}")
    boss.root(f"kill -9 {parent.strip()} {supervisor}")
    away.wait(lambda: away.supervisors() not in ([], [supervisor]))
    away.training()
    assert away.record.attempts == 1

    away.backed_up()
    first.kill()
    away.training(1)
    away.backed_up()
    reached, lost = away.last_step(), Controller.load(drill.record.files)
    boss.kill()
    shutil.rmtree(away.root)
    boss.start()
    give_cron(boss)
    first.start()
    assert drill.record.attempts == 1
    terminal = cli.start("attach", "job")
    drill.wait(lambda: (new := Controller.load(drill.record.files)).is_in_charge and new != lost)
    terminal.kill()
    away.training(1)
    assert away.last_step() > reached and away.record.attempts == 2
    assert all(lost.id not in keys_of(host) for host in (first, second, spare))
    assert drill.finish()["attempts"] == 2
    assert (boss.home / "table").read_text() == "0 3 * * * backup\n"


@pytest.mark.full
def test_a_controller_that_is_cut_off_is_shut_out_before_the_laptop_takes_over(
    bed, drill, cli, monkeypatch
):
    monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", "15")
    worker, boss = bed.boot(2)
    away = hand_over(drill, [worker], boss)
    boss.root(f"ip route add blackhole {LAPTOP}")
    assert "may well be going on" in cli("attach", "job", status=3).stderr
    away.training()

    boss.cut()
    eventually(lambda: replicas.age(drill.record) > 15)
    terminal = cli.start("attach", "job")
    drill.wait(lambda: "controller" in drill.record.risks)
    assert "gpulaunch-" not in keys_of(worker)
    seen = away.last_step()
    boss.heal()
    drill.wait(lambda: max(drill.steps()) > seen + 200)
    eventually(lambda: "refused the login" in (away.record.out_of_touch or away.said))
    assert away.last_step() == seen
    assert drill.finish()["attempts"] == 1
    assert "takes the run back" in terminal.communicate()[1]


@pytest.mark.full
def test_revoking_the_key_ends_the_logins_that_are_open(bed, drill):
    worker, boss = bed.boot(2)
    away = hand_over(drill, [worker], boss)
    away.training()
    controller = Controller.load(drill.record.files)
    assert login_key.revoke(controller, controller.authorized, pytest.fail) == []
    away.wait(lambda: "trying again" in away.said)
    assert any("lockstep" in line for line in worker.processes())


@pytest.mark.full
def test_a_replacement_starts_from_the_checkpoint_of_resume(bed, drill, cli):
    worker, boss = bed.boot(2)
    drill.start("--hosts", bed.hosts_file([worker])).training()
    cli("cancel", "job")
    earlier = drill.record.outputs.root
    drill.start("--hosts", bed.hosts_file([worker]), "--controller", boss.name, "--resume")
    away = Away(boss, 2)
    away.training()
    began = re.search(r"starts at (\d+)", away.log(0))[1]
    shutil.rmtree(earlier)
    worker.kill()
    worker.start()
    away.training(1)
    assert int(began) > 0 and f"starts at {began}\n" in away.log(1)
    drill.finish()


@pytest.mark.full
def test_a_controller_that_cannot_log_in_leaves_the_run_with_the_laptop(bed, drill, cli):
    worker, boss = bed.boot(2)
    before = boss.files(), keys_of(worker)
    boss.root(f"ip route add blackhole {worker.address}")
    where = ("--hosts", bed.hosts_file([worker]), "--controller", boss.name)
    said = cli(
        "run", "--name", "job", "--launcher", "none", "--detach", *where, "--", "lockstep.py"
    ).stderr
    assert "the controller cannot reach h1" in said and "has taken over" not in said
    assert (boss.files(), keys_of(worker)) == before
    assert "controller" in cli.json("status", "job")["risks"][0]["text"]
    drill.finish()


@pytest.mark.full
def test_a_host_that_has_a_run_of_that_name_is_refused(bed, drill, cli, tmp_path):
    worker, boss = bed.boot(2)
    away = hand_over(drill, [worker], boss)
    where = ("--hosts", bed.hosts_file([worker]), "--controller", boss.name, "--output", "other")
    elsewhere = {"GPULAUNCH_HOME": str(tmp_path / "other-home")}
    refused = cli("run", "--name", "job", *where, "--", "lockstep.py", env=elsewhere, status=2)
    assert "h2 has another run of job" in refused.stderr
    away.training()


@pytest.mark.full
def test_a_run_that_ends_first_leaves_nothing_on_its_controller(bed, cli):
    worker, boss = bed.boot(2)
    before = boss.files(), keys_of(worker)
    where = ("--hosts", bed.hosts_file([worker]), "--controller", boss.name)
    cli("run", "--name", "job", "--launcher", "none", *where, "--", "true")
    assert (boss.files(), keys_of(worker)) == before


@pytest.mark.full
def test_a_host_of_a_job_from_up_can_be_its_controller_too(bed, drill, cli):
    head, other = bed.boot(2)
    before = [(host.files(), keys_of(host)) for host in (head, other)]
    cli("up", "job", "--hosts", bed.hosts_file())
    drill.start("--controller", head.name, script=("--every", 10))
    assert Controller.load(drill.record.files).is_in_charge, drill.said
    away = Away(head)
    away.training()
    away.backed_up()
    drill.preempt(0, "--no-notice")
    away.training(1)
    assert drill.finish()["attempts"] == 2
    assert len(cli.json("exec", "job", "--", "true")) == 2
    cli("down", "job")
    assert [(host.files(), keys_of(host)) for host in (head, other)] == before


@pytest.mark.full
def test_a_failure_is_told_with_this_computers_paths(bed, drill, cli):
    worker, boss = bed.boot(2)
    where = ("--hosts", bed.hosts_file([worker]), "--controller", boss.name)
    run = ("run", "--name", "job", "--launcher", "none", "--detach", *where)
    assert "has failed already" in cli(*run, "--setup", "false", "--", "true").stderr
    eventually(lambda: drill.record.is_over)
    script = "until test -e ~/fail; do sleep 0.1; done; echo no good; false"
    with Webhook(LAPTOP) as hook:
        started = cli(*run, "--fresh", "--notify", hook.url, "--", "bash", "-c", script)
        assert "cannot start anything at boot" in started.stderr
        worker.write("fail", "")
        told = eventually(lambda: hook.first("failed"))["message"]

    log = "logs/attempt-0/machine-0-rank-0.log"
    assert f"log: {log}\n" in told and told.endswith("gpulaunch attach job")
    assert "The results of job are on h2" in cli("ls").stderr
    assert f"log: {drill.record.output}/{log}" in cli("why", "job").stdout
    assert f"log: {drill.record.output}/{log}" in cli("attach", "job", status=1).stderr
    assert "results" not in cli("ls").stderr


@pytest.mark.full
def test_a_client_that_is_interrupted_once_it_has_cleared_the_controller(
    bed, drill, cli, monkeypatch
):
    worker, boss = bed.boot(2)
    give_cron(boss)
    before = boss.files()
    away = hand_over(drill, [worker], boss)
    away.training()
    flag([worker], "finish")
    away.wait(lambda: away.record.is_over)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(login_key, "revoke", interrupt)
    with pytest.raises(KeyboardInterrupt):
        results.collect(Mirror.of(drill.record.files))
    assert not away.folder.exists()

    done = cli("attach", "job", "--json")
    result = json.loads(done.stdout)["result"]
    assert result["weights"] == lockstep.undisturbed(result["steps"], 1)
    assert "warning" not in done.stderr and cli.json("ls") == []
    eventually(lambda: boss.files() == before)
