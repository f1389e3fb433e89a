"""After a cancel: waiting for the workers' last save, for as long as one may be coming."""

import time
from collections.abc import Sequence

from ...cluster.connection import Connection
from ...common.protocol.run import SaveActivity
from ...formatting import duration_text
from ...parallel import on_live
from ..context import RunContext
from ..policy.decide import CANCEL_SECONDS, SAVE_SECONDS

_LOOK_SECONDS = 0.5
_STALLED_SECONDS = 10  # An open file that has not changed for this long is no sign of a save.


def await_last_save(ctx: RunContext, conns: Sequence[Connection]) -> None:
    """Return when the workers have ended or are being ended, or no save is to be expected."""
    record, began = ctx.record, ctx.clock.now()
    has_told, shown = False, 0.0

    def is_over() -> bool:
        return ctx.policy.is_over or ctx.policy.is_halting or not ctx.policy.is_training

    def look(conn: Connection) -> SaveActivity:
        return conn.agent.save_activity(ctx.paths(conn).root, max(0, record.attempts - 1))

    while not is_over():
        time.sleep(0.02)
        waited = ctx.clock.now() - began
        if waited < max(CANCEL_SECONDS, shown + _LOOK_SECONDS):
            continue
        machines = list(on_live(conns, look, unless=is_over).values())
        heeds = bool(ctx.spec.stop_signal)
        if is_over() or not expects_save(machines, heeds, waited, record.save_seconds):
            break
        if not has_told:
            has_told = True
            again = f"gpulaunch cancel {record.name}"
            ctx.journal.say(f"Waiting for the workers to save. To end them at once: {again}")
        shown = ctx.clock.now() - began
        ctx.journal.progress(f"waiting for the save, {duration_text(shown)}")
    if has_told:
        ctx.journal.progress("")


def expects_save(
    machines: Sequence[SaveActivity], heeds: bool, waited: float, save_seconds: float
) -> bool:
    """Return whether to wait on, `waited` seconds after the stop file appeared.

    A script that heeds the stop file may finish its step first, and pause between files. Any other
    may only finish the files that it is writing.
    """
    if heeds or any(machine["heeds"] for machine in machines):
        quiet = [machine["quiet"] for machine in machines if machine["quiet"] is not None]
        return min([waited, *quiet]) < max(SAVE_SECONDS, 2 * save_seconds)
    return any(age < _STALLED_SECONDS for each in machines for age in each["writing"].values())
