"""For how long a preemption with a notice stops training, beside a cold torchrun start.

A plain DDP script trains on 2 local machines, with a 12 MB checkpoint and a set-up of 15 s. Each
machine in turn gets a notice of 2 minutes. The stall is the run's longest gap between two steps.
It uses GPUs if there are any.
"""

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
from supervisor.plain_ddp import SCRIPT, Step, steps
from support import eventually

ROUNDS = 2  # Preemptions in each run.
CASES = {"a replacement": 0, "a spare": 1}  # The number of spares.
SPARE = "Ready to take over"


def cold_start() -> float:
    """The same workers under torchrun by hand, until their first step."""
    marks, began = Path("../by-hand").absolute(), time.time()
    options = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", 29413]
    # As on local machines, NCCL_HOSTID lets two ranks share a GPU.
    starts = (["env", f"NCCL_HOSTID={n}", "torchrun", *options, "--node-rank", n] for n in (0, 1))
    together(*([*start, "train.py", marks] for start in starts))
    return steps(marks)[-1].time - began


def preempted_run(name: str, spares: int) -> list[Step]:
    """Train on two machines, take each away in turn, and return the steps."""
    marks = Path("..", name).absolute()
    setup = f"test ! -e {marks} || sleep 15"  # Before the first step it would only waste time.
    options = ["--name", name, "--machines", 2, "--spares", spares, "--setup", setup]
    together(["gpulaunch", "run", *options, "--detach", "--", "train.py", marks])

    def take_a_machine(attempt: int) -> None:
        record = latest_run(name)
        eventually(lambda: record.files.journal.read_text().count(SPARE) >= spares * (attempt + 1))
        conn = next(conn for conn in machines.find(name) if conn.index == attempt % 2)
        preempt.preempt(record, conn, 120)
        eventually(lambda: sum(step.attempt > attempt for step in steps(marks)) > 5)

    try:
        eventually(lambda: latest_run(name).newest_generation)  # A save has been timed.
        for attempt in range(ROUNDS):
            take_a_machine(attempt)
        return steps(marks)
    finally:
        together(["gpulaunch", "down", name, "--yes"])


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    Path("train.py").write_text(SCRIPT)
    cold_start()  # It fills the disk's cache.
    colds, runs = [cold_start()], {}
    for case, spares in CASES.items():
        runs[case] = preempted_run(f"spares-{spares}", spares)
        colds.append(cold_start())
    for case, taken in runs.items():
        gap = max(b.time - a.time for a, b in pairwise(taken))
        compare(f"longest gap, with {case}", gap, "a cold start", statistics.median(colds), 0.5)
        repeats = len(taken) - len({step.number for step in taken})
        report(f"repeated steps, with {case}", str(repeats), "none", not repeats)


if __name__ == "__main__":
    with scratch():
        main()
    sys.exit(bool(missed))
