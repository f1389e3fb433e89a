"""The simulated AWS itself, through plain boto3: it must refuse what the real one refuses."""

import json
import socket
from datetime import UTC, datetime

import pytest
from botocore.exceptions import ClientError, ConnectionClosedError

from support import eventually

PARAMETER = "/aws/service/deeplearning/ami/x86_64/{}/latest/ami-id".format(
    "oss-nvidia-driver-gpu-pytorch-2.13-ubuntu-26.04"
)
SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}


@pytest.fixture
def ec2(aws):
    aws.boot = False
    return aws.client()


@pytest.fixture
def run(aws, ec2):
    def launch(count=1, **params):
        usual = {"ImageId": aws.parameters[aws.region][PARAMETER], "InstanceType": aws.small}
        reply = ec2.run_instances(MinCount=count, MaxCount=count, **usual | params)
        aws.settle()
        return sorted(instance["InstanceId"] for instance in reply["Instances"])

    return launch


def code(function, *arguments, **params):
    with pytest.raises(ClientError) as caught:
        function(*arguments, **params)
    return caught.value.response["Error"]["Code"]


def listed(ec2, **params):
    pages = ec2.get_paginator("describe_instances").paginate(**params)
    return list(pages.search("Reservations[].Instances[]"))


def tagged(kind, **tags):
    tags = [{"Key": key, "Value": value} for key, value in tags.items()]
    return {"TagSpecifications": [{"ResourceType": kind, "Tags": tags}]}


def cards(aws, count, **primary):
    place = {"SubnetId": next(iter(aws.subnets(aws.region))), "DeviceIndex": 0}
    rest = [place | {"NetworkCardIndex": n, "InterfaceType": "efa-only"} for n in range(1, count)]
    return {"InstanceType": aws.large, "NetworkInterfaces": [place | primary, *rest]}


def test_a_token_launches_once_in_each_zone(aws, run):
    first, second = ({"Placement": {"AvailabilityZone": zone}} for zone in aws.zones[:2])
    aws.lose_reply("RunInstances")
    with pytest.raises(ConnectionClosedError):
        run(2, ClientToken="t", **first)
    assert run(2, ClientToken="t", **first) == sorted(instance.id for instance in aws.living())
    assert code(run, 3, ClientToken="t", **first) == "IdempotentParameterMismatch"
    run(2, ClientToken="t", **second)
    assert len(aws.living()) == 4


def test_bad_launches_are_refused(aws, run):
    def disk(**settings):
        return {"BlockDeviceMappings": [{"DeviceName": "/dev/sda1", "Ebs": settings}]}

    cheap = {"MarketType": "spot", "SpotOptions": {"MaxPrice": "0.01"}}
    aws.no_capacity(type="g5.xlarge")
    aws.withdraw(type="g4dn.xlarge")
    aws.set_quota(191, type=aws.large)
    for expected, params in [
        ("InsufficientInstanceCapacity", {"InstanceType": "g5.xlarge"}),
        ("Unsupported", {"InstanceType": "g4dn.xlarge"}),
        ("VcpuLimitExceeded", {"InstanceType": "p5en.48xlarge"}),
        ("MaxSpotInstanceCountExceeded", {"InstanceType": aws.large, **SPOT}),
        ("SpotMaxPriceTooLow", {"InstanceMarketOptions": cheap}),
        ("DryRunOperation", {"DryRun": True}),
        ("InvalidAMIID.NotFound", {"ImageId": aws.parameters["us-west-2"][PARAMETER]}),
        ("InvalidPlacementGroup.Unknown", {"Placement": {"GroupName": "none"}}),
        ("InvalidBlockDeviceMapping", disk(VolumeSize=8)),
        ("InvalidParameterValue", disk(Throughput=1000)),
        ("InvalidParameterValue", {"InstanceType": "p3.16xlarge"}),
        ("InvalidParameterValue", {"UserData": "x" * 16385}),
        ("InvalidParameterValue", {"IamInstanceProfile": {"Name": "none"}}),
        ("InvalidParameterValue", tagged("spot-instances-request", a="b")),
        ("InvalidParameterValue", cards(aws, 33)),
        ("InvalidParameterValue", cards(aws, 2, InterfaceType="efa-only")),
        ("InvalidParameterCombination", cards(aws, 2, AssociatePublicIpAddress=True)),
        ("InvalidParameterCombination", cards(aws, 1) | {"SecurityGroupIds": ["sg-1"]}),
    ]:
        assert code(run, **params) == expected, params
    assert not aws.instances


