"""The simulated cloud refuses what Alibaba Cloud would. Each request is sent once, by the SDK."""

import time

import pytest

from gpulaunch.clouds.aliyun import api
from gpulaunch.clouds.aliyun.api import time_text
from testbed.aliyun.access import KEY_ID, SECRET
from testbed.aliyun.catalog import GPU_IMAGE

KEY = api.Key(KEY_ID, SECRET)


@pytest.fixture
def send(ecs):
    return lambda action, key=KEY, **fields: api.send(key, ecs.region, action, fields)


@pytest.fixture
def run(ecs, send):
    [switch], group = ecs.add_network()
    usual = {
        "InstanceType": ecs.small,
        "ImageId": GPU_IMAGE,
        "VSwitchId": switch,
        "SecurityGroupId": group,
        "SystemDisk": {"Category": "cloud_essd"},
    }
    return lambda **more: send("ecs:RunInstances", **usual | more)["InstanceIdSets"][
        "InstanceIdSet"
    ]


def code(action, *arguments, **fields):
    with pytest.raises(api.ApiError) as error:
        action(*arguments, **fields)
    return error.value.code


def test_keys_and_signatures_are_checked(send):
    # The SDK renames SignatureDoesNotMatch when the server signed the same text as it did.
    assert code(send, "ecs:DescribeRegions", api.Key(KEY_ID, "x")) == "InvalidAccessKeySecret"
    assert code(send, "ecs:DescribeRegions", api.Key("x", SECRET)) == "InvalidAccessKeyId.NotFound"


def test_bad_launches_are_refused(ecs, run):
    fast = {"NetworkInterfaceTrafficMode": "HighPerformance"}
    essd = {"Category": "cloud_essd"}
    for fields, expected in [
        ({"MaxCount": 1}, "UnsupportedParameter"),
        ({"Tags": [{"Key": "a"}]}, "UnsupportedParameter"),
        ({"Amount": 101}, "InvalidParam.Amount"),
        ({"ImageId": None}, "MissingParameter"),
        ({"ClientToken": "x" * 65}, "InvalidClientToken.ValueNotSupported"),
        ({"ZoneId": ecs.zones[1]}, "InvalidParameter.Mismatch"),
        ({"SystemDisk": None}, "InvalidSystemDiskCategory.ValueNotSupported"),
        ({"SystemDisk": essd | {"Size": 99}}, "InvalidSystemDiskSize.LessThanImageSize"),
        ({"SystemDisk": essd | {"PerformanceLevel": "PL2"}}, "InvalidSystemDiskSize."),
        ({"UserData": "#cloud-config"}, "InvalidUserData.Base64FormatInvalid"),
        ({"UserData": "AAAA" * 11_000}, "InvalidUserData.SizeExceeded"),
        ({"Tag": [{"Key": "aliyun-x"}]}, "InvalidTagKey.Malformed"),
        ({"InternetMaxBandwidthOut": 101}, "InvalidParameter.Bandwidth"),
        ({"NetworkInterface": [fast]}, "InvalidParam.NetworkInterface"),
        ({"NetworkInterface": [{"InstanceType": "Primary"}]}, "InvalidParam.NetworkInterface"),
        ({"SpotStrategy": "SpotWithPriceLimit", "SpotPriceLimit": 9.1234}, "InvalidSpotPriceLimit"),
        ({"SpotStrategy": "SpotWithPriceLimit", "SpotPriceLimit": 1}, "InvalidSpotPriceLimit.Low"),
        ({"AutoReleaseTime": time_text(time.time() + 29 * 60)}, "InvalidAutoReleaseTime"),
        ({"AutoReleaseTime": time_text(time.time() + 1100 * 86400)}, "InvalidAutoReleaseTime"),
        ({"RamRoleName": "nobody"}, "InvalidRamRole.NotFound"),
        ({"DryRun": True}, "DryRunOperation"),
    ]:
        assert code(run, **fields).startswith(expected), fields
    assert not ecs.instances


def test_a_token_replays_and_a_minimum_shortens(ecs, run):
    assert run(ClientToken="t") == run(ClientToken="t")
    assert code(run, ClientToken="t", Amount=2) == "IdempotentParameterMismatch"
    ecs.no_capacity(left=2)
    assert code(run, Amount=3) == "OperationDenied.NoStock"
    assert len(run(Amount=3, MinAmount=1)) == 2


def test_pages_hold_ten_and_the_default_is_no_public_address(send, run):
    run(Amount=11)
    first = send("ecs:DescribeInstances")
    second = send("ecs:DescribeInstances", NextToken=first["NextToken"])
    assert [len(page["Instances"]["Instance"]) for page in (first, second)] == [10, 1]
    assert second["Instances"]["Instance"][0]["PublicIpAddress"] == {"IpAddress": []}


def test_release_needs_force_and_leaves_no_trace(ecs, send, run):
    ecs.initializing = 0
    ids = run()
    ecs.settle()
    assert code(send, "ecs:DeleteInstances", InstanceId=ids) == "IncorrectInstanceStatus"
    send("ecs:DeleteInstances", InstanceId=ids, Force=True)
    ecs.settle()
    assert send("ecs:DescribeInstances")["Instances"]["Instance"] == []
    assert code(send, "ecs:DeleteInstances", InstanceId=ids) == "InvalidInstanceIds.NotFound"


def test_a_plain_stop_keeps_billing(ecs, send, run):
    ids = run()
    ecs.settle()
    send("ecs:StopInstances", InstanceId=ids)
    assert [instance.state for instance in ecs.billing()] == ["stopped"]


def test_a_vpc_is_of_no_use_while_it_is_pending(ecs, send):
    ecs.delay = 3600
    vpc = send("vpc:CreateVpc")["VpcId"]
    assert code(send, "ecs:CreateSecurityGroup", VpcId=vpc) == "IncorrectVpcStatus"
