"""A private subnet with a NAT gateway, for more machines than the account has elastic addresses."""

import os
import signal

import pytest

from docs import manual
from gpulaunch.clouds import registry
from gpulaunch.clouds.aws import nat
from gpulaunch.clouds.base import Request
from gpulaunch.spec.rental import Rental
from support import eventually, write
from testbed.cloud.policies import listed

# With a VPN as the way in, the network can be tested with no controller.
OWN_WAY = ("--cloud", "aws", "--nat-gateway", "--private-ip", "--yes")
STEPS = [
    *("CreateRouteTable", "CreateSubnet", "AssociateRouteTable", "CreateVpcEndpoint"),
    *("AllocateAddress", "CreateNatGateway", "CreateRoute"),
]
DELETIONS = [
    *("TerminateInstances", "DeleteNatGateway", "ReleaseAddress", "DeleteVpcEndpoints"),
    *("DeleteSubnet", "DeleteRouteTable"),
]


@pytest.fixture
def vpn(aws):
    with aws.vpn():
        yield


@pytest.fixture
def elsewhere(tmp_path):
    """The variables of another computer of the same user."""
    return {"GPULAUNCH_HOME": str(tmp_path / "elsewhere")}


def gateways(aws):
    return [row for row in aws.nat_gateways.values() if row["State"] in ("pending", "available")]


def delete_gateway(aws):
    aws.client().delete_nat_gateway(NatGatewayId=gateways(aws)[0]["NatGatewayId"])
    eventually(lambda: not any("gateway" in address for address in aws.addresses.values()))


def one_network(aws):
    """Return its parts, having checked that there is one of each."""
    parts = [gateways(aws), aws.addresses.values(), aws.endpoints.values()]
    [gateway], [address], [endpoint] = parts
    [table] = [table for table in aws.route_tables.values() if table["Associations"]]
    assert {i.host.nat_address is not None for i in aws.living() if not i.public_ip} == {True}
    assert endpoint["RouteTableIds"] == [table["RouteTableId"]]
    subnets = [aws.subnets(aws.region)[link["SubnetId"]] for link in table["Associations"]]
    return [gateway, address, endpoint, table, *subnets]


def kill_at(cli, aws, action, *command):
    """Kill a command when the cloud has carried out this call, and has yet to answer."""

    def kill(call):
        if call.action == action:
            os.kill(eventually(lambda: cli.started)[-1].pid, signal.SIGKILL)

    cli.started.clear()
    aws.after_call.append(kill)
    assert cli.start(*command).wait() == -signal.SIGKILL
    aws.after_call.clear()


def preview(count, has_controller=True, **settings):
    rental = Rental(instance_type=("p5.48xlarge",), **settings)
    request = Request(count, rental=rental, has_controller=has_controller)
    return registry.get("aws").preview("exp", request, online=True)


def test_it_is_offered_with_its_prices_only_when_addresses_are_too_few(aws):
    seen = preview(16)
    assert seen.has_nat_gateway
    text = " ".join(seen.cost)
    assert f"16 machines need as many elastic addresses, and {aws.region} has 5 free" in text
    assert "$0.25 an hour" in text and "$0.12 a GB" in text and "through the controller" in text
    assert preview(16, region=(list(aws.regions)[1],)).cost[2].count("$") == 2
    for other in (
        preview(5),
        preview(16, has_controller=False),
        preview(16, nat_gateway=False),
        preview(16, efa_cards=1),
        preview(16, private_ip=True),
        preview(16, subnet=(next(iter(aws.subnets(aws.region))),)),
    ):
        assert not other.has_nat_gateway and "NAT" not in " ".join(other.cost)
    aws.fail("GetProducts", "denied", 100)
    [line] = [line for line in preview(17).cost if line.startswith("The NAT gateway")]
    assert "price is unknown" in line and "$" not in line
    assert not any(call.changes for call in aws.calls)


def test_imagenet_on_sixteen_machines_is_offered_it(cli, aws):
    aws.add_controller_role()
    command = ("imagenet", "--cloud", "aws", "--machines", 16, "--data", "remote:/data")
    question = cli(*command, status=2).stderr
    assert "has 5 free" in question and "The NAT gateway: $0.25 an hour" in question
    steps = cli.json(*command, "--dry-run")["requests"]
    assert [step["action"] for step in steps[: len(STEPS)]] == STEPS


