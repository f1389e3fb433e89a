"""Keeping a controller's records replicated on the machines, and going on from them without it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from ...clouds import registry
from ...cluster.connection import Connection
from ...errors import GpulaunchError
from ...parallel import together
from ...runs.controller import replicas
from ...runs.controller.mirror import made_local
from ...runs.journal import Journal
from ...runs.record import CLIENT, RunRecord
from ...timeouts import silence_seconds
from ..context import RunContext

_POLL_SECONDS = 0.5


def keep_up(ctx: RunContext, conns: Callable[[], Sequence[Connection]]) -> None:
    """Write a replica when a successor would need it, and now and then as a sign of life."""
    record, tagged = ctx.record, set[str]()
    written: dict[Connection, tuple[object, float]] = {}
    cloud = ctx.cloud
    controllers = registry.controllers(cloud.name) if cloud.capabilities.provisions else None

    def bring_up_to_date(conn: Connection) -> None:
        last, at = written.get(conn, (None, 0))
        if last != version or time.monotonic() > at + silence_seconds():
            replicas.write(record, others, conn)
            written[conn] = (version, time.monotonic())
        if controllers and conn.machine.id not in tagged:
            controllers.tag_login(conn.machine)
            tagged.add(conn.machine.id)

    while not ctx.policy.is_over:
        pause = _POLL_SECONDS
        try:
            others = replicas.of_job(record)
            version = (record.state, record.attempts, record.policy_state, others)
            if record.is_saved:  # So the file is at least as new as `version`.
                together(conns(), bring_up_to_date)
        except (GpulaunchError, OSError):  # Others report a machine or a cloud that fails.
            pause = silence_seconds() / 4
        time.sleep(pause)


def catch_up(record: RunRecord) -> RunRecord:
    """Return the record of a run whose controller is lost, as new as its machines have it."""
    texts = replicas.newest(record)
    if theirs := replicas.record_in(texts, record):
        replicas.store_others(texts, theirs)
        missed = theirs.attempts - record.attempts
        record = replace(made_local(theirs, record), out_of_touch=None)
        if missed:
            Journal(record).warn(
                "the run has recovered since this computer last looked. Earlier attempts' logs, "
                "and the outputs of machines that have left, went with the controller"
            )
    with suppress(KeyError):
        if not record.outputs.has_generation(record.copies[CLIENT]["generation"]):
            record.drop_copy(CLIENT)
    record.save()
    replicas.release_unreachable(record)
    return record
