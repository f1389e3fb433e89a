"""Beside a running attempt: raises the risks that only the workers can see.

Rank 0 leaves the evidence in files: whether each worker trains a copy of its own
(`training/_separate_copies.py`), and why auto-resume does not save (`training/auto_resume/`).
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ...cluster.connection import Connection
from ...common.threads import in_background
from ...errors import GpulaunchError
from ...parallel import on_live
from ..context import RunContext

SEPARATE_COPIES, AUTO_RESUME = "separate_copies", "auto_resume"

_POLL_SECONDS = 3
_JOIN_REMEDY = (
    "Call torch.distributed.init_process_group and wrap the model in DistributedDataParallel; "
    "with Lightning, leave out num_nodes and devices. For separate copies, pass --launcher none."
)
_NESTED_REMEDY = (
    "In the shell script, call python in place of that launcher; gpulaunch starts it for each GPU. "
    "Or give the launcher as the command, as in `-- torchrun train.py`, and the rest to --setup."
)


@contextmanager
def watching(ctx: RunContext, conns: Sequence[Connection]) -> Iterator[None]:
    """Look every few seconds while the block runs, and once more at its end."""
    if not conns:
        yield
        return
    head, paths = conns[0], ctx.paths(conns[0], ctx.record.attempts - 1)
    over, lock = threading.Event(), threading.Lock()
    judges = {paths.auto_resume_risk: _judge_auto_resume}
    # The ranks of `job.call`, and commands with no launcher, may well be meant to work apart.
    if ctx.record.workers > 1 and ctx.spec.launcher != "none" and not ctx.spec.payload:
        judges[paths.world] = _judge_world

    def look(conn: Connection) -> None:
        with lock, suppress(GpulaunchError, OSError):
            for path, kind in zip(judges, conn.agent.file_kinds(list(judges)), strict=True):
                if kind:
                    judges[path](ctx, conn.agent.read(path).decode(errors="replace"))

    def repeat() -> None:
        while not over.wait(_POLL_SECONDS):
            look(head)

    in_background(repeat)
    try:
        yield
        on_live([head], look, unless=lambda: not head.is_connected)
    finally:
        over.set()


def _judge_world(ctx: RunContext, note: str) -> None:
    if note == "alone":
        text = (
            f"the {ctx.record.workers} workers have not formed one process group, "
            "so each trains a separate copy of the model"
        )
        ctx.warn_of_risk(SEPARATE_COPIES, text, _JOIN_REMEDY)
    elif note == "nested":
        text = (
            f"each of the {ctx.record.workers} workers starts torchrun, accelerate launch or "
            "deepspeed again, so each may train a separate copy of the model"
        )
        ctx.warn_of_risk(SEPARATE_COPIES, text, _NESTED_REMEDY)
    elif note == "joined":
        ctx.record.clear_risk(SEPARATE_COPIES)


def _judge_auto_resume(ctx: RunContext, note: str) -> None:
    """The note is empty, or has the risk on one line and its remedy on the next."""
    text, _, remedy = note.rstrip().partition("\n")
    if text:
        ctx.warn_of_risk(AUTO_RESUME, text, remedy)
    else:
        ctx.record.clear_risk(AUTO_RESUME)
