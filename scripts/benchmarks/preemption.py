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
from support import eventually

ROUNDS = 3
CASES = {"a replacement": [], "a spare": ["--spares", 1]}
# Plain DDP: all that it knows of gpulaunch is the checkpoint folder and the stop file.
SCRIPT = """\
import os, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
net = torch.nn.Linear(1000, 1000)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())  # With the weights, 12 MB.
path, step = os.path.join(os.environ.get("GPULAUNCH_CHECKPOINT_DIR", "."), "last.pt"), 0
if os.path.exists(path):
    saved = torch.load(path)
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
while True:
    optimizer.zero_grad()
    model(torch.randn(8, 1000)).square().mean().backward()
    optimizer.step()
    step += 1
    if dist.get_rank() == 0:
        with open(sys.argv[1], "a") as file:
            print(step, time.time(), os.environ.get("GPULAUNCH_ATTEMPT", 0), file=file)
    if "GPULAUNCH_STOP_FILE" not in os.environ:
        break
    stop = torch.tensor(int(os.path.exists(os.environ["GPULAUNCH_STOP_FILE"])))
    dist.all_reduce(stop)
    if (stop or step % 40 == 0) and dist.get_rank() == 0:
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)
    if stop:
        break
    time.sleep(0.1)  # The time that a GPU would take.
dist.destroy_process_group()
"""


def steps(path: Path) -> list[tuple[int, float, int]]:
    """Each step's number, time and attempt."""
    rows = map(str.split, path.read_text().splitlines() if path.exists() else [])
    return [(int(step), float(at), int(attempt)) for step, at, attempt in rows]


def cold_start() -> float:
    """The same workers under torchrun by hand, until their first step."""
    marks, began = Path("../by-hand").absolute(), time.time()
    options = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", 29413]
    together(*(["torchrun", *options, "--node-rank", n, "train.py", marks] for n in (0, 1)))
    return steps(marks)[-1][1] - began


def stall(name: str, options: list[object], machine: int) -> tuple[float, int]:
    """Return the longest gap between two steps, and how many steps were repeated."""
    marks = Path("..", name).absolute()
    common = ["--name", name, "--machines", 2, "--setup", "sleep 15", "--detach"]
    together(["gpulaunch", "run", *common, *options, "--", "train.py", marks])
    try:
        eventually(lambda: latest_run(name).newest_generation)
        conn = next(conn for conn in machines.find(name) if conn.index == machine)
        preempt.preempt(latest_run(name), conn, 120)
        eventually(lambda: sum(attempt for _, _, attempt in steps(marks)) > 5)
        numbers, times, _ = zip(*steps(marks), strict=True)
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
