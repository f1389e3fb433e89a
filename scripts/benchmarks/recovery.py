"""From a machine's loss to training again, beside a new machine's boot and a cold start.

Losses are timed on 2 local machines, with torchrun and a 20 MB checkpoint. That leaves out the wait
for a silent machine, since their cloud says at once that one is gone. Notices and silence are timed
once each, on 8 test hosts.
"""

import os
import signal
import statistics
import sys
import time
from pathlib import Path

from measuring import missed, report, scratch, seconds, together

from gpulaunch.cluster import machines
from gpulaunch.plan.facts import RunPaths
from gpulaunch.runs import preempt
from gpulaunch.runs.record import latest_run
from support import supervisor_of
from testbed import Bed, why_not

ROUNDS = 3
SCRIPT = """\
import os, sys, time
import torch, gpulaunch_training as gt

worker = gt.init()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2000, 2500))  # 20 MB.
state = gt.State(model=model)
state.resume()
model(torch.ones(1, 2000)).sum().backward()
if worker.rank == 0:
    with open(sys.argv[1], "a") as file:
        print(time.time(), file=file)
state.save()
while "GPULAUNCH_ATTEMPT" in os.environ and not gt.should_stop():
    time.sleep(0.05)
state.save()
os._exit(0)
"""


def wait(condition) -> None:
    while not condition():
        time.sleep(0.05)


def first_steps(path: Path) -> list[float]:
    return [float(line) for line in path.read_text().splitlines()] if path.exists() else []


def cold_start() -> float:
    """The same workers under torchrun by hand, until their first step."""
    marks, began = Path("by-hand").absolute(), time.time()
    options = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", 29412]
    together(*(["torchrun", *options, "--node-rank", n, "train.py", marks] for n in (0, 1)))
    return first_steps(marks)[-1] - began


def boot() -> float:
    took = seconds(lambda: together(["gpulaunch", "up", "boot"]))
    started = seconds(lambda: together(["gpulaunch", "ls"]))  # The command's own start is no boot.
    together(["gpulaunch", "down", "boot"])
    return max(0.0, took - started)


def recovery(notice: float | None, name: str) -> float:
    """With a notice, the time counts from the notice and includes the save."""
    marks = Path(name).absolute()
    together(
        ["gpulaunch", "run", "--name", name, "--machines", 2, "--detach", "--", "train.py", marks]
    )
    wait(lambda: latest_run(name).newest_generation)
    conn, began = machines.find(name)[0], time.time()
    preempt.preempt(latest_run(name), conn, notice)
    wait(lambda: len(first_steps(marks)) == 2)
    together(["gpulaunch", "down", name, "--yes"])
    return first_steps(marks)[1] - began


def watchfulness(folder: Path) -> None:
    """On test hosts, with the default time limits."""
    script = "echo up; sleep 900"
    with Bed(folder / "bed") as bed:
        os.environ["PATH"] = f"{bed.bin}:{os.environ['PATH']}"
        hosts = bed.boot(8)
        options = ["--name", "watch", "--launcher", "none", "--hosts", bed.hosts_file(), "--detach"]
        together(["gpulaunch", "run", *options, "--", "sh", "-c", script])
        wait(lambda: latest_run("watch").state == "running")
        record, conn = latest_run("watch"), machines.find("watch")[3]

        def are_asked() -> bool:
            return all(any(host.home.glob(".gpulaunch-jobs/*/*/runs/1/stop-0")) for host in hosts)

        # The supervisor is frozen, so that only the machines can pass the notice on.
        supervisor = supervisor_of(record.files.folder)
        os.kill(supervisor, signal.SIGSTOP)
        conn.agent.give_notice(RunPaths(conn.facts, 1).root, seconds=120, returns=True)
        took = seconds(lambda: wait(are_asked))
        os.kill(supervisor, signal.SIGCONT)
        report("a notice reaches 8 hosts", f"{took:.2f} s", "at most 2 s", took <= 2)

        hosts[0].freeze()
        took = seconds(lambda: wait(lambda: "lost machine 0" in record.files.journal.read_text()))
        report("a silent host is noticed", f"{took:.1f} s", "at most 8 s", took <= 8)
        hosts[0].start()
        together(["gpulaunch", "down", "watch", "--yes", "--forget"])


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    Path("train.py").write_text(SCRIPT)
    Path(".gpulaunchignore").write_text("checkpoints/\n")
    rounds = [
        (boot() + cold_start(), recovery(None, f"silent-{n}"), recovery(120, f"noticed-{n}"))
        for n in range(ROUNDS)
    ]
    floor, *ours = map(statistics.median, zip(*rounds, strict=True))
    for what, took in zip(("machine 0 lost", "machine 0 given notice"), ours, strict=True):
        figures = f"{took:.2f} s; boot and cold start {floor:.2f} s; {took - floor:+.2f} s"
        report(what, figures, "at most +3 s", took - floor <= 3)


if __name__ == "__main__":
    with scratch() as folder:
        main()
        if reason := why_not():
            print(f"No test hosts: {reason}")
        else:
            watchfulness(folder)
    sys.exit(bool(missed))
