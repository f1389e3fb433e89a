"""A `down` from a second computer, while the first has a live run."""

import os
import signal

import pytest

from supervisor.drill import on
from support import eventually


@pytest.fixture
def elsewhere(tmp_path):
    return {"GPULAUNCH_HOME": str(tmp_path / "second computer")}


def ends_as_released(drill, cloud):
    eventually(lambda: drill.record.is_over or len(cloud.instances) > 1)
    assert len(cloud.instances) == 1
    assert drill.record.state == "cancelled"
    assert "on another computer" in drill.cli("attach", "job", status=130).stderr
    assert cloud.leftovers() == []


@pytest.mark.default_cloud("aliyun")
def test_a_supervisor_that_slept_through_it_rents_nothing(drill, cloud, elsewhere):
    drill.start(*on(cloud), "--spot").training()
    os.kill(supervisor := drill.supervisor(), signal.SIGSTOP)
    try:
        drill.cli("down", "job", env=elsewhere)
        drill.cli("gc", "--yes", "--cloud", cloud.name, env=elsewhere)
        for instance in cloud.instances.values():  # As they are after an hour.
            instance.unlisted = 10**6
    finally:
        os.kill(supervisor, signal.SIGCONT)
    ends_as_released(drill, cloud)


@pytest.mark.full
def test_a_supervisor_that_takes_over_after_it_rents_nothing(drill, aws, elsewhere):
    drill.start(*on(aws), "--spot").training()
    drill.kill_supervisor()
    drill.cli("down", "job", env=elsewhere)
    drill.cli("attach", "job", status=130)
    ends_as_released(drill, aws)


@pytest.mark.full
def test_a_replacement_that_crosses_it_is_given_back(drill, aws, elsewhere):
    def down_first(call):
        if call.action == aws.LAUNCH:
            drill.cli("down", "job", env=elsewhere)

    drill.start(*on(aws), "--spot").training()
    aws.before_call.append(down_first)
    aws.notice(aws.living()[0], 120)
    eventually(lambda: drill.record.is_over)
    assert "on another computer" in drill.record.error
    assert aws.leftovers() == []


@pytest.mark.full
def test_losing_all_machines_is_recovered_from_whatever_others_look_at(drill, aws, elsewhere):
    drill.start(*on(aws), "--spot").training()
    drill.cli("ls", "--cloud", "aws", env=elsewhere)
    os.kill(supervisor := drill.supervisor(), signal.SIGSTOP)
    try:
        aws.reclaim(aws.living()[0])
        drill.cli("gc", "--yes", "--cloud", "aws", env=elsewhere)
    finally:
        os.kill(supervisor, signal.SIGCONT)
    drill.training(1)
