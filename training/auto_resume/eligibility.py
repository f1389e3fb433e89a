"""Which scripts are left alone, whatever their framework."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from .._files import replace_text
from .._placement import find_placement

_PACKAGE = __name__.partition(".")[0]
_NOTE_CHARACTERS = 1024
# Read now, because a framework that starts processes of its own changes the variables.
_PLACEMENT = find_placement(os.environ)


def is_wanted() -> bool:
    """Return whether the run has none of --no-auto-resume, --stop-signal and --resume-args."""
    looks_after_itself = any(map(os.getenv, ("GPULAUNCH_STOP_SIGNAL", "GPULAUNCH_RESUME_ARGS")))
    return os.getenv("GPULAUNCH_AUTO_RESUME") != "0" and not looks_after_itself


def uses_helper() -> bool:
    """Return whether the script has imported gpulaunch_training, or one of its names."""
    package = sys.modules[_PACKAGE]
    ours = {id(package), *(id(getattr(package, name)) for name in package.__all__)}
    return any(not ours.isdisjoint(map(id, list(names.values()))) for names in _namespaces())


def version_obstacle(framework: str, version: str, least: tuple[int, int], major: int) -> str:
    """Return what is wrong with a version, or "" if it is from `least` to the end of `major`."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if least <= numbers < (major + 1, 0):
        return ""
    return f"it needs {framework} {least[0]}.{least[1]} to {major}.x, and this is {version}"


def run_obstacle(workers: int, device: str) -> str:
    """Return why a training with this many workers on this kind of device cannot be resumed."""
    if workers != _PLACEMENT.size:
        return (
            f"the script trains with a world size of {workers}, and the run's is {_PLACEMENT.size}"
        )
    if device not in ("cpu", "cuda"):
        return f"it does not know the random state of {device} devices"
    for library in ("optuna", "ray.tune"):
        if library in sys.modules:
            return f"{library} may choose other trials after a restart"
    return ""


def warn_of(obstacle: str) -> None:
    warn_of_risk(
        f"auto-resume is off, because {obstacle}",
        "A lost machine costs all of the work, unless the script saves in "
        "$GPULAUNCH_CHECKPOINT_DIR and resumes by itself. If it does, pass --no-auto-resume.",
    )


def warn_of_risk(text: str, remedy: str) -> None:
    """Warn on rank 0, and have the launcher keep the risk on show until `clear_risk`."""
    say(f"warning: {text}. {remedy}")
    _tell_launcher(f"{text}\n{remedy}")


def clear_risk() -> None:
    _tell_launcher("")


def say(text: str) -> None:
    """Print a line on rank 0."""
    if _PLACEMENT.rank == 0:
        with suppress(OSError):  # The log's disk may be full.
            print(f"gpulaunch: {text}", file=sys.stderr, flush=True)


def _tell_launcher(note: str) -> None:
    if _PLACEMENT.rank == 0:
        path = Path(os.environ["GPULAUNCH_LOG_DIR"], "auto-resume.risk")
        padded = note.ljust(_NOTE_CHARACTERS)  # So that a full disk has room for the next.
        try:
            replace_text(path, padded)
        except OSError:
            with suppress(OSError), path.open("r+b") as file:
                file.write(padded.encode())
                file.truncate()


def _namespaces() -> Iterator[Mapping[str, Any]]:
    """Yield the variables of all modules and running functions that are not gpulaunch's."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and not name.startswith(_PACKAGE):
            yield vars(module)
    frame: FrameType | None = sys._getframe()
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith(_PACKAGE):
            yield from (frame.f_globals, frame.f_locals)
        frame = frame.f_back
