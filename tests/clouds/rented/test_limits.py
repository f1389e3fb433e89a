"""Deadlines and idle limits of rented machines, which hold with no launcher at work."""

import json
import os
import re
import signal
import subprocess
import time

import pytest

import gpulaunch
from gpulaunch.agent import watchdog
from gpulaunch.clouds import registry
from gpulaunch.clouds.base import Observer, Request
from gpulaunch.clouds.billing import OVERLAP_SECONDS, Bill, Limits, Span, runs_out
from support import eventually, write

IDLE = 8


def up(cli, cloud, *options, **keywords):
    where = ("--cloud", cloud.name, "--instance-type", cloud.small, "--yes")
    return cli("up", "job", *where, *options, **keywords)


def states(cloud):
    return sorted(instance.state for instance in cloud.living())


def ledger(cloud):
    return registry.rented(cloud.name).ledger("job")


def has_watchdog(instance):
    return "guard.py" in instance.host.root("ps -eo args")


def test_the_deadline_holds_when_the_launcher_dies_before_any_login(cli, aws):
    aws.after_call.append(
        lambda call: call.action == "RunInstances" and os.kill(launcher.pid, signal.SIGKILL)
    )
    launcher = cli.start("up", "job", "--cloud=aws", "--spot", "--yes", "--max-time", "10s")
    launcher.wait()
    assert aws.living()
    eventually(lambda: not aws.living())
    assert time.time() > ledger(aws).deadline and not aws.called("TerminateInstances")


def test_the_idle_limit_holds_when_the_launcher_dies_before_any_login(cli, aws):
    aws.after_call.append(
        lambda call: call.action == "RunInstances" and os.kill(launcher.pid, signal.SIGKILL)
    )
    launcher = cli.start("up", "job", "--cloud=aws", "--spot", "--yes", "--idle-timeout", "5s")
    launcher.wait()
    assert aws.living()
    aws.expire_credentials()
    eventually(lambda: not aws.living())
    aws.mend()


@pytest.mark.full
def test_an_on_demand_machine_stops_at_its_deadline_even_after_a_reboot(cli, aws):
    up(cli, aws, "--max-time", "1h")
    [instance] = aws.living()
    cli("exec", "job", "--", "echo kept >file")
    eventually(lambda: has_watchdog(instance))
    cloud = registry.rented("aws")
    with (mine := ledger(aws)).edit():
        mine.ends = time.time()
    cli("extend", "job", "--time", "20s", "--yes")
    aws.reboot(instance)
    eventually(lambda: states(aws) == ["stopped"])
    assert instance.host.boots == 2 and time.time() > cloud.ledger("job").deadline
    assert "1 disk of stopped machines" in cli("ls").stdout

    assert "gpulaunch extend job" in cli("start", "job", "--yes", status=4).stderr
    cli("extend", "job", "--time", "1h", "--yes")
    cli("start", "job", "--yes")
    eventually(lambda: has_watchdog(instance))
    assert cli("exec", "job", "--", "sleep 2; cat file").stdout.endswith("kept\n")


@pytest.mark.full
def test_work_on_one_machine_keeps_all_and_then_all_go(cli, cloud):
    options = {"cloud": cloud.name, "instance_type": cloud.small, "spot": True}
    job = gpulaunch.make_job("job", num_tasks=2, idle_timeout="1h", **options)
    job.tasks[1].run("while [ ! -e done ]; do sleep 1; done", non_blocking=True)
    assert "after 8.0 s" in cli("extend", "job", "--idle-timeout", f"{IDLE}s", "--yes").stdout
    time.sleep(2.5 * IDLE)
    assert states(cloud) == ["running"] * 2
    if cloud.name == "aws":
        cloud.expire_credentials()
    job.tasks[1].write("done", "")
    eventually(lambda: not cloud.living())  # Though this process is still connected.
    cloud.mend()


