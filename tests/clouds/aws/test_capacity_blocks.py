"""A Capacity Block is paid for already, and AWS ends its machines 30 minutes before it ends."""

import json
import time

import pytest

from gpulaunch.clouds.rented.ledger import Ledger
from supervisor.drill import Drill

TYPE = "p5.4xlarge"
MARGIN = 35 * 60


def block(aws, seconds, **more):
    """Add one that can be used for that long. Returns the options for it, and its description."""
    end = int(time.time()) + MARGIN + seconds
    name = aws.add_reservation(TYPE, aws.zones[1], 2, block=True, EndDate=end, **more)
    options = ("--cloud", "aws", "--instance-type", TYPE, "--reservation", name)
    return options, aws.reservations[name]


def deadlines(aws):
    told = json.loads((aws.living()[0].host.home / ".gpulaunch-limits.json").read_text())
    return {Ledger.load("aws", "job").deadline, told["deadline"]}


def test_its_end_is_the_deadline_and_it_costs_nothing_more(cli, aws):
    options, held = block(aws, 7200)
    limits = ("--max-cost", 0.01, "--max-price", 50, "--max-time", "3h")
    said = cli("up", "job", *options, *limits, "--yes").stderr
    assert "prepaid" in said and "unknown" not in said and "with their disks" in said
    assert deadlines(aws) == {held["EndDate"] - MARGIN}
    assert Ledger.load("aws", "job").bill.rate() == 0
    assert "prepaid" in cli("ls").stdout

    cli("extend", "job", "--time", "10h", "--yes")
    assert deadlines(aws) == {held["EndDate"] - MARGIN}
    held["EndDate"] += 3600  # The user has bought an extension.
    cli("extend", "job")
    assert deadlines(aws) == {held["EndDate"] - MARGIN}
    cli("stop", "job")
    assert "prepaid" in cli("start", "job", "--yes").stderr
    assert deadlines(aws) == {held["EndDate"] - MARGIN}


def test_one_that_has_not_begun_or_is_ending_says_so(cli, aws):
    options, _ = block(aws, 90_000, state="scheduled", StartDate=4102486200)
    assert "starts at 2100-01-01 11:30 UTC" in cli("up", "job", *options, "-y", status=3).stderr
    options, _ = block(aws, -60)
    assert "is over, or about to be" in cli("up", "job", *options, "-y", status=2).stderr
    assert not aws.called("RunInstances")


@pytest.mark.full
def test_a_run_saves_and_is_collected_before_the_block_ends(cli, aws):
    options, held = block(aws, 7200)
    drill = Drill(cli).start(*options)
    drill.training()
    held["EndDate"] = time.time() + MARGIN + 60
    cli("extend", "job")
    drill.wait(lambda: drill.record.is_over)
    assert "limit" in drill.record.error
    assert list(drill.record.outputs.root.glob("checkpoints/step-*/shard-0"))
    assert "prepaid" in cli("status", "job").stdout
    assert aws.leftovers() == []
