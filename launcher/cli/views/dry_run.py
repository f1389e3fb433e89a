"""A plan as text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...formatting import count_text, size_text
from ...lines import printable
from ...plan import shell, storage
from ...runs.planning import Plan

_OF_ONE_MACHINE = re.compile(r"_([0-9]+) stands for machine \1\b")


def plan_text(plan: Plan, opening: list[str]) -> str:
    """Show commands as they would run, and all else as comments, so that any part can be pasted."""
    spec = plan.shown
    size = count_text(len(plan.machines), "machine")
    facts = [
        *opening,
        f"Dry run of {spec.name}, run {plan.number}. Nothing was started.",
        f"{'Make' if plan.is_new_job else 'Use'} {size} on the {spec.cloud} cloud.",
        *plan.notes,
        *plan.worst_case,
        *(f"warning: {warning}" for warning in plan.warnings),
    ]
    if plan.selection:
        files = count_text(len(plan.selection.entries), "file")
        facts.append(f"Sync {files} ({size_text(plan.selection.size)}) from {plan.selection.root}.")
    facts += storage.steps(spec, plan.preview.machines[0].is_local)
    if spec.conda_env or spec.venv:
        facts.append(f"Find or make the environment {spec.conda_env or spec.venv}.")
    if spec.setup and not spec.skip_setup:
        facts += ["Set up, unless unchanged:", *(f"  {line}" for line in spec.setup.splitlines())]
    if spec.command.uv:
        facts.append("Get uv if there is none, and make its environment, unless unchanged.")
    if spec.secret:
        facts.append(f"Pass as secrets: {', '.join(spec.secret)}.")
    if spec.notify:
        facts.append(f"Notify {', '.join(spec.notify)} of what happens.")
    is_downloaded = not (spec.checkpoint_store or spec.rental.shared_fs)
    folders = "logs, checkpoints, outputs" if is_downloaded else "logs, outputs"
    results = ", ".join([folders, *spec.collect])
    facts.append(f"Collect {results} into {plan.output}.")
    placeholders = plan.placeholders
    legend = (f"${p.name} stands for {p.meaning}." for p in placeholders)
    facts += dict.fromkeys(_OF_ONE_MACHINE.sub("_I stands for machine I", line) for line in legend)
    parts = [_comment("\n".join(facts)), *map(request_text, plan.preview.requests)]
    for machine in plan.machines:
        first, last = machine.ranks[0], machine.ranks[-1]
        ranks = f"rank {first}" if first == last else f"ranks {first}-{last}"
        about = [f"machine {machine.index}: {machine.address}, {ranks}"]
        for path, text in machine.files.items():
            about += [f"{path} holds:", *(f"  {line}" for line in text.splitlines())]
        read = set(machine.variables)
        used = [p for p in placeholders if p.name in read]
        examples = "".join(f"export {p.name}={shell.quote(p.example)}\n" for p in used)
        parts.append(_comment("\n".join(about)) + examples + machine.script)
    return "\n".join(parts)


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