def test_listings_lag_and_come_in_pages(aws, ec2, run):
    aws.read_lag(2)
    aws.page_size, aws.empty_pages = 2, True
    ids = run(5, **tagged("instance", job="a"))
    assert code(ec2.terminate_instances, InstanceIds=ids) == "InvalidInstanceID.NotFound"
    assert listed(ec2) == []
    found = listed(ec2, Filters=[{"Name": "tag:job", "Values": ["a"]}])
    assert sorted(instance["AmiLaunchIndex"] for instance in found) == [0, 1, 2, 3, 4]
    assert len(aws.called("DescribeInstances")) == 5
    assert listed(ec2, Filters=[{"Name": "tag:job", "Values": ["b"]}]) == []


def test_the_life_cycle(aws, ec2, run):
    spot, steady = run(**SPOT), run()
    assert code(ec2.stop_instances, InstanceIds=spot) == "UnsupportedOperation"
    address = listed(ec2, InstanceIds=steady)[0]["PublicIpAddress"]
    for change in (ec2.stop_instances, ec2.start_instances):
        change(InstanceIds=steady)
        aws.settle()
    assert listed(ec2, InstanceIds=steady)[0]["PublicIpAddress"] != address
    assert code(ec2.terminate_instances, InstanceIds=[*spot, "i-0"]) == "InvalidInstanceID.NotFound"
    assert len(aws.living()) == 2
    aws.reclaim(aws.instances[spot[0]])
    ec2.terminate_instances(InstanceIds=steady)
    aws.die_while_starting()
    run()
    assert aws.leftovers() == []
    assert [instance["StateReason"]["Code"] for instance in listed(ec2)] == [
        "Server.InsufficientInstanceCapacity",
        "Client.UserInitiatedShutdown",
        "Server.SpotInstanceTermination",
    ]
    assert code(ec2.start_instances, InstanceIds=steady) == "IncorrectInstanceState"


def test_several_cards_need_an_elastic_address_which_outlives_the_instance(aws, ec2, run):
    ec2.create_placement_group(GroupName="p", Strategy="cluster")
    ids = run(Placement={"GroupName": "p"}, **cards(aws, 32))
    (instance,) = listed(ec2)
    assert "PublicIpAddress" not in instance
    (primary,) = (i for i in instance["NetworkInterfaces"] if i["InterfaceType"] == "interface")
    address, *_ = [ec2.allocate_address() for _ in range(5)]
    which = {"AllocationId": address["AllocationId"]}
    assert code(ec2.allocate_address) == "AddressLimitExceeded"
    assert code(ec2.associate_address, InstanceId=ids[0], **which) == "InvalidInstanceID"
    ec2.associate_address(NetworkInterfaceId=primary["NetworkInterfaceId"], **which)
    assert listed(ec2)[0]["PublicIpAddress"] == address["PublicIp"]
    assert code(ec2.release_address, **which) == "InvalidIPAddress.InUse"
    assert code(ec2.delete_placement_group, GroupName="p") == "InvalidPlacementGroup.InUse"
    ec2.terminate_instances(InstanceIds=ids)
    assert len(aws.leftovers()) == 5


def test_a_host_answers_once_its_group_admits_ssh(aws, ec2, run):
    aws.boot = True
    group = {"GroupId": ec2.create_security_group(GroupName="g", Description="g")["GroupId"]}
    assert code(ec2.create_security_group, GroupName="g", Description="g").endswith(".Duplicate")
    run(SecurityGroupIds=[group["GroupId"]])
    address = listed(ec2)[0]["PublicIpAddress"], 22
    with pytest.raises(TimeoutError):
        socket.create_connection(address, 0.3)
    ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
    own = {"IpProtocol": "-1", "UserIdGroupPairs": [group]}
    ec2.authorize_security_group_ingress(IpPermissions=[ssh, own], **group)
    ec2.authorize_security_group_egress(IpPermissions=[own], **group)
    again = code(ec2.authorize_security_group_ingress, IpPermissions=[own], **group)
    assert again == "InvalidPermission.Duplicate"
    with socket.create_connection(address, 30) as connection:
        assert connection.recv(3) == b"SSH"
    assert code(ec2.delete_security_group, **group) == "DependencyViolation"
    aws.living()[0].host.power_off()
    eventually(lambda: aws.living()[0].state == "stopped")


