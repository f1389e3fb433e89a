"""The files in examples/. The manual runs trainer.py, and job.yaml with resumable.py."""

import re
import sys
from pathlib import Path

from docs import manual
from gpulaunch.cluster import machines
from support import Cli

python = Cli([sys.executable])


def test_no_example_goes_unrun():
    found = {path.name for path in manual.ROOT.glob("examples/*.*")}
    rehearsed = {"job.yaml", "resumable.py", "trainer.py"}
    sharded = {"fsdp.py", "zero.py"}  # Run in tests/supervisor, where they lose machines.
    assert found == {"api.py", "call.py", "ddp.py", *rehearsed, *sharded}
    blocks = (block for page in manual.PAGES for block in manual.blocks(page))
    run = "".join(block.text for block in blocks if block.kind == "sh run")
    assert "gpulaunch run examples/job.yaml" in run and "-- examples/trainer.py" in run


def test_the_api_example_trains_the_plain_script(reader, launcher):
    shown = python("examples/api.py").stdout
    assert "machine 1 has 0 GPUs and Python 3" in shown
    losses = [float(loss) for loss in re.findall(r"epoch \d loss=(\S+)", shown)]
    assert len(losses) == 5 and losses[-1] < losses[0] / 2
    assert Path(re.search("the model is in (.*)", shown)[1], "model.pt").is_file()
    assert not machines.every_job()


def test_the_call_example_adds_up_across_ranks(reader, launcher):
    assert python("examples/call.py").stdout.splitlines() == [
        "rank 0: {'share': 2550, 'total': 5050}",
        "rank 1: {'share': 2500, 'total': 5050}",
    ]
    assert not machines.every_job()
