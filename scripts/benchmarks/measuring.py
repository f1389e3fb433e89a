"""Timing things in turns, and reporting them against their targets."""

import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

missed: list[str] = []


@contextmanager
def scratch(parent: str | None = None) -> Iterator[Path]:
    """Work in an empty folder, with a GPULAUNCH_HOME beside it."""
    with tempfile.TemporaryDirectory(dir=parent) as name:
        os.environ["GPULAUNCH_HOME"] = f"{name}/home"
        os.mkdir(f"{name}/work")
        with chdir(f"{name}/work"):
            yield Path(name)


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def medians(rounds: int, *actions: Callable[[], object]) -> list[float]:
    """The actions take turns, after one round that is not counted."""
    times = [[seconds(action) for action in actions] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def together(*commands: Sequence[object]) -> None:
    """Run commands at the same time. All must succeed."""
    with tempfile.TemporaryFile() as log:
        quiet = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        running = [subprocess.Popen(list(map(str, command)), **quiet) for command in commands]
        if any([process.wait() for process in running]):  # noqa: C419 (waits for all)
            log.seek(0)
            raise SystemExit(f"{commands[0]} failed:\n{log.read().decode(errors='replace')}")


def supervisor() -> int | None:
    """The process that supervises our run."""
    home = f"GPULAUNCH_HOME={os.environ['GPULAUNCH_HOME']}\0".encode()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_one = b"\0gpulaunch.supervisor\0" in (folder / "cmdline").read_bytes()
            # The one that leads its session only forks the supervisor, and exits.
            pid = int(folder.name)
            if is_one and os.getsid(pid) != pid and home in (folder / "environ").read_bytes():
                return pid
    return None


def peak_bytes(pid: int) -> int:
    """The most memory that a process has held so far; 0 once it has ended."""
    with suppress(OSError, TypeError):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    return 0


def report(what: str, figures: str, target: str, is_met: bool) -> None:
    print(f"{what:<34} {figures:<58} {target:<16} {'ok' if is_met else 'MISSED'}", flush=True)
    if not is_met:
        missed.append(what)


def compare(what: str, ours: float, peer: str, theirs: float, most: float) -> None:
    figures = f"{ours:.3f} s; {peer} {theirs:.3f} s; {ours / theirs:.2f} x"
    report(what, figures, f"at most {most:.2g} x", ours / theirs <= most)
