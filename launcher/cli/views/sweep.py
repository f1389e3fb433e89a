"""A sweep's table: live on a terminal, at its end, and in a dry run."""

import shlex
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...formatting import count_text
from ...runs.record import FAILED, RUNNING
from ...spec.sweep import filled
from ...sweeps import results
from ...sweeps.record import Entry, SweepJournal, SweepRecord
from .. import console

if TYPE_CHECKING:
    from rich.live import Live

_REDRAW_SECONDS = 0.5
_OTHER_LINES = 6  # Of the terminal, besides the rows.


class LiveTable:
    """Prints a sweep's messages. On a terminal, the table stays up to date below them."""

    def __init__(self, journal: SweepJournal, is_shown: bool) -> None:
        self._journal = journal
        self._is_shown = is_shown and sys.stdout.isatty()
        self._live: Live | None = None
        self._drawn = 0.0

    def show(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            is_in_table = self._is_shown and entry.trial and not entry.is_warning
            if entry.message and not (entry.ending or is_in_table):
                self.leave()
                (console.warn if entry.is_warning else console.say)(entry.message)
        if self._is_shown and (not self._live or time.monotonic() > self._drawn + _REDRAW_SECONDS):
            self._draw()

    def leave(self) -> None:
        """Take the table away, to make way for other output."""
        if self._live:
            self._live.stop()
        self._live = None

    def _draw(self) -> None:
        """Show the trials that run, and as many of the best as there is room for."""
        from rich.console import Console, Group
        from rich.live import Live
        from rich.text import Text

        if not self._live:
            own: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
            self._live = Live(console=Console(), auto_refresh=False, transient=True, **own)
            self._live.start()
        trials, room = results.ranked(self._journal), self._live.console.height - _OTHER_LINES
        chosen = sorted(trials, key=lambda trial: trial.state != RUNNING)[: max(1, room)]
        numbers = {trial.number for trial in chosen}
        rows = results.table(self._journal.sweep, [t for t in trials if t.number in numbers])
        totals = Text(results.totals(self._journal))
        self._live.update(Group(console.grid(*rows), totals), refresh=True)
        self._drawn = time.monotonic()


def summary(journal: SweepJournal, as_json: bool, is_here: bool) -> None:
    """Print the ranked table, and if the results are here, where to read on."""
    if as_json:
        return console.as_json(results.as_json(journal))
    sweep, trials = journal.sweep, results.ranked(journal)
    console.table(*results.table(sweep, trials))
    console.result(f"{sweep.name}: {journal.state}. {results.totals(journal)}.")
    if is_here and (failed := next((t for t in trials if t.state == FAILED), None)):
        command = f"gpulaunch why {failed.job} --run {failed.run}"
        console.result(f"Why trial {failed.number} failed: {command}")
    if Path(sweep.output, results.REPORT_FILE).exists():
        console.result(f"Results, {results.CSV_FILE} and {results.REPORT_FILE}: {sweep.output}")


def size_text(sweep: SweepRecord) -> str:
    """Say how many trials are to run, and on which jobs."""
    count, jobs = len(sweep.parameters) - len(sweep.resumed), sweep.jobs
    where = f"the jobs {jobs[0]} to {jobs[-1]}" if jobs[1:] else f"the job {jobs[0]}"
    done = f" {count_text(len(sweep.resumed), 'other')} succeeded earlier." if sweep.resumed else ""
    return f"{count_text(count, 'trial')}, {len(jobs)} at a time, on {where}.{done}"


def planned_trials(sweep: SweepRecord) -> list[dict[str, Any]]:
    """Return the trials that would run."""
    return [
        {"trial": n, "parameters": values, "command": filled(sweep.spec, values).command.words}
        for n, values in enumerate(sweep.parameters, 1)
        if str(n) not in sweep.resumed_outputs
    ]


def planned_text(sweep: SweepRecord) -> str:
    lines = [f"trial {t['trial']}: {shlex.join(t['command'])}" for t in planned_trials(sweep)]
    return "\n".join([*lines, size_text(sweep)])
