"""Telling within seconds that a silent machine is dead, not just slow or hidden from the client.

It takes two kinds of evidence, for the same 4 s. Not a byte of its agent's heartbeats arrives here.
And its run daemon, which is another process, answers no peer, while those peers do answer us.
"""

import time
from collections.abc import Sequence
from concurrent.futures import wait

from ...cluster.connection import Connection
from ...common.protocol.run import DaemonAddress
from ...common.threads import in_background
from ...remote.channel import HEARTBEAT_SECONDS
from ...runs.record import DAEMON
from ...timeouts import silence_seconds
from ..context import RunContext

SILENT_SECONDS = 2.5 * HEARTBEAT_SECONDS
REACHED_SECONDS = 0.5  # A peer needs less than this to reach a machine that is well.

_LEAST_PROBE_SECONDS = 4
_PROBE_SHARE = 0.2  # Of GPULAUNCH_NETWORK_TIMEOUT, if that is longer.
_LATE_SECONDS = 1  # An answer that is this late says more about our network than about the machine.
_PAUSE_SECONDS = 0.2


def is_silent(conn: Connection) -> bool:
    return (conn.silent_seconds or 0) > SILENT_SECONDS


def is_heard(conn: Connection) -> bool:
    """Return whether a machine has missed no heartbeat."""
    return conn.is_connected and (conn.silent_seconds or 0) < 1.5 * HEARTBEAT_SECONDS


def may_be_isolated(ctx: RunContext) -> bool:
    """Return whether the machines may not reach each other even when all are well."""
    return any(DAEMON + kind in ctx.record.risks for kind in ("peers", "replication"))


def is_unreachable(
    ctx: RunContext, suspect: Connection, address: DaemonAddress, probers: Sequence[Connection]
) -> bool:
    """Return whether the suspect stays silent, while the probers keep trying it and all fail."""
    end = time.monotonic() + max(_LEAST_PROBE_SECONDS, _PROBE_SHARE * silence_seconds())

    def reaches(prober: Connection, seconds: float) -> bool:
        return prober.channel.agent.can_reach(ctx.paths(prober).root, address, seconds)

    # A refused connection fails at once, and may only be that of a daemon which is starting again.
    while (left := end - time.monotonic()) > 0 and is_silent(suspect) and not suspect.given_up:
        tries = [in_background(reaches, prober, left) for prober in probers]
        answered = [each for each in wait(tries, left + _LATE_SECONDS).done if not each.exception()]
        if not answered or any(each.result() for each in answered):
            return False
        time.sleep(max(0, min(_PAUSE_SECONDS, end - time.monotonic())))
    return is_silent(suspect) and not suspect.given_up
