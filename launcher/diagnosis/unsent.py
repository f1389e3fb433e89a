"""Explains a file or a module that a worker lacked, though the client has it."""

import os
import re
from dataclasses import replace
from pathlib import Path

from ..remote.selection import IGNORE_FILE, skipper
from ..runs.record import RunRecord
from ..runs.snapshot import Snapshot
from ..spec import ignore
from .cause import Cause

_MISSING = re.compile(r"(?i)FileNotFound|No such file|not found|n.t (find|open)|does ?n.t exist")
_QUOTED = re.compile(r"""(?<!\w)(['"`])(.+?)\1""")
_MODULE = re.compile(r"No module named '?([\w.]+)")


def explain(record: RunRecord, cause: Cause) -> Cause:
    """Return the cause, with another hint if what its error names was not sent."""
    if record.spec.workdir is None or cause.kind not in ("exception", "import_error", "exit"):
        return cause
    root = Snapshot(record).origin
    for name in _wanted(record, cause.said or "".join(cause.evidence[-1:])):
        # The error may give the path on the machine.
        inside = (name.removeprefix(f"{folder}/") for folder in record.directories)
        path = os.path.normpath(root / min(inside, key=len))
        if os.path.exists(path) and (why := _why_not_sent(record, Path(path), name)):
            return replace(cause, hint=f"{path} exists on this computer, but {why}")
    return cause


def missing_paths(error: str) -> list[str]:
    """Return the words of an error that may name the file that it says is missing."""
    if not _MISSING.search(error):
        return []
    quoted = [found[2] for found in _QUOTED.finditer(error)]
    return quoted or [word.rstrip(".:,") for word in error.split() if re.search(r"\w[./]\w", word)]


def _wanted(record: RunRecord, error: str) -> list[str]:
    if not (found := _MODULE.search(error)):
        return missing_paths(error)
    folders = (os.path.dirname(record.spec.command.script or ""), "")
    stems = (os.path.join(folder, found[1].replace(".", "/")) for folder in folders)
    return [stem + ending for stem in stems for ending in (".py", "/__init__.py")]


def _why_not_sent(record: RunRecord, path: Path, name: str) -> str | None:
    """`name` is the path as the worker gave it."""
    snapshot, data = Snapshot(record), record.spec.data
    root = snapshot.origin
    if name.startswith(f"{root}/") or not path.is_relative_to(root):
        return (
            "the machines have their own files. Give paths from the synced folder, and send data "
            "from outside it with --data."
        )
    inside = os.path.relpath(path, root)
    if not path.resolve().is_relative_to(root):
        return "behind a link that leads outside the synced folder. Send it with --data."
    if snapshot.has(inside) or (path.is_dir() and not any(path.iterdir())):
        return None
    rules = ignore.read(root / IGNORE_FILE)
    folders = [f"{folder}/" for folder in [Path(inside), *Path(inside).parents[:-1]]]
    if rules and any(map(rules, [inside, *folders])):
        return f"was not sent, since {IGNORE_FILE} lists it. Send it with --data, or take it out."
    if skipper(root, [])(inside):
        return "output folders, virtual environments and .git are never sent."
    if data and path.is_relative_to(data):
        return "it is part of --data, which the machines have at {data_dir}."
    if path.lstat().st_ctime > record.started:
        return "it has changed since the launch, and was not among the synced files then."
    return "was not sent, since git ignores it. Send it with --data, or take it out of .gitignore."
