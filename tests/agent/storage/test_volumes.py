"""Data disks from a snapshot, on each cloud."""

import json
import re
from pathlib import Path

import pytest

from docs import manual
from gpulaunch.clouds import registry
from gpulaunch.clouds.account import Recipe
from support import eventually


def create(cli, cloud, count=2, name="set", snapshot="snap-data", zone=1, **options):
    where = ("--cloud", cloud.name, "--zone", cloud.zones[zone])
    what = ("--snapshot", snapshot, "--count", count)
    return cli("volumes", "create", name, *where, *what, "--yes", **options)


def up(cli, cloud, name, machines, **options):
    where = ("--cloud", cloud.name, "--machines", machines, "--no-efa")
    return cli("up", name, *where, "--volumes", "set", "--yes", **options)


@pytest.mark.full
def test_disks_are_made_once_listed_and_deleted_with_consent(cli, cloud):
    where = ("--cloud", cloud.name, "--zone", cloud.zones[1])
    asked = cli("volumes", "create", "set", *where, "--snapshot", "snap-data", status=2)
    assert "bill by the hour" in asked.stderr and not cloud.data_disks()
    cloud.lose_reply(cloud.CREATE_DISK)
    create(cli, cloud, 2)
    create(cli, cloud, 3)
    assert len(cloud.data_disks()) == 3
    rows = cli.json("volumes", "--cloud", cloud.name)
    assert {row["id"] for row in rows} == set(cloud.data_disks())
    assert {(r["name"], r["zone"], r["state"]) for r in rows} == {("set", cloud.zones[1], "free")}
    assert "copies of snap-data" in create(cli, cloud, 4, snapshot="snap-blank", status=2).stderr
    assert "Snapshot" in create(cli, cloud, name="b", snapshot="snap-none", status=3).stderr

    cli("gc", "--cloud", cloud.name, "--region", cloud.region, "--yes")
    cli("volumes", "delete", "set", "--cloud", cloud.name, status=2)
    stranger = {"GPULAUNCH_OWNER": "another"}
    cli("volumes", "delete", "set", "--cloud", cloud.name, "--yes", status=2, env=stranger)
    assert len(cloud.data_disks()) == 3
    cli("volumes", "delete", "set", "--cloud", cloud.name, "--yes")
    assert not cloud.data_disks()


@pytest.mark.default_cloud("aliyun")
def test_a_job_finds_its_disks_by_serial_and_takes_none_from_another(cli, cloud, disks):
    assert "no disks called set" in up(cli, cloud, "first", 1, status=2).stderr
    create(cli, cloud, 3)
    up(cli, cloud, "first", 2)
    assert {instance.zone for instance in cloud.living()} == {cloud.zones[1]}
    shown = cli("exec", "first", "--", "cat", "/data/set/hello.txt").stdout
    assert shown == "[m0-1] from the snapshot\n"
    held, launches = cloud.data_disks(), len(cloud.called(cloud.LAUNCH))

    assert "has 1 free" in up(cli, cloud, "second", 2, status=2).stderr
    refused = cli("volumes", "delete", "set", "--cloud", cloud.name, "--yes", status=2)
    assert "in use by first" in refused.stderr
    assert cloud.data_disks() == held and len(cloud.called(cloud.LAUNCH)) == launches

    see = f"See: gpulaunch volumes --cloud {cloud.name} --region {cloud.region}"
    assert f"Still billing: the disks of set. {see}" in cli("down", "first").stderr
    eventually(lambda: list(cloud.data_disks().values()) == [None] * 3)


@pytest.mark.full
def test_a_disk_that_another_job_takes_first_is_left_to_it(cli, aws, disks):
    create(cli, aws, 2)
    rival = aws.add_instance({"Name": "rival"}, Placement={"AvailabilityZone": aws.zones[1]})

    def overtake(call):
        if call.action == "AttachVolume" and rival.id not in aws.data_disks().values():
            aws.do("AttachVolume", **call.params | {"InstanceId": rival.id})

    aws.before_call.append(overtake)
    up(cli, aws, "job", 1)
    assert set(aws.data_disks().values()) == {rival.id, aws.living()[0].id}


def test_a_disk_with_no_file_system_is_not_formatted(cli, aws, disks):
    create(cli, aws, 1, snapshot="snap-blank")
    failed = up(cli, aws, "job", 1, status=3, env={"GPULAUNCH_SETTLE_TIMEOUT": "1"})
    assert "holds no file system" in failed.stderr
    assert aws.living()[0].host.root("blkid -p /dev/nvme1n1 || echo blank") == "blank\n"


@pytest.mark.parametrize("options", [(), ("--zone", "us-east-1a,us-east-1b")])
def test_disks_need_one_zone(cli, aws, options):
    refused = cli("volumes", "create", "a", "--cloud", "aws", "--snapshot", "s", *options, status=2)
    assert "--zone" in refused.stderr


@pytest.mark.full
def test_a_replacement_gets_the_disk_of_the_machine_that_was_lost(cli, aws, disks):
    create(cli, aws, 1)
    script = (
        '[ "$GPULAUNCH_ATTEMPT" = 1 ] || { touch ~/began; sleep 600; }; cat {data_dir}/hello.txt'
    )
    how = ("--cloud", "aws", "--volumes", "set", "--data", "remote:/data/set", "--launcher", "none")
    run = cli.start("run", *how, "--yes", "--", "sh", "-c", script)
    [first] = eventually(lambda: [i for i in aws.living() if (i.host.home / "began").exists()], 200)
    aws.reclaim(first)
    output, errors = run.communicate()
    assert run.returncode == 0 and "from the snapshot" in output, errors
    assert "Still billing: the disks of set" in errors


def test_the_documented_policies_name_every_call():
    root = Path(__file__).parents[3]
    for cloud in ("aws", "aliyun"):
        source = (root / f"launcher/clouds/{cloud}/volumes.py").read_text()
        source = re.sub(r'_efs\(\s*"', '"elasticfilesystem:', source)
        calls = set(re.findall(r'"((?:ec2|ecs|nas|elasticfilesystem):\w+)"', source))
        policies = json.dumps([manual.policy(cloud), manual.policy(f"{cloud}-disks")])
        assert len(calls) > 10 and not [call for call in calls if f'"{call}"' not in policies]


@pytest.mark.default_cloud("aliyun")
def test_a_small_fast_disk_is_within_the_clouds_bounds(cloud):
    recipe = Recipe("set", cloud.zones[0], "snap-data", 20, is_fast=True)
    [disk] = registry.account(cloud.name).volumes_in(cloud.region, "me").create(recipe, 1)
    assert disk.size == {"aws": 20, "aliyun": 461}[cloud.name]


@pytest.mark.parametrize(
    ("name", "region", "attach"),
    [("aws", "us-west-2", "AttachVolume"), ("aliyun", "cn-beijing", "AttachDisk")],
)
def test_a_dry_run_shows_the_requests_for_storage(cli, name, region, attach):
    options = ("--cloud", name, "--region", region, "--volumes", "set", "--shared-fs", "--dry-run")
    requests = cli.json("up", "job", *options)["requests"]
    actions = [request["action"] for request in requests]
    later = actions[actions.index("RunInstances") + 1 :]
    assert later[:3] == [attach, "CreateFileSystem", "CreateMountTarget"]
    assert "<a free disk of set>" in requests[actions.index(attach)]["parameters"].values()
    assert {request["region"] for request in requests} == {region}
