"""Showing merged output, with the machine and rank before each line."""

import shutil
import sys
import time
from collections.abc import Iterable
from typing import TextIO

from ...runs.journal import SETUP, Event, Message, Progress
from .. import console

_PROGRESS_SECONDS = 5  # Between two states of a progress bar, where it cannot be redrawn.


class View:
    """Prints lines as they come, with at most one progress bar below them."""

    def __init__(self, out: TextIO, show_progress: bool = True) -> None:
        self._out = out
        self._show_progress = show_progress
        self._is_terminal = sys.stderr.isatty()
        self._has_bar = False
        self._last_shown: dict[str, float] = {}

    def show(self, events: Iterable[Event]) -> None:
        """Show a run's events. Its set-up and the supervisor's messages count as progress."""
        try:
            for event in events:
                if isinstance(event, Message):
                    self.message(f"warning: {event.text}" if event.is_warning else event.text)
                elif isinstance(event, Progress):
                    self.transfer(event.text)
                else:
                    out = sys.stderr if event.source.kind == SETUP else self._out
                    self.write(event.source.label, event.lines, event.progress, out)
        finally:
            self.clear()

    def write(
        self, label: str, lines: list[str], progress: str = "", out: TextIO | None = None
    ) -> None:
        prefix = f"[{label}] " if label else ""
        if lines:
            self.clear()
            out = out or self._out
            out.write("".join(f"{prefix}{line}\n" for line in lines))
            out.flush()
        if progress and self._show_progress:
            self._progress(label, prefix + progress)

    def message(self, text: str) -> None:
        self.clear()
        console.say(text)

    def refresh(self) -> None:
        """Redraw what has changed. It is called often, also while nothing happens."""

    def leave(self) -> None:
        """Make way for other output."""
        self.clear()

    def transfer(self, text: str) -> None:
        """Show a transfer's progress, or take it away."""
        if text:
            self._progress("", text)
        else:
            self.clear()

    def clear(self) -> None:
        if self._has_bar:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._has_bar = False

    def _progress(self, label: str, text: str) -> None:
        if self._is_terminal:
            from rich.cells import set_cell_size

            fitted = set_cell_size(text.expandtabs(), shutil.get_terminal_size().columns - 1)
            print(f"\r{fitted}", end="", file=sys.stderr, flush=True)
            self._has_bar = True
        elif time.monotonic() >= self._last_shown.get(label, 0):
            self._last_shown[label] = time.monotonic() + _PROGRESS_SECONDS
            console.say(text)
