"""Runs that a rented controller supervises: the whole story, and the money."""

import json
import re
import time

import pytest
from controller.rented import RUN, SCRIPT, check_weights, finish, hand_over, workers
from controller.test_from_anywhere import Computer

from gpulaunch.clouds.rented import lapses
from gpulaunch.common.state_files import is_held
from supervisor.drill import Drill, on
from support import eventually, find, write
from testbed.cloud.host import LAPTOP
from testbed.webhook import TOKEN, Webhook

CANARY = "canary-Vb52sDk9Rx"


@pytest.fixture(autouse=True)
def drill(cli, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "6")
    return Drill(cli)


def holding(secret, *folders):
    files = (path for folder in folders for path in find(folder) if path.is_file())
    return sorted(path.name for path in files if secret.encode() in path.read_bytes())


def billed(cloud, instances):
    """What the simulation would charge for these, each of which has run once."""
    hours = {each: (each.ended_at - each.launched_at) / 3600 for each in instances}
    return sum(cloud.price(i.type, i.zone, i.market) * hours[i] for i in instances)


@pytest.mark.long
@pytest.mark.default_cloud("aliyun")
def test_a_run_recovers_ends_and_reports_with_the_client_gone(cloud, bed, cli, home, drill):
    other = Computer(cli, bed, "other", has_own_key=True)
    with Webhook(LAPTOP) as hook:
        options = ("--machines", 2, "--spot", "--team-keys", other.public_key, "--notify", hook.url)
        secret = ("--secret", "TOKEN", "--setup", 'test "${#TOKEN}" = 17')
        boss, away = hand_over(cli, cloud, *options, *secret, env={"TOKEN": CANARY})
        eventually(lambda: not drill.supervisors())
        with cloud.client_cut_off(hook.server_port):
            away.backed_up()
            cloud.reclaim(workers(cloud)[0])
            away.training(1)

            away.backed_up()
            cloud.no_capacity(type=cloud.small)
            for instance in workers(cloud):
                cloud.reclaim(instance)
            away.wait(lambda: away.said.count("no capacity") > 1 + 2 * len(cloud.zones))
            assert re.search(r'no replacement yet: could not get [^"]*: no capacity"', away.said)
            assert workers(cloud) == [] and holding(CANARY, away.root) == ["secrets.json"]
            cloud.restore_capacity(type=cloud.small)
            away.training(2)
            assert "starts at 0\n" not in away.log(away.record.attempts - 1)

            finish(cloud)
            eventually(lambda: boss.state == "stopped", 180)
    assert cloud.living() == [boss] and len(cloud.instances) == 1 + 2 + 1 + 2
    assert hook.events[0] == "started" and hook.events[-1] == "succeeded"
    assert hook.events.count("recovered") == 2
    rented = [each for each in cloud.instances.values() if each is not boss]
    until_stopped = billed(cloud, [boss])
    hours = (boss.ended_at - min(each.launched_at for each in [boss, *rented])) / 3600

    told = repr([(c.params, c.request) for c in cloud.calls])
    told += repr([(each.user_data, each.tags) for each in cloud.instances.values()])
    for word in (CANARY, TOKEN):
        assert word not in told + json.dumps(hook.taken)
        assert holding(word, away.root, drill.record.outputs.root) == []
    assert holding(CANARY, home) == []

    [row] = other.json("ls", "--cloud", cloud.name)
    assert (row["state"], row["billing"]) == ("stopped", "the disk of its stopped controller")
    other("connect", "job", "--cloud", cloud.name)
    assert "[m0 r0] step 0\n" in other("logs", "job", "--attempt", 0).stdout
    run = other.json("attach", "job")
    assert (run["state"], run["attempts"], run["released"]) == ("succeeded", 3, True)
    check_weights(other.output)
    assert cloud.leftovers() == [] and other.json("ls") == []
    assert other.holds(CANARY, TOKEN, "PRIVATE KEY") == []
    cost, own = run["receipt"]["cost"], run["receipt"]["extras"]["controller"]
    assert 0 < own < until_stopped
    dearest = max(cloud.price(each.type, each.zone, each.market) for each in rented)
    assert billed(cloud, rented[:3]) < cost - own < 2 * dearest * hours


@pytest.mark.default_cloud("aliyun")
def test_the_question_and_the_dry_run_have_its_price_and_its_end(cloud, cli):
    run = [word for word in RUN if word != "--yes"]
    options = (*on(cloud), "--wait-for-capacity", "2h", "--recovery-timeout", "30m")
    assert "A controller," not in cli(*run, *options, *SCRIPT, status=2).stderr
    cloud.add_controller_role()
    cloud.calls.clear()

    question = cli(*run, *options, *SCRIPT, status=2).stderr

    [line] = [line for line in question.splitlines() if "A controller, on-demand" in line]
    price = cloud.price(line.split()[3], cloud.zones[0], "on-demand")
    assert f"{price:.2f}" in line and "it stops 3 h 30 min after the last machine" in question
    assert "this computer awake" not in question and "this computer is out of" not in question
    assert not any(call.changes for call in cloud.calls)
    plan = cli.json(*run, *options, "--controller", "cloud", "--dry-run", *SCRIPT)
    launches = [each for each in plan["requests"] if each["action"] == cloud.LAUNCH]
    assert ["gpulaunch-controller" in json.dumps(each) for each in launches] == [False, True]


@pytest.mark.full
def test_one_that_is_stuck_outlasts_its_first_deadline_but_not_the_machines(
    cloud, cli, monkeypatch
):
    monkeypatch.setenv("GPULAUNCH_CONTROLLER_GRACE", "40")
    boss, away = hand_over(cli, cloud, "--recovery-timeout", "20s")
    with cloud.client_cut_off():
        boss.host.root(f"kill -STOP {' '.join(map(str, away.supervisors()))}")
        eventually(lambda: time.time() > boss.launched_at + 75, 180)
        assert boss.state == "running"

        cloud.reclaim(*workers(cloud))

        eventually(lambda: boss.state == "stopped", 180)
    [row] = cli.json("ls")
    assert row["billing"] == "the disk of its stopped controller"
    cli("down", "job", "--yes")
    assert cloud.leftovers() == []


@pytest.mark.full
def test_it_keeps_alibabas_lease_and_idle_limit_in_the_clients_place(aliyun, cli, home):
    write(home / "config.yaml", "lease: 8s\n")
    boss, _ = hand_over(cli, aliyun, "--no-spot", "--keep", "--idle-timeout", "20s")
    [worker] = workers(aliyun)
    eventually(lambda: not is_held(str(home / "aliyun/job" / lapses.LOCK)))
    assert cli.json("status", "job")["risks"] == []
    cli("exec", "job", "--", "true")
    assert not is_held(str(home / "aliyun/job" / lapses.LOCK))

    with aliyun.client_cut_off():
        worker.details["release_at"] = None
        eventually(lambda: worker.details["release_at"])
        finish(aliyun)
        eventually(lambda: boss.state == "stopped", 180)
    assert worker.state == "stopped" and worker.ended_at < boss.ended_at
    aliyun.release_due(time.time() + 10**7)
    assert set(aliyun.living()) == {boss, worker}

    cli("attach", "job")
    cli("start", "job", "--yes")
    assert aliyun.living() == [worker] and is_held(str(home / "aliyun/job" / lapses.LOCK))
