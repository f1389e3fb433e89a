"""`horovod.spark.run`, with no Spark: on the job that GPULAUNCH_JOB names, or else here."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import IO, Any

from ....errors import UsageError

__all__ = ["run", "run_elastic"]


def run(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Sequence[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[Any]:
    """Call `fn` on `num_proc` processes, and return the results in rank order.

    All that the workers print goes to `stdout`. The choices of engine, interface and interpreter
    have no effect, and nor has `start_timeout`: nothing waits for a free slot.
    """
    # Imported late, because workers import this module and need none of the launcher.
    from ....calls.payload import Call
    from ... import _runners

    _check(num_proc=num_proc)
    show = partial(_show, stdout, prefix_output_with_timestamp)
    return _runners.call(Call(fn, args, kwargs or {}), num_proc, show, env or {})


def run_elastic(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Sequence[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Like `run`, but on a job it goes on with as few as `min_num_proc` if it loses machines."""
    from ....calls.payload import Call
    from ... import _runners

    fewest, size = min_num_proc or min_np, num_proc or max_num_proc or max_np
    _check(num_proc=size, min_num_proc=fewest)
    if fewest and size and fewest > size:
        raise UsageError(f"min_num_proc is {fewest}, which is more than the {size} to start with")
    elastic = _runners.Elastic(fewest, reset_limit, elastic_timeout)
    show = partial(_show, stdout, prefix_output_with_timestamp)
    return _runners.call(Call(fn, args, kwargs or {}), size, show, env or {}, elastic=elastic)


def _check(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count > 0):
            raise UsageError(f"{name} must be a whole number from 1, not {count!r}")


def _show(out: IO[str] | None, with_time: bool, source: str, lines: Sequence[str]) -> None:
    out = out or sys.stdout
    stamp = f"{time.ctime()} " if with_time else ""
    out.write("".join(f"{stamp}[{source}] {line}\n" for line in lines))
    out.flush()