def test_what_cannot_work_is_refused_before_anything_is_made(cli, aws):
    def refusal(*arguments, status=2):
        return cli("up", "exp", *arguments, status=status).stderr

    assert "no way in" in refusal("--cloud", "aws", "--nat-gateway", "--yes")
    assert "not for Alibaba" in refusal("--cloud", "aliyun", *OWN_WAY[2:], "--dry-run")
    private = aws.add_private_subnet(aws.zones[0])
    assert "name a public --subnet" in refusal(*OWN_WAY, "--subnet", private, status=3)
    many = ("--cloud", "aws", "--instance-type", aws.large, "--machines", 16, "--yes")
    assert "gpulaunch init" in refusal(*many, status=3)
    steps = cli.json("up", "exp", *OWN_WAY, "--dry-run")["requests"]
    assert [step["action"] for step in steps[: len(STEPS)]] == STEPS
    assert not any(call.changes for call in aws.calls)


def test_the_life_of_a_gateway_under_the_documented_policy(cli, aws, vpn, elsewhere):
    least, more = (manual.policy(name)["Statement"] for name in ("aws", "aws-nat-gateway"))
    aws.policy = {"Statement": [*least, *more]}
    cli("up", "exp", *OWN_WAY, "--tag", "team=vision", "--max-cost", 100)
    for part in one_network(aws):
        tags = {tag["Key"]: tag["Value"] for tag in part["Tags"]}
        assert (tags["gpulaunch-job"], tags["team"]) == ("exp", "vision")
    [machine] = aws.living()
    price = aws.price(machine.type, machine.zone, machine.market)
    job = registry.rented_job("aws", "exp")
    assert cli.json("cost")["jobs"][0]["rate"] == pytest.approx(price + aws.nat_price)
    hours = (job.limits.deadline - job.bill.spans[0].start) / 3600
    assert hours == pytest.approx(100 / (price + aws.nat_price), rel=0.01)
    assert "an hour; a NAT gateway, at $0.25 an hour" in cli("ls").stdout
    assert cli("gc", "--yes").stdout == "Nothing is left over.\n"
    assert "still has a NAT gateway" in cli("stop", "exp").stderr

    # Someone deletes the gateway. The next machine gets a new one, on the same address.
    delete_gateway(aws)
    cli("up", "exp", *OWN_WAY, "--machines", 2)
    one_network(aws)

    # The machines end by themselves, and only the gateway is left.
    for instance in aws.living():
        aws.terminate(instance)
    aws.settle()
    shown = cli("ls")
    assert "a NAT gateway, at $0.25 an hour" in shown.stdout and "down exp" in shown.stderr
    [found] = cli.json("ls", "--cloud", "aws", env=elsewhere)
    assert (found["machines"], found["billing"]) == (0, "a NAT gateway, at an unknown rate")
    cli("down", "exp", env=elsewhere)
    assert aws.leftovers() == []
    eventually(lambda: cli.json("ls") == [])
    assert {action for statement in more for action in listed(statement["Action"])} <= aws.needed


def test_the_controllers_role_can_make_mend_and_delete_the_network(cli, aws, vpn):
    with aws.client_with_role(aws.add_controller_role("alice"), "alice"):
        cli("up", "exp", *OWN_WAY)
        delete_gateway(aws)
        cli("up", "exp", *OWN_WAY, "--machines", 2)
        one_network(aws)
        cli("down", "exp")
    assert {*STEPS, *DELETIONS, "ReplaceRoute"} <= {c.action for c in aws.calls if not c.error}
    assert aws.leftovers() == []


@pytest.mark.full
def test_asking_for_fewer_machines_keeps_the_gateway_and_giving_up_leaves_nothing(cli, aws):
    aws.no_capacity(type=aws.small)
    sizes = ("--instance-type", aws.small, "--machines", "1:3", "--spot")
    said = cli("run", "--name", "exp", *OWN_WAY, *sizes, "--", write("train.py"), status=3).stderr
    assert "Asking for 1 machine instead" in said and len(aws.nat_gateways) == 1
    assert aws.leftovers() == [] and cli.json("ls") == []


@pytest.mark.parametrize("remedy", ["up", "down", "down elsewhere", "gc elsewhere"])
@pytest.mark.parametrize("action", STEPS)
@pytest.mark.sample("CreateNatGateway-gc elsewhere")
def test_killed_while_it_is_made(cli, aws, vpn, elsewhere, action, remedy):
    kill_at(cli, aws, action, "up", "exp", *OWN_WAY)
    if remedy == "up":
        cli("up", "exp", *OWN_WAY)
        one_network(aws)
    if remedy in ("up", "down"):
        cli("down", "exp")
    elif remedy == "down elsewhere" and aws.addresses:
        cli("down", "exp", env=elsewhere)
    else:  # Parts that cost nothing make no job.
        cli("gc", "--yes", env=elsewhere)
    assert aws.leftovers() == []
    shown = cli("ls", "--cloud", "aws", env=elsewhere)
    assert shown.stdout + shown.stderr == "There are no jobs.\n"


