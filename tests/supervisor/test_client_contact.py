"""The client loses its network, its address or its keys while a run trains."""

import os
import signal

import pytest
from clouds.rented.test_keys import as_variables

from supervisor.drill import instance, on
from supervisor.troubles import await_steps, new_address, no_network
from support import eventually
from testbed.cloud.host import LAPTOP, PUBLIC_RANGE


@pytest.fixture(autouse=True)
def short_timeouts(home, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "4")
    monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", "1")


def shut_out(drill, cloud, monkeypatch):
    drill.start(*on(cloud), "--machines", 2, "--ssh-range", LAPTOP, "--spot").training()
    with new_address(cloud, monkeypatch):
        drill.wait(lambda: "address" in drill.record.risks)


@pytest.mark.default_cloud("aws")
def test_a_new_address_is_named_and_one_command_lets_it_in(drill, cloud, monkeypatch):
    drill.cli("up", "other", *on(cloud), "--ssh-range", LAPTOP, "--yes")
    [other] = cloud.living()
    shut_out(drill, cloud, monkeypatch)
    assert "gpulaunch allow job ADDRESS" in drill.cli("why", "job").stdout
    again = drill.cli("up", "job", "--ssh-range", PUBLIC_RANGE, "--dry-run")
    assert f"gpulaunch allow job {PUBLIC_RANGE}" in again.stderr
    asked = len(cloud.called(cloud.LIST))
    drill.wait(lambda: len(cloud.called(cloud.LIST)) > asked + 5)  # When a probe would be due.
    cloud.reclaim(instance(cloud, 1))
    drill.wait(lambda: "lost machine 1" in drill.said)
    assert len(cloud.instances) == 3
    assert "expected an IPv4 range" in drill.cli("allow", "job", "", status=2).stderr
    allowed = drill.cli.json("allow", "job", PUBLIC_RANGE)
    assert allowed["ssh_range"] == [f"{LAPTOP}/32", PUBLIC_RANGE]
    drill.training(1)
    assert "address" not in drill.record.risks
    assert PUBLIC_RANGE not in [rule.source for rule in cloud.rules(other)]
    drill.finish()
    drill.cli("down", "other")
    assert cloud.leftovers() == []


@pytest.mark.full
def test_down_does_not_wait_long_for_stopped_machines_that_keep_it_out(drill, aliyun, monkeypatch):
    shut_out(drill, aliyun, monkeypatch)
    drill.cli("cancel", "job", "--now")  # Stopping the machines has ended the workers.
    assert "now stopped" in drill.record.error
    assert "no run downloaded" in drill.cli("down", "job", status=2, timeout=200).stderr
    drill.cli("down", "job", "--yes", timeout=200)
    assert aliyun.leftovers() == []


def test_cancel_and_down_say_that_they_could_not_reach_the_workers(drill, aws, monkeypatch):
    cloud = aws
    shut_out(drill, cloud, monkeypatch)
    cancel = drill.cli("cancel", "job", "--now", status=3).stderr
    assert "workers on machines 0-1 could not be reached" in cancel
    assert "gpulaunch allow job" in cancel and "may still bill" in cancel
    down = drill.cli("down", "job", status=2).stderr
    assert "may go on" in down and "results are in" not in down and len(cloud.living()) == 2
    drill.cli("allow", "job", PUBLIC_RANGE)
    await_steps(drill)
    assert drill.cli.json("cancel", "job")["unreached"] == []
    assert cloud.leftovers() == []


@pytest.mark.full
def test_a_lost_network_is_named_and_outlasts_the_recovery_timeout(drill, aws):
    drill.start(*on(aws), "--machines", 2, "--recovery-timeout", "1s").training()
    with no_network(aws):
        drill.wait(lambda: "network" in drill.record.risks)
    drill.wait(lambda: "network" not in drill.record.risks)

    def drop(call):
        call.dropped = True

    doomed = instance(aws, 1)
    aws.before_call.append(drop)
    aws.notice(doomed, 120)
    drill.wait(lambda: drill.record.policy_state.refusals > 1)
    aws.before_call.remove(drop)
    drill.training(1)
    drill.finish()
    drill.check_no_step_was_repeated()


def test_expired_keys_outlast_the_recovery_timeout_and_handed_ones_a_restart(
    drill, aws, monkeypatch
):
    monkeypatch.setenv("GPULAUNCH_OWNER", "me")
    key = aws.add_key()
    options = ("--machines", 1, "--recovery-timeout", "1s")
    drill.start(*on(aws), *options, env=as_variables(aws, key)).training()
    aws.expire_key(key[0])
    aws.notice(instance(aws, 0), 120)
    drill.wait(lambda: "keys" in drill.record.risks)
    drill.wait(lambda: drill.record.policy_state.refusals > 2)
    terminal = drill.cli.start("attach", "job")
    drill.training(1)
    terminal.kill()
    drill.wait(lambda: "keys" not in drill.record.risks)
    os.kill(drill.supervisor(), signal.SIGKILL)
    drill.wait(lambda: "Restart 1 of 5" in drill.said)
    drill.flag("finish")
    eventually(lambda: drill.record.is_over)
    assert (drill.record.state, aws.leftovers()) == ("succeeded", [])
