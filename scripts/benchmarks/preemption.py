"""For how long a preemption with a notice stops training, beside a cold torchrun start."""

import os
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from measuring import compare, missed, report, scratch, together

from gpulaunch.cluster import machines
from gpulaunch.runs import preempt
from gpulaunch.runs.record import latest_run
from supervisor.plain_ddp import SCRIPT, steps
from support import eventually

ROUNDS = 3
CASES = {"a replacement": [], "a spare": ["--spares", 1]}


def cold_start() -> float:
    """The same workers under torchrun by hand, until their first step."""
    marks, began = Path("../by-hand").absolute(), time.time()
    options = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", 29413]
    together(*(["torchrun", *options, "--node-rank", n, "train.py", marks] for n in (0, 1)))
    return steps(marks)[-1].time - began


def stall(name: str, options: list[object], machine: int) -> tuple[float, int]:
    """Return the longest gap between two steps, and how many steps were repeated."""
    marks = Path("..", name).absolute()
    common = ["--name", name, "--machines", 2, "--setup", "sleep 15", "--detach"]
    together(["gpulaunch", "run", *common, *options, "--", "train.py", marks])
    try:
        eventually(lambda: latest_run(name).newest_generation)
        conn = next(conn for conn in machines.find(name) if conn.index == machine)
        preempt.preempt(latest_run(name), conn, 120)
        eventually(lambda: sum(step.attempt for step in steps(marks)) > 5)
        numbers, times, *_ = zip(*steps(marks), strict=True)
    finally:
        together(["gpulaunch", "down", name, "--yes"])
    return max(b - a for a, b in pairwise(times)), len(numbers) - len(set(numbers))


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    Path("train.py").write_text(SCRIPT)
    cold_start()  # It fills the disk's cache.
    for number, (case, options) in enumerate(CASES.items()):
        rounds = [
            (cold_start(), *stall(f"job-{number}-{n}", options, machine=n % 2))
            for n in range(ROUNDS)
        ]
        colds, gaps, repeats = zip(*rounds, strict=True)
        cold, gap = statistics.median(colds), statistics.median(gaps)
        compare(f"longest gap, with {case}", gap, "a cold start", cold, 0.5)
        report(f"repeated steps, with {case}", str(sum(repeats)), "none", not any(repeats))


if __name__ == "__main__":
    with scratch():
        main()
    sys.exit(bool(missed))
