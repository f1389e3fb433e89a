"""When auto-resume saves, on a clock that the tests move."""

from types import SimpleNamespace

import pytest
import torch

from gpulaunch_training._world import World
from gpulaunch_training.auto_resume import schedule


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def timer(clock):
    return schedule.Schedule(World(torch.device("cpu")))


def seconds_until_a_save(timer, clock, step_seconds):
    began = clock.now
    while not timer.ask().save:
        clock.now += step_seconds
    return clock.now - began


@pytest.mark.parametrize(("save_seconds", "interval"), [(0.1, 300), (4, 300), (20, 1500)])
def test_saves_are_minutes_apart_and_take_under_a_fiftieth(timer, clock, save_seconds, interval):
    assert 300 <= seconds_until_a_save(timer, clock, 1) <= 302
    clock.now += save_seconds
    timer.note_save(save_seconds)
    waited = seconds_until_a_save(timer, clock, 1)
    assert interval <= waited <= interval + 2 and save_seconds / waited < 0.02


def test_a_save_of_the_scripts_own_brings_the_next_one_forward(timer, clock):
    timer.note_save(60)
    timer.hurry()
    assert seconds_until_a_save(timer, clock, 10) == 300


@pytest.mark.parametrize(("step_seconds", "most"), [(0.001, 0.05), (0.1, 2), (30, 0)])
def test_a_stop_is_heeded_within_two_seconds_or_before_the_next_step(
    timer, clock, tmp_path, monkeypatch, step_seconds, most
):
    monkeypatch.setenv("GPULAUNCH_STOP_FILE", str(tmp_path / "stop"))
    for _ in range(200):
        clock.now += step_seconds
        assert not timer.ask().stop
        timer.note_save(0)
    (tmp_path / "stop").touch()
    assert seconds_until_a_save(timer, clock, step_seconds) <= most
