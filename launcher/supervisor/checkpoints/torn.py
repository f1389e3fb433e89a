"""A last save that the workers' end may have torn. It neither replaces a whole one nor is lost."""

from collections.abc import Mapping

from ...cluster.connection import Connection
from ...common.checkpoints.quiescence import FolderStatus, SaveDetector
from ...common.protocol.run import AttemptResult
from ...errors import GpulaunchError
from ...parallel import on_live
from ..context import RunContext


def keep_apart(ctx: RunContext, results: Mapping[Connection, AttemptResult]) -> bool:
    """Keep such a save among the outputs, and return whether there is one."""
    record, attempt = ctx.record, ctx.record.attempts - 1
    by_rank = sorted(results, key=lambda conn: conn.index)
    folders = {conn: FolderStatus(*row) for conn in by_rank if (row := results[conn]["view"])}
    changed = [conn for conn, folder in folders.items() if folder.changed]
    if not changed or len(folders) < max(len(results), len(record.active_ids)):
        return False
    shape = results[by_rank[0]]["shape"]
    detector = SaveDetector(shape if shape and len(shape) == len(folders) else None)
    if not (reason := detector.why_torn(list(folders.values()))):
        return False
    if not any(result["has_generation"] for result in results.values()):
        earlier = f" The run began with {record.resume_from}." if record.resume_from else ""
        ctx.journal.warn(f"{reason}. No earlier save of this run was copied.{earlier}")
        return True

    def keep(conn: Connection) -> None:
        conn.agent.keep_unconfirmed(ctx.paths(conn).root, attempt, list(folders[conn].changed))

    fate = f"will be in outputs/unconfirmed-checkpoint/attempt-{attempt}."
    try:
        on_live(changed, keep)
    except GpulaunchError as error:
        fate = f"could not be kept: {error}"
    ctx.journal.warn(f"{reason}. The save before it is the checkpoint; the newer files {fate}")
    return True
