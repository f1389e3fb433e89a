"""Types, stock, prices, quotas and images."""

import pytest

from gpulaunch.clouds.aliyun.service import AliyunService
from gpulaunch.clouds.rented.offers import survey
from gpulaunch.clouds.rented.service import CAPACITY, UNSUPPORTED, Refusal
from gpulaunch.errors import UsageError
from gpulaunch.spec.rental import Rental
from testbed.aliyun.catalog import GPU_IMAGE, PLAIN_IMAGE, TYPES


@pytest.fixture
def offers(ecs, service):
    def find(spot, **settings):
        types = service.instance_types(ecs.region, [ecs.small])
        return service.offers(ecs.region, types, spot, Rental(**settings))

    return find


def test_types_come_from_the_cloud(ecs, service):
    with_gpus = {kind.name: kind for kind in service.instance_types(ecs.region, [])}
    assert with_gpus.keys() == {name for name, kind in TYPES.items() if kind.gpus}
    kind = with_gpus["ecs.ebmgn8is.32xlarge"]
    assert (kind.gpu, kind.gpus, kind.gpu_mib, kind.fabric, kind.cards) == ("L20", 8, 49152, 2, 2)
    assert len(service.instance_types(ecs.region, [*TYPES, "ecs.none"])) == len(TYPES) > 10


@pytest.mark.parametrize("currency", ["CNY", "USD"])
@pytest.mark.parametrize("market", ["spot", "on-demand"])
def test_prices_are_the_newest_with_the_accounts_currency(ecs, offers, market, currency):
    ecs.currency = currency
    assert [(offer.zone, offer.price, offer.currency) for offer in offers(market == "spot")] == [
        (zone, ecs.price(ecs.small, zone, market), currency) for zone in ecs.zones
    ]


def test_a_price_that_cannot_be_had_is_unknown(ecs, offers):
    ecs.fail("DescribeSpotPriceHistory", "denied", None)
    assert offers(True)[1].price == ecs.price(ecs.small, ecs.zones[1], "spot")
    ecs.currency = ""
    assert {offer.price for offer in offers(True)} == {None}
    ecs.currency = "CNY"
    ecs.fail("DescribePrice", "denied", None)
    assert {offer.price for offer in offers(False)} == {None}


def test_a_sold_out_zone_is_shown_and_gets_no_vswitch(ecs, offers, rent):
    ecs.shows_shortages = True
    ecs.no_capacity(zone=ecs.zones[0], market="spot")
    ecs.withdraw(zone=ecs.zones[2])
    assert [offer.stock for offer in offers(True)] == ["sold out", "in stock"]
    with pytest.raises(Refusal, match="sold out") as refusal:
        rent(spot=True)
    assert refusal.value.kind == CAPACITY and not ecs.places[ecs.region].switches
    assert rent(spot=False)


@pytest.mark.parametrize(
    ("gpus", "type"), [("H20:1", "ecs.gn8v.4xlarge"), ("A100:8", "ecs.gn7e-c16g1.32xlarge")]
)
def test_gpus_are_found_by_their_usual_names(ecs, service, gpus, type):
    found = survey(service, Rental(gpus=gpus), [ecs.region])
    assert {offer.type.name for offer in found.offers} == {type}


def test_a_type_that_the_image_is_not_for_is_passed_over(ecs, rent):
    ecs.unsuited_images.add((GPU_IMAGE, ecs.large))
    with pytest.raises(Refusal, match="--image") as refusal:
        rent(type=ecs.large)
    assert refusal.value.kind == UNSUPPORTED and not ecs.places[ecs.region].vpcs
    assert rent()


def test_the_default_zone_yields_to_a_setting(ecs, offers, monkeypatch):
    monkeypatch.setenv("ALIYUN_DEFAULT_ZONE", ecs.zones[1])
    assert [offer.zone for offer in offers(False)] == [ecs.zones[1]]
    assert ecs.zones[2] in [offer.zone for offer in offers(False, zone=(ecs.zones[2],))]


@pytest.mark.parametrize(
    ("zone", "region"),
    [
        ("cn-beijing-h", "cn-beijing"),
        ("ap-southeast-1a", "ap-southeast-1"),
        ("cn-wuhan-lr-a", "cn-wuhan-lr"),
    ],
)
def test_a_zones_region(zone, region):
    assert AliyunService().region_of(zone) == region


def test_built_in_images_are_alibabas_newest_and_no_strangers(ecs, service):
    for _ in range(60):
        ecs.add_image(GPU_IMAGE.replace("2026", "2024"), created="2024-01-01", owner="system")
    ecs.places[ecs.region].images.sort(key=lambda image: image["CreationTime"])
    ecs.add_image(GPU_IMAGE.replace("2026", "2027"), created="2027-01-01")
    found = [service.find_image(ecs.region, e.source(ecs.region), e.owner) for e in service.images]
    assert [(i.id, i.disk_size, i.user) for i in found] == [
        (GPU_IMAGE, 100, "root"),
        (PLAIN_IMAGE, 20, "root"),
        (PLAIN_IMAGE.replace("22_04", "24_04"), 20, "root"),
    ]


def test_images_by_id_pattern_owner_and_family(ecs, service):
    def find(source, owner="", region=ecs.region):
        return getattr(service.find_image(region, source, owner), "id", None)

    old, new = ecs.add_image("lab-1"), ecs.add_image("lab-2", created="2026-02-01")
    shared = ecs.add_image("lab-3", created="2026-03-01", owner="others", ImageOwnerId=42)
    bought = ecs.add_image("aiacc-dlimg:1.5.0", owner="marketplace")
    assert [find("lab-*"), find("lab-1"), find("lab"), find("lab-*", "42")] == [
        new,
        old,
        None,
        shared,
    ]
    assert [find(old), find(bought), find("aiacc-*", "marketplace")] == [old, bought, bought]
    assert find("acs:ubuntu_22_04_x64") == PLAIN_IMAGE
    assert find(old, region="cn-hangzhou") is None


def test_images_that_cannot_work_are_refused(ecs, service):
    bare = ecs.add_image("bare", IsSupportCloudinit=False)
    for source, owner, problem in [
        (bare, "", "cloud-init"),
        ("/a/b", "", "parameter"),
        ("x", "amazon", "cannot own"),
    ]:
        with pytest.raises(UsageError, match=problem):
            service.find_image(ecs.region, source, owner)
