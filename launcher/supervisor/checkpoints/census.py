"""Keeping the run's record of which machines hold its newest generation."""

import time
from collections.abc import Callable, Sequence

from ...cluster.connection import Connection
from ...errors import GpulaunchError
from ...runs.record import DAEMON, MACHINES
from ..context import RunContext
from .replicas import Generation, ReplicaIndex

_TICK_SECONDS = 0.2
_RECOUNT_SECONDS, _RETRY_SECONDS = 60, 5
_REST = 3  # After a count, the machines are left alone for this many times as long.


def count_replicas(ctx: RunContext, conns: Callable[[], Sequence[Connection]]) -> None:
    """Count after each save, loss and restore, and now and then, until the run is over."""
    record, replicas = ctx.record, ReplicaIndex(ctx.record)
    counted, due = None, 0.0
    while not ctx.policy.is_over:
        began, machines = time.monotonic(), conns()
        # One that has not been announced may still be on its way to the other machines.
        newest = max(record.newest_generation or "", record.restored_generation or "")
        # A machine that is short of room may drop its replicas at any time.
        is_crowded = f"{DAEMON}disk" in record.risks
        situation = (newest, record.attempts, machines, is_crowded)
        if newest and (situation != counted or began > due):
            counted, due = situation, began + (_RETRY_SECONDS if is_crowded else _RECOUNT_SECONDS)
            try:
                _count(ctx, replicas, machines, newest)
            except (GpulaunchError, OSError):  # The last count stands, less any lost machines.
                due = time.monotonic() + _RETRY_SECONDS
        time.sleep(max(_TICK_SECONDS, min(_REST * (time.monotonic() - began), _RETRY_SECONDS)))


def _count(
    ctx: RunContext, replicas: ReplicaIndex, conns: Sequence[Connection], newest: str
) -> None:
    record = ctx.record
    found = replicas.newest(conns, up_to=newest)
    if found and found.holders and all(found.holders.values()):
        groups = {_counted_holders(found, blob) for blob in found.holders}
        record.note_copy(MACHINES, found.manifest, sorted(map(list, groups)))
    elif newest >= (record.newest_generation or ""):  # Else it was pruned during the count.
        record.drop_copy(MACHINES)


def _counted_holders(found: Generation, blob: str) -> tuple[str, ...]:
    """Return the ids of a blob's holders. A link is no second copy: the next save may undo it."""
    holders = found.holders[blob]
    copies = [conn for conn in holders if blob not in found.links[conn]]
    return tuple(conn.machine.id for conn in copies or holders[:1])
