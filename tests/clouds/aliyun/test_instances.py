"""The service's requests for instances, against the simulated cloud."""

import time

import pytest

from gpulaunch.clouds.rented import tags
from gpulaunch.clouds.rented.service import CAPACITY, PRICE, QUOTA, UNSUPPORTED, Refusal, Unanswered
from gpulaunch.errors import CloudError, UsageError

OURS = tags.of_owner("tester")
LOCAL_DISKS = "ecs.gn5-c8g1.14xlarge"


def sent(ecs):
    return ecs.called("RunInstances")[-1].params


def test_one_request_rents_all_with_safe_defaults(ecs, service, rent):
    ids = rent(3)
    assert len(ecs.called("RunInstances")) == 1 and "MinAmount" not in sent(ecs)
    assert sent(ecs).items() >= {
        ("SpotStrategy", "NoSpot"),
        ("SystemDisk.Category", "cloud_essd"),
        ("SystemDisk.Encrypted", "true"),
        ("InternetMaxBandwidthOut", "100"),
        ("HttpTokens", "required"),
    }
    listed = service.instances(ecs.region, OURS)
    assert sorted(map(tags.index_of, listed)) == [0, 1, 2]
    assert all(i.state == "running" and i.public_address and i.private_address for i in listed)
    assert ecs.instances[ids[0]].user_data == "#cloud-config\n# é + / = * ~\n"
    assert ecs.instances[ids[0]].keys == ["ssh-rsa AAAAB3NzaC1yc2E+/="]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"spot": True}, {"SpotStrategy": "SpotAsPriceGo"}),
        (
            {"spot": True, "max_price": 5.6789},
            {"SpotStrategy": "SpotWithPriceLimit", "SpotPriceLimit": "5.678"},
        ),
        ({"spot": True, "protected_hour": False}, {"SpotDuration": "0"}),
        ({"fast_disk": True}, {"SystemDisk.PerformanceLevel": "PL2", "SystemDisk.Size": "461"}),
        (
            {"disk_size": 900, "bandwidth": 5},
            {"SystemDisk.Size": "900", "InternetMaxBandwidthOut": "5"},
        ),
        ({"role": "acs:ram::1:role/trainer"}, {"RamRoleName": "trainer"}),
        ({"jump_host": "gate"}, {"InternetMaxBandwidthOut": "0"}),
        ({"type": LOCAL_DISKS, "encrypt_disk": False}, {"SystemDisk.Category": "cloud_ssd"}),
        ({"job": "9" + "x" * 59}, {"Amount": "1"}),
    ],
)
def test_settings_reach_the_request(ecs, rent, settings, expected):
    rent(**settings)
    assert sent(ecs).items() >= expected.items()


@pytest.mark.parametrize(
    ("type", "cards", "expected"),
    [
        ("ecs.gn8is.2xlarge", None, 1),
        ("ecs.ebmgn8is.32xlarge", None, 2),
        ("ecs.ebmgn8is.32xlarge", 1, 1),
    ],
)
def test_each_network_card_gets_erdma(ecs, rent, type, cards, expected):
    rent(2, type, fabric=True, efa_cards=cards)
    assert list(sent(ecs).values()).count("HighPerformance") == expected
    assert sent(ecs)["NetworkOptions.EnableJumboFrame"] == "true"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"count": 101}, "at most 100 machines"),
        ({"disk_size": 3000}, "at most 2048 GiB"),
        ({"bandwidth": 0}, "no public address"),
        ({"subnet": ("vsw-missing",)}, "cn-beijing has no vsw-missing"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_made(ecs, rent, settings, problem):
    with pytest.raises(UsageError, match=problem):
        rent(**settings)
    assert all(call.action.startswith("Describe") for call in ecs.calls)


def test_a_disk_is_never_left_unencrypted_in_silence(ecs, rent):
    with pytest.raises(Refusal, match="encrypt_disk: false"):
        rent(type=LOCAL_DISKS)
    ecs.has_kms = False
    with pytest.raises(CloudError, match="encrypt_disk: false"):
        rent()
    assert rent(encrypt_disk=False)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("capacity", CAPACITY),
        ("InvalidVSwitchId.IpNotEnough", CAPACITY),
        ("OperationDenied.ResourceControl", CAPACITY),
        ("Zone.NotOnSale", CAPACITY),
        ("unsupported", UNSUPPORTED),
        ("ResourceNotAvailable", UNSUPPORTED),
        ("InvalidInstanceType.ValueNotSupported", UNSUPPORTED),
        ("InvalidInstanceType.ValueUnauthorized", UNSUPPORTED),
        ("InvalidSystemDiskCategory.ValueNotSupported", UNSUPPORTED),
        ("Forbidden.RegionId", UNSUPPORTED),
        ("InvalidSpotAuthorized", UNSUPPORTED),
        ("InvalidSpotAliUid", UNSUPPORTED),
        ("OperationDenied.ZoneNotAllowed", UNSUPPORTED),
        ("zone-quota", UNSUPPORTED),
        ("price", PRICE),
        ("quota", QUOTA),
        ("spot-quota", QUOTA),
    ],
)
def test_refusals_are_told_apart_by_code(ecs, rent, error, kind):
    ecs.fail("RunInstances", error)
    with pytest.raises(Refusal) as refusal:
        rent()
    assert refusal.value.kind == kind and len(ecs.called("RunInstances")) == 1


