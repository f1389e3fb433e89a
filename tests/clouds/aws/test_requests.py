"""Requests and replies against what EC2's API model says of them. No machine boots."""

import gzip
import json
from dataclasses import replace
from importlib.resources import files

import pytest

from gpulaunch.clouds.aws import catalog, offers, requests
from gpulaunch.clouds.aws.api import Api
from gpulaunch.clouds.aws.service import AwsService
from gpulaunch.clouds.rented import tags
from gpulaunch.clouds.rented.service import (
    CAPACITY,
    UNSUPPORTED,
    LaunchRequest,
    Offer,
    Refusal,
    Unanswered,
)
from gpulaunch.errors import CloudError, UsageError
from gpulaunch.spec.rental import Rental
from testbed import cloud as simulated


@pytest.fixture
def service(aws):
    aws.sshd_delay = 3600
    return AwsService()


@pytest.fixture
def order(aws, service):
    [kind] = service.instance_types(aws.region, ["p5.4xlarge"])
    image = service.find_image(aws.region, aws.add_image(aws.region, "own"), "")
    offer, own = Offer(aws.region, aws.zones[0], kind, False), tags.of_job("me", "job", "id")
    return LaunchRequest(
        "job", "id", "me", 1, offer, image, Rental(), False, False, "", "", own, "token"
    )


def test_a_launch_matches_its_reservation(aws, service, order):
    Api().call(aws.region, "ec2:CreatePlacementGroup", {"GroupName": "a", "Strategy": "cluster"})
    for kind in (
        {"Interruptible": True},
        {"Tenancy": "dedicated"},
        {"PlacementGroupArn": f"arn:aws:ec2:{aws.region}:123456789012:placement-group/a"},
    ):
        name = aws.add_reservation("p5.4xlarge", aws.zones[0], 1, **kind)
        request = service.prepare(replace(order, rental=Rental(reservation=name)))
        with pytest.raises(CloudError, match="DryRunOperation"):
            service.launch(aws.region, request | {"DryRun": True})


def test_a_reservation_that_is_yet_to_begin_is_waited_for(aws, service, order):
    for state, kind in {"delayed": CAPACITY, "assessing": CAPACITY, "failed": UNSUPPORTED}.items():
        name = aws.add_reservation("p5.4xlarge", aws.zones[0], 1, state=state)
        with pytest.raises(Refusal) as refusal:
            service.check(replace(order, rental=Rental(reservation=name)))
        assert refusal.value.kind == kind


def test_errors_are_told_apart_by_code(aws, service, order):
    request = service.prepare(order) | {"DryRun": True}

    def error_after(code):
        aws.fail("RunInstances", code)
        with pytest.raises(CloudError) as failure:
            service.launch(aws.region, request)
        return failure.value

    assert error_after("InsufficientVolumeCapacity").kind == CAPACITY
    assert error_after("RequestThrottled").code == "DryRunOperation"
    assert isinstance(error_after("RequestTimeout"), Unanswered)
    assert error_after("InvalidClientTokenId").is_denial
    assert not error_after("InvalidAuthorizationRule").is_denial


def test_a_group_that_keeps_the_workers_from_calling_each_other_is_refused(aws, service, order):
    group = aws.do("CreateSecurityGroup", GroupName="mine", Description="mine")["GroupId"]
    anyone = [{"IpProtocol": "-1", "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}]
    aws.do("AuthorizeSecurityGroupIngress", GroupId=group, IpPermissions=anyone)
    order = replace(order, is_cluster=True, rental=Rental(security_group=(group,)))
    service.check(order)
    aws.groups(aws.region)[group]["IpPermissionsEgress"].clear()
    with pytest.raises(UsageError, match=r"itself \(egress\)"):
        service.check(order)


def test_encryption_is_asked_for_or_left_out(service, order):
    def disk(**settings):
        request = service.prepare(replace(order, rental=Rental(**settings)))
        return request["BlockDeviceMappings"][0]["Ebs"]

    assert disk()["Encrypted"] and "Encrypted" not in disk(encrypt_disk=False)


def test_fast_disks_load_as_fast_as_their_number_allows(aws, service, order):
    order = replace(order, rental=Rental(fast_disk=True))
    for count, rate in {1: 300, 16: 156, 26: None}.items():
        request = service.prepare(replace(order, count=count))
        assert request["BlockDeviceMappings"][0]["Ebs"].get("VolumeInitializationRate") == rate


def test_a_launch_goes_on_without_a_loading_rate_that_is_refused(aws, service, order):
    usual = aws.api_run_instances

    def run_instances(call):
        if "VolumeInitializationRate" in call.params["BlockDeviceMappings"][0]["Ebs"]:
            text = "You've reached your quota for the cumulative volume initialization rate."
            raise simulated.Refusal("InvalidParameterValue", text)
        return usual(call)

    aws.api_run_instances = run_instances
    request = service.prepare(replace(order, rental=Rental(fast_disk=True)))
    assert service.launch(aws.region, request) == list(aws.instances)
    first, second = (call.params for call in aws.called("RunInstances"))
    assert second["BlockDeviceMappings"][0]["Ebs"]["Throughput"] == 1000
    assert second["ClientToken"] == first["ClientToken"]
    service.terminate(aws.region, list(aws.instances))


def test_an_image_that_would_never_accept_a_login_is_refused(aws, service):
    for fields in ({"Platform": "windows"}, {"RootDeviceType": "instance-store"}):
        image = aws.add_image(aws.region, "odd")
        aws.images[aws.region][image] |= fields
        with pytest.raises(UsageError, match="is not Linux with an EBS root disk"):
            service.find_image(aws.region, image, "")


@pytest.mark.parametrize(
    ("zone", "region", "border"),
    [
        ("us-east-1a", "us-east-1", None),
        ("us-gov-west-1b", "us-gov-west-1", None),
        ("eusc-de-east-1a", "eusc-de-east-1", None),
        ("us-west-2-lax-1a", "us-west-2", "us-west-2-lax-1"),
    ],
)
def test_a_zones_region_and_addresses(zone, region, border):
    assert AwsService().region_of(zone) == region
    request = requests.allocate_address(tags.of_job("me", "job", "id"), "i-0", zone)
    assert request.get("NetworkBorderGroup") == border


def test_the_credentials_of_a_container_count(home, monkeypatch):
    assert not AwsService().is_configured()
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://127.0.0.1:9")
    assert AwsService().is_configured()


def test_the_built_in_types_are_as_ec2_describes_them():
    data = (files("moto") / "ec2/resources/instance_types.json.gz").read_bytes()
    described = json.loads(gzip.decompress(data))
    assert [offers._instance_type(described[t.name]) for t in catalog.TYPES] == list(catalog.TYPES)
