"""gpulaunch sweep"""

from pathlib import Path
from typing import Any

import click

from ...clouds import registry
from ...errors import UsageError
from ...formatting import money_text
from ...runs import worst_case
from ...spec import settings
from ...spec import sweep as sweep_spec
from ...spec.run import name_from
from ...sweeps import planning
from ...sweeps.planning import SweepPlan
from .. import console, options, sweeps
from ..launching import Switches, choose_cloud, chosen_settings, torch_warnings
from ..views import sweep as views
from ..views.dry_run import plan_text


@click.command(cls=options.WithTail)
@click.argument("job_file", required=False, type=Path, metavar="[JOB.yaml] [-- SCRIPT ARGS...]")
@options.flags_of(sweep_spec.TABLE)
@click.option("--name", metavar="NAME", help="The sweep's name. [default: the script's stem-sweep]")
@options.settings_flags("workdir", "sync_limit")
@options.launch_settings
@options.output
@click.option("--resume", is_flag=True, help="Run only the trials that have not succeeded.")
@click.option("--fresh", is_flag=True, hidden=True)  # A sweep starts over anyway.
@click.option("--keep", is_flag=True, hidden=True)  # Refused, with the reason.
@click.option("--detach", is_flag=True, help="Return once the sweep has started.")
@options.dry_run
@options.as_json
@options.yes
def sweep(job_file: Path | None, tail: list[str], **flags: Any) -> None:
    """Run a script once for each combination of parameters, and rank the results.

    {KEY} in the script's arguments is replaced by each of that key's values. --machines is the size
    of one trial. --max-cost and --max-time hold for the whole sweep.
    Exits with 1 if a trial has failed.
    """
    switches = Switches.take(flags)
    if switches.keep:
        raise UsageError("--keep: a sweep releases each machine once no trial is left for it")
    own = options.given({key: flags.pop(key) for key in sweep_spec.TABLE if key in flags})
    chosen = chosen_settings(job_file, tail, flags, sweep_spec.TABLE)
    asked = sweep_spec.resolve(own, job_file)
    chosen.setdefault("name", name_from(f"{settings.run_spec(chosen).name[:80]}-sweep"))
    notes = choose_cloud(chosen["name"], chosen, online=False)
    if chosen.pop("team_keys", None):
        notes.append("Only this computer can follow a sweep, so team_keys is ignored.")
    planned = planning.plan(
        settings.run_spec(chosen),
        asked,
        switches.output,
        resume=switches.resume,
        online=not switches.dry_run,
    )
    first = planned.first
    if switches.dry_run:
        return _show_dry_run(planned, [*notes, *torch_warnings(first)], switches.as_json)
    planning.check_ready(planned)
    if first.preview.cost:
        console.confirm_cost(first.spec.cloud, _terms(planned), switches.yes)
    else:
        notes += first.controller.lines
    started = sweeps.opened(planning.start(planned))
    for note in [*notes, *first.notes]:
        console.say(note)
    for warning in first.selection.warnings if first.selection else ():
        console.warn(warning)
    if switches.detach:
        sweeps.await_start(started)
        sweeps.report_detached(started, switches.as_json, "The sweep has started.")
    else:
        sweeps.attach(started, switches.as_json, from_start=True)


def _terms(planned: SweepPlan) -> list[str]:
    """Return what the user has to agree to."""
    record, first = planned.record, planned.first
    return [
        views.size_text(record),
        *_sharing(planned),
        *first.preview.cost,
        *first.controller.lines,
        *first.worst_case,
        *(f"Warning: {text}" for text in worst_case.warnings(first.spec, is_new_job=True)),
        *torch_warnings(first),
    ]


def _sharing(planned: SweepPlan) -> list[str]:
    """Return the lines that go before one job's costs, if the sweep has several jobs."""
    record = planned.record
    if record.parallel == 1 or not registry.capabilities(record.spec.cloud).bills:
        return []
    lines = [f"Up to {record.parallel} jobs bill at once, with one controller at most."]
    if most := record.spec.rental.max_cost:
        lines.append(f"They share the --max-cost of {money_text(most, '')} equally.")
    return [*lines, "For each job:"]


def _show_dry_run(planned: SweepPlan, notes: list[str], as_json: bool) -> None:
    record = planned.record
    if as_json:
        trials = views.planned_trials(record)
        about = {"name": record.name, "jobs": record.jobs, "output": record.output}
        console.as_json({**about, "trials": trials, "plan": planned.first.as_json()})
    else:
        heading = f"# Dry run of the sweep {record.name}. Below is the plan of its first trial."
        sharing = [f"# {line}" for line in _sharing(planned)]
        plan = plan_text(planned.first, notes)
        console.result("\n".join([heading, *sharing, plan, views.planned_text(record)]))
