"""Runs on the simulated clouds, which give notices and take machines back."""

import os
import signal
import time

import pytest

from gpulaunch.clouds.rented.ledger import Ledger
from supervisor.drill import instance, on
from support import eventually
from testbed.cloud.host import LAPTOP


@pytest.mark.default_cloud("aliyun")
@pytest.mark.long
def test_a_replacement_is_asked_for_at_the_notice_and_no_step_is_repeated(drill, cloud):
    drill.start(*on(cloud), "--machines", 2, script=("--save-seconds", 0.5)).training()
    doomed, survivor = instance(cloud, 0), instance(cloud, 1)
    eventually(lambda: doomed.metadata.requests)
    doomed.metadata.expire_tokens()
    drill.flag("stall")
    cloud.notice(doomed, 120)
    drill.wait(lambda: len(cloud.living()) == 3)
    assert doomed.living
    drill.unflag("stall")
    cloud.shutdown_delay = 3600
    drill.training(1)
    assert (doomed.state, doomed.reason) != ("running", None) and doomed.reason != "reclaimed"
    cloud.hurry()
    assert instance(cloud, 1) is survivor and instance(cloud, 0).zone == survivor.zone
    drill.finish()
    drill.check_no_step_was_repeated()
    assert cloud.leftovers() == []


@pytest.mark.full
def test_a_dry_zone_is_left_with_the_checkpoint(drill, cloud):
    drill.start(*on(cloud), "--machines", 2, "--backup-limit", 0).training()
    drill.save()
    old = instance(cloud, 0)
    cloud.no_capacity(zone=old.zone)
    cloud.reclaim(old)
    assert drill.training(1) > 0
    drill.wait(lambda: len(cloud.living()) == 2)
    [zone] = {each.zone for each in cloud.living()}
    assert zone != old.zone
    drill.finish()
    assert cloud.leftovers() == []


@pytest.mark.full
def test_a_hung_machine_is_terminated_and_one_that_restarts_is_kept(drill, aws, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "5")
    drill.start(*on(aws), "--machines", 2).training()
    drill.save()
    hung, other = instance(aws, 1), instance(aws, 0)
    hung.host.cut()
    drill.training(1)
    assert not hung.living
    aws.reboot(other)
    assert drill.training(2) > 0
    drill.finish()
    assert aws.leftovers() == []


@pytest.mark.full
def test_with_no_capacity_a_range_goes_on_smaller_and_grows_later(drill, aws):
    drill.start(*on(aws), "--machines", "1:2", script=["--elastic"]).training(size=2)
    aws.no_capacity()
    aws.notice(instance(aws, 0), 120)
    drill.training(1, size=1)
    aws.restore_capacity()
    drill.training(2, size=2)
    drill.finish(has_same_size=False)
    drill.check_no_step_was_repeated()
    assert aws.leftovers() == []


@pytest.mark.full
def test_a_lone_machine_that_hangs_is_replaced(drill, aws, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "3")
    monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", "1")
    drill.start(*on(aws), "--machines", 1).training()
    drill.save()
    drill.backed_up()
    hung = instance(aws, 0)
    hung.host.cut()
    assert drill.training(1) > 0
    drill.finish()
    assert aws.leftovers() == [] and len(aws.instances) == 2


@pytest.mark.full
def test_a_lone_machine_that_only_this_computer_cannot_reach_goes_on(drill, aws, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "3")
    monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", "1")
    drill.start(*on(aws), "--machines", 1).training()
    lone = instance(aws, 0)
    lone.host.root(f"ip rule add to {LAPTOP} blackhole")
    drill.wait(lambda: len(aws.instances) == 2 and aws.living() == [lone])
    lone.host.root(f"ip rule delete to {LAPTOP} blackhole")
    assert drill.finish()["attempts"] == 1
    assert aws.leftovers() == [] and len(aws.instances) == 2


@pytest.mark.full
def test_survivors_do_not_wait_for_capacity_for_ever(drill, aws):
    drill.start(*on(aws), "--machines", 2, "--recovery-timeout", "2s", "--backup-limit", 0)
    drill.training()
    drill.save()
    aws.no_capacity()
    aws.reclaim(instance(aws, 0))
    assert "no machine took its place" in drill.cli("attach", "job", status=3).stderr
    assert len(list(drill.record.outputs.checkpoints.glob("step-*/shard-*"))) == 2
    assert aws.leftovers() == []


@pytest.mark.full
def test_a_release_that_the_cloud_refuses_is_repeated(drill, aws):
    drill.start(*on(aws), "--machines", 1).training()
    doomed = instance(aws, 0)
    aws.fail("TerminateInstances", "UnauthorizedOperation", times=10**6)
    aws.notice(doomed, 120)
    drill.wait(lambda: "Trying again for 30 min" in drill.said)
    drill.training(1)
    aws.mend()
    drill.wait(lambda: not doomed.living)
    drill.finish()
    assert aws.leftovers() == []


