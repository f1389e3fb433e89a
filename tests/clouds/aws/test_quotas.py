"""vCPU quotas: which one holds, how much to ask for, and machines that are slow to free theirs."""

import pytest

from gpulaunch.clouds.rented.renting import OfferFailover
from gpulaunch.clouds.rented.service import QUOTA_HELD, InstanceType, Offer, Refusal
from gpulaunch.spec.rental import Rental
from support import eventually

UP = ("up", "job", "--cloud", "aws", "--yes", "--spot")


def test_the_advice_for_h100s_names_their_own_quota_and_leaves_room(cli, aws):
    h100s = ("--instance-type", aws.large, "--machines", 2)
    advice = "--quota-code L-C4BD4855 --desired-value 768"
    aws.set_quota(0)
    assert advice in cli(*UP, *h100s, status=3).stderr
    assert not aws.called(aws.LAUNCH)
    aws.set_quota(1000, type="p4d.24xlarge")
    assert advice in cli("doctor", "--cloud", "aws", "--spot", *h100s, status=3).stdout
    assert advice in cli(*UP, *h100s, status=3).stderr
    assert aws.leftovers() == []


def test_a_launch_waits_for_machines_that_are_ending_and_stays_with_spot(cli, aws):
    aws.set_quota(4, market="spot")
    earlier = aws.add_instance({"Name": "earlier"}, InstanceMarketOptions={"MarketType": "spot"})
    error = cli(*UP, "--wait-for-capacity", "2h", status=3).stderr
    assert "4 are in use" in error and "--desired-value 12" in error

    aws.calls.clear()
    aws.shutdown_delay = 3600
    aws.terminate(earlier)
    launcher = cli.start(*UP, "--on-demand-fallback")
    eventually(lambda: len(aws.called(aws.LAUNCH)) > 1)
    aws.hurry()
    said = launcher.communicate()[1]
    assert launcher.returncode == 0, said
    assert [instance.market for instance in aws.living()] == ["spot"]
    assert "machines that are ending" in said
    assert said.count("no room for a spare") == 1


@pytest.mark.parametrize("is_first", [True, False])
def test_the_wait_for_a_quota_to_come_free_has_an_end(is_first):
    offers = [Offer("r", zone, InstanceType("t"), spot) for spot in (True, False) for zone in "ab"]
    failover = OfferFailover(Rental(spot=True), 0, waits_for_quota=is_first)

    def tried(now):
        for offer in failover.round(offers, now):
            failover.refused(offer, Refusal(QUOTA_HELD, "in use"))
            yield offer.spot

    assert list(tried(0)) == [True]
    assert (failover.pause(0, 60) is not None) == is_first  # A run asks again by itself.
    assert list(tried(3600)) == [True, False]
    assert failover.pause(3600, 60) is None
