"""A run's long operations on several machines: started together, and followed as one transfer."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..cluster.connection import Connection
from ..cluster.progress import ProgressMeter, Show
from ..errors import JobError
from ..parallel import combine, on_all
from ..plan import shell
from ..remote.client import LongOperation
from ..runs.redaction import restored_text
from .context import RunContext

T = TypeVar("T")


class _Abandoned(Exception):
    """Another machine has failed."""


def start_operation(
    ctx: RunContext, conn: Connection, operation: LongOperation[T], outlasts: bool = False
) -> LongOperation[T]:
    """Start it with the run's variables and secrets. It ends with the run, unless it `outlasts`."""
    passed = {name: shell.variable(name) for name in ctx.spec.secret}
    env = shell.user_variables(ctx.spec.env)
    preamble = "\n".join(shell.exports({k: restored_text(v, passed) for k, v in env.items()}))
    prefix = "" if outlasts else f"{ctx.record.token}-"
    return operation.start(prefix, preamble, ctx.paths(conn).secrets)


def follow(
    operations: Sequence[LongOperation[T]],
    verb: str,
    show: Show,
    check: Callable[[], None] = lambda: None,
) -> list[T]:
    """Wait for their results. The first failure ends the others, which would only cost time."""
    failed, counting = threading.Event(), threading.Lock()
    counted = 0

    def check_and_count() -> None:
        nonlocal counted
        if failed.is_set():
            raise _Abandoned
        check()
        with counting:
            figures = [operation.progress for operation in operations if operation.progress]
            meter.total = sum(total for _, total in figures)
            if figures:
                done = sum(done for done, _ in figures)
                meter.count(done - counted)
                counted = done

    def finish(operation: LongOperation[T]) -> T:
        try:
            return operation.result(check_and_count)
        except Exception:
            failed.set()
            raise

    try:
        with ProgressMeter(verb, show) as meter:
            return on_all(operations, finish)
    except JobError as error:
        causes = {i: e for i, e in error.failures.items() if not isinstance(e, _Abandoned)}
        raise combine(causes) from None
