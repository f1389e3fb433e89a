"""Start-up times, and what a local run costs over the same torchrun commands typed by hand."""

import sys
from pathlib import Path

from measuring import medians, missed, report, scratch, together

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


def main() -> None:
    Path("train.py").write_text(SCRIPT)
    limits = {
        "--help": 0.15,
        "run --machines 16 --dry-run -- train.py": 0.3,
        "imagenet --machines 16 --dry-run": 0.3,
    }
    for line, limit in limits.items():
        ours, python = medians(
            15,
            lambda line=line: together(["gpulaunch", *line.split()]),
            lambda: together(["python", "-c", "import click"]),
        )
        figures = f"{ours:.3f} s; importing click alone {python:.3f} s; {ours / python:.1f} x"
        what = line.replace(" --machines 16", "").removesuffix(" -- train.py")
        report(what, figures, f"at most {limit} s", ours <= limit)

    run = ["gpulaunch", "run", "--machines", 2, "--", "train.py"]
    ours, theirs = medians(7, lambda: together(run), by_hand)
    figures = f"{ours:.2f} s; torchrun by hand {theirs:.2f} s; {ours - theirs:+.2f} s"
    report("a run on 2 local machines", figures, "at most +1 s", ours - theirs <= 1)


if __name__ == "__main__":
    with scratch():
        main()
    sys.exit(bool(missed))
