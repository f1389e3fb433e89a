"""Helpers that tests import."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest

from speedups.forking import heed_signals

CLOUDS = ["aws", "aliyun"]  # The simulated ones. Each has a fixture of its name.

AWKWARD_ARGUMENTS = [
    "a b",
    "",
    "it's",
    'say "hi"',
    "$HOME",
    "$$",
    "${local_rank}",
    "`id`",
    "*",
    "~",
    "a#b",
    "back\\slash",
    "two\nlines",
    "é█",
    "--",
    "--n",
    "--log",
    "--nnodes=9",
    "-m",
    ":",
    "--mca",
    "=x",
    "{other_dir}",
    "!!",
]


class Cli:
    """Runs the installed command as a user would."""

    def __init__(self, program):
        self.program = program
        self.started = []

    def __call__(self, *arguments, status=0, env=None, **options):
        done = subprocess.run(
            [*self.program, *map(str, arguments)],
            stdin=None if "input" in options else subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, **(env or {})},
            **options,
        )
        assert done.returncode == status, done.stdout + done.stderr
        if status in (2, 3):
            assert "Traceback" not in done.stderr
        return done

    def json(self, command, *arguments, **options):
        return json.loads(self(command, "--json", *arguments, **options).stdout)

    def start(self, *arguments, stdin=subprocess.DEVNULL):
        process = subprocess.Popen(
            [*self.program, *map(str, arguments)],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=heed_signals,
        )
        self.started.append(process)
        return process


def require(condition, reason):
    """Skip a test that cannot run here. In CI everything must run."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def tool(name):
    """The prefix of a conda-forge environment that scripts/test has installed."""
    prefix = Path(sys.prefix, "tools", name)
    require(prefix.with_suffix(".done").exists(), f"needs {name}, from micromamba")
    return prefix


def write(path, text="", mode=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    if mode:
        path.chmod(mode)
    return path


def find(root, pattern="*"):
    """As Path.rglob, for a tree in which folders come and go."""
    for parent, folders, files in os.walk(root):
        paths = (Path(parent, name) for name in folders + files)
        yield from (path for path in paths if path.match(pattern))


def tree(root):
    """Every file below `root`, with its text."""
    files = (path for path in Path(root).rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_text(errors="replace") for path in files}


def eventually(condition, seconds=90):
    """Wait until `condition()` is true, and return it. Pauses grow with the wait and the cost."""
    began = time.monotonic()
    while True:
        tried = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < began + seconds, "the condition never came true"
        time.sleep(0.02 + min((now - began) / 50, 0.08) + min(8 * (now - tried), 0.3))


def processes_with(text):
    """The ids of the processes that have `text` in their command line."""
    listing = subprocess.run(["ps", "-axww", "-o", "pid=,args="], capture_output=True, text=True)
    return [int(line.split()[0]) for line in listing.stdout.splitlines() if text in line]


def supervisors_of(run_folder):
    """The processes that hold a run's lock. Others may end, or close files, as we look."""
    lock, holders = os.path.realpath(run_folder / "supervisor.lock"), set()
    for pid in processes_with("-m gpulaunch."):
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{descriptor}") == lock:
                        holders.add(pid)
    return sorted(holders)


def supervisor_of(run_folder):
    """A child that it has just forked looks the same for a moment, so wait until there is one."""

    def find_one():
        found = supervisors_of(run_folder)
        with suppress(ProcessLookupError):  # Those that lead a session only fork the supervisor.
            return len(found) == 1 and os.getsid(found[0]) != found[0] and found[0]

    return eventually(find_one)


def kill_supervisor(run_folder):
    """As a reboot does: with the parent that would start it again, if its release has one."""
    supervisor = supervisor_of(run_folder)
    parent = int(Path(f"/proc/{supervisor}/stat").read_text().rpartition(")")[2].split()[1])
    if parent == os.getsid(supervisor):
        os.kill(parent, signal.SIGKILL)
    os.kill(supervisor, signal.SIGKILL)


def unique_sleep():
    """A long sleep that no other test has, to find its process by."""
    return f"sleep 900.{int.from_bytes(os.urandom(4))}"
