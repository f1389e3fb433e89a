"""How far a transfer has come, and following one that several machines make."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import JobError
from ..formatting import size_text
from ..parallel import combine, on_all
from ..remote.client import LongOperation

T = TypeVar("T")

# Shows a line of progress. Empty text takes it away.
Show = Callable[[str], None]

_QUIET_SECONDS = 1  # A quicker transfer shows nothing.
_PAUSE_SECONDS = 0.25
_BAR = 20


class ProgressMeter:
    """Counts a transfer's bytes from any thread, and shows a bar once it has taken a while."""

    def __init__(self, verb: str, show: Show | None) -> None:
        self.total = 0
        self._verb = verb
        self._show = show
        self._done = 0
        self._began = time.monotonic()
        self._next = self._began + _QUIET_SECONDS
        self._is_shown = False
        self._counting = threading.Lock()

    def __enter__(self) -> "ProgressMeter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._show and self._is_shown:
            self._show("")

    def count(self, size: int) -> None:
        with self._counting:
            self._done += size
            now = time.monotonic()
            if not self._show or now < self._next:
                return
            self._next, self._is_shown = now + _PAUSE_SECONDS, True
            total = max(self.total, self._done, 1)
            bar = "#" * (_BAR * self._done // total)
            self._show(
                f"{self._verb} [{bar:.<{_BAR}}] {size_text(self._done)} of {size_text(total)}, "
                f"{size_text(self._done / (now - self._began))}/s"
            )


class _Abandoned(Exception):
    """Another machine has failed."""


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
