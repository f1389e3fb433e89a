"""Taking a machine from a run on purpose, as its cloud would."""

import time
from contextlib import suppress

from ..clouds.base import RUNNING
from ..cluster.connection import Connection
from ..errors import MachineError, UsageError
from ..plan.facts import RunPaths
from .record import RunRecord


def preempt(record: RunRecord, conn: Connection, notice: float | None) -> None:
    """Take a machine from a run: once the run has no more need of it, or else by force.

    Returns when it has gone. One that is not ours to destroy loses only the run's processes and
    files.
    """
    root = RunPaths(conn.facts, record.number).root
    may_destroy = conn.cloud.capabilities.may_destroy
    if not conn.agent.daemon_status(root, known=None, timeout=0):
        raise UsageError(f"{conn.machine.label} is not yet, or no longer, part of the run")
    if notice:
        conn.agent.give_notice(root, notice, returns=not may_destroy)
        end = time.monotonic() + notice
        while time.monotonic() < end:
            if not _is_noticed(conn, root):
                return
            time.sleep(0.1)
    if may_destroy:
        conn.cloud.destroy(conn.machine)
    else:
        conn.agent.wipe_run(root, record.token)


def _is_noticed(conn: Connection, root: str) -> bool:
    """Return whether it is under notice: not yet released or wiped, in a run that goes on."""
    with suppress(MachineError):
        reply = conn.channel.agent.daemon_status(root, known=None, timeout=0)
        if reply and reply["status"]["notice"]:
            return True
        if not conn.facts.is_local:
            return False
    # A local machine is listed until its files have gone.
    listed = {machine.id: machine for machine in conn.cloud.machines(conn.machine.job)}
    return conn.machine.id in listed and (
        not conn.is_connected or listed[conn.machine.id].state != RUNNING
    )
