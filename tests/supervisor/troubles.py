"""What goes wrong on the client, and how a test sees a run whose logs do not arrive."""

import resource
from contextlib import contextmanager, suppress

from gpulaunch.plan.facts import RunPaths
from support import eventually
from testbed.cloud.host import LAPTOP


@contextmanager
def full_disk(pid):
    """No file takes another byte from this process."""
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


@contextmanager
def no_network(cloud):
    """The client reaches neither the machines nor the cloud's API. They reach each other."""

    def drop(call):
        call.dropped = True

    cloud.before_call.append(drop)
    try:
        with _dropping_packets(cloud):
            yield
    finally:
        cloud.before_call.remove(drop)


@contextmanager
def _dropping_packets(cloud):
    for each in cloud.living():
        each.host.set_network(None, cloud.rules(each))
    try:
        yield
    finally:
        cloud.update_network()


@contextmanager
def new_address(cloud, monkeypatch):
    """Rules for the client's one address no longer admit it. Its connections end in the block."""
    rules = cloud.rules
    monkeypatch.setattr(
        cloud, "rules", lambda each: [r for r in rules(each) if r.source != f"{LAPTOP}/32"]
    )
    with _dropping_packets(cloud):
        yield


def await_workers_end(drill):
    conn, record = drill.conn(0), drill.record
    logs = RunPaths(conn.facts, record.number, record.attempts - 1).attempt_logs
    eventually(lambda: conn.agent.read_logs(logs, {}, [], None, None, 0, False)[0]["exits"])
    conn.close()


def await_steps(drill, count=20):
    """Wait for steps in the log on the machine, which the client may be unable to store."""
    conn, record = drill.conn(0), drill.record
    log = f"{RunPaths(conn.facts, record.number, record.attempts - 1).attempt_logs}/rank-0.log"
    first = conn.agent.read(log).count(b"\n")
    eventually(lambda: conn.agent.read(log).count(b"\n") > first + count)
    conn.close()
