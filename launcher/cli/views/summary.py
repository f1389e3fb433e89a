"""How a run is described, in words and as JSON."""

import json
import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...clouds.base import RentedJob
from ...clouds.billing import HOLD_SECONDS
from ...common.confinement import is_file_in
from ...formatting import count_text, duration_text, money_text
from ...runs import limits
from ...runs.controller.mirror import in_charge
from ...runs.cost import goodput_text, receipt, unsaved_seconds
from ...runs.handle import unreached_text
from ...runs.record import RunRecord
from ...spec.recipes import TRAINER
from .. import console
from . import safety

UNSUPERVISED = ", unsupervised"  # The end of a `state_text`.
_DATA = {"sample": " on generated pictures (not ImageNet)", "folder": ""}


def run_json(record: RunRecord, existing: Collection[str] | None = None) -> dict[str, Any]:
    controller = in_charge(record.files)
    return {
        "name": record.name,
        "run": record.number,
        "state": record.state,
        "supervised": record.files.is_supervised and not record.is_over,
        "controller": (controller.host or "cloud") if controller else None,
        "machines": record.machines,
        "attempts": record.attempts or int(record.launched),
        "exit_status": record.exit_status if record.is_over else None,
        "error": record.error,
        "started": record.started,
        "seconds": round(run_seconds(record), 3),
        "output": record.output,
        "released": record.released,
        "left_behind": record.left_behind,
        "last_save": record.last_save,
        "unreached": [] if record.released else list(record.unreached),
        "result": _result(record),
        "receipt": asdict(receipt(record)),
        **safety.as_json(record, existing),
    }


def state_text(record: RunRecord) -> str:
    if record.is_over:
        return record.state
    # Read again after the lock, in case the supervisor has only just ended the run.
    if record.files.is_supervised or (record := record.files.load()).is_over:
        return record.state
    return record.state + UNSUPERVISED


def cost_text(record: RunRecord) -> str:
    bill = receipt(record)
    if bill.is_prepaid:
        return "prepaid"
    rate = f" at {money_text(bill.rate, bill.currency)}/h" if bill.rate else ""
    return f"cost {money_text(bill.cost, bill.currency)}{rate}" if bill.is_paid else ""


def summary(record: RunRecord, existing: Collection[str] | None = None) -> list[str]:
    state = state_text(record)
    took = duration_text(run_seconds(record))
    attempts = f", {record.attempts} attempts" if record.attempts > 1 else ""
    lines = [f"Run {record.number} of {record.name}: {state} ({took}{attempts})"]
    if state.endswith(UNSUPERVISED):
        lines.append(f"  Pick it up with: gpulaunch attach {record.name}")
    if controller := in_charge(record.files):
        fetch = (
            f"; to download the results: gpulaunch attach {record.name}" if record.is_over else ""
        )
        lines.append(f"  controller   {controller.host or 'rented'}{fetch}")
    lines += safety.lines(record, existing)
    result = _result(record)
    if record.spec.command.module == TRAINER and result and result.get("top1") is not None:
        lines.append(
            f"  accuracy     top-1 {result['top1']:.2f}%, top-5 {result['top5']:.2f}% "
            f"over {result['classes']} classes{_DATA[result['data']]}"
        )
        epochs = count_text(result["epochs"], "epoch")
        lines.append(
            f"  training     {result['arch']}, {epochs}, {duration_text(result['seconds'])}"
        )
    folders = record.outputs
    for path in (folders.logs, folders.checkpoints, folders.outputs):
        if path.is_dir():
            lines.append(f"  {path.name:<12} {_short(_only_file(path))}")
    if folders.report.exists():
        lines.append(f"  report       {_short(folders.report)}")
    return [*lines, *_last_save_lines(record), *receipt_lines(record)]


def _last_save_lines(record: RunRecord) -> list[str]:
    """Show the age of the checkpoint that an unfinished run leaves, and the work that it lacks."""
    if not (record.is_over and record.exit_status):
        return []
    lost = unsaved_seconds(record)
    if not record.last_save:
        return [f"  last save    none; {duration_text(lost)} of training is lost"] if lost else []
    age = duration_text(max(0, time.time() - record.last_save))
    rest = f"; the {duration_text(lost)} of training after it is lost" if lost else ""
    return [f"  last save    {age} ago{rest}"]


