"""What the commands that make machines share: choosing the cloud, dry runs and consent."""

import shlex
import sys
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from ..clouds import registry
from ..clouds.base import Preview
from ..cluster import machines
from ..errors import UsageError
from ..plan import needs
from ..runs import planning, worst_case
from ..spec import command, recipes
from ..spec.document import Value
from ..spec.run import RunSpec, check_name
from ..spec.settings import Settings, resolve
from . import console, options
from .views.dry_run import plan_text, short_plan_text

_NO_CLOUD = (
    "No cloud was named, so the machines are local: folders and processes on this computer. "
    "Choose one with --cloud or --hosts."
)

_FOR_RENTING = (
    *("gpus", "instance_type", "image", "region", "zone"),
    *("role", "max_cost", "volumes", "shared_fs"),
)


@dataclass(frozen=True)
class Switches:
    """The options that only the command line has."""

    output: Path | None
    resume: bool
    fresh: bool
    keep: bool
    detach: bool
    dry_run: bool
    as_json: bool
    yes: bool

    @classmethod
    def take(cls, flags: dict[str, Any]) -> "Switches":
        """Remove them from a command's flags."""
        switches = cls(**{field.name: flags.pop(field.name) for field in fields(cls)})
        if switches.resume and switches.fresh:
            raise UsageError("--resume and --fresh exclude each other")
        return switches


def chosen_settings(
    job_file: Path | None, tail: list[str], flags: dict[str, Any], more_keys: Collection[str] = ()
) -> Settings:
    """Resolve a command's job file, flags and the words after its `--`."""
    if job_file and job_file.suffix in (".py", ".sh"):
        verb = click.get_current_context().info_name
        raise UsageError(
            f"{job_file} is not a job file",
            f"A script goes after a --: gpulaunch {verb} -- {shlex.quote(str(job_file))}",
        )
    given = options.given(flags) | ({"command": Value.of(tail, "the command")} if tail else {})
    chosen = {"workdir": str(Path.cwd()), **resolve(given, job_file, more_keys)}
    if command.are_arguments(tail, chosen["workdir"]):
        words = resolve(options.given(flags), job_file, more_keys).get("command")
        if not words:
            command.Command.parse(tail[:1])  # It has its own advice for an option or a variable.
            raise UsageError(
                f"the command cannot start with {tail[0]}",
                "Put the script first, or name it under `command` in a job file.",
            )
        chosen["command"] = [*words, *tail]
    return chosen


def choose_cloud(name: str, settings: Settings, online: bool = True) -> list[str]:
    """Put the job's cloud in `settings`. Returns what to tell the user of that."""
    named = settings.get("cloud")
    if online:  # A controller may have released the job.
        from ..runs import handle

        handle.catch_up(check_name(name))
    settings["cloud"] = cloud = machines.cloud_of(name, named, online=online)
    notes = [_NO_CLOUD] if not named and cloud == registry.DEFAULT else []
    unused = [key for key in _FOR_RENTING if key in settings]
    if unused and not registry.capabilities(cloud).provisions:
        notes.append(f"The {cloud} cloud rents nothing, so it ignores {', '.join(unused)}.")
    return notes


def describe(name: str, seen: Preview, too_late: Collection[str]) -> None:
    """Show a cloud's notes. Warn of limits in `too_late`, the flags for a job that exists."""
    for note in seen.notes:
        console.say(note)
    if {"max_time", "max_cost", "idle_timeout"}.intersection(too_late):
        advice = f"To change them: gpulaunch extend {name}"
        console.warn(f"{name} exists, and keeps its limits. {advice}")


def launch(spec: RunSpec, opening: list[str], switches: Switches) -> None:
    """Show the dry run, or submit the run and follow it. `opening` has notes for the user."""
    plan = planning.plan(spec, switches.output, online=not switches.dry_run)
    no_torch = torch_warnings(plan)
    if switches.dry_run:
        if switches.as_json:
            console.as_json(plan.as_json())
        else:
            text = short_plan_text if sys.stdout.isatty() else plan_text
            print(text(plan, [*opening, *no_torch]), end="")
        return
    from ..runs.submit import submit  # These would take a tenth of a dry run's time.
    from .attach import await_hand_over, follow_run, report_detached

    shown: list[str] = []  # The warnings that came with the question.

    def approve(plan: planning.Plan) -> None:
        is_resumed = bool(plan.resume_from or plan.spec.resumes_remotely)
        recipes.check_evaluation(plan.spec, is_resumed=is_resumed)
        if cost := list(plan.preview.cost):
            at_risk = worst_case.warnings(plan.spec, plan.is_new_job)
            cost += [
                *plan.controller.lines,
                *plan.worst_case,
                *(f"Warning: {warning}" for warning in at_risk),
            ]
            shown.extend([*at_risk, *plan.controller.lines])
            console.confirm_cost(spec.cloud, [*cost, *no_torch], switches.yes)

    run = submit(
        plan,
        resume=switches.resume if switches.resume or switches.fresh else None,
        ask_to_resume=_ask_to_resume if console.can_ask() and not switches.yes else None,
        approve=approve,
        keep=switches.keep,
    )
    for note in [*opening, *plan.notes, *(n for n in plan.controller.lines if n not in shown)]:
        console.say(note)
    for warning in plan.warnings:
        if warning not in shown:
            console.warn(warning)
    if switches.detach:
        if plan.controller.has_controller:
            await_hand_over(run)
        report_detached(run, switches.as_json, f"Started run {run.number}.")
    else:
        follow_run(run, switches.as_json)


def torch_warnings(plan: planning.Plan) -> list[str]:
    """Warn of an image without torch. The machines would too, but only once they are paid for."""
    spec = plan.spec
    may_bring_it = spec.may_install or not plan.is_new_job
    if spec.cloud not in registry.ACCOUNTS or may_bring_it or "torch" not in needs.modules(spec):
        return []
    image = registry.account(spec.cloud).image(spec.rental.image)
    advice = "Install it with --setup or --conda-env FILE, or choose another --image."
    return [f"warning: the image {image.name} has no torch. {advice}"] if image.lacks_torch else []


def _ask_to_resume(problem: str) -> bool:
    console.say(problem)
    return click.confirm("Resume it?", True, err=True)
