"""A command that starts with `uv run`."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError
from . import command_options as options
from .command import Command

# All of uv's other options are switches.
_WITH_VALUE = (
    *("--extra", "--no-extra", "--group", "--no-group", "--only-group", "--package", "--env-file"),
    *("-w", "--with", "--with-editable", "--with-requirements", "-p", "--python"),
    *("--index", "--default-index", "-i", "--index-url", "--extra-index-url", "-f", "--find-links"),
    *("--index-strategy", "--keyring-provider", "-P", "--upgrade-group", "--resolution"),
    *("--prerelease", "--fork-strategy", "--exclude-newer", "--link-mode", "--python-platform"),
    *("-C", "--config-setting", "--cache-dir", "--color", "--tls-ca-store", "--python-preference"),
    *("--allow-insecure-host", "--directory", "--project", "--config-file"),
)
_MODULE = ("-m", "--module")
_SCRIPT = ("-s", "--script")
# These add to the project's environment, or take its place.
_BEYOND_PROJECT = (
    *("-w", "--with", "--with-editable", "--with-requirements"),
    *("--no-project", "--active", "--no-sync", "--script"),
)


def split(command: Command, workdir: str | None, launcher: str) -> Command:
    """Return the command with `uv run` and its options split off, if it starts with them."""
    is_uv = (command.module or os.path.basename(command.program[0])) == "uv"
    if not is_uv or "run" not in command.arguments:
        return command
    before, (verb, *words) = options.split("uv", command.arguments, _takes_value)
    if verb != "run":
        return command
    found, words = options.split("uv run", words, _takes_value)
    found = [*before, *found]
    if options.value(found, "--directory") is not None or "://" in words[0]:
        if launcher == "none":  # Nothing of ours has to find the script.
            return command
        raise UsageError(
            "uv run needs a script in the synced folder, and cannot have --directory",
            "Choose the folder with gpulaunch's --workdir, or the project with uv's --project.",
        )
    is_script = options.value(found, *_SCRIPT) is not None
    if options.value(found, *_MODULE) is not None:
        words = ["-m", *words]
    elif is_script or (words[0].endswith(".py") and _lists_dependencies(workdir, words[0])):
        is_script, words = True, ["python", *words]
    script = Command.parse(words)
    kept = [*options.without(found, *_MODULE, *_SCRIPT), *(["--script"] if is_script else [])]
    program = "uv" if command.module else command.program[0]
    return replace(
        command, program=script.program, arguments=script.arguments, uv=(program, "run", *kept)
    )


def lock_lacks_torch(command: Command, workdir: str | None) -> bool:
    """Return whether the command runs in a uv project whose lock file is known to have no torch."""
    if not command.uv or options.value(command.uv, *_BEYOND_PROJECT) is not None:
        return False
    lock = _text(workdir, os.path.join(options.value(command.uv, "--project") or "", "uv.lock"))
    return bool(lock) and 'name = "torch"' not in lock


def notes(command: Command, synced: Collection[str]) -> list[str]:
    """Return a warning if the machines would not get the project's files."""
    if not command.uv or options.value(command.uv, "--script", "--no-project") is not None:
        return []
    folder = Path(options.value(command.uv, "--project") or "")
    effects = {
        "pyproject.toml": "uv finds no project. Pass the project's folder as --workdir",
        "uv.lock": "each machine chooses its own versions. Run `uv lock`, and do not ignore it",
    }
    for name, effect in effects.items():
        if not any(str(parent / name) in synced for parent in (folder, *folder.parents)):
            return [] if folder.is_absolute() else [f"warning: no {name} is synced, so {effect}."]
    return []


def _takes_value(option: str) -> bool:
    return option in _WITH_VALUE or option.endswith("-package")


def _lists_dependencies(workdir: str | None, script: str) -> bool:
    """Return whether the script has inline metadata (PEP 723), which uv prefers to the project."""
    return bool(re.search(r"^# /// script$", _text(workdir, script), re.MULTILINE))


def _text(workdir: str | None, path: str) -> str:
    with suppress(OSError, ValueError):
        if workdir and Path(workdir, path).is_file():
            return Path(workdir, path).read_text(errors="replace")
    return ""
