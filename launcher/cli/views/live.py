"""The terminal's view of a run: the board, and below it the newest lines.

Together they fill the screen. A line that leaves the pane is printed above the board, where it
scrolls out of sight at once, so the terminal's own history holds the whole log.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TextIO

from rich.cells import cell_len, chop_cells, set_cell_size

from ...errors import GpulaunchError
from ...lines import printable
from ...runs.journal import Event
from ...runs.record import RunFiles
from . import board, summary
from .board import DIM, Line
from .output import View

_DRAW_SECONDS = 0.05
_BOARD_SECONDS = 0.5
_MOST_WAITING = 2000
_PIPED_SECONDS = 5


def is_possible() -> bool:
    """Return whether the terminal can show the live view."""
    is_able = os.environ.get("TERM", "dumb") != "dumb" and shutil.get_terminal_size().lines >= 12
    return is_able and sys.stdout.isatty() and sys.stderr.isatty()


class Screen:
    """The last lines of the terminal, which can be drawn again."""

    def __init__(self) -> None:
        self._shown: list[str] = []

    @property
    def is_full(self) -> bool:
        return len(self._shown) >= shutil.get_terminal_size().lines

    def draw(self, frame: list[str], above: Iterable[str] = ()) -> None:
        """Redraw `frame`, which must be narrower than the terminal. What goes `above` stays."""
        kept = "".join(f"{line}\n" for line in above)
        if kept or frame != self._shown:
            up = f"\x1b[{len(self._shown) - 1}A" if len(self._shown) > 1 else ""
            # Erased from the top left corner, a screen is saved in some terminals' history.
            erase = "\x1b[K\x1b[C\x1b[J\r" if kept or not frame else ""
            body = "\n".join(f"{line}\x1b[K" for line in frame)
            print(f"\r{up}{erase}{kept}{body}", end="\x1b[J" if frame else "", flush=True)
            self._shown = frame


class LiveView(View):
    """A view that keeps the board on the screen, above the newest lines."""

    def __init__(self, files: RunFiles) -> None:
        super().__init__(sys.stdout)
        self._files = files
        self._screen = Screen()
        self._pane: list[str] = []
        self._bar = ""
        self._board: list[Line] = []
        self._drawn = self._read = 0.0

    def show(self, events: Iterable[Event]) -> None:
        try:
            super().show(events)
        finally:
            self.leave()

    def write(
        self, label: str, lines: list[str], progress: str = "", out: TextIO | None = None
    ) -> None:
        self._pane += [f"[{label}] {line}" for line in lines]
        if progress or self._bar.startswith(f"[{label}] "):
            self._bar = f"[{label}] {progress}" if progress else ""

    def message(self, text: str) -> None:
        self._pane += printable(text).split("\n")

    def transfer(self, text: str) -> None:
        self._bar = printable(text)

    def refresh(self) -> None:
        now = time.monotonic()
        if now < self._drawn + _DRAW_SECONDS and len(self._pane) < _MOST_WAITING:
            return
        columns, height = shutil.get_terminal_size()
        if now > self._read + _BOARD_SECONDS or len(self._board) > height // 2:
            with suppress(GpulaunchError, OSError):
                self._board = board.lines(self._files.load(), max(2, height // 3 - 1))
            self._read = now
        top = [*self._board[: height // 2], [("-" * columns, DIM)]]
        bar = [paint([(self._bar, "")], columns)] if self._bar else []
        room = max(0, height - len(top) - len(bar))
        pane: list[str] = []
        gone = len(self._pane)
        while gone and len(pane) < room and len(self._pane[gone - 1]) <= room * columns:
            wrapped = chop_cells(self._pane[gone - 1].expandtabs(), max(1, columns - 1)) or [""]
            if len(pane) + len(wrapped) > room:
                break
            pane = wrapped + pane
            gone -= 1
        # Once lines have left the pane it stays full, or they would show above the board.
        blank = [""] * (room - len(pane)) if gone or self._screen.is_full else []
        frame = [*(paint(line, columns) for line in top), *blank, *pane, *bar]
        self._screen.draw(frame, self._pane[:gone])
        del self._pane[:gone]
        self._drawn = time.monotonic()

    def leave(self) -> None:
        """Take the board away, and leave the lines as plain output."""
        self._screen.draw([], self._pane)
        self._pane = []


def watch(files: RunFiles, refresh: Callable[[], None]) -> None:
    """Show the board until the run ends. Into a pipe it goes at each change, and now and then."""
    screen = Screen()
    is_terminal = is_possible()
    states: object = None
    due = 0.0
    while True:
        refresh()
        record = files.load()
        is_last = record.is_over or summary.state_text(record).endswith(summary.UNSUPERVISED)
        columns, height = shutil.get_terminal_size()
        before = states
        states = (record.state, [row.state for row in board.rows(record)])
        if is_terminal:
            frame = [paint(line, columns) for line in board.lines(record, max(2, height - 4))]
            screen.draw([*frame, ""])
        elif is_last or states != before or time.monotonic() > due:
            due = time.monotonic() + _PIPED_SECONDS
            for line in [*board.lines(record, sys.maxsize), []]:
                print("".join(text for text, _ in line).rstrip(), flush=True)
        if is_last:
            return
        time.sleep(_BOARD_SECONDS)


def paint(line: Line, columns: int) -> str:
    """Cut a line to fit, and colour it unless NO_COLOR says otherwise."""
    room = columns - 1
    pieces = []
    for text, colour in line:
        text = text.expandtabs()
        text = set_cell_size(text, room) if cell_len(text) > room else text
        room -= cell_len(text)
        is_plain = not (colour and text) or os.environ.get("NO_COLOR")
        pieces.append(text if is_plain else f"\x1b[{colour}m{text}\x1b[0m")
    return "".join(pieces)
