"""Commands, where Alibaba Cloud differs from the other clouds."""

import json
import re
import time
from pathlib import Path

import pytest

from docs import manual
from gpulaunch.clouds import aliyun as package
from support import eventually, write
from testbed.aliyun import access
from testbed.cloud import schema_errors

# The policy that the first release documented. Users have it, so all else must stay optional.
FIRST_POLICY = {
    *("ecs:DescribeAccountAttributes", "ecs:DescribeAvailableResource", "ecs:DescribeImages"),
    *("ecs:DescribeCapacityReservations", "ecs:DescribeInstances", "ecs:DescribeInstanceTypes"),
    *("ecs:DescribeKeyPairs", "ecs:DescribePrice", "ecs:DescribeRegions", "vpc:DescribeVpcs"),
    *("ecs:DescribeSecurityGroupAttribute", "ecs:DescribeSecurityGroups", "vpc:DescribeVSwitches"),
    *("ecs:DescribeSpotPriceHistory", "ecs:AuthorizeSecurityGroup", "ecs:CreateSecurityGroup"),
    *("ecs:DeleteInstances", "ecs:DeleteKeyPairs", "ecs:DeleteSecurityGroup", "ecs:ImportKeyPair"),
    *("ecs:ModifyInstanceAutoReleaseTime", "ecs:RunInstances", "ecs:StartInstances"),
    *("ecs:StopInstances", "ecs:TagResources", "vpc:CreateVpc", "vpc:CreateVSwitch"),
    *("vpc:DeleteVpc", "vpc:DeleteVSwitch", "vpc:TagResources", "ram:PassRole"),
}


def up(cli, *options, **keywords):
    return cli("up", "job", "--cloud", "aliyun", "--yes", *options, **keywords)


def release_in(instance):
    moment = instance.details["release_at"]
    return moment and moment - time.time()


def policy():
    document = manual.policy("aliyun")
    return {action for statement in document["Statement"] for action in statement["Action"]}


def test_a_dry_run_needs_no_credentials_and_no_sdk(cli, home):
    arguments = ("imagenet", "--machines", 16, "--cloud", "aliyun", "--gpus", "L20:8", "--dry-run")
    offline = {"GPULAUNCH_ALIYUN_ENDPOINT": "127.0.0.1:9", "PYTHONPROFILEIMPORTTIME": "1"}
    shown = cli(*arguments, env=offline)
    assert "aliyunsdk" not in shown.stderr
    assert shown.stdout.count("--nnodes 16 --nproc-per-node 8") == 16
    for text in ("Amount: 16", "SpotAsPriceGo", "HighPerformance", "cd /root/", "the lease"):
        assert text in shown.stdout
    assert not (home / "aliyun").exists()


def test_imagenet_gets_a_disk_that_holds_its_data(cli, home):
    def size(*options):
        shown = cli("imagenet", "--cloud", "aliyun", "--dry-run", *options).stdout
        return int(re.search(r"SystemDisk\.Size: '?(\d+)", shown)[1])

    data = ("--data", "oss://bucket/imagenet")
    assert [size(*data), size(*data, "--disk-size", 300), size()] == [500, 300, 200]


@pytest.mark.full
def test_machines_that_get_no_tags_are_released(cli, ecs):
    ecs.drops_tags = True
    up(cli, status=3, env={"GPULAUNCH_BOOT_TIMEOUT": "10"})
    assert ecs.instances and not ecs.billing()


@pytest.mark.full
def test_an_account_that_may_not_have_spot_machines_falls_back(cli, aliyun):
    aliyun.fail("RunInstances", "InvalidSpotAuthorized", len(aliyun.zones))
    up(cli, "--spot", "--on-demand-fallback")
    assert [instance.market for instance in aliyun.living()] == ["on-demand"]


def test_a_launch_sends_what_the_dry_run_shows(cli, aliyun):
    options = ("--machines", 2, "--gpus", "L20:1", "--spot", "--max-price", 9, "--role", "trainer")
    shown = cli.json("up", "job", "--cloud", "aliyun", "--dry-run", *options)["requests"]
    assert not aliyun.calls
    assert "CNY" in up(cli, *options).stderr
    sent = [call for call in aliyun.calls if not re.match("Describe|Get|List", call.action)]
    assert [call.action for call in sent] == [request["action"] for request in shown]
    derived = {"KeyPairName", "HostName", "AutoReleaseTime"}  # From a key, a token and the clock.
    for call, request in zip(sent, shown, strict=True):
        assert call.params.keys() == request["parameters"].keys()
        known = {
            k: v for k, v in request["parameters"].items() if "<" not in v and k not in derived
        }
        assert call.params.items() >= known.items()
    assert not schema_errors(aliyun.living()[0].user_data)
    assert cli("exec", "job", "--", "whoami").stdout == "[m0-1] root\n"


def test_the_policy_has_every_call_in_the_code_and_no_other():
    paths = Path(package.__file__).parent.glob("*.py")
    apart = ("volumes.py", "policies.py")  # Storage and controllers have policies of their own.
    source = "".join(path.read_text() for path in paths if path.name not in apart)
    in_code = set(re.findall(r'"((?:ecs|vpc|quotas):[A-Z]\w+)"', source))
    assert policy() == in_code | {"ram:GetRole", "ram:PassRole", "vpc:TagResources"}


