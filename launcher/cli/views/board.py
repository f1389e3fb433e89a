"""A run at a glance: its phases, its cost, what a loss would cost, and a table of its machines."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...diagnosis.explain import explain
from ...formatting import count_text, duration_text, machines_text
from ...lines import LineSplitter, printable
from ...records import read_record
from ...runs import policy_state, protection
from ...runs.journal import tail
from ...runs.record import RUNNING, TRAINING, RunRecord
from . import safety, summary

BOLD, DIM, RED, GREEN, YELLOW = "1", "2", "31", "32", "33"

Line = list[tuple[str, str]]  # Pieces of text, each with its colour.

_STAGES = {
    policy_state.NEW: "booted",
    policy_state.PREPARING: "set-up",
    policy_state.READY: "ready",
    policy_state.RELEASING: "released",
    policy_state.WIPING: "wiping",
    policy_state.AWAY: "lost",
    policy_state.UNFIT: "unfit",
}
_COLOURS = {
    **dict.fromkeys(("training", "succeeded", "ready"), GREEN),
    **dict.fromkeys(("failed", "stuck", "lost", "unfit", "leaving", "released"), RED),
}
_MOST_RISKS = 2
_LAGGING = 30  # Points of GPU use below the usual.


@dataclass(frozen=True)
class Row:
    """One machine in the table."""

    machine: int
    state: str
    gpu: Sequence[float] | None = None  # Percent in use, and bytes of memory in use and in all.


def lines(record: RunRecord, most_rows: int) -> list[Line]:
    """Lay out the board. With more machines than rows, those that stand out are shown."""
    every = rows(record)
    last_lines = _LastLines(record)
    notes = _safety(record)
    most_rows = max(2, most_rows - len(notes[1:]))
    shown = every if len(every) <= most_rows else _notable(every, most_rows - 1)
    has_gpus = any(row.gpu for row in every)
    table = [[(_cells("MACHINE", "STATE", "GPU  MEMORY" if has_gpus else "") + "LAST LINE", DIM)]]
    for row in shown:
        gpu = "-" if has_gpus else ""
        if row.gpu:
            gpu = f"{row.gpu[0]:3.0f}% {row.gpu[1] / 1e9:.0f}/{row.gpu[2] / 1e9:.0f} GB"
        cells = _cells(str(row.machine), row.state, gpu)
        state = (cells[9:20], _COLOURS.get(row.state, YELLOW))
        table.append([(cells[:9], ""), state, (cells[20:] + last_lines.of(row.machine), "")])
    if rest := [row for row in every if row not in shown]:
        table.append([(_summary(rest), DIM)])
    return [_title(record), _phases(record), *(table if every else []), *notes]


def rows(record: RunRecord) -> list[Row]:
    gpus: dict[str, list[float]] = {}
    with suppress(FileNotFoundError):
        gpus = read_record(record.files.gpus)["machines"] if record.state == RUNNING else {}
    cause = explain(record)
    blamed = {"hang": "stuck", "never_joined": "stuck", "efa_fallback": "no EFA"}.get(cause.kind)
    members = record.policy_state.members if record.policy_state else {}
    found = []
    for member in members.values():
        state = _STAGES[member.stage]
        index = member.index
        if record.is_over:
            state = "failed" if record.error and index == cause.machine else "ended"
        elif state == "ready" and member.is_leaving:
            state = "leaving"
        elif state == "ready" and member.is_active and record.state == RUNNING:
            state = blamed if blamed and index == cause.machine else TRAINING
        found.append(Row(index, state, gpus.get(str(index))))
    return sorted(found, key=lambda row: row.machine)


def _title(record: RunRecord) -> Line:
    state = summary.state_text(record)
    took = summary.run_seconds(record)
    facts = [count_text(record.machines, "machine"), duration_text(took), summary.cost_text(record)]
    return [
        (printable(record.name), BOLD),
        (f" run {record.number}  ", ""),
        (state, _COLOURS.get(state, GREEN if state == RUNNING else YELLOW)),
        ("".join(f"  {fact}" for fact in facts if fact), ""),
    ]


def _phases(record: RunRecord) -> Line:
    line = [("... > ", DIM)] if len(record.timeline) > 3 else []
    for span in record.timeline[-3:]:
        name = f"attempt {span['attempt']}" if span.get("attempt") else span["phase"]
        took = duration_text((span["ended"] or record.ended or time.time()) - span["began"])
        line += [(f"{name} {took}", DIM if span["ended"] else BOLD), (" > ", DIM)]
    return line[:-1]


def _safety(record: RunRecord) -> list[Line]:
    """Return a line for the protected checkpoint, and one for each of the first risks."""
    notes: list[Line] = []
    texts = [risk["text"] for risk in safety.risks_of(record).values()]
    if record.launched and not record.is_over:
        state = protection.assess(record)
        label = ("protected: ", GREEN) if state.protected else ("unprotected: ", YELLOW)
        notes.append([label, (_first_line(safety.protection_text(state)), "")])
        texts = [text for text in texts if text != state.reason]
    for text in texts[:_MOST_RISKS]:
        notes.append([("AT RISK: ", RED), (_first_line(text), "")])
    if texts or (record.risks and not record.is_over):
        more = f"{len(texts) - _MOST_RISKS} more, and " if len(texts) > _MOST_RISKS else ""
        notes.append([(f"For {more}what to do: gpulaunch why {printable(record.name)}", DIM)])
    return notes


def _first_line(text: str) -> str:
    return printable(text.split("\n")[0])


def _notable(every: Sequence[Row], count: int) -> list[Row]:
    states = Counter(row.state for row in every)
    use = sorted(row.gpu[0] for row in every if row.gpu)

    def dullness(row: Row) -> tuple[int, bool]:
        return states[row.state], not (row.gpu and row.gpu[0] < use[len(use) // 2] - _LAGGING)

    return sorted(sorted(every, key=dullness)[:count], key=lambda row: row.machine)


def _summary(rest: Sequence[Row]) -> str:
    states = ", ".join(f"{n} {state}" for state, n in Counter(r.state for r in rest).most_common())
    use = [row.gpu[0] for row in rest if row.gpu]
    gpus = f", GPU {min(use):.0f}-{max(use):.0f}%" if use else ""
    return f"{'others':<9}{states}{gpus} ({machines_text(row.machine for row in rest)})"


def _cells(machine: str, state: str, gpu: str) -> str:
    return f"{machine:<9}{state:<11}{gpu.ljust(18) if gpu else ''}"


class _LastLines:
    def __init__(self, record: RunRecord) -> None:
        attempt = f"attempt-{record.attempts - 1}" if record.attempts else "setup"
        self._logs: dict[str, list[os.DirEntry[str]]] = {}
        with suppress(OSError), os.scandir(record.outputs.logs / attempt) as entries:
            for entry in entries:
                if entry.name.startswith("machine-") and "launcher" not in entry.name:
                    self._logs.setdefault(entry.name[:-4].split("-")[1], []).append(entry)

    def of(self, machine: int) -> str:
        """Return the last line of whichever of its ranks wrote last."""
        with suppress(OSError, ValueError):
            log = max(self._logs.get(str(machine), ()), key=lambda entry: entry.stat().st_mtime)
            splitter = LineSplitter()
            found = [*splitter.feed(tail(log.path, 2048)), *splitter.finish()]
            return next((line.strip() for line in reversed(found) if line.strip()), "")
        return ""
