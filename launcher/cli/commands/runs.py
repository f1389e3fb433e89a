"""gpulaunch runs"""

import shlex
import time
from typing import Any

import click

from ...cluster import machines
from ...errors import UnreadableRecord
from ...formatting import duration_text, money_text
from ...runs import tolerant
from ...runs.record import RunRecord, run_names
from ...spec.run import check_name
from .. import console, mirrors, options
from ..views import summary

_HEADS = ("NAME", "RUN", "STARTED", "TOOK", "STATE", "COST", "COMMIT", "RESULT", "COMMAND")
_RESULT_FIELDS = 3
_WIDEST_COMMAND = 120


@click.command()
@click.argument("name", required=False, shell_complete=options.job_names)
@options.as_json
def runs(name: str | None, as_json: bool) -> None:
    """List past and present runs, oldest first, with their command, commit, cost and result.

    A + after the commit means uncommitted changes, which are in the run's changes.patch. The result
    is the first numbers of the script's result.json; --json has all of it.
    """
    names = [check_name(name)] if name else run_names()
    mirrors.refresh_all(names)
    every = [files for each in names for files in tolerant.every_run(each)]
    if name and not every:
        machines.require(name)
    found = []
    for files in every:
        try:
            record = files.load()
            found.append((record, _run_json(record)))
        except (UnreadableRecord, OSError) as error:
            console.warn(f"a run is left out: {error}")
    found.sort(key=lambda pair: pair[0].started)
    if as_json:
        console.as_json([run for _, run in found])
    elif found:
        console.table(_HEADS, (_row(record, run) for record, run in found))
    else:
        console.say("There are no runs.")


def _run_json(record: RunRecord) -> dict[str, Any]:
    spec, run = record.spec, summary.run_json(record)
    return {
        **run,
        "id": record.id,
        "command": spec.command.words,
        "commit": spec.git_commit,
        "dirty": spec.git_dirty,
        "cost": run["receipt"]["cost"],
        "currency": run["receipt"]["currency"] or None,
    }


def _row(record: RunRecord, run: dict[str, Any]) -> list[object]:
    command = shlex.join(run["command"]).replace("\n", " ")
    numbers = [(k, v) for k, v in (run["result"] or {}).items() if type(v) in (int, float)]
    return [
        record.name,
        record.number,
        time.strftime("%Y-%m-%d %H:%M", time.localtime(record.started)),
        duration_text(run["seconds"]),
        summary.state_text(record),
        money_text(run["cost"], run["currency"]) if run["receipt"]["is_paid"] else "",
        (run["commit"] or "")[:7] + ("+" if run["dirty"] else ""),
        " ".join(f"{key}={_number_text(value)}" for key, value in numbers[:_RESULT_FIELDS]),
        command if len(command) <= _WIDEST_COMMAND else f"{command[:_WIDEST_COMMAND]}...",
    ]


def _number_text(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.5g}"
