"""The laptop is shut while it waits for the controller to confirm the hand-over."""

import os
from unittest.mock import Mock

import pytest

from gpulaunch.errors import Unreachable
from gpulaunch.runs.controller import access
from gpulaunch.runs.controller.location import COPYING, RISK, STARTING, Controller
from gpulaunch.runs.record import latest_run
from gpulaunch.supervisor.controller import handover


@pytest.mark.parametrize("fate", [access.ControllerStopped, access.ControllerGone])
def test_one_that_has_ended_by_the_morning_counts_as_having_taken_over(
    cli, project, monkeypatch, fate
):
    cli("run", "--name", "job", "--launcher", "none", "--", "true")
    record = latest_run("job")
    Controller("job", "local", "id", stage=STARTING).save(record.files)
    os.utime(record.files.controller, (0, 0))
    monkeypatch.setattr(access, "connect", Mock(side_effect=[Unreachable("asleep"), fate("ended")]))
    monkeypatch.setattr(handover, "show_awake", Mock())
    monkeypatch.setattr(handover, "_RETRY_SECONDS", 0)

    is_ours = handover.finish(record)

    controller = Controller.load(record.files)
    record.files.controller.unlink()  # It has no machine for the clean-up to reach.
    assert controller.is_in_charge and not is_ours and RISK not in latest_run("job").risks


def test_a_wait_for_capacity_goes_on_here_if_the_controller_goes_before_it_is_asked(
    cli, monkeypatch
):
    cli("run", "--name", "job", "--launcher", "none", "--", "true")  # It has no machines either.
    record = latest_run("job")
    controller = Controller("job", "local", "id", stage=COPYING).save(record.files)
    copied = Mock(side_effect=lambda *_: controller.save(record.files, stage=STARTING))
    monkeypatch.setattr(handover, "_copy", copied)
    monkeypatch.setattr(handover, "show_awake", Mock())
    monkeypatch.setattr(access, "connect", Mock(side_effect=access.ControllerGone("gone")))
    monkeypatch.setattr(access, "release", lambda _, files, warn: files.controller.unlink())

    assert handover.finish(record)
    assert "cannot take over: gone" in latest_run("job").risks[RISK]["text"]