@pytest.mark.parametrize("use", ["login", "gpu"])
@pytest.mark.full
def test_a_login_or_a_gpu_process_is_not_idleness(cli, aws, use):
    aws.programs["nvidia-smi"] = "#!/bin/sh\n[ ! -e /tmp/on-gpu ] || echo 4242\n"
    up(cli, aws, "--spot")
    [instance] = aws.living()
    if use == "login":
        login = cli.start("ssh", "job", stdin=subprocess.PIPE)
        eventually(lambda: "--rcfile" in instance.host.root("ps -eo args"))
    else:
        instance.host.root("touch /tmp/on-gpu")
    cli("extend", "job", "--idle-timeout", "4s", "--yes")
    time.sleep(15)
    assert states(aws) == ["running"]
    login.communicate("exit\n") if use == "login" else instance.host.root("rm /tmp/on-gpu")
    eventually(lambda: not aws.living())


def test_the_only_copy_of_results_waits_while_the_other_machines_go(cli, aws, project):
    script = '[ "$RANK" = 0 ] || head -c 5000 /dev/zero >model.pt'
    where = ("--name", "job", "--cloud", "aws", "--machines", 2, "--yes", "--launcher", "none")
    cli("run", *where, "--collect-limit", "1kB", "--", "bash", "-c", script)
    cli("extend", "job", "--idle-timeout", "4s", "--yes")
    eventually(lambda: len(aws.living()) == 1)
    time.sleep(8)
    cli("cp", "job/1:model.pt", "model.pt")
    assert (project / "model.pt").stat().st_size == 5000


@pytest.mark.default_cloud("aliyun")
def test_the_deadline_is_shortened_before_the_spending_rate_rises(cli, cloud):
    cloud.set_price(5)
    began = time.time()
    up(cli, cloud, "--machines", 2, "--max-cost", 10)
    assert began + 3600 < ledger(cloud).deadline < time.time() + 3600
    told = []

    def note(call):
        if call.action == cloud.LAUNCH:
            home = cloud.living()[0].host.home
            told.append((home / ".gpulaunch-limits.json").read_text())

    cloud.before_call.append(note)
    up(cli, cloud, "--machines", 4)
    deadline = ledger(cloud).deadline
    assert began + 1750 < deadline < time.time() + 1800
    assert str(deadline) in told[0] and str(deadline) in cloud.living()[-1].user_data

    provider = registry.get(cloud.name)
    old = provider.machines("job")[0]
    provider.add(old, [4], Request(), Observer(), leaving=[old])
    provider.release([old])
    assert deadline - OVERLAP_SECONDS / 3 < ledger(cloud).deadline < deadline

    cli("extend", "job", "--cost", 20, "--yes")
    assert ledger(cloud).deadline == pytest.approx(deadline + 3600, abs=60)


def test_a_budget_is_one_total():
    bill = Bill("job", "id", "aws", "USD", [Span("lost", 5, 0, 720), Span("kept", 5, 0)])
    assert runs_out(bill, 10, 0, 720, unknown=None) == pytest.approx(720 + 8 / 5 * 3600)
    assert runs_out(bill, 10, 0, 720, unknown=None, adding=15) == pytest.approx(720 + 1440)
    assert runs_out(bill, 1, 0, 720, unknown=None) == 720
    assert runs_out(bill, 1, 720, 720, unknown=None) == pytest.approx(1440)
    bill.spans.append(Span("unpriced", None, 720))
    assert runs_out(bill, 10, 0, 720, unknown=3) == pytest.approx(720 + 3600)
    with pytest.raises(gpulaunch.UsageError, match="--max-price"):
        runs_out(bill, 10, 0, 720, unknown=None)


