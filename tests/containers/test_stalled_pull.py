"""A pull that makes no progress is given up, so that its machine does not bill for nothing."""

from types import SimpleNamespace

import pytest

from gpulaunch.agent.containers import images
from gpulaunch.common.errors import OperationError
from support import write
from testbed.containers import ADDRESS


@pytest.mark.parametrize("engine", ["docker", pytest.param("podman", marks=pytest.mark.full)])
def test_a_registry_that_sends_no_layer_is_given_up(cli, engines, registry, engine):
    registry.push("shell:1", parts=["shell"])
    registry.stall()
    [host] = engines.boot(1, engine)
    write("hosts.txt", host.name)
    up = ("up", "job", "--hosts", "hosts.txt", "--container", f"{ADDRESS}/shell:1")
    env = {"REQUESTS_CA_BUNDLE": "", "GPULAUNCH_PULL_TIMEOUT": "3"}  # Only the machine asks it.

    said = cli(*up, env=env, status=3).stderr

    assert f"the pull of {ADDRESS}/shell:1 has made no progress for 3 s" in said
    assert "GPULAUNCH_PULL_TIMEOUT" in said
    assert not host.root("grep -lx pul[l] -z /proc/[0-9]*/cmdline || true")
    assert not [path for path in host.files() if "container/login/" in path]


def pull(line):
    """Run an engine that draws `line` for longer than the limit, and then succeeds."""
    script = f'for i in $(seq 40); do printf "\\033[1A{line}\\n"; sleep 0.1; done'
    context = SimpleNamespace(report=lambda done, total: None)
    return images._run_with_progress(["sh", "-c", script, "image"], context, 3)


def test_a_slow_pull_goes_on_while_it_unpacks():
    assert pull("0123456789ab: Extracting [=>  ] ${i}MB/90MB") == ""


def test_a_line_that_is_only_drawn_again_is_no_progress():
    with pytest.raises(OperationError, match="no progress"):
        pull("Copying blob 0123456789ab [=>--] 1.0MiB / 9.0MiB | $i KiB/s")
