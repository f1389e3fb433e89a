"""A plan as text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...formatting import count_text, size_text
from ...lines import printable
from ...plan import container, shell, storage
from ...plan.build import MachinePlan
from ...runs.planning import Plan

_OF_ONE_MACHINE = re.compile(r"_([0-9]+) stands for machine \1\b")
_BETWEEN_SETTINGS = re.compile(
    r"(?: \\)?\n *(?:export )?| (?=--|[A-Z_]+=)"
)  # Variables and options.
_MOST_CHANGES = 8


def plan_text(plan: Plan, opening: list[str]) -> str:
    """Show commands as they would run, and all else as comments, so that any part can be pasted."""
    parts = [_comment("\n".join(_facts(plan, opening))), *map(request_text, plan.preview.requests)]
    for machine in plan.machines:
        parts.append(_comment(_heading(machine)) + _machine_text(plan, machine))
    return "\n".join(parts)


def short_plan_text(plan: Plan, opening: list[str]) -> str:
    """Show a plan to a person: a summary, then one machine's commands, then how others differ."""
    setup = _setup(plan)  # It may fill a screen by itself.
    facts = [fact for fact in _facts(plan, opening) if fact not in setup]
    if actions := dict.fromkeys(request["action"] for request in plan.preview.requests):
        facts.append(f"Ask the cloud to {', '.join(actions)}.")
    if actions or len(plan.machines) > 1:
        facts.append("To see every request and each machine's commands, add: | less")
    parts = [_comment("\n".join(facts)), *(f"\n{_comment(text)}" for text in setup)]
    shown: MachinePlan | None = None  # The last one whose commands were shown.
    for machine in plan.machines:
        if shown and (changes := _changes(plan, shown, machine)):
            line = f"{_heading(machine)}: like machine {shown.index}, with {changes}"
            parts.append(_comment(line))
        else:
            parts.append(f"\n{_comment(_heading(machine))}{_machine_text(plan, machine)}\n")
            shown = machine
    return "".join(parts).rstrip("\n") + "\n"


def _facts(plan: Plan, opening: list[str]) -> list[str]:
    spec = plan.shown
    size = count_text(len(plan.machines), "machine")
    facts = [
        *opening,
        f"Dry run of {spec.name}, run {plan.number}. Nothing was started.",
        f"{'Make' if plan.is_new_job else 'Use'} {size} on the {spec.cloud} cloud.",
        *plan.notes,
        *plan.controller.lines,
        *plan.worst_case,
        *(f"warning: {warning}" for warning in plan.warnings),
    ]
    if plan.selection:
        files = count_text(len(plan.selection.entries), "file")
        facts.append(f"Sync {files} ({size_text(plan.selection.size)}) from {plan.selection.root}.")
    facts += storage.steps(spec, plan.preview.machines[0].is_local)
    if spec.container:
        facts += [f"Pull {spec.container}, and run all that follows in it.", container.LEGEND]
    if spec.conda_env or spec.venv:
        facts.append(f"Find or make the environment {spec.conda_env or spec.venv}.")
    facts += _setup(plan)
    if spec.command.uv:
        facts.append("Get uv if there is none, and make its environment, unless unchanged.")
    if spec.secret:
        facts.append(f"Pass as secrets: {', '.join(spec.secret)}.")
    if spec.notify:
        facts.append(f"Notify {', '.join(spec.notify)} of what happens.")
    is_downloaded = not (spec.checkpoint_store or spec.rental.shared_fs)
    folders = "logs, checkpoints, outputs" if is_downloaded else "logs, outputs"
    results = ", ".join([folders, *spec.collect])
    facts.append(f"Download {results} into {plan.output}.")
    legend = (f"${p.name} stands for {p.meaning}." for p in plan.placeholders)
    facts += dict.fromkeys(_OF_ONE_MACHINE.sub("_I stands for machine I", line) for line in legend)
    return facts


def _setup(plan: Plan) -> list[str]:
    """Return the set-up as one fact, if it will run."""
    lines = [] if plan.shown.skip_setup else plan.shown.setup.splitlines()
    return ["\n  ".join(["Set up, unless unchanged:", *lines])] if lines else []


def _heading(machine: MachinePlan) -> str:
    first, last = machine.ranks[0], machine.ranks[-1]
    ranks = f"rank {first}" if first == last else f"ranks {first}-{last}"
    return f"machine {machine.index}: {machine.address}, {ranks}"


def _machine_text(plan: Plan, machine: MachinePlan) -> str:
    """Return a machine's files as comments, example values for its placeholders, and its script."""
    files = [*plan.container_commands(machine)]
    for path, text in machine.files.items():
        files += [f"{path} holds:", *(f"  {line}" for line in text.splitlines())]
    read = set(machine.variables)
    used = [p for p in plan.placeholders if p.name in read]
    examples = "".join(f"export {p.name}={shell.quote(p.example)}\n" for p in used)
    return "".join(map(_comment, files)) + examples + machine.script


def _changes(plan: Plan, shown: MachinePlan, machine: MachinePlan) -> str:
    """List how a machine's script differs from one that was shown. Empty if it differs in much."""
    old_home, home = (plan.preview.machines[each.index].home for each in (shown, machine))
    as_written = [shell.quote(path).strip("'") for path in (old_home, home)]
    old = _BETWEEN_SETTINGS.split(shown.script.replace(as_written[0], as_written[1]))
    new = _BETWEEN_SETTINGS.split(machine.script)
    if len(old) != len(new) or shown.files != machine.files:
        return ""
    changes = [now for before, now in zip(old, new, strict=True) if before != now]
    if home != old_home:
        changes.append(f"its folders in {home}")
    return ", ".join(changes) if len(changes) <= _MOST_CHANGES else ""


def request_text(request: Mapping[str, Any]) -> str:
    """Show a cloud request as comments: a line for each parameter, or item of a long list."""
    when = f", {request['when']}" if "when" in request else ""
    lines = [f"{request['action']} in {request['region']}{when}:"]
    for name, value in request["parameters"].items():
        if isinstance(value, str) and "\n" in value:
            lines += [f"  {name}: |", *(f"    {line}" for line in value.splitlines())]
        elif isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict):
            lines += [f"  {name}:", *(f"    - {json.dumps(item)}" for item in value)]
        else:
            lines.append(f"  {name}: {value if isinstance(value, str) else json.dumps(value)}")
    return _comment("\n".join(lines))


def _comment(text: str) -> str:
    return "".join(f"# {printable(line)}\n" for line in text.split("\n"))
