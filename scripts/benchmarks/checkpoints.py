"""Protecting many small files beside `tar` over the same link; growth over 100 attempts."""

import os
import re
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from measuring import compare, missed, report, scratch, seconds, supervisor, together

from gpulaunch.runs.record import RunRecord, latest_run
from testbed import Bed, why_not

FILES = int(sys.argv[1]) if sys.argv[1:] else 20_000
ATTEMPTS, WARM_UP = 100, 5
SMALL_FILES = f"""\
import json, os, sys, time
os.chdir(os.environ["GPULAUNCH_CHECKPOINT_DIR"])
os.mkdir("save")
if os.environ["RANK"] == "0":
    for number in range({FILES}):
        os.makedirs(f"save/{{number // 200}}", exist_ok=True)
        with open(f"save/{{number // 200}}/{{number}}.bin", "wb") as file:
            file.write(os.urandom(1000))
    with open(os.environ["GPULAUNCH_SCRATCH_DIR"] + "/saved", "w") as file:
        file.write(str(time.time()))
if sys.argv[1] == "committed":
    with open(".tmp", "w") as file:
        json.dump(dict(version=1, id="1", files=["save"]), file)
    os.rename(".tmp", ".gpulaunch-commit")
time.sleep(900)
"""
FAILING = f"""
    cd "$GPULAUNCH_CHECKPOINT_DIR"; rm -rf step-*; mkdir step-$GPULAUNCH_ATTEMPT
    echo $GPULAUNCH_ATTEMPT >step-$GPULAUNCH_ATTEMPT/shard-$RANK
    case $GPULAUNCH_ATTEMPT in {WARM_UP}|{WARM_UP + ATTEMPTS})
        until [ -e "$1/go-$GPULAUNCH_ATTEMPT" ]; do sleep .1; done
    esac
    exit 1
"""


def small_files(bed: Bed, hosts: list, how: str) -> None:
    """A plain save's time includes the pause by which it is known to be whole."""
    first, second = hosts
    Path("train.py").write_text(SMALL_FILES)
    options = ["--name", how, "--launcher", "none", "--hosts", bed.hosts_file(), "--detach"]
    together(["gpulaunch", "run", *options, "--", "train.py", how])
    try:
        wait(how, lambda record: bool(record.newest_generation))
        ours = time.time() - float(next(first.home.rglob("saved")).read_text())
        folder = next(first.home.glob(".gpulaunch-jobs/*/*/runs/1/checkpoints"))
        together(["cp", "-a", folder / "save", first.home / how])
        together(["gpulaunch", "preempt", how, "--machine", 1, "--no-notice", "--yes"])
    finally:
        together(["gpulaunch", "down", how, "--yes"])
    ssh = shlex.join(["ssh", "-F", str(bed.ssh_config), "-oStrictHostKeyChecking=accept-new"])
    pipe = f"{ssh} {first.name} tar c {how} | {ssh} {second.name} tar x"
    theirs = seconds(lambda: together(["bash", "-o", "pipefail", "-c", pipe]))
    compare(f"{FILES:,} small files, {how}", ours, "tar over ssh", theirs, 3)


def attempts() -> None:
    options = ["--machines", 2, "--max-restarts", WARM_UP + ATTEMPTS, "--launcher", "none"]
    command = ["bash", "-c", FAILING, "bash", os.getcwd()]
    together(["gpulaunch", "run", "--name", "again", "--detach", *options, "--", *command])
    try:
        before = usage_at(WARM_UP)
        Path(f"go-{WARM_UP}").touch()
        after = usage_at(WARM_UP + ATTEMPTS)
    finally:
        together(["gpulaunch", "down", "again", "--yes"])
    for (who, what), first in before.items():
        last, is_memory = after[who, what], what == "MB"
        figures = f"{first:.0f}; {last:.0f} after {ATTEMPTS} more attempts"
        target, most = (
            ("at most 1.2 x", 1.2 * first) if is_memory else ("at most 2 more", first + 2)
        )
        report(f"{who}: {what}", figures, target, last <= most)


def usage_at(attempt: int) -> dict[tuple[str, str], float]:
    """The least of several readings, as each request has a thread for a moment."""
    wait("again", lambda record: (record.newest_generation or "").startswith(f"{attempt:06d}"))
    readings = []
    for _ in range(20):
        time.sleep(0.2)
        with suppress(OSError):  # A process has ended.
            readings.append(usage())
    return {key: min(reading[key] for reading in readings) for key in readings[0]}


def usage() -> dict[tuple[str, str], float]:
    home, ours = os.environ["GPULAUNCH_HOME"].encode(), []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_agent = (folder / "comm").read_text() == "gpulaunchd\n"
            if is_agent and home in (folder / "cmdline").read_bytes():
                ours.append(folder)
    found = {}
    for who, folders in (("supervisor", [Path(f"/proc/{supervisor()}")]), ("machines", ours)):
        statuses = "".join((folder / "status").read_text() for folder in folders)
        found[who, "threads"] = sum(len(os.listdir(folder / "task")) for folder in folders)
        found[who, "descriptors"] = sum(len(os.listdir(folder / "fd")) for folder in folders)
        found[who, "MB"] = sum(map(int, re.findall(r"VmRSS:\s*(\d+)", statuses))) / 1000
    return found


def wait(name: str, condition: Callable[[RunRecord], bool]) -> None:
    while not condition(record := latest_run(name)):
        if record.is_over:
            raise SystemExit(f"the run has ended: {record.error}")
        time.sleep(0.1)


if __name__ == "__main__":
    if why_not():
        sys.exit(f"not measured: {why_not()}")
    with scratch() as folder, Bed(folder / "bed") as bed:
        os.environ["PATH"] = f"{bed.bin}:{os.environ['PATH']}"
        hosts = bed.boot(2)
        for how in ("plain", "committed"):
            small_files(bed, hosts, how)
        attempts()
    sys.exit(bool(missed))