def test_a_capacity_block_must_be_asked_for_as_one(aws, ec2, run):
    aws.no_capacity()
    target = {"CapacityReservationId": aws.add_reservation(aws.large, aws.zones[0], 2, block=True)}
    params = {"CapacityReservationSpecification": {"CapacityReservationTarget": target}}
    params["InstanceType"] = aws.large
    assert code(run, **params) == "InvalidParameterValue"
    params["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
    run(2, **params)
    assert code(run, **params) == "ReservationCapacityExceeded"
    (block,) = ec2.describe_capacity_reservations()["CapacityReservations"]
    assert block["AvailableInstanceCount"] == 0


def test_prices_images_and_quotas(aws, ec2):
    aws.set_price(7, type=aws.large, zone=aws.zones[1], market="spot")
    now = {"StartTime": datetime.now(UTC), "ProductDescriptions": ["Linux/UNIX"]}
    rows = ec2.describe_spot_price_history(InstanceTypes=[aws.large], **now)["SpotPriceHistory"]
    assert [float(row["SpotPrice"]) == 7 for row in rows] == [False, True, False]
    wanted = {"instanceType": aws.large, "regionCode": "us-west-2"}
    filters = [{"Type": "TERM_MATCH", "Field": key, "Value": v} for key, v in wanted.items()]
    products = aws.client("pricing").get_products(ServiceCode="AmazonEC2", Filters=filters)
    assert json.loads(products["PriceList"][0])["product"]["attributes"].items() > wanted.items()
    (kind,) = ec2.describe_instance_types(InstanceTypes=[aws.large])["InstanceTypes"]
    assert kind["NetworkInfo"]["EfaInfo"]["MaximumEfaInterfaces"] == 32
    id = aws.client("ssm").get_parameter(Name=PARAMETER)["Parameter"]["Value"]
    assert "PyTorch 2.13" in ec2.describe_images(ImageIds=[id])["Images"][0]["Name"]
    aws.set_quota(8, type="p4d.24xlarge", market="spot")
    quota = aws.client("service-quotas").get_service_quota(
        ServiceCode="ec2", QuotaCode="L-7212CCBC"
    )
    assert quota["Quota"]["Value"] == 8


def test_a_policy_decides_by_tags(aws, ec2, run):
    def allow(action, **condition):
        return {"Effect": "Allow", "Action": action, "Resource": "*", "Condition": condition}

    aws.policy = {"Statement": [allow("ec2:RunInstances")]}
    others = run()
    assert code(run, **tagged("instance", own="1")) == "UnauthorizedOperation"
    aws.policy["Statement"] += [
        allow("ec2:CreateTags", StringEquals={"ec2:CreateAction": "RunInstances"}),
        allow("ec2:Terminate*", Null={"aws:ResourceTag/own": "false"}),
    ]
    ec2.terminate_instances(InstanceIds=run(**tagged("instance", own="1")))
    assert code(ec2.terminate_instances, InstanceIds=others) == "UnauthorizedOperation"
    assert code(aws.client("ssm").get_parameter, Name=PARAMETER) == "AccessDeniedException"
    aws.identity = "root"
    assert aws.client("sts").get_caller_identity()["Arn"].endswith(":root")
    aws.expire_credentials()
    assert code(aws.client("sts").get_caller_identity) == "ExpiredToken"


def test_a_change_to_what_strangers_own_shows(aws, ec2):
    state = aws.add_strangers("theirs")
    before = state()
    assert aws.leftovers() == []
    ec2.delete_volume(VolumeId=next(id for id in aws.strangers if id.startswith("vol")))
    assert state() != before
