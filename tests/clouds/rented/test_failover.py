"""Walking the offers: each kind of refusal has its own answer."""

import pytest

from support import eventually


def code(cloud, kind):
    return cloud.ERRORS[kind][0]


def asked_in(cloud):
    """The zone of each launch request, in order."""
    return [cloud.zone_of(call) for call in cloud.called(cloud.LAUNCH)]


@pytest.mark.default_cloud("aliyun")
def test_zones_and_regions_are_tried_cheapest_first(user, cloud):
    near, far = list(cloud.regions)[:2]
    order = [cloud.zones[2], cloud.regions[far][1], cloud.zones[0]]
    for cents, zone in enumerate(order, 2):
        cloud.set_price(cents / 100, zone=zone, market="spot")
    for zone in order[:2]:
        cloud.no_capacity(1, zone=zone)  # One machine is no use.
    errors = user.up("--spot", "--region", f"{near},{far}").stderr
    assert asked_in(cloud) == order
    assert all(zone in errors for zone in order)
    assert user.has_one_set().market == "spot"
    assert len(cloud.instances) == 2
    user.down()
    user.has_nothing()


@pytest.mark.full
def test_another_type_is_taken_when_the_first_has_run_out(user, cloud):
    cloud.no_capacity(type=cloud.small)
    user.up(type=f"{cloud.large},{cloud.small}", machines=1)
    assert user.tried() == [code(cloud, "capacity")] * len(cloud.zones) + [None]
    assert user.has_one_set(1).type == cloud.large


@pytest.mark.default_cloud("aws")
def test_with_no_capacity_anywhere_it_reports_each_try_and_keeps_to_spot(user, cloud):
    cloud.no_capacity(market="spot")
    errors = user.up("--spot", type=cloud.large, status=3).stderr
    report = errors[errors.index("error:") :]
    assert all(zone in report for zone in cloud.zones)
    assert "--on-demand-fallback" in report
    assert not cloud.instances
    user.has_nothing()


@pytest.mark.full
def test_on_demand_comes_on_request_and_only_after_all_spot_offers(user, cloud):
    cloud.no_capacity(market="spot")
    user.up("--spot", "--on-demand-fallback", machines=1)
    assert user.tried() == [code(cloud, "capacity")] * len(cloud.zones) + [None]
    assert user.has_one_set(1).market == "on-demand"


@pytest.mark.full
def test_a_quota_ends_the_search_in_that_region(user, cloud):
    near, far = list(cloud.regions)[:2]
    cloud.fail(cloud.LAUNCH, "quota", times=None, region=near)
    user.up("--region", f"{near},{far}", machines=1)
    assert [call.region for call in cloud.called(cloud.LAUNCH)] == [near, far]
    assert user.has_one_set(1).region == far


@pytest.mark.default_cloud("aws")
def test_a_quota_that_is_too_small_is_named_and_not_waited_for(user, cloud):
    cloud.set_quota(cloud.types[cloud.small].vcpus)
    errors = user.up("--wait-for-capacity", "2h", status=3).stderr
    assert "quota" in errors[errors.index("error:") :].lower()
    assert len(user.tried()) <= 1
    user.has_nothing()


@pytest.mark.full
def test_a_price_that_rises_past_the_cap_moves_on_without_raising_it(user, cloud):
    cloud.set_price(0.5, market="spot")
    cloud.set_price(0.4, market="spot", zone=cloud.zones[0])
    user.at(cloud.LAUNCH, do=lambda call: cloud.set_price(0.61, zone=cloud.zones[0]))
    user.up("--spot", "--max-price", "0.6", machines=1)
    assert user.tried() == [code(cloud, "price"), None]
    assert user.has_one_set(1).zone != cloud.zones[0]


@pytest.mark.full
def test_offers_above_the_cap_are_never_asked_for(user, cloud):
    cloud.set_price(5)
    assert "--max-price" in user.up("--max-price", "4.99", status=3).stderr
    assert user.tried() == []


@pytest.mark.default_cloud("aliyun")
def test_throttling_is_waited_out_in_the_same_zone_with_the_same_token(user, cloud, patient):
    cloud.throttle(cloud.LAUNCH, 3)
    cloud.throttle(cloud.LIST, 1)
    user.up()
    first, *others = cloud.called(cloud.LAUNCH)
    assert len(others) == 3
    assert {call.params["ClientToken"] for call in others} == {first.params["ClientToken"]}
    assert len(set(asked_in(cloud))) == 1
    user.has_one_set()


@pytest.mark.full
def test_a_machine_that_dies_while_starting_takes_its_set_along_first(user, cloud, patient):
    at_launch = []
    cloud.before_call.append(
        lambda c: c.action == cloud.LAUNCH and at_launch.append(cloud.living())
    )
    cloud.die_while_starting()
    user.up(env={"GPULAUNCH_SETTLE_TIMEOUT": "8"})
    assert at_launch == [[], []]
    assert user.has_one_set().zone == asked_in(cloud)[1] != asked_in(cloud)[0]
    user.down()
    user.has_nothing()


@pytest.mark.full
def test_it_waits_until_there_is_capacity(user, cloud):
    cloud.no_capacity()
    process = user.start_up("--spot", "--on-demand-fallback", "--wait-for-capacity", "2h")
    cloud.restore_capacity(market="on-demand")
    eventually(lambda: len(user.tried()) > len(cloud.zones))
    cloud.restore_capacity(zone=cloud.zones[1])
    user.finish(process, 0)
    instance = user.has_one_set()
    assert (instance.zone, instance.market) == (cloud.zones[1], "spot")


@pytest.mark.full
def test_waiting_for_capacity_has_an_end(user, cloud):
    cloud.no_capacity()
    user.up("--wait-for-capacity", "5s", status=3)
    assert len(user.tried()) > len(cloud.zones)
    user.has_nothing()


@pytest.mark.full
def test_a_zone_that_lacks_the_type_is_not_asked(user, cloud):
    cloud.withdraw(type=cloud.small, zone=cloud.zones[0])
    user.up("--spot", machines=1)
    assert asked_in(cloud) == [cloud.zones[1]]


@pytest.mark.full
def test_a_refusal_of_the_credentials_ends_the_launch_at_once(user, cloud):
    cloud.fail(cloud.LAUNCH, "denied", times=None)
    assert code(cloud, "denied") in user.up(status=3).stderr
    assert len(user.tried()) == 1
    user.has_nothing()
