"""Giving the machines that join a run torch.compile's cache, from one that has trained."""

from collections.abc import Sequence
from contextlib import suppress

from ...cluster.connection import Connection
from ...errors import GpulaunchError
from ...formatting import machines_text, size_text
from ...parallel import on_live
from ..context import RunContext
from ..machines.liveness import LivenessMonitor


def share(ctx: RunContext, liveness: LivenessMonitor, conns: Sequence[Connection]) -> None:
    """Have the newcomers among `conns` fetch the cache. One that fails compiles for itself."""
    last = ctx.record.active_ids
    newcomers = [conn for conn in conns if conn.machine.id not in last]
    # One that stays comes first, as one that leaves may go in the middle.
    sources = sorted(liveness.answering(last), key=lambda conn: conn not in conns)
    if not (address := next(filter(None, map(liveness.daemon_address, sources)), None)):
        return

    def fetch(conn: Connection) -> int:
        with suppress(GpulaunchError, OSError):
            return conn.agent.fetch_compile_cache(ctx.paths(conn).root, address)
        return 0

    sizes = on_live(newcomers, fetch, unless=ctx.is_ending)
    if given := [conn.index for conn, size in sizes.items() if size]:
        size = size_text(max(sizes.values()))
        ctx.journal.say(f"Copied torch.compile's cache ({size}) to {machines_text(given)}.")
