"""The settings for renting, and the decisions that need no cloud."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulaunch import UsageError
from gpulaunch.clouds.rented import tags
from gpulaunch.clouds.rented.renting import OfferFailover
from gpulaunch.clouds.rented.service import (
    CAPACITY,
    QUOTA,
    UNSUPPORTED,
    Instance,
    InstanceType,
    Offer,
    Refusal,
)
from gpulaunch.spec import settings
from gpulaunch.spec.rental import Rental
from support import write


def resolve(**plain):
    return settings.resolve(settings.arguments(**plain))


@pytest.mark.parametrize(
    "key, text, value",
    [
        ("max_time", "1h30m", 5400),
        ("max_time", "1 H 30 min", 5400),
        ("max_time", "1.5d", 129_600),
        ("idle_timeout", "off", None),
        ("max_cost", "$1,200.50", 1200.5),
        ("max_price", ".5", 0.5),
        ("disk_size", "500GB", 500),
        ("disk_size", "2TB", 2048),
        ("gpus", "H100 : 8", "H100:8"),
        ("gpus", "RTX PRO 6000:2", "RTX PRO 6000:2"),
        ("gpus", "A10", "A10"),
        ("gpus", "8", "8"),
        ("region", "US-East-1, us-west-2", ("us-east-1", "us-west-2")),
        ("ssh_range", "203.0.113.7", ("203.0.113.7/32",)),
    ],
)
def test_values_are_read_as_people_write_them(home, key, text, value):
    assert resolve(**{key: text})[key] == value


@pytest.mark.parametrize(
    "key, text",
    [
        *(
            ("max_time", text)
            for text in ("30", "0h", "1m1h", "1h1h", "1:30:00", "-1h", "2 months")
        ),
        *(("max_cost", text) for text in ("0", "12,50", "1e9", "nan", "¥50", "5k", "")),
        *(("gpus", text) for text in ("H100:0", "H100:eight", ":", "8:H100")),
        ("disk_size", "500MB"),
        ("region", "us-east-1;id"),
        ("ssh_range", "203.0.113.7/24"),
        ("jump_host", "-oProxyCommand=x"),
        ("owner", "*"),
    ],
)
def test_a_value_that_could_be_misread_is_refused(home, key, text):
    with pytest.raises(UsageError, match=key):
        resolve(**{key: text})


def test_a_cloud_has_its_own_section_of_the_config(home, monkeypatch):
    write(home / "config.yaml", "gpus: L4\naws: {region: eu-west-1}\naliyun: {region: cn-beijing}")
    assert "region" not in resolve()
    assert resolve(cloud="aliyun")["region"] == ("cn-beijing",)
    monkeypatch.setenv("GPULAUNCH_REGION", "us-east-2")
    chosen = resolve(cloud="aws", instance_type="p5.48xlarge")
    assert chosen["region"] == ("us-east-2",) and "gpus" not in chosen


@pytest.mark.parametrize(
    "image, cause",
    [
        ("{user: ubuntu}", "expected aws or aliyun"),
        ("{aws: [ami-1]}", "start with a region"),
        ("{aws: {us-east-1: ''}}", "expected an id"),
        ("{aws: ami-1, login: me}", "unknown key"),
        ("{aws: ami-1, activate: conda\xa0activate}", "no-break space"),
    ],
)
def test_a_bad_image_entry_is_refused_with_its_line(home, image, cause):
    write(home / "config.yaml", f"images:\n  mine: {image}")
    with pytest.raises(UsageError, match=f"config.yaml:2: .*{cause}"):
        settings.own_images("aws")


@given(st.lists(st.integers(0, 1023), min_size=1, max_size=20, unique=True).map(sorted))
def test_each_machine_finds_its_index_in_the_tags(indexes):
    labels = tags.of_order(indexes, "token")
    machines = [Instance("i", "r", "z", "t", "running", labels, n, 0) for n in range(len(indexes))]
    assert [tags.index_of(machine) for machine in machines] == indexes


def offer(zone, price=1, spot=True):
    return Offer(zone[0], zone, InstanceType("type"), spot, price, "USD")


def walk_round(walk, offers, now, answers):
    tried = []
    for one in walk.round(offers, now):
        tried.append(one.zone + "*" * (not one.spot))
        walk.refused(one, Refusal(answers.get(one.zone, CAPACITY), "no"))
    return tried


def test_each_refusal_has_its_own_consequence():
    offers = [*map(offer, ("a1", "a2", "a3", "b1", "b2")), offer("b3", 9), offer("b1", 2, False)]
    rental = Rental(spot=True, wait_for_capacity=100, max_price=5)
    walk, answers = OfferFailover(rental, 0), {"a1": UNSUPPORTED, "a2": QUOTA}
    assert walk_round(walk, offers, 0, answers) == ["a1", "a2", "b1", "b2"]
    assert (walk.pause(10, 60), walk.pause(70, 60)) == (60, 30)
    assert walk_round(walk, offers, 100, answers) == ["a2", "b1", "b2", "b1*"]
    assert walk.pause(100, 60) is None
    assert "b3 at $9.00/h: above the price limit" in str(walk.failure("AWS", 2))


def test_a_quota_is_not_waited_for():
    walk = OfferFailover(Rental(spot=True, wait_for_capacity=3600), 0)
    assert walk_round(walk, [offer("a1"), offer("a2")], 0, {"a1": QUOTA}) == ["a1"]
    assert walk.pause(0, 60) is None
