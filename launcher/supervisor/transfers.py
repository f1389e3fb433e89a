"""A run's long operations on several machines: started together, and followed as one transfer."""

from typing import TypeVar

from ..cluster.connection import Connection
from ..cluster.progress import follow as follow
from ..plan import shell
from ..remote.client import LongOperation
from ..runs.redaction import restored_text
from .context import RunContext

T = TypeVar("T")


def start_operation(
    ctx: RunContext, conn: Connection, operation: LongOperation[T], outlasts: bool = False
) -> LongOperation[T]:
    """Start it with the run's variables and secrets. It ends with the run, unless it `outlasts`."""
    passed = {name: shell.variable(name) for name in ctx.spec.secret}
    env = shell.user_variables(ctx.spec.env)
    preamble = "\n".join(shell.exports({k: restored_text(v, passed) for k, v in env.items()}))
    prefix = "" if outlasts else f"{ctx.record.token}-"
    return operation.start(prefix, preamble, ctx.paths(conn).secrets)