@pytest.mark.parametrize("which", ["first", pytest.param("today's", marks=pytest.mark.full)])
def test_a_jobs_whole_life_is_allowed_by_the_policy(cli, aliyun, which):
    aliyun.access.allowed = FIRST_POLICY if which == "first" else policy()
    cli("doctor", "--cloud", "aliyun")
    up(cli, "--spot", "--role", "trainer")
    assert "dry run passed" in cli("doctor", "--cloud", "aliyun").stdout
    assert len(aliyun.instances) == 1
    cli("stop", "job")
    cli("start", "job", "--yes")
    cli("down", "job")
    cli("gc", "--cloud", "aliyun", "--yes")
    assert not aliyun.places[aliyun.region].vpcs
    denied = {call.action for call in aliyun.calls if call.error == "Forbidden.RAM"}
    assert denied == ({"GetRole", "ListProductQuotas"} if which == "first" else set())
    assert policy() >= {permission for call in aliyun.calls for permission in access.needed(call)}


def test_doctor_names_a_missing_permission_and_a_low_quota(cli, ecs):
    ecs.access.allowed = policy() - {"ecs:RunInstances"}
    ecs.places[ecs.region].gpu_quotas["q_ecs_gn7i_spot_g"] = 0
    shown = cli("doctor", "--cloud", "aliyun", status=3).stdout
    assert "ecs:RunInstances failed with Forbidden.RAM" in shown and "allows 0" in shown
    ecs.set_quota(1)
    small = ("--instance-type", "ecs.g7.large")
    assert "1 vCPUs left" in cli("doctor", "--cloud", "aliyun", *small, status=3).stdout
    assert not ecs.places[ecs.region].vpcs


@pytest.mark.full
def test_offers_keep_yuan_and_dollars_apart(cli, ecs, aws):
    rows = cli.json("offers", "--gpus", "A100:8")
    assert {(row["cloud"], row["currency"]) for row in rows} == {("aliyun", "CNY"), ("aws", "USD")}
    assert [row["currency"] for row in rows] == sorted(row["currency"] for row in rows)
    assert "CNY and USD, and are not converted" in cli("offers", "--gpus", "A100:8").stderr
    ecs.currency = "USD"
    ecs.set_price(0.01, zone=ecs.zones[0])
    rows = cli.json("offers", "--gpus", "A100:8")
    assert [row["cloud"] for row in (rows[0], rows[1], rows[-1])] == ["aliyun", "aws", "aliyun"]


def test_the_deadline_holds_with_the_launcher_dead_before_any_login(cli, ecs, home):
    process = cli.start("up", "job", "--cloud", "aliyun", "--yes", "--max-time", "2h")
    [instance] = eventually(ecs.living)
    process.kill()
    assert 7000 < release_in(instance) <= 7260
    ecs.release_due(time.time() + 7260)
    assert not ecs.billing()
    # Those hours pass here too. Otherwise a machine that was never listed might yet show up.
    ledger = json.loads((path := home / "aliyun/job/job.json").read_text())
    if ledger["pending"]:
        ledger["pending"]["sent"] -= 7260
    path.write_text(json.dumps(ledger))
    cli("down", "job")


@pytest.mark.full
def test_the_lease_spares_stopped_machines(cli, aliyun, home):
    write(home / "config.yaml", "lease: 10h\n")
    assert "10 h (the lease)" in up(cli).stderr
    [instance] = aliyun.living()
    assert release_in(instance) == pytest.approx(36000, abs=300)
    cli("stop", "job")
    assert release_in(instance) is None
    cli("start", "job", "--yes")
    assert release_in(instance) == pytest.approx(36000, abs=300)


def test_the_lease_is_renewed_with_no_command_running(cli, aliyun, home):
    write(home / "config.yaml", "lease: 4s\n")
    up(cli)
    [instance] = aliyun.living()
    instance.details["release_at"] = None
    assert eventually(lambda: release_in(instance)) > 1700  # The soonest that the service takes.


def test_a_machine_shut_down_from_inside_is_shown_as_billing(cli, aliyun):
    up(cli)
    aliyun.living()[0].host.power_off()
    eventually(lambda: aliyun.living()[0].state == "stopped")
    assert "billing in full" in cli("status", "job").stdout + cli("ls").stdout
    cli("stop", "job")
    assert not aliyun.billing()


def test_the_login_and_key_pair_can_be_the_users_own(cli, aliyun, home):
    aliyun.ask("ecs:ImportKeyPair", KeyPairName="mine", PublicKeyBody="ssh-rsa MINE")
    write(home / "config.yaml", "aliyun:\n  login: ecs-user\n  key_pair: mine\n")
    up(cli)
    assert cli("exec", "job", "--", "whoami").stdout == "ecs-user\n"
    assert "ssh-rsa MINE" in (aliyun.living()[0].host.home / ".ssh/authorized_keys").read_text()


def test_a_dry_run_refuses_what_the_service_would(cli):
    error = cli("up", "job", "--cloud", "aliyun", "--machines", 101, "--dry-run", status=2).stderr
    assert "at most 100 machines" in error
