"""Fan-out: doing one thing on many machines, or for many keys, at once."""

import resource
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol, TypeVar

from .errors import CloudError, CommandError, JobError, UsageError
from .formatting import machines_text


class _Indexed(Protocol):
    @property
    def index(self) -> int: ...


class _Losable(_Indexed, Protocol):
    @property
    def given_up(self) -> object: ...


K = TypeVar("K")
L = TypeVar("L", bound=_Losable)
M = TypeVar("M", bound=_Indexed)
T = TypeVar("T")

_CALLS_AT_ONCE = 10  # The connections that both clouds' SDKs keep.


def on_all(members: Sequence[M], action: Callable[[M], T]) -> list[T]:
    """Act on all machines at once, and return the results in order.

    Waits for all, then raises JobError if any failed.
    """
    results, errors = _run_all(members, action)
    if not errors:
        return [results[position] for position in range(len(members))]
    failures = {members[position].index: error for position, error in errors.items()}
    first = failures[min(failures)]
    is_common = not results and {str(error) for error in failures.values()} == {str(first)}
    if is_common and isinstance(first, UsageError):
        raise first
    raise combine(failures) from first


def together(members: Sequence[K], action: Callable[[K], object]) -> None:
    """Act on all at once. Waits for all, then raises the earliest exception as it was."""
    _, errors = _run_all(members, action)
    if errors:
        raise next(iter(errors.values()))


def at_once(*actions: Callable[[], T]) -> list[T]:
    """Do things that do not depend on each other, so that their requests share round trips.

    Waits for all, then returns their results, or raises the exception of the first that has one.
    """
    results, errors = _run_all(actions, lambda action: action())
    if errors:
        raise errors[min(errors)]
    return [results[position] for position in range(len(actions))]


def on_live(
    members: Sequence[L], action: Callable[[L], T], unless: Callable[[], object] | None = None
) -> dict[L, T]:
    """Act on machines of which any may be lost meanwhile, and return the others' results.

    A lost one is not waited for, and its failure is ignored. Other failures raise JobError. The
    waiting also ends as soon as `unless()` is true.
    """
    from concurrent.futures import wait

    from .common.threads import in_background

    work = {member: in_background(action, member) for member in members if not member.given_up}
    while pending := [f for member, f in work.items() if not (f.done() or member.given_up)]:
        if unless and unless():
            break
        wait(pending, 0.05)
    results, failures = {}, {}
    for member, future in work.items():
        if not future.done():
            continue
        error = future.exception()
        if error is None:
            results[member] = future.result()
        elif isinstance(error, Exception) and not member.given_up:
            failures[member.index] = error
    if failures:
        raise combine(failures)
    return results


def in_parallel(keys: Sequence[K], ask: Callable[[K], T], tolerant: bool = False) -> dict[K, T]:
    """Make calls to a cloud, a few at a time. All are made, even if one fails.

    With `tolerant`, a key for which the cloud refuses is left out.
    """
    from concurrent.futures import ThreadPoolExecutor, wait

    pool = ThreadPoolExecutor(_CALLS_AT_ONCE)
    try:
        futures = {key: pool.submit(ask, key) for key in keys}
        wait(futures.values())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the queue.
    return {
        key: future.result()
        for key, future in futures.items()
        if not (tolerant and isinstance(future.exception(), CloudError))
    }


@contextmanager
def alone() -> Iterator[None]:
    """Raise a machine's own error, and not a JobError, from work on that one machine."""
    try:
        yield
    except JobError as error:
        raise next(iter(error.failures.values())) from None


def combine(failures: Mapping[int, Exception]) -> JobError:
    """Return one error in which machines that failed in the same way are named together."""
    groups: dict[str, list[int]] = {}
    for index, error in sorted(failures.items()):
        # A command's output names its own machine and the time; its first line says what failed.
        same = str(error).split("\n")[0] if isinstance(error, CommandError) else str(error)
        groups.setdefault(same, []).append(index)
    parts = [f"{machines_text(group)}: {failures[group[0]]}" for group in groups.values()]
    return JobError("\n".join(parts), dict(sorted(failures.items())))


def _run_all(
    members: Sequence[K], action: Callable[[K], T]
) -> tuple[dict[int, T], dict[int, Exception]]:
    """Return the results and the errors by position, each in the order in which they came."""
    _allow_open_files(len(members))
    results: dict[int, T] = {}
    errors: dict[int, Exception] = {}

    def act(position: int, member: K) -> None:
        try:
            results[position] = action(member)
        except Exception as error:
            errors[position] = error

    # Daemon threads, unlike a pool's, do not hold up an interrupted program's exit.
    threads = [threading.Thread(target=act, args=pair, daemon=True) for pair in enumerate(members)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results, errors


def _allow_open_files(machines: int) -> None:
    """Raise the limit on open files: each connection takes a few, and macOS starts with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 128 + 8 * machines
    if 0 <= soft < wanted:  # No limit is -1 on Linux.
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard)
            )
