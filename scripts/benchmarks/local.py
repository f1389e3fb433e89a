"""Start-up times, and what a local run costs over the same torchrun commands typed by hand.

The start-up times are medians of 15 alternating rounds, and the run of 7. With --data, --arch,
--schedule or trainer options, `imagenet` also starts the trainer once to check them, which this
leaves out.
"""

import sys
from pathlib import Path

from measuring import compare, medians, missed, report, scratch, together

SCRIPT = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.barrier()
os._exit(0)
"""


def by_hand() -> None:
    options = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", 29411]
    together(*(["torchrun", *options, "--node-rank", rank, "train.py"] for rank in (0, 1)))


def start_up(line: str) -> list[float]:
    """The time of a command, and that of a Python which only imports click."""
    ours, bare = ["gpulaunch", *line.split()], ["python", "-c", "import click"]
    return medians(15, lambda: together(ours), lambda: together(bare))


def main() -> None:
    Path("train.py").write_text(SCRIPT)
    took, click = start_up("--help")
    figures = f"{took:.3f} s; importing click {click:.3f} s; {took / click:.2f} x"
    report("--help", figures, "at most 0.15 s", took <= 0.15)
    for command, tail in (("run", "-- train.py"), ("imagenet", "")):
        took, click = start_up(f"{command} --machines 16 --dry-run {tail}")
        compare(f"{command} --dry-run", took, "importing click", click, 2.5)

    run = ["gpulaunch", "run", "--machines", 2, "--", "train.py"]
    ours, theirs = medians(7, lambda: together(run), by_hand)
    compare("a run on 2 local machines", ours, "torchrun by hand", theirs, 1.1)


if __name__ == "__main__":
    with scratch():
        main()
    sys.exit(bool(missed))