@pytest.mark.full
def test_attach_repeats_a_last_release_that_failed(drill, aws):
    drill.start(*on(aws), "--machines", 1, "--recovery-timeout", "2s").training()
    aws.fail("TerminateInstances", "UnauthorizedOperation", times=10**6)
    drill.flag("finish")
    eventually(lambda: drill.record.is_over)
    assert "gpulaunch attach job" in drill.record.error and aws.living()
    aws.mend()
    drill.cli("attach", "job")
    assert drill.record.state == "succeeded" and aws.leftovers() == []


@pytest.mark.full
def test_a_computer_that_is_off_the_network_rents_nothing(drill, aws, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "4")
    monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", "1")
    drill.start(*on(aws), "--machines", 2).training()
    aws.fail("*", times=10**6)
    for each in aws.living():
        each.host.cut()
    drill.wait(lambda: drill.said.count("trying again") == 2)
    asked = len(aws.calls)
    drill.wait(lambda: len(aws.calls) > asked + 3)
    aws.mend()
    asked = len(aws.calls)
    drill.wait(lambda: len(aws.calls) > asked + 1)
    assert drill.record.files.is_supervised
    for each in aws.living():
        each.host.heal()
    assert drill.finish()["attempts"] == 1
    assert len(aws.instances) == 2


def test_down_during_a_replacements_boot_leaves_nothing(drill, aws):
    drill.start(*on(aws), "--machines", 2).training()
    aws.boot_delay = 3600
    aws.reclaim(instance(aws, 1))
    drill.wait(lambda: len(aws.instances) == 3)
    drill.kill_supervisor()
    drill.cli("down", "job", "--yes")
    assert aws.leftovers() == [] and len(aws.instances) == 3


@pytest.mark.full
def test_a_supervisor_killed_while_it_rents_is_followed_by_one_that_rents_no_more(drill, aws):
    drill.start(*on(aws), "--machines", 2).training()
    aws.boot_delay = 3600
    aws.reclaim(instance(aws, 1))
    drill.wait(lambda: len(aws.instances) == 3)
    drill.kill_supervisor()
    aws.hurry()
    drill.finish()
    assert aws.leftovers() == [] and len(aws.instances) == 3


@pytest.mark.full
def test_a_notice_while_the_supervisor_is_frozen_past_the_idle_limit(drill, aws):
    drill.start(*on(aws), "--machines", 4, "--idle-timeout", "8s").training()
    supervisor = drill.supervisor()
    os.kill(supervisor, signal.SIGSTOP)
    try:
        doomed = instance(aws, 0)
        aws.notice(doomed, 15)
        eventually(lambda: not doomed.living)
        eventually(lambda: len(aws.living()) == 1)  # It has taken all of the only checkpoint.
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert drill.training(1) > 0
    drill.finish()
    assert aws.leftovers() == []


@pytest.mark.parametrize("market", ["--spot", pytest.param("--no-spot", marks=pytest.mark.full)])
@pytest.mark.full
def test_a_run_that_ended_while_nobody_watched_is_collected_and_not_repeated(drill, aws, market):
    drill.start(*on(aws), market, "--machines", 2, "--idle-timeout", "8s", script=["--unsaved-end"])
    drill.training()
    drill.kill_supervisor()
    drill.flag("finish")
    first, second = instance(aws, 0), instance(aws, 1)
    eventually(lambda: second.state != "running")
    eventually(lambda: first.state == ("running" if market == "--spot" else "stopped"))
    assert drill.finish()["attempts"] == 1
    assert aws.leftovers() == [] and len(aws.instances) == 2


@pytest.mark.full
def test_a_hung_machine_that_the_run_did_not_rent_keeps_its_disk(drill, aws, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "5")
    drill.cli("up", "job", *on(aws), "--machines", 2, "--yes")
    drill.start().training()
    hung = instance(aws, 1)
    hung.host.cut()
    drill.training(1)
    drill.finish()
    assert hung.state == "stopped" and "stays in the job" in drill.said
    assert instance(aws, 2) is hung


@pytest.mark.full
def test_machines_that_stopped_at_the_deadline_keep_their_results_until_it_is_moved(drill, aws):
    drill.start(*on(aws), "--no-spot", "--machines", 2, "--max-time", "1h").training()
    drill.save()
    drill.kill_supervisor()
    ledger = Ledger.load("aws", "job")
    with ledger.edit():
        ledger.ends = ledger.deadline = time.time()
    for each in aws.living():
        aws.stop(each, "shutdown")
    assert "gpulaunch extend job" in drill.cli("attach", "job", status=4).stderr
    assert [each.state for each in aws.instances.values()] == ["stopped"] * 2
    drill.cli("extend", "job", "--time", "2h", "--yes")
    drill.cli("attach", "job", status=4)
    assert len(list(drill.record.outputs.checkpoints.glob("step-*/shard-*"))) == 2
    assert aws.leftovers() == []
