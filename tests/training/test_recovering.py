"""The ImageNet trainer on machines that the launcher loses and replaces."""

import json
from pathlib import Path

import pytest
import torch


@pytest.mark.full
def test_losing_machine_0_with_and_without_notice_changes_no_bit(cli, quick, device):
    trainer = ["-m", "gpulaunch_training.imagenet", *quick, "--epochs", 30]
    command = ["--machines", 2, "--launcher", "none", "--", *trainer]
    assert ("nccl" in cli("run", "--name", "calm", *command).stdout) == (device == "cuda")

    run = cli.start("run", "--name", "upset", *command)

    def preempt_after(text, *options):
        next(line for line in run.stdout if text in line)
        cli("preempt", "upset", "--machine", 0, "--yes", *options)

    preempt_after("epoch 2/30", "--notice", "5s")  # Too short to train through.
    next(line for line in run.stdout if "resuming from" in line)
    preempt_after("epoch 16/30", "--no-notice")
    errors = run.communicate()[1]
    assert run.returncode == 0, errors

    calm, upset = (Path("gpulaunch-runs", name, "1") for name in ("calm", "upset"))
    assert json.loads((upset / "outputs/result.json").read_text())["epochs"] == 30
    for attempt in (1, 2):
        assert (
            "resuming from" in (upset / f"logs/attempt-{attempt}/machine-0-rank-0.log").read_text()
        )
    ends = [torch.load(folder / "checkpoints/checkpoint.pt") for folder in (calm, upset)]
    for part in ("state_dict", "optimizer", "pictures_seen"):
        torch.testing.assert_close(ends[0][part], ends[1][part], rtol=0, atol=0)
