"""Whether time and memory grow faster than the work: more hosts, and more files.

Each step runs once at two sizes. The memory of a run is the terminal's and the supervisor's peaks
together, without the ssh processes. A single step may be a quarter over the target. All hosts share
this computer's cores, so the time is the work of all of them added up.

The hosts' files are in /dev/shm, since a shared disk would be what is measured: on one mounted with
`discard`, deleting a file that has been written out is far slower, which only a long job pays.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from measuring import missed, peak_bytes, report, scratch, supervisor

from testbed import Bed, why_not

HOSTS, FILES = (32, 128), (10_000, 100_000)
SLACK = 1.25  # For the noise in one short step. The sum of the steps gets none.
MOST_MB = 200
ALL = "all of these"
NONE = ("--name", "scale", "--launcher", "none")
# Runs Python text, and then prints the most memory that it held, in kB. The kernel's other
# figure, ru_maxrss, starts at that of the parent.
MEASURED = """\
import re, runpy, sys
try: {}
finally: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
COMMAND = "runpy.run_module('gpulaunch', run_name='__main__')"
LISTING = (
    "import pathlib; from gpulaunch.remote.selection import select; "
    "select(pathlib.Path(sys.argv[1]), 10**9)"
)


class Cost(NamedTuple):
    seconds: float
    megabytes: float


Costs = dict[str, Cost]


def python(text: str, *arguments: object) -> Cost:
    began = time.perf_counter()
    argv = [sys.executable, "-c", MEASURED.format(text), *map(str, arguments)]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{arguments} failed:\n{done.stderr}")
    return Cost(time.perf_counter() - began, int(done.stdout.split()[-1]) * 1024 / 1e6)


def command(*arguments: object) -> Cost:
    return python(COMMAND, *arguments)


def supervised(*arguments: object) -> Cost:
    """A run. Its memory is the terminal's and the supervisor's together."""
    peak, pid = 0, None
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(command, "run", *NONE, *arguments)
        while not wait([run], 0.1).done:
            pid = pid or supervisor()
            peak = max(peak, peak_bytes(pid) if pid else 0)
    seconds, megabytes = run.result()
    if not peak:
        raise SystemExit("the run's supervisor was not found")
    return Cost(seconds, megabytes + peak / 1e6)


def make_tree(root: str, count: int, size: int) -> None:
    for number in range(count):
        if number % 100 == 0:
            (folder := Path(root, str(number // 10_000), str(number // 100))).mkdir(parents=True)
        (folder / f"{number}.bin").write_bytes(os.urandom(size))


def on_hosts(bed: Bed, count: int) -> Costs:
    bed.boot(count - len(bed.hosts))
    return {
        "up": command("up", "scale", "--hosts", bed.hosts_file()),
        "sync": command("sync", "scale", "code"),
        "exec": command("exec", "scale", "--", "true"),
        "a run": supervised("--workdir", "code", "--", "true"),
        "down": command("down", "scale"),
    }


def with_files(bed: Bed, count: int) -> Costs:
    make_tree("tree", count, 100)
    Path("tree/.gitignore").write_text("*.log\n/build/\n")
    costs = {"listing outside git": python(LISTING, "tree")}
    subprocess.run(["git", "init", "-q", "tree"], check=True)
    costs["listing in git"] = python(LISTING, "tree")
    command("up", "scale", "--hosts", bed.hosts_file(bed.hosts[:1]))
    costs["first sync"] = command("sync", "scale", "tree")
    costs["unchanged sync"] = command("sync", "scale", "tree")
    # The run syncs nothing. Its script moves the files that are there into its output folder.
    command("exec", "scale", "--", "mkdir ../made && mv * ../made")
    os.makedirs("empty", exist_ok=True)
    script = 'mkdir -p "$GPULAUNCH_OUTPUT_DIR" && mv ../made "$GPULAUNCH_OUTPUT_DIR"'
    how = ("--workdir", "empty", "--output", "out", "--", "sh", "-c", script)
    costs["a run that collects them"] = supervised(*how)
    if (fetched := sum(1 for _ in Path("out/outputs").rglob("*.bin"))) != count:
        raise SystemExit(f"{fetched} of {count} files were collected")
    command("down", "scale")
    for folder in ("tree", "out"):
        shutil.rmtree(folder)
    return costs


def judge(what: str, sizes: tuple[int, int], measure: Callable[[int], Costs]) -> Cost:
    few, many = map(measure, sizes)
    for costs in (few, many):
        seconds, megabytes = zip(*costs.values(), strict=True)
        costs[ALL] = Cost(sum(seconds), max(megabytes))
    print(f"{sizes[1]:,} {what} beside {sizes[0]:,}")
    for step in few:
        (t0, m0), (t1, m1) = few[step], many[step]
        most = sizes[1] / sizes[0] * (1 if step == ALL else SLACK)
        times = f"{t1:.1f} s; {t0:.1f} s; {t1 / t0:.1f} x"
        figures = f"{times:<28}{m1:.0f} MB; {m0:.0f} MB; {m1 / m0:.1f} x"
        report(step, figures, f"at most {most:g} x", max(t1 / t0, m1 / m0) <= most)
    return many[ALL]


def main(folder: Path) -> None:
    make_tree("code", 200, 25_000)
    with Bed(folder / "bed") as bed:
        os.environ["PATH"] = f"{bed.bin}:{os.environ['PATH']}"
        bed.boot(1)
        judge("files", FILES, lambda count: with_files(bed, count))
        peak = judge("hosts", HOSTS, lambda count: on_hosts(bed, count)).megabytes
    report("the launcher's memory there", f"{peak:.0f} MB", f"under {MOST_MB} MB", peak < MOST_MB)


if __name__ == "__main__":
    if why_not():
        sys.exit(f"not measured: {why_not()}")
    # Each real host has a disk of its own. One that they all share would be what is measured.
    with scratch("/dev/shm") as folder:
        main(folder)
    sys.exit(bool(missed))