def test_only_extending_the_limits_makes_the_deadline_later():
    now = time.time()
    bill = Bill("job", "id", "aws", "USD", [Span("kept", 5, now)])
    limits = Limits(ends=now + 3 * 3600, max_cost=10).tightened(bill)
    assert limits.deadline == pytest.approx(now + 7200, abs=5)
    tighter = limits.tightened(bill, adding=5)
    assert tighter.deadline == pytest.approx(now + 3600, abs=30)
    assert tighter.tightened(bill) == tighter
    ends = limits.ends + 60
    assert tighter.extended(60, 100).tightened(bill) == Limits(ends, ends, 110)
    assert Limits().extended(60, 100).tightened(bill) == Limits()


@pytest.mark.full
def test_growth_that_fails_or_would_use_up_the_budget_leaves_the_deadline(cli, cloud):
    cloud.set_price(5)
    up(cli, cloud, "--spot", "--max-cost", 20)
    deadline = ledger(cloud).deadline
    assert "gpulaunch extend job --cost" in up(cli, cloud, "--machines", 30, status=3).stderr
    assert len(cloud.called(cloud.LAUNCH)) == 1
    cloud.fail(cloud.LAUNCH, "denied")
    asked = up(cli, cloud, "--machines", 8, status=3).stderr
    assert re.search("deadline is in (29|30) min", asked)
    [instance] = cloud.living()
    assert ledger(cloud).deadline == deadline
    assert str(deadline) in (instance.host.home / ".gpulaunch-limits.json").read_text()


@pytest.mark.full
def test_time_spent_stopped_uses_up_no_money(cli, aws):
    aws.set_price(5)
    up(cli, aws, "--max-cost", 5)
    cli("stop", "job")
    with (mine := ledger(aws)).edit():
        mine.deadline = time.time()  # As an hour later.
    cli("start", "job", "--yes")
    assert 3000 < ledger(aws).deadline - time.time() < 3600


def test_a_stopped_alibaba_machine_never_keeps_a_release_time(cli, aliyun):
    up(cli, aliyun)
    cli("stop", "job")
    aliyun.fail("StartInstances", "InvalidAccountStatus.NotEnoughBalance")
    cli("start", "job", "--yes", status=3)
    aliyun.release_due(time.time() + 10**6)
    aliyun.settle()
    assert states(aliyun) == ["stopped"]


def test_an_alibaba_machine_that_was_shut_down_from_inside_is_stopped_for_good(cli, aliyun):
    up(cli, aliyun, "--idle-timeout", "1h")
    aliyun.living()[0].host.power_off()
    eventually(lambda: states(aliyun) == ["stopped"])
    assert aliyun.billing() and cli.json("cost")["jobs"][0]["rate"] > 0
    with (mine := ledger(aliyun)).edit():
        mine.idle_timeout = 20  # So that the enforcer looks sooner.
    eventually(lambda: not aliyun.billing() and ledger(aliyun).bill.rate() == 0)


def test_an_image_of_a_guarded_machine_does_not_inherit_its_limits(tmp_path, monkeypatch):
    limits = {"job_id": "old", "deadline": 1, "idle": 1, "peers": []}
    stale = write(tmp_path / "limits", json.dumps(limits))
    assert watchdog._limits(stale, "old")["deadline"] == 1 and watchdog._limits(stale, "new") == {}
    given = {**limits, "order": "a", "user": "root", "key": "k", "spot": True, "power_off": False}
    monkeypatch.setattr(watchdog, "_BOOTED", write(tmp_path / "booted", "a i-first"))
    monkeypatch.setattr(watchdog, "_INSTANCE_ID", write(tmp_path / "id", "i-second"))
    monkeypatch.setattr(watchdog, "_PORT", 0)
    monkeypatch.setattr(watchdog, "_judge", lambda *_: pytest.fail("it keeps watch"))
    monkeypatch.setattr(watchdog.time, "sleep", lambda seconds: None)
    watchdog.main(write(tmp_path / "settings", json.dumps(given)))
    write(tmp_path / "id", "i-first")
    with pytest.raises(pytest.fail.Exception):
        watchdog.main(tmp_path / "settings")
