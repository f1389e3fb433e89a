"""A forked command must not be told apart from one that was started."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from support import eventually, processes_with, write

REPORT = """
    import json, os, resource, sys
    print(json.dumps({
        "is_forked": "speedups.forking" in sys.modules,
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "network": os.readlink("/proc/self/ns/net"),
        "umask": os.umask(0),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "search_path": sys.path,
        "input": input(),
    }))
    sys.exit(7)
"""


@pytest.fixture(autouse=True)
def forks(request):
    if sys.platform != "linux" or request.config.getoption("--true-starts"):
        pytest.skip("nothing is forked")


def test_a_fork_has_all_that_a_true_start_has(bed, cli):
    write("sub/report.py", REPORT)
    command = ("python", "--cloud", "local", "report.py")
    options = {"cwd": "sub", "env": {"GIVEN": "é"}, "input": "typed\n", "status": 7}
    umask = os.umask(0o027)
    try:
        forked = json.loads(cli(*command, **options).stdout)
        started = json.loads(cli(*command, **options, executable=cli.program[0]).stdout)
    finally:
        os.umask(umask)
    assert forked.pop("is_forked") and not started.pop("is_forked")
    assert forked == started


def test_a_fork_is_listed_and_killed_as_any_process(cli, tmp_path):
    script = write(tmp_path / "wait.py", "import time; open('began', 'w'); time.sleep(900)")
    process = cli.start("python", "--cloud", "local", script)
    eventually(Path("began").exists)
    assert process.poll() is None and processes_with(str(script)) == [process.pid]
    process.kill()
    assert process.wait() == -signal.SIGKILL