@pytest.mark.parametrize("remedy", ["down", "gc"])
@pytest.mark.parametrize("action", DELETIONS)
@pytest.mark.sample("DeleteNatGateway-down")
def test_killed_while_it_is_deleted(cli, aws, vpn, elsewhere, action, remedy):
    cli("up", "exp", *OWN_WAY)
    kill_at(cli, aws, action, "down", "exp")
    aws.settle()
    if remedy == "down":
        cli("down", "exp")
    else:
        cli("gc", "--yes", env=elsewhere)
    assert aws.leftovers() == []


@pytest.mark.full
@pytest.mark.parametrize("action", ["AllocateAddress", "CreateNatGateway"])
def test_down_waits_for_what_is_not_listed_yet(cli, aws, monkeypatch, action):
    monkeypatch.setenv("GPULAUNCH_SETTLE_TIMEOUT", "60")
    aws.read_lag(3)
    kill_at(cli, aws, action, "up", "exp", *OWN_WAY)
    cli("down", "exp")
    assert not gateways(aws) and not aws.addresses


@pytest.mark.full
def test_lagging_listings_and_lost_replies_make_nothing_twice(cli, aws, vpn, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_SETTLE_TIMEOUT", "60")
    aws.read_lag(2)
    for action in STEPS:
        aws.lose_reply(action)
    cli("up", "exp", *OWN_WAY)
    assert len(one_network(aws)) == 5 and len(aws.route_tables) == 1
    eventually(lambda: aws.client().describe_vpc_endpoints()["VpcEndpoints"])
    cli("down", "exp")
    assert aws.leftovers() == []


@pytest.mark.full
def test_a_second_zone_shares_the_gateway_and_a_failure_leaves_nothing(cli, aws, vpn):
    aws.fail("RunInstances", "capacity")
    cli("up", "exp", *OWN_WAY)
    assert len({subnet["AvailabilityZone"] for subnet in one_network(aws)[4:]}) == 2
    cli("down", "exp")

    aws.nat_failures.append(("Gateway.NotAttached", "Network has no Internet gateway attached"))
    assert "no Internet gateway attached" in cli("up", "exp", *OWN_WAY, status=3).stderr
    assert aws.leftovers() == []
    aws.nat_quota = 0
    assert "raise that quota" in cli("up", "exp", *OWN_WAY, status=3).stderr
    assert aws.leftovers() == [] and cli.json("ls") == []


@pytest.mark.full
def test_a_gateway_that_cannot_be_deleted_is_named_with_its_price(cli, aws, vpn):
    cli("up", "exp", *OWN_WAY)
    aws.fail("DeleteNatGateway", "denied", 100)
    said = cli("down", "exp", status=3).stderr
    assert gateways(aws)[0]["NatGatewayId"] in said and "$0.25 an hour" in said
    aws.mend()
    cli("gc", "--yes")
    assert aws.leftovers() == [] and cli.json("ls") == []


@pytest.mark.full
def test_a_job_with_a_damaged_record_is_released_by_its_gateways_tags(cli, aws, home):
    kill_at(cli, aws, "CreateRoute", "up", "exp", *OWN_WAY)
    (home / "aws" / "exp" / "job.json").write_text("")
    cli("down", "exp")
    assert aws.leftovers() == []


@pytest.mark.full
def test_down_elsewhere_stops_a_job_that_waits_for_capacity(cli, aws, elsewhere):
    aws.fail("RunInstances", "capacity", 10_000)
    waiting = cli.start("up", "exp", *OWN_WAY, "--wait-for-capacity", "1h")
    eventually(lambda: aws.called("RunInstances"))
    cli("down", "exp", env=elsewhere)
    assert waiting.wait() != 0
    assert aws.leftovers() == []


def test_a_subnet_takes_the_highest_free_range_that_is_large_enough():
    default = [f"172.31.{third}.0/20" for third in range(0, 96, 16)]
    assert nat.free_block("172.31.0.0/16", default, 32) == "172.31.252.0/22"
    assert nat.free_block("172.31.0.0/16", ["172.31.255.0/24"], 32) == "172.31.248.0/22"
    assert nat.free_block("10.0.0.0/24", ["10.0.0.0/25", "10.0.0.192/26"], 32) == "10.0.0.128/26"
    assert nat.free_block("10.0.0.0/24", ["10.0.0.0/25", "10.0.0.192/26"], 60) is None
