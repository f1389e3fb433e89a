"""The FSDP and DeepSpeed examples lose a machine, and end with the loss of an undisturbed run."""

import re
from pathlib import Path

import pytest

from support import write

EXAMPLES = Path(__file__).parents[2] / "examples"
SAVING = "    if step % SAVE_EVERY == 0:\n"
# Makes the first attempt wait for its fault, some steps after the second save.
PAUSE = """\
    if (step, os.environ.get("PAUSE_IN")) == (45, attempt):
        print("waiting on", loss.device.type)
        time.sleep(900)
"""
ZERO = ("--resume-args", "--resume", "--", "train.py", "--stage")


def last_loss(text):
    return re.search(r"step 60 loss=(\S+)", text)[1]


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize(
    ("example", "ending", "lost", "last_file"),
    [
        ("fsdp.py", ("--", "train.py"), 1, "40/.metadata"),
        ("zero.py", (*ZERO, 2), 0, "global_step40/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero.py", (*ZERO, 3), 1, "global_step40/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
    ids=["fsdp", "zero-2", "zero-3"],
)
def test_a_sharded_example_goes_on_from_its_last_save(
    drill, device, example, ending, lost, last_file
):
    text = (EXAMPLES / example).read_text()
    assert SAVING in text
    attempt = 'import os, time\nattempt = os.environ["GPULAUNCH_ATTEMPT"]\n'
    write("train.py", attempt + text.replace(SAVING, PAUSE + SAVING))
    common = ("--machines", 2, "--launcher", "none", "--checkpoint-dir", "saves", "--yes")
    undisturbed = last_loss(drill.cli("run", *common, *ending).stdout)

    drill.cli("run", "--name", "job", *common, "--env", "PAUSE_IN=0", "--detach", *ending)
    drill.wait(lambda: f"waiting on {device}" in drill.log(0))
    drill.wait(lambda: (drill.record.outputs.checkpoints / last_file).exists())
    drill.preempt(lost, "--no-notice")
    shown = drill.cli("attach", "job").stdout
    assert "starting after step 40" in drill.log(1)
    assert last_loss(shown) == undisturbed
    assert "looks like a checkpoint" not in drill.said
