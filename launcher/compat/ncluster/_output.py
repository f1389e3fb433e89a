"""Showing what a task's commands print."""

import sys
from collections.abc import Sequence

from ...lines import LineSplitter, OutputBuffer
from .._session import session


class Output:
    """A command's output. With a prefix, its lines are shown as they come."""

    def __init__(self, prefix: str | None = None, keep: bool = True) -> None:
        self.prefix = prefix
        self._keep = keep
        self._data = OutputBuffer()
        self._splitter = LineSplitter()

    @property
    def text(self) -> str:
        return self._data.text()

    def feed(self, data: bytes) -> None:
        if self._keep:
            self._data.extend(data)
        if self.prefix is not None:
            show(self.prefix, self._splitter.feed(data))

    def finish(self) -> None:
        if self.prefix is not None:
            show(self.prefix, self._splitter.finish())

    def lines(self) -> list[str]:
        splitter = LineSplitter()
        return [*splitter.feed(bytes(self._data)), *splitter.finish()]


def masked(output: bytes) -> bytes:
    return session.mask(output.decode(errors="replace")).encode()


def show(prefix: str, lines: Sequence[str]) -> None:
    if lines:
        sys.stdout.write(session.mask("".join(f"{prefix}{line}\n" for line in lines)))
        sys.stdout.flush()
