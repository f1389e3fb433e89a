"""The user's own images, network and permissions on AWS."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import gpulaunch
from docs import manual
from gpulaunch.clouds import aws as product
from gpulaunch.clouds import registry
from support import eventually, write
from testbed.aws import SimulatedAws
from testbed.cloud import Image


def up(cli, *options, **keywords):
    return cli("up", "job", "--cloud", "aws", "--yes", *options, **keywords)


def changes(aws):
    return [call.action for call in aws.calls if not call.action.startswith(("Describe", "Get"))]


def least_policy():
    return manual.policy("aws")


@pytest.mark.full
def test_own_images_are_found_by_id_pattern_and_parameter(cli, aws, home):
    first, second, third = list(aws.regions)[:3]
    by_id = aws.add_image(first, "mine", contents=Image(pytorch=True))
    aws.add_image(second, "mine 1", "2026-01-01")
    newest = aws.add_image(second, "mine 2", "2026-02-01")
    aws.add_image(second, "mine 3", "2026-03-01", owner="666666666666")
    by_parameter = aws.parameters[third]["/team/image"] = aws.add_image(third, "other")
    config = f"""
        images:
          imagenet:
            user: ubuntu
            activate: export FROM_IMAGE=yes
            aws:
              {first}: {by_id}
              {second}: mine *
              {third}: /team/image
          narrow:
            aws: {{{second}: mine *, {third}: /team/image}}
    """
    write(home / "config.yaml", config)
    assert len([row for row in cli.json("images") if row["name"] == "imagenet"]) == 3
    assert not aws.calls
    rows = cli.json("images", "--cloud", "aws", "--region", f"{first},{second},{third}")
    assert [r["id"] for r in rows if r["name"] == "imagenet"] == [by_id, newest, by_parameter]

    for offline in ([], ["--dry-run"]):
        error = up(cli, "--image", "narrow", *offline, status=2).stderr
        assert f'image "narrow" is not available in {first}' in error
        assert all(region in error.split("\n")[1] for region in (second, third))
    assert not changes(aws)

    up(cli, "--image", "imagenet")
    assert aws.called("RunInstances")[-1].params["ImageId"] == by_id
    assert cli("exec", "job", "--", "echo $FROM_IMAGE").stdout.endswith("yes\n")


def test_a_region_that_lacks_the_image_is_named_or_passed_over(cli, aws):
    first, second, *_ = aws.regions
    aws.remove_images(first)
    error = up(cli, status=2).stderr
    assert f"not available in {first}" in error and second in error
    assert not changes(aws)
    assert f"Leaving out {first}" in up(cli, "--region", f"{first},{second}").stderr
    assert aws.living()[0].region == second


@pytest.mark.full
def test_offers_are_listed_by_price(cli, aws):
    aws.set_price(0.5, type="p5.48xlarge", zone=aws.zones[1], market="spot")
    offers = cli.json("offers", "--cloud", "aws", "--gpus", "h100:8", "--region", "all")
    assert {offer["instance_type"] for offer in offers} == {"p5.48xlarge"}
    assert {offer["region"] for offer in offers} == set(aws.regions)
    assert (offers[0]["zone"], offers[0]["price"]) == (aws.zones[1], 0.5)
    assert [offer["price"] for offer in offers] == sorted(offer["price"] for offer in offers)
    [offer, *_] = cli.json("offers", "--no-spot", "--instance-type", aws.small)
    assert offer["price"] == aws.price(aws.small, aws.zones[0], "on-demand")
    assert "$8.00" in cli("offers", "--gpus", "H100:8", "--machines", 16).stdout
    assert "H100:8" in cli("offers", "--gpus", "H900", status=2).stderr


@pytest.mark.full
def test_a_price_that_cannot_be_read_is_unknown(cli, aws):
    aws.fail("GetProducts", "denied", 100)
    assert "unknown" in cli("offers", "--no-spot", "--instance-type", aws.small).stdout
    assert "--max-price" in up(cli, "--max-cost", 10, status=2).stderr
    shown = up(cli, "--max-cost", 10, "--max-price", 5).stderr
    assert "the price is unknown" in shown and "about 2 h" in shown


def test_a_group_of_the_users_is_checked_and_never_changed(cli, aws):
    group = aws.do("CreateSecurityGroup", GroupName="mine", Description="mine")["GroupId"]

    def allow(way, **rule):
        aws.do(f"AuthorizeSecurityGroup{way}", GroupId=group, IpPermissions=[rule])

    options = ("--security-group", group, "--machines", 2, "--instance-type", "g6.12xlarge")
    assert "port 22" in up(cli, *options, status=2).stderr
    allow("Ingress", IpProtocol="tcp", FromPort=22, ToPort=22, IpRanges=[{"CidrIp": "0.0.0.0/0"}])
    members = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
    assert "itself (ingress and egress)" in up(cli, *options, status=2).stderr
    allow("Ingress", **members)
    assert "to the group itself (egress)" in up(cli, *options, status=2).stderr
    assert not aws.called("RunInstances")
    allow("Egress", **members)
    aws.calls.clear()
    up(cli, *options)
    cli("down", "job")
    cli("gc", "--yes")
    assert not [action for action in changes(aws) if "SecurityGroup" in action]


@pytest.mark.full
def test_private_machines_are_reached_through_a_jump_host_or_a_command(cli, aws, bed):
    cli("up", "door", "--cloud", "aws", "--yes")
    bed.configure_ssh(cli("ssh-config", "door").stdout)
    subnet = aws.add_private_subnet(aws.zones[0])
    private = ("--subnet", subnet, "--machines", 2, "--instance-type", aws.large)
    up(cli, *private, "--jump-host", "door")
    assert cli("exec", "job", "--", "echo", "inside").stdout == "[m0-1] inside\n"
    assert "me=ubuntu" in cli("ssh", "job", input="echo me=$USER\n").stdout
    assert not aws.called("AllocateAddress")

    command = "echo %i >>through; exec ssh -W %h:%p door"
    task = gpulaunch.make_task("other", cloud="aws", subnet=subnet, proxy_command=command)
    assert task.run("echo inside") == "inside\n"
    assert set(Path("through").read_text().split()) == {aws.living()[-1].id}


def test_machines_that_cannot_be_reached_are_given_back(cli, aws):
    error = up(cli, "--ssh-range", "192.0.2.0/24", env={"GPULAUNCH_BOOT_TIMEOUT": "4"}, status=3)
    assert "did not accept a login" in error.stderr and "--ssh-range" in error.stderr
    assert aws.leftovers() == []


def test_an_account_with_no_default_vpc_is_told_what_to_do(cli, aws):
    aws.remove_default_vpc(aws.region)
    assert "create-default-vpc" in up(cli, status=2).stderr
    assert not changes(aws)


def test_doctor_names_what_is_lacking_and_changes_nothing(cli, aws):
    findings = cli.json("doctor", "--cloud", "aws")
    assert all(finding["ok"] for finding in findings)
    assert {"credentials", "RunInstances", "vCPU quota"} <= {f["subject"] for f in findings}

    aws.policy = least_policy()
    aws.policy["Statement"].append({"Effect": "Deny", "Action": "ec2:Run*", "Resource": "*"})
    findings = cli.json("doctor", "--machines", 16, "--instance-type", aws.large, status=3)
    assert [f["subject"] for f in findings if not f["ok"]] == ["RunInstances", "address quota"]
    assert all(call.params["DryRun"] for call in aws.calls if call.action in changes(aws))

    aws.expire_credentials()
    assert "Renew your credentials" in cli("doctor", status=3).stdout
    aws.mend()


@pytest.mark.long
def test_the_least_policy_allows_all_that_the_code_does_and_no_more(cli, aws):
    aws.policy, aws.has_spot_role = least_policy(), False
    ours = ("--ssh-range", "198.18.0.0/16")
    up(cli, "--ssh-range", "192.0.2.0/24", env={"GPULAUNCH_BOOT_TIMEOUT": "4"}, status=3)
    up(cli, "--machines", 3, "--instance-type", aws.large, "--role", "trainer", *ours)
    cli("allow", "job", "203.0.113.7")
    cli("stop", "job")
    cli("start", "job", "--yes")
    cloud = registry.get("aws")
    machine = cloud.machines("job")[1]
    assert cloud.renumber(machine, 5) == replace(machine, facts=replace(machine.facts, index=5))
    aws.add_volume(aws.zones[0], aws.living()[0].tags)
    aws.shutdown_delay = 1000  # As real ones do, they hold their addresses until they have gone.
    down = cli.start("down", "job")
    eventually(lambda: aws.called("DisassociateAddress"))
    aws.hurry()
    assert down.wait() == 0
    reservation = aws.add_reservation(aws.small, aws.zones[0], 1)
    up(cli, "--reservation", reservation)
    cli("down", "job")
    up(cli, "--spot")
    cli("down", "job", "--cloud", "aws")
    aws.fail("GetServiceQuota", "denied", 100)
    cli("doctor", "--machines", 2, "--instance-type", aws.large)
    cli("gc", "--yes")
    assert aws.leftovers() == []

    lists = (statement["Action"] for statement in aws.policy["Statement"])
    allowed = {action for some in lists for action in ([some] if isinstance(some, str) else some)}
    assert aws.needed == allowed
    apart = ("volumes.py", "policies.py", "nat.py")  # These have policies of their own.
    files = (path for path in Path(product.__file__).parent.glob("*.py") if path.name not in apart)
    source = "".join(path.read_text() for path in files)
    assert set(re.findall(r'"((?:ec2|ssm|pricing|servicequotas):\w+)"', source)) <= allowed


def test_another_accounts_credentials_never_make_a_job_seem_gone(cli, aws, bed):
    up(cli)
    with SimulatedAws(bed, boot=False) as other:
        caller = {"Account": "9" * 12, "Arn": f"arn:aws:iam::{'9' * 12}:user/alice", "UserId": "A"}
        other.api_get_caller_identity = lambda call: caller
        assert "credentials are for 9999" in cli("down", "job", env=other.env, status=3).stderr
        assert "last seen" in cli("ls", env=other.env).stderr
        cli("gc", "--yes", env=other.env)
    assert cli("exec", "job", "--", "echo", "alive").stdout.endswith("alive\n")


def test_gc_on_one_cloud_reads_no_record_of_another(cli, aws, home):
    (home / "aliyun" / "job").mkdir(parents=True)
    (home / "aliyun" / "job" / "job.json").write_text("damaged")
    try:
        assert "Nothing is left over" in cli("gc", "--cloud", "aws", "--yes").stdout
    finally:
        (home / "aliyun" / "job" / "job.json").unlink()


@pytest.mark.full
def test_a_second_job_of_the_same_name_is_not_passed_over(cli, aws, tmp_path):
    first, second, *_ = aws.regions
    up(cli, "--region", first)
    up(cli, "--region", second, env={"GPULAUNCH_HOME": str(tmp_path / "elsewhere")})
    for command in (["ls"], ["down", "job"]):
        assert f"has 1 machine in {second}" in cli(*command, "--cloud", "aws").stderr
    assert [instance.region for instance in aws.living()] == [second]
    cli("down", "job", "--cloud", "aws")
    assert aws.leftovers() == []


def test_down_all_releases_both_jobs_of_one_name(cli, aws, tmp_path):
    first, second, *_ = aws.regions
    up(cli, "--region", first)
    up(cli, "--region", second, env={"GPULAUNCH_HOME": str(tmp_path / "elsewhere")})
    assert "releases 2 jobs" in cli("down", "--all", "--cloud", "aws", status=2).stderr
    cli("down", "--all", "--cloud", "aws", "--yes")
    assert aws.living() == []


@pytest.mark.full
def test_a_job_is_not_reused_for_another_wish(cli, aws):
    aws.set_price(5)
    up(cli, "--spot", "--gpus", "L4:1")
    assert "L4:1, not H100:8" in up(cli, "--gpus", "H100:8", status=2).stderr
    assert "spot machines" in up(cli, "--no-spot", status=2).stderr
    refused = cli("run", "--name", "job", "--no-spot", "--yes", "--", "true", status=2)
    assert "spot machines" in refused.stderr
    with pytest.raises(gpulaunch.UsageError, match="spot machines"):
        gpulaunch.make_job("job", spot=False)
    gpulaunch.make_job("job").launch(["true"], launcher="none").wait()
    assert "--max-price is 1" in up(cli, "--machines", 2, "--max-price", 1, status=3).stderr
    assert len(aws.living()) == 1
