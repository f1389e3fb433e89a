"""A sweep's trials in order, best first: as rows, as JSON, as a CSV file and as a report page."""

import csv
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..formatting import count_text, duration_text, money_text
from ..report import curves, page
from ..runs.record import CANCELLED, FAILED, RUNNING, SUCCEEDED
from ..spec.sweep import parameters_text
from . import scores
from .record import NOT_RUN, WAITING, SweepJournal, SweepRecord, Trial

CSV_FILE, REPORT_FILE = "trials.csv", "report.html"

_ORDER = (SUCCEEDED, RUNNING, FAILED, CANCELLED, WAITING, NOT_RUN)
_MOST_CURVES = 12  # As many as the style sheet tells apart.
_FORMULA = re.compile(r"\s*[-+=@]|[\t\r\n]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def ranked(journal: SweepJournal) -> list[Trial]:
    """Return the trials that have succeeded by their scores, and then the rest."""
    sign = -1 if journal.sweep.is_maximized else 1

    def place(trial: Trial) -> tuple[int, bool, float, int]:
        return (
            _ORDER.index(trial.state),
            trial.score is None,
            sign * (trial.score or 0),
            trial.number,
        )

    return sorted(journal.trials.values(), key=place)


def table(sweep: SweepRecord, trials: Sequence[Trial]) -> tuple[list[str], list[list[str]]]:
    """Return the heads and the rows that people read."""
    keys = list(sweep.parameters[0])
    is_paid = any(trial.cost is not None for trial in trials)
    heads = ["TRIAL", *keys, "STATE", *([sweep.goal] if sweep.goal else []), "TIME"]
    rows = []
    for trial in trials:
        row = [
            str(trial.number),
            *(sweep.parameters[trial.number - 1][k] for k in keys),
            trial.state,
        ]
        if sweep.goal:
            row.append("" if trial.score is None else f"{trial.score:.6g}")
        seconds = _seconds(trial)
        row.append("" if seconds is None else duration_text(seconds))
        if is_paid:
            row.append("" if trial.cost is None else money_text(trial.cost, trial.currency))
        rows.append([*row, f"{trial.job} {trial.run}" if trial.job else ""])
    return [*heads, *(["COST"] if is_paid else []), "JOB, RUN"], rows


def tally(journal: SweepJournal) -> str:
    """Return such as "6 trials: 5 succeeded, 1 failed"."""
    counts = Counter(trial.state for trial in list(journal.trials.values()))
    states = ", ".join(f"{counts[state]:,} {state}" for state in _ORDER if counts[state])
    return f"{count_text(len(journal.trials), 'trial')}: {states}"


def totals(journal: SweepJournal) -> str:
    """Return the `tally`, with the time and the cost."""
    ending = journal.ending
    took = duration_text((ending.time if ending else time.time()) - journal.sweep.started)
    is_paid = ending and ending.cost is not None
    cost = f", for {money_text(ending.cost, ending.currency)}" if ending and is_paid else ""
    return f"{tally(journal)}, in {took}{cost}"


def best_text(journal: SweepJournal) -> str:
    """Name the best trial, or return "" if none has succeeded with a score."""
    sweep, best = journal.sweep, ranked(journal)[0]
    if best.state != SUCCEEDED or best.score is None:
        return ""
    parameters = parameters_text(sweep.parameters[best.number - 1])
    return f"The best is trial {best.number}, with {sweep.goal} {best.score:.6g}: {parameters}"


def as_json(journal: SweepJournal) -> dict[str, Any]:
    sweep, ending = journal.sweep, journal.ending
    return {
        "name": sweep.name,
        "sweep": sweep.number,
        "state": journal.state,
        "error": ending.error if ending else None,
        "cost": ending.cost if ending else None,
        "currency": ending.currency or None if ending else None,
        "jobs": sweep.jobs,
        "output": sweep.output,
        "trials": [trial_json(sweep, trial) for trial in ranked(journal)],
    }


def trial_json(sweep: SweepRecord, trial: Trial) -> dict[str, Any]:
    return {
        "trial": trial.number,
        "parameters": sweep.parameters[trial.number - 1],
        "state": trial.state,
        "score": trial.score,
        "result": scores.result(sweep.output_of(trial)) if trial.job else None,
        "seconds": _seconds(trial),
        "cost": trial.cost,
        "error": trial.error,
        "name": trial.job,
        "run": trial.run,
        "output": str(sweep.output_of(trial)) if trial.job else None,
    }


def write(journal: SweepJournal) -> None:
    """Write the CSV file and the report page in the sweep's output folder."""
    sweep, trials = journal.sweep, ranked(journal)
    _write_csv(sweep, trials)
    charts = "".join(map(page.chart, _charts(sweep, trials)))
    failures = [[t.number, t.error] for t in trials if t.error and t.state != CANCELLED]
    sections = {
        "Trials": page.table(*table(sweep, trials)),
        "Curves": f'<div class="charts">{charts}</div>' if charts else "",
        "Failures": page.table(("TRIAL", "CAUSE"), failures) if failures else "",
    }
    title, words = f"{sweep.name}, sweep {sweep.number}", sweep.spec.command.words
    text = page.frame(title, journal.state, totals(journal), words, sections)
    Path(sweep.output, REPORT_FILE).write_text(text, "utf-8", "replace")


def _write_csv(sweep: SweepRecord, trials: Sequence[Trial]) -> None:
    keys, path = list(sweep.parameters[0]), Path(sweep.output, CSV_FILE)
    heads = ["state", "score", "seconds", "cost", "currency", "job", "run", "output"]
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        # A key is in braces if a column of ours has its name.
        writer.writerow(
            ["trial", *(f"{{{k}}}" if k in ("trial", *heads) else k for k in keys), *heads]
        )
        for trial in trials:
            values, seconds = sweep.parameters[trial.number - 1], _seconds(trial)
            row = [trial.number, *(values[key] for key in keys), trial.state, trial.score]
            row += [seconds and round(seconds, 1), trial.cost, trial.currency, trial.job, trial.run]
            writer.writerow(map(_as_text, [*row, trial.job and sweep.output_of(trial)]))


def _as_text(cell: object) -> str:
    """Keep a spreadsheet from taking a cell for a formula."""
    text = "" if cell is None else str(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _charts(sweep: SweepRecord, trials: Sequence[Trial]) -> list[curves.Chart]:
    """Return a chart for each name that the best trials have recorded, with a curve for each."""
    found: dict[tuple[str, str], curves.Chart] = {}
    for trial in [trial for trial in trials if trial.job][:_MOST_CURVES]:
        record = scores.run_in(sweep.output_of(trial))
        label = f"{trial.number} ({parameters_text(sweep.parameters[trial.number - 1])}):"
        for own in curves.charts(record) if record else ():
            for name, points in own.curves.items():
                chart = found.setdefault((name, own.axis), curves.Chart(name, own.axis))
                chart.curves[label] = points
    return list(found.values())


def _seconds(trial: Trial) -> float | None:
    return (trial.ended or time.time()) - trial.began if trial.began else None
