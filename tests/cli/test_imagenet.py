"""The main job, from the command line to a trained model."""

import json
import re
from pathlib import Path

import numpy
import pytest
from PIL import Image
from sklearn.datasets import load_digits


@pytest.mark.full
def test_the_sample_trains_on_two_machines(cli):
    done = cli("imagenet", "--machines", 2)
    assert "generated pictures" in done.stderr
    assert "on 2 workers (CPU, gloo)" in done.stdout
    summary = done.stdout[done.stdout.index("Run 1 of imagenet: succeeded") :]
    top1 = re.search(
        r"top-1 ([\d.]+)%.* 10 classes on generated pictures \(not ImageNet\)", summary
    )
    assert float(top1[1]) > 80
    assert Path(re.search(r"checkpoints +(\S+)", summary)[1], "checkpoint.pt").exists()
    assert list(Path(re.search(r"logs +(\S+)", summary)[1]).rglob("*rank-0.log"))
    assert cli.json("ls") == []


@pytest.mark.full
def test_real_digits_reach_90_percent_across_a_cancel_and_a_resume(cli):
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = Path("digits", "train" if number % 5 else "val", str(label), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype(numpy.uint8)).save(path)
    options = ("imagenet", "--machines", 2, "--data", "digits", "--schedule", "sample")
    first = cli.start(*options, "--epochs", 1000)
    while "validation" not in (line := first.stdout.readline()):
        assert line, first.stderr.read()
    cli("cancel", "imagenet")
    done = cli(*options, "--resume", "--json")
    assert "epoch 1/" not in done.stderr
    result = json.loads(done.stdout)["result"]
    assert result["data"] == "folder"
    assert result["top1"] >= 90


def test_sixteen_machines_are_planned_with_their_schedule(cli):
    plan = cli.json(
        "imagenet", "--machines", 16, "--nproc-per-node", 8, "--synthetic-data", "--dry-run"
    )
    assert "Schedule: 16-machines." in plan["notes"]
    assert plan["machines"][15]["ranks"] == list(range(120, 128))
    assert plan["sync"] is None


def test_the_trainers_help_is_reachable(cli, home):
    assert "--short-epoch" in cli("imagenet", "--", "--help").stdout
    assert not home.exists()


def test_data_that_only_the_machines_have_can_be_scored(cli):
    plan = cli.json("imagenet", "--data", "remote:/data", "--resume", "--dry-run", "--", "-e")
    assert plan["machines"][0]["argv"][-1] == "-e"
