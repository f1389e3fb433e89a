"""A controller for a job that has an image and an --ssh-range of its own."""

import pytest
from controller.rented import check_weights, finish, hand_over, workers

from supervisor.drill import Drill
from supervisor.troubles import new_address
from support import eventually, write
from testbed.cloud.host import LAPTOP, PUBLIC_RANGE


@pytest.mark.full
def test_the_laptop_is_opened_at_another_address(cloud, cli, home, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "6")
    drill = Drill(cli)
    image = cloud.add_image(region=cloud.region, name="the team's")
    write(home / "config.yaml", f"images: {{mine: {{{cloud.name}: {image}}}}}")
    boss, _ = hand_over(cli, cloud, "--image", "mine", "--ssh-range", LAPTOP)
    with new_address(cloud, monkeypatch):
        assert "gpulaunch allow job ADDRESS" in cli("status", "job").stderr

    assert cli("allow", "job", PUBLIC_RANGE).stderr == ""

    assert PUBLIC_RANGE in [rule.source for rule in cloud.rules(*workers(cloud))]
    finish(cloud)
    eventually(lambda: boss.state == "stopped", 180)
    cli("allow", "job", "203.0.113.7")
    assert boss.state == "stopped"
    assert "203.0.113.7/32" in [rule.source for rule in cloud.rules(boss)]
    cli("attach", "job")
    check_weights(drill.record.outputs.root)
    assert cloud.leftovers() == []
