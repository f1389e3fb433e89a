"""What a rented controller costs on the simulated AWS: time to the first step, and memory.

The time is taken with 2 machines. The memory is the sum of the peaks of gpulaunch's processes on
the controller, after it has replaced one of 64 machines.
"""

import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from controller.away import Away
from controller.rented import controllers, workers
from measuring import missed, report, scratch, together

from gpulaunch.runs.record import run_numbers
from testbed import Bed
from testbed.aws import SimulatedAws
from testbed.cloud import why_no_cloud

ROUNDS, MACHINES, MOST_MB = 5, 64, 400
STEPS = 'while :; do echo "step at $(date +%s.%N)"; sleep 1; done'
# The peak of each process of the controller's launcher, whose names all start so.
PEAKS = r"""
for pid in $(pgrep -f -- '-m gpulaunch[.]'); do grep -s VmHWM /proc/$pid/status || true; done
"""


def start(cloud: SimulatedAws, controller: str, count: int) -> None:
    where = ("--cloud", "aws", "--instance-type", cloud.small, "--controller", controller)
    how = ("--name", "job", "--machines", count, "--launcher", "none", "--detach", "--yes")
    together(["gpulaunch", "run", *where, *how, "--", "sh", "-c", STEPS])


def first_step(cloud: SimulatedAws, controller: str) -> float:
    """Seconds from the command until the script's first line, by the script's own clock."""
    began = time.time()
    start(cloud, controller, 2)
    if len(controllers(cloud)) != (controller == "cloud"):
        raise SystemExit("the controller did not take over")
    step = None
    while not step:
        log = subprocess.run(["gpulaunch", "logs", "job"], capture_output=True, text=True).stdout
        step = re.search(r"r0\] step at ([\d.]+)", log)
        time.sleep(0 if step else 1)
    together(["gpulaunch", "down", "job", "--yes"])
    return float(step[1]) - began


def memory(cloud: SimulatedAws) -> float:
    """Megabytes, once the controller has replaced one of the machines and restarted all workers."""
    start(cloud, "cloud", MACHINES)
    [boss] = controllers(cloud)
    away = Away(boss.host, run_numbers("job")[-1])
    for attempt in range(2):
        if attempt:
            cloud.reclaim(workers(cloud)[0])
        logs = away.output / f"logs/attempt-{attempt}"
        while sum("step" in log.read_text() for log in logs.glob("*rank*.log")) < MACHINES:
            if away.record.is_over:
                raise SystemExit(f"the run has ended: {away.record.error}")
            time.sleep(2)
    peaks = [int(size) * 1024 / 1e6 for size in re.findall(r"\d+", boss.host.root(PEAKS))]
    if not peaks:
        raise SystemExit("the controller's processes were not found")
    together(["gpulaunch", "down", "job", "--yes"])
    return sum(peaks)


def main(folder: Path) -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
    with Bed(folder / "bed") as bed, SimulatedAws(bed) as cloud:
        os.environ.update(cloud.env, GPULAUNCH_ALLOW_MISSING_GPUS="yes")
        cloud.add_controller_role()
        cloud.set_quota(10_000)
        # The first round is not counted. It packs the libraries, which the client then keeps.
        rounds = [[first_step(cloud, c) for c in ("cloud", "local")] for _ in range(ROUNDS + 1)]
        ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
        figures = f"{ours:.2f} s; with none {theirs:.2f} s; {ours - theirs:+.2f} s"
        report("first step with a controller", figures, "at most 2 s more", ours - theirs <= 2)
        peak = memory(cloud)
        what = f"a controller of {MACHINES} machines"
        report(what, f"{peak:.0f} MB", f"under {MOST_MB} MB", peak < MOST_MB)


if __name__ == "__main__":
    if why_no_cloud():
        sys.exit(f"not measured: {why_no_cloud()}")
    with scratch() as folder:
        main(folder)
    sys.exit(bool(missed))
