"""A sweep on one local machine: the idle time between trials, and how time and memory grow.

With a number as its argument, the large sweep has that many trials in place of 1,000.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from measuring import missed, peak_bytes, report, scratch


def dispatcher_bytes(name: str) -> int:
    """The most memory that a process of this sweep's dispatcher has held so far."""
    words, peaks = f"\0gpulaunch.supervisor.sweep\0{name}\0".encode(), [0]
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if words in (folder / "cmdline").read_bytes():
                peaks.append(peak_bytes(int(folder.name)))
    return max(peaks)


def sweep(count: int) -> tuple[float, int, list[float]]:
    """Return the time, the dispatcher's memory, and the gaps between the trials' commands."""
    name, grid = f"bench-{os.getpid()}-{count}", "n=" + ",".join(map(str, range(count)))
    stamp = ["sh", "-c", "date +%s.%N >$GPULAUNCH_OUTPUT_DIR/result.json # {n}"]
    options = ["--json", "--name", name, "--launcher", "none", "--grid", grid]
    began, memory = time.perf_counter(), 0
    with open(f"../{name}.json", "w+") as output:
        command = ["gpulaunch", "sweep", *options, "--", *stamp]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            memory = max(memory, dispatcher_bytes(name))
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
        took = time.perf_counter() - began
        if process.returncode:
            raise SystemExit(f"the sweep of {count} trials failed")
        output.seek(0)
        times = sorted(trial["result"] for trial in json.load(output)["trials"])
    return took, memory, [later - earlier for earlier, later in pairwise(times)]


def main(count: int = 1000) -> None:
    few, few_bytes, gaps = sweep(count // 10)
    idle = statistics.median(gaps)
    figures = f"{idle:.2f} s; the longest {max(gaps):.2f} s"
    report("idle between two trials", figures, "at most 1.5 s", idle <= 1.5)
    many, many_bytes, _ = sweep(count)
    figures = f"{many:.0f} s; {count // 10} trials {few:.0f} s; {many / few:.2f} x"
    report(f"{count:,} trials", figures, "at most 11 x", many <= 11 * few)
    ratio = many_bytes / few_bytes
    figures = (
        f"{many_bytes / 1e6:.1f} MB; {count // 10} trials {few_bytes / 1e6:.1f} MB; {ratio:.2f} x"
    )
    report("the dispatcher's memory", figures, "at most 1.2 x", ratio <= 1.2)


if __name__ == "__main__":
    with scratch():
        main(*map(int, sys.argv[1:]))
    sys.exit(bool(missed))