def receipt_lines(record: RunRecord) -> list[str]:
    """Show where the time and the money went, for a run that paid or lost work."""
    paid = receipt(record)
    if not paid.is_paid and record.attempts < 2:
        return []
    total = f"  cost         {money_text(paid.cost, paid.currency)} for compute"
    if paid.is_prepaid:
        total += " besides the prepaid machines" if paid.extras else ", which is prepaid"
    total += "".join(
        f", with {money_text(cost, paid.currency)} for the {kind}"
        for kind, cost in paid.extras.items()
    )
    lines = [total if paid.is_paid else "  time"]
    for name, part in paid.parts.items():
        if part.seconds >= 0.05:
            cost = "" if part.cost is None else money_text(part.cost, paid.currency)
            lines.append(f"    {name:<11}{duration_text(part.seconds):<14}{cost}".rstrip())
    if goodput := goodput_text(paid):
        lines.append(f"  goodput      {goodput}")
    return lines


def limit_lines(job: RentedJob | None, run: RunRecord | None) -> list[str]:
    def moment(at: float) -> str:
        left = f"in {duration_text(at - time.time())}" if at > time.time() else "which has passed"
        return f"{time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(at))}, {left}"

    lines = []
    if run and not run.is_over and (own := limits.own_limits(run).deadline):
        lines.append(f"The run's deadline is {moment(own)}.")
    if job and job.limits.deadline:
        budget = money_text(job.limits.max_cost, job.bill.currency)
        spent = money_text(job.bill.cost(0, time.time()), job.bill.currency)
        lines.append(f"The machines' deadline is {moment(job.limits.deadline)}.")
        if job.limits.max_cost:
            lines.append(f"They have cost {spent} of {budget}.")
    if job and job.idle_timeout:
        lines.append(f"They go after {duration_text(job.idle_timeout)} of idleness.")
        if job.rental and job.rental.spot and job.idle_timeout < HOLD_SECONDS:
            lines.append(
                "One with the only copy of a checkpoint or of outputs waits up to "
                f"{duration_text(HOLD_SECONDS)} to be downloaded."
            )
    return lines


def ending(record: RunRecord, as_json: bool) -> None:
    """Print how a run ended, and what has become of its machines."""
    if as_json:
        console.as_json(run_json(record))
    else:
        console.result("\n".join(summary(record)))
    if text := unreached_text(record):
        console.warn(text)
    if record.left_behind:
        advice = [
            "Download them with `gpulaunch cp`, then release the machines with "
            f"`gpulaunch down {record.name}`.",
            "`down` tries the download again first."
            if record.may_fetch_more
            else "Next time, name them with --collect, or raise --collect-limit.",
        ]
        problem = "the machines are kept, because they hold results that were not downloaded:"
        console.warn("\n  ".join([problem, *console.abridged(record.left_behind), *advice]))
    elif record.released:
        console.say("The machines have been released.")
    elif record.job_id:
        console.say(f"The machines are still up. Release them with: gpulaunch down {record.name}")


def _result(record: RunRecord) -> dict[str, Any] | None:
    """Return what the script left in result.json in its output folder."""
    with suppress(OSError, ValueError):
        path = record.outputs.outputs / "result.json"
        if is_file_in(record.output, str(path)) and path.stat().st_size < 1 << 20:
            # NaN and the infinities are not JSON, though Python writes them.
            result = json.loads(path.read_bytes(), parse_constant=lambda name: None)
            return result if isinstance(result, dict) else None
    return None


def run_seconds(record: RunRecord) -> float:
    return (record.ended or time.time()) - record.started


def _only_file(folder: Path) -> Path:
    entries = [path for path in folder.iterdir() if not path.name.startswith(".gpulaunch-")]
    return entries[0] if len(entries) == 1 and entries[0].is_file() else folder


def _short(path: Path) -> str:
    with suppress(FileNotFoundError):  # The working folder may have been deleted.
        if path.is_relative_to(Path.cwd()):
            return os.path.relpath(path)
    return str(path)
