"""Runs whose machines are behind a NAT gateway, with their controller as the jump host."""

import pytest
from controller.away import Away
from controller.rented import RUN, SCRIPT, check_weights, controllers, finish, workers

from gpulaunch.runs.controller.location import Controller
from supervisor.drill import Drill
from support import eventually, find, write

NAT = ("--cloud", "aws", "--nat-gateway")


@pytest.fixture(autouse=True)
def drill(cli, aws, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "8")
    aws.add_controller_role()
    return Drill(cli)


def hand_over(cli, aws, *options):
    said = cli(*RUN, *options, *SCRIPT).stderr
    assert "It is safe to shut the laptop." in said, said
    [boss] = controllers(aws)
    return boss, Away(boss.host)


def small(aws):
    return (*NAT, "--instance-type", aws.small, "--spot")


def by_the_controller(aws):
    return {call.action for call in aws.calls if call.machine and not call.error}


@pytest.mark.long
@pytest.mark.parametrize(
    ("count", "taken"),
    [(3, 3), pytest.param(16, 0, marks=[pytest.mark.full, pytest.mark.alone])],
    ids=["3", "16"],
)
def test_more_machines_than_addresses_run_recover_and_leave_nothing(
    cli, aws, drill, monkeypatch, count, taken
):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "20" if count > 3 else "8")
    assert aws.address_quota == 5
    others = {aws.client().allocate_address()["AllocationId"] for _ in range(taken)}
    options = ("--cloud", "aws", "--instance-type", aws.large, "--machines", count, "--spot")
    asking = [word for word in RUN if word != "--yes"]
    question = cli(*asking, *options, *SCRIPT, status=2).stderr
    assert f"has {5 - taken} free" in question and "The NAT gateway: $0.25 an hour" in question

    boss, away = hand_over(cli, aws, *options)

    away.training()
    assert len(workers(aws)) == count and len(aws.addresses) == taken + 1
    assert [each for each in aws.living() if each.public_ip] == [boss]
    assert "maxstartups 300" in boss.host.root("/usr/sbin/sshd -T")
    assert "a NAT gateway, at $0.25 an hour" in cli.json("ls")[0]["billing"]
    with aws.client_cut_off():
        away.backed_up()
        aws.reclaim(workers(aws)[0])
        away.training(1)
    echoed = cli("exec", "job", "--fold", "--", "echo", "inside").stdout
    assert echoed == f"[m0-{count - 1}] inside\n"
    assert "inside" in cli("ssh", "job", input="echo ins''ide\n").stdout
    with aws.client_cut_off():
        finish(aws)
        eventually(lambda: boss.state == "stopped", 180)
    assert aws.living() == [boss] and set(aws.addresses) == others
    assert {"DeleteNatGateway", "DeleteVpcEndpoints", "ReleaseAddress"} <= by_the_controller(aws)

    run = cli.json("attach", "job")
    check_weights(drill.record.outputs.root)
    assert run["state"] == "succeeded" and run["receipt"]["extras"]["NAT gateway"] > 0
    assert set(aws.leftovers()) == others and cli.json("ls") == []


@pytest.mark.full
def test_one_gateway_serves_a_wait_for_capacity_and_a_move_to_another_zone(cli, aws):
    aws.no_capacity(type=aws.small)
    _, away = hand_over(cli, aws, *small(aws), "--wait-for-capacity", "20m")
    with aws.client_cut_off():
        aws.restore_capacity(type=aws.small)
        away.training()
        away.backed_up()
        [old] = workers(aws)
        aws.no_capacity(zone=old.zone)
        aws.reclaim(old)
        away.training(1)
    assert len(aws.nat_gateways) == len(aws.addresses) == 1
    assert cli("exec", "job", "--", "echo", "inside").stdout == "inside\n"
    cli("down", "job", "--yes")
    assert aws.leftovers() == []


@pytest.mark.full
@pytest.mark.parametrize("remedy", ["attach", "down", "down with no other to be had"])
def test_a_lost_controller_is_replaced_before_the_machines_are_needed(cli, aws, drill, remedy):
    boss, away = hand_over(cli, aws, *small(aws))
    away.backed_up()
    before = workers(aws)
    aws.terminate(boss)
    aws.settle()
    assert "a NAT gateway" in cli.json("ls")[0]["billing"]
    assert "gpulaunch attach job" in cli("exec", "job", "--", "true", status=3).stderr

    if remedy == "attach":
        terminal = cli.start("attach", "job")
        drill.wait(lambda: controllers(aws) and Controller.load(drill.record.files).is_in_charge)
        Away(controllers(aws)[0].host).training()
        assert workers(aws) == before and len(aws.instances) == 3
        finish(aws)
        said = terminal.communicate(timeout=180)[1]
        assert terminal.returncode == 0 and drill.record.attempts == 1, said
        check_weights(drill.record.outputs.root)
    elif remedy == "down":
        cli("down", "job", "--yes")
        assert find(drill.record.outputs.checkpoints, "shard-0")
    else:
        aws.fail("RunInstances", "capacity", 10_000)
        cli("attach", "job", status=3)
        assert aws.living() == before
        cli("down", "job", "--yes")
    assert aws.leftovers() == [] and cli.json("ls") == []


@pytest.mark.full
@pytest.mark.parametrize("fault", ["cannot be rented", "may not rent"])
def test_a_controller_that_cannot_take_over_ends_the_run_and_leaves_nothing(cli, aws, home, fault):
    options = ["--role", "trainer"]  # The controller's role may not pass that one on.
    if fault == "cannot be rented":
        options = []
        write(home / "config.yaml", f"controller_type: {aws.large}\n")
        aws.no_capacity(type=aws.large)
    following = [word for word in RUN if word != "--detach"]

    said = cli(*following, *small(aws), *options, *SCRIPT, status=3).stderr

    assert "cannot take over" in said and "the only way in" in said
    assert bool(aws.instances) == (fault == "may not rent")
    assert aws.leftovers() == [] and cli.json("ls") == []


def test_machines_cannot_be_kept_beyond_their_jump_host(cli, aws):
    assert "Leave out --keep" in cli(*RUN, *small(aws), "--keep", *SCRIPT, status=2).stderr
    assert not aws.instances
