"""Starting a run's container on its machines, while their code and data arrive."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from ...clouds.base import Observer
from ...cluster import containers
from ...cluster.connection import Connection
from ...errors import RunCancelled
from ...parallel import on_all
from ...plan import build
from ...spec.container import Container
from .. import transfers
from ..context import RunContext
from . import gpus


@contextmanager
def starting(
    ctx: RunContext, conns: Sequence[Connection]
) -> Iterator[Callable[[], dict[Connection, str]]]:
    """Pull the image and start the containers during the block.

    Yields what to call before anything runs in them. That returns their ids, which are empty for a
    run without a container.
    """
    wanted = ctx.record.spec.in_container
    is_over = False

    def check() -> None:
        if is_over:
            raise RunCancelled("set-up has failed")
        ctx.raise_if_ending()

    with ThreadPoolExecutor(1) as pool:
        try:
            if wanted:
                yield pool.submit(_start, ctx, conns, wanted, check).result
            else:
                yield pool.submit(_leave, ctx, conns).result
        finally:
            is_over = True


def _leave(ctx: RunContext, conns: Sequence[Connection]) -> dict[Connection, str]:
    if any(on_all(conns, lambda conn: conn.agent.leave_container())):
        ctx.journal.say("This run has no --container, so it uses the machines' own Python.")
    return dict.fromkeys(conns, "")


def _start(
    ctx: RunContext, conns: Sequence[Connection], wanted: Container, check: Callable[[], None]
) -> dict[Connection, str]:
    record, may_sudo = ctx.record, ctx.cloud.capabilities.may_sudo
    start, observer = partial(transfers.start_operation, ctx), Observer(ctx.journal.say, check)
    pinned = containers.pull(conns, wanted, start, observer, ctx.journal.progress, record.pin_image)
    gpus.faults(ctx, conns)  # This waits for CUDA: a container gets only the GPUs that are there.
    check()

    def start_container(conn: Connection) -> tuple[str, bool]:
        config = build.container_config(
            record.spec, conn.facts, record.directory(conn.machine), may_sudo
        )
        # A sweep's container lasts as long as the job, so that it is set up only once.
        started = containers.start(conn, config, None if record.spec.sweep else record.token)
        return started["id"], started["replaces_jobs"]

    ids, replaced = zip(*on_all(conns, start_container), strict=True)
    if any(replaced):
        ctx.journal.say(
            "The job's container had another image, mounts or options, and is replaced."
        )
    if not record.attempts:
        ctx.journal.say(f"Running in {pinned.pinned}.")
    return dict(zip(conns, ids, strict=True))