def test_a_zone_that_cannot_encrypt_is_passed_over(ecs, rent):
    ecs.unencrypted_zones.add(ecs.zones[0])
    with pytest.raises(Refusal, match="encrypt_disk: false") as refusal:
        rent()
    assert refusal.value.kind == UNSUPPORTED and "KMS" not in str(refusal.value)
    assert rent(zone=ecs.zones[1])


def test_a_first_launch_waits_for_a_busy_network(ecs, rent):
    for action, code in [
        ("CreateVpc", "OperationFailed.IdempotentTokenProcessing"),
        ("CreateVpc", "OperationFailed.LastTokenProcessing"),
        ("CreateSecurityGroup", "SystemBusy"),
        ("CreateVSwitch", "OperationFailed.DistibuteLock"),
        ("CreateVSwitch", "InvalidStatus.RouteEntry"),
        ("CreateVSwitch", "CreateVSwitch.IncorrectStatus.cbnStatus"),
        ("CreateVSwitch", "OperationDenied.OtherSubnetProcessing"),
        ("RunInstances", "OperationDenied.CreatingConflict"),
    ]:
        ecs.fail(action, code)
    assert rent() == list(ecs.instances)
    assert len([call for call in ecs.calls if call.error]) == 8


def test_an_instance_that_is_forbidden_as_not_found_is_gone(ecs, service):
    for action in ("DeleteInstances", "ModifyInstanceAutoReleaseTime"):
        ecs.fail(action, "Forbidden.InstanceNotFound")
    service.set_expiry(ecs.region, ["i-gone"], None)
    assert service.terminate(ecs.region, ["i-gone"]) == []


def test_a_lost_reply_rents_one_set(ecs, rent):
    ecs.lose_reply("RunInstances", 2)
    assert sorted(rent(2)) == sorted(ecs.instances)


@pytest.mark.parametrize("error", ["expired", "spot-quota"])
def test_an_error_after_a_lost_reply_leaves_the_doubt(ecs, rent, error):
    ecs.lose_reply("RunInstances")
    ecs.fail("RunInstances", error)
    with pytest.raises(Unanswered, match=ecs.ERRORS[error][0]):
        rent()


def test_listings_read_every_page(ecs, service, rent):
    rent(100)
    rent(30, job="other")
    ecs.calls.clear()
    assert len({instance.id for instance in service.instances(ecs.region, OURS)}) == 130
    assert len(ecs.calls) == 2
    service.terminate(ecs.region, list(ecs.instances))
    assert not ecs.billing()


