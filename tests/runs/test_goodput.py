"""The share of a run's paid time that trained and was kept, and where the rest went."""

from pathlib import Path

import pytest

from gpulaunch.clouds.billing import Bill, Span
from gpulaunch.runs.cost import receipt, unsaved_seconds
from gpulaunch.runs.record import BOOT, SET_UP, TRAINING, RunRecord, latest_run
from gpulaunch.spec import settings
from support import write


def span(phase, began, ended, machines="", **more):
    return {"phase": phase, "began": began, "ended": ended, "machines": list(machines), **more}


def test_goodput_counts_each_paid_second_of_each_machine(home):
    """The run waits for capacity. Then c boots while a and b train, and takes the place of b."""
    paid = [Span("a", 36, 200, 1200), Span("b", 36, 200, 700), Span("c", 36, 600, 1200)]
    Bill("job", "token", "aws", "USD", paid).archive()
    timeline = [
        span(BOOT, 100, 250, "ab"),
        span(SET_UP, 250, 280, "ab"),
        span(TRAINING, 280, 700, "ab", training_began=300, kept=660),
        span(BOOT, 600, 650, "c"),
        span(TRAINING, 710, 1190, "ac", training_began=715),
    ]
    spec = settings.run_spec({"command": ["train.py"], "cloud": "aws"})
    record = RunRecord(
        "job", 1, spec, "out", ["."], 1, "token", False, started=100, ended=1200, timeline=timeline
    )
    found = receipt(record)
    assert found.goodput == pytest.approx(2 * (360 + 475) / 2100)
    seconds = {name: round(share * 2100) for name, share in found.overhead.items()}
    assert seconds == {
        "boot": 100,
        "set-up": 60,
        "start-up": 50,
        "lost work": 80,
        "idle machines": 100,
        "other": 40,
    }
    assert found.parts["training"].seconds == 360 + 475
    assert sum(part.cost for part in found.parts.values()) == pytest.approx(found.cost) == 21


def test_start_up_is_not_lost_work(home):
    timeline = [span(TRAINING, 100, 200, "a", training_began=170, kept=100)]
    spec = settings.run_spec({"command": ["train.py"]})
    record = RunRecord(
        "job", 1, spec, "out", ["."], 1, "token", False, started=100, ended=200, timeline=timeline
    )
    assert unsaved_seconds(record) == 30
    assert (receipt(record).goodput, receipt(record).overhead["start-up"]) == (0, 0.7)


def test_imports_and_the_time_before_the_first_step_are_not_training(cli, project):
    write(
        "train.py",
        """
        import time, torch
        time.sleep(2)
        for step in range(3):
            torch.ones(1, requires_grad=True).sum().backward()
            assert torch.autograd.backward.__code__.co_filename == torch.autograd.__file__
            time.sleep(0.5)
        """,
    )
    write("both.sh", "python train.py && python -c 'import torch'")
    run = cli.json("run", "--name", "job", "--launcher", "none", "--", "bash", "both.sh")
    attempt, found = latest_run("job").last_attempt(), run["receipt"]
    assert attempt["began"] + 2 < attempt["training_began"] < attempt["ended"] - 1
    assert found["goodput"] + sum(found["overhead"].values()) == pytest.approx(1)
    trained = attempt["ended"] - attempt["training_began"]
    assert found["goodput"] == pytest.approx(trained / run["seconds"], abs=0.01)
    assert "Goodput: " in Path(run["output"], "report.html").read_text()
