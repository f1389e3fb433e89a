"""The dry run of an ncluster script, as text."""

from collections.abc import Mapping
from typing import Any

from ...compat._listing import Listing
from ...formatting import count_text
from .dry_run import request_text

_STEPS = {
    "install": "install, unless that has been done:\n{script}",
    "upload": "upload {source} to {target}",
    "rsync": "rsync {source} to {target}",
    "download": "download {source} to {target}",
    "write": "write {path}:\n{text}",
    "read": "read {path}",
    "tail": "show {path} as it grows",
    "wait": "wait for {path}",
    "stop": "stop the machine",
    "kill": "release the machine",
}


def listing_text(listing: Listing) -> str:
    lines = ["# Dry run. Nothing was started, sent or run."]
    for job in listing:
        if job.cloud:
            size = count_text(len(job.tasks), "machine")
            lines.append(f"\n# Make or reuse {job.name}: {size} on the {job.cloud} cloud.")
        lines += [f"# {note}" for note in job.notes]
        lines += [request_text(request).rstrip() for request in job.requests]
        for task in job.tasks:
            lines.append(f"\n{task.name}:")
            lines += ["  " + _step(step).rstrip().replace("\n", "\n    ") for step in task.steps]
    return "\n".join(lines)


def _step(step: Mapping[str, Any]) -> str:
    if step["action"] == "run":
        window = "outside the shell" if step["window"] is None else f"window {step['window']}"
        hows = {window: step["window"] != 0, "sudo": step["sudo"]}
        hows["not waited for"] = step["non_blocking"]
        how = ", ".join(text for text, applies in hows.items() if applies)
        return f"run ({how}): {step['command']}" if how else f"run: {step['command']}"
    if step["action"] == "export":
        return f"export {', '.join(step['names']) or 'nothing'}"
    if step["action"] == "call":
        return f"call {step['function']} on {step['processes'] or 'all'} process(es)"
    return _STEPS[step["action"]].format(**step)