def test_a_new_instance_that_reads_stopped_is_starting(ecs, service, order):
    ecs.boot_delay, ecs.initializing = 3600, 400
    [id] = service.launch(ecs.region, service.prepare(order()))
    ecs.instances[id].launched_at -= 201
    assert ecs.ask("ecs:DescribeInstances")["Instances"]["Instance"][0]["Status"] == "Stopped"
    assert [each.state for each in service.instances(ecs.region, OURS)] == ["starting"]


def test_releasing_waits_for_a_new_instance(ecs, service, rent):
    ecs.initializing = 3600
    ecs.after_call.append(lambda call: call.error and setattr(ecs, "initializing", 0))
    service.terminate(ecs.region, rent(2))
    errors = [call.error for call in ecs.called("DeleteInstances")]
    assert errors == ["IncorrectInstanceStatus.Initializing", None] and not ecs.billing()


def test_one_that_is_gone_or_unlisted_does_not_spare_the_others(ecs, service, rent):
    old = rent(3)
    ecs.reclaim(ecs.instances[old[0]])
    ecs.read_lag(50)
    service.terminate(ecs.region, old + rent(2))
    assert not ecs.billing()
    service.terminate(ecs.region, old)


@pytest.mark.parametrize("lost", ["", "StopInstances", "StartInstances"])
def test_stopping_ends_the_charge_and_starting_brings_a_new_address(ecs, service, rent, lost):
    ids = rent(2, spot=True)
    before = {i.public_address for i in service.instances(ecs.region, OURS)}
    ecs.lose_reply(lost)
    service.stop(ecs.region, ids)
    assert len(ecs.living()) == 2 and not ecs.billing()
    service.start(ecs.region, ids)
    assert len(ecs.billing()) == 2
    assert before.isdisjoint(service.assign_public_ip(service.instances(ecs.region, OURS)).values())


def test_a_stop_that_keeps_billing_is_an_error(ecs, service, rent):
    ids = rent(type=LOCAL_DISKS, encrypt_disk=False)
    with pytest.raises(CloudError, match=r"(?s)go on billing.*gpulaunch down"):
        service.stop(ecs.region, ids)


def test_a_machine_that_shut_itself_down_bills_until_it_is_stopped(ecs, service, rent):
    [id] = rent()
    ecs.stop(ecs.instances[id], "shutdown")
    assert ecs.billing()
    [listed] = service.instances(ecs.region, OURS)
    assert listed.state == "stopped" and "still billing" in listed.reason
    service.stop(ecs.region, [id])
    assert not ecs.billing()


def test_starting_can_find_no_stock(ecs, service, rent):
    service.stop(ecs.region, ids := rent(2))
    ecs.no_capacity(left=1)
    with pytest.raises(Refusal, match="NoStock"):
        service.start(ecs.region, ids)
    assert not ecs.billing()


def test_a_spot_notice_shows_from_outside(ecs, service, rent):
    [id] = rent(spot=True)
    ecs.notice(ecs.instances[id], 300)
    assert "taking this spot instance back" in service.instances(ecs.region, OURS)[0].reason


@pytest.mark.parametrize(
    ("ahead", "earliest", "latest"),
    [(60, 1800, 2100), (7200, 7200, 7260), (10**9, 1090 * 86400, 1095 * 86400)],
)
def test_the_release_time_is_within_bounds_and_never_early(
    ecs, service, rent, ahead, earliest, latest
):
    now = time.time()
    [at_launch], [later] = rent(expiry=now + ahead), rent()
    service.set_expiry(ecs.region, [later, "i-gone"], now + ahead)
    for id in (at_launch, later):
        assert now + earliest <= ecs.instances[id].details["release_at"] <= time.time() + latest
    service.set_expiry(ecs.region, [later], None)
    ecs.release_due(now + 10**9)
    assert [instance.id for instance in ecs.billing()] == [later]


def test_a_reservation_decides_the_zone(ecs, service, order, rent):
    ecs.places[ecs.region].reservations["crp-1"] = ecs.small, ecs.zones[2], 2
    ecs.no_capacity()
    made = order(reservation="crp-1")
    [offer] = service.offers(ecs.region, [made.offer.type], False, made.rental)
    assert len(rent(2, zone=offer.zone, reservation="crp-1")) == 2
