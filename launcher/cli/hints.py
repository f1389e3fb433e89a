"""What someone who has named something that is not there may have meant."""

from collections.abc import Collection
from difflib import get_close_matches

from ..errors import NoSuchJob, UsageError

# What other programs call our commands.
_VERBS = {
    **dict.fromkeys(("kill", "rm", "delete", "destroy", "terminate"), "down"),
    **dict.fromkeys(("list", "ps", "jobs"), "ls"),
    **dict.fromkeys(("launch", "submit", "train"), "run"),
    "create": "up",
    "scp": "cp",
}


def command_like(word: str, commands: Collection[str]) -> str | None:
    return _VERBS.get(word) or _nearest(word, commands)


def about_job(error: NoSuchJob) -> UsageError:
    """Add a hint to the error. A job's runs outlive it, and `status` still shows its name."""
    from ..cluster import machines
    from ..runs.record import run_names
    from ..sweeps.record import sweep_names

    name = error.name
    ended = run_names()
    problem = str(error).split("\n")[0]
    if name in sweep_names():
        return UsageError(
            f"{name} is a sweep, and this command takes a job",
            f"For each trial's job and run: gpulaunch status {name}",
        )
    if name in ended:
        return UsageError(
            f"{problem} now: its machines have been released",
            f"For its last run and results: gpulaunch status {name}",
            "To have machines stay after a run, pass --keep.",
        )
    close = _nearest(name, {*ended, *machines.every_job(online=False)})
    return UsageError(problem, f"Did you mean {close}?") if close else error


def _nearest(word: str, known: Collection[str]) -> str | None:
    return next(iter(get_close_matches(word, known, n=1, cutoff=0.7)), None)
