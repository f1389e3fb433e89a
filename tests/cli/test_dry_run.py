"""A dry run on a terminal, beside the complete one that a pipe gets."""

import os
import pty
import subprocess
from contextlib import suppress

import pytest


def on_terminal(cli, *arguments):
    ours, theirs = pty.openpty()
    with subprocess.Popen([*cli.program, *arguments], stdout=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux reports the end of the output as an error.
            while more := os.read(ours, 65536):
                shown += more
    os.close(ours)
    assert process.returncode == 0
    return shown.decode().splitlines()


@pytest.mark.parametrize("cloud", ["local", "aws"])
def test_a_terminal_gets_a_summary_and_the_shared_commands_once(cli, project, cloud):
    setup = ("--setup", "echo one\necho two")
    command = ("imagenet", "--machines", "16", "--cloud", cloud, *setup, "--dry-run")
    short, whole = on_terminal(cli, *command), cli(*command).stdout.splitlines()
    summary = short[: short.index("")]
    assert len(summary) <= 24 and any("Make 16 machines" in line for line in summary)
    assert "#   echo two" in short[len(summary) :]
    shared = "export GPULAUNCH_MACHINES=16"
    assert (short.count(shared), whole.count(shared)) == (1, 16)
    assert {line for line in short if not line.startswith("#")} <= set(whole)
    assert "like machine 0, with GPULAUNCH_MACHINE=15, --node-rank 15" in short[-1]
    assert len(short) < 90


def test_a_machine_with_other_commands_is_shown_in_full(cli, project):
    options = ("--machines", "3", "--cloud", "aws", "--launcher", "mpirun", "--dry-run")
    short = on_terminal(cli, "imagenet", *options)
    assert "# machine 1: <address_1>, ranks 8-15" in short
    assert "like machine 1, with GPULAUNCH_MACHINE=2" in short[-1]
