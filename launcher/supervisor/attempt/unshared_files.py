"""Explaining a rank that misses a file which another machine has, as after rank 0 has saved it."""

import posixpath
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...clouds import registry
from ...cluster.connection import Connection
from ...diagnosis.cause import Cause
from ...errors import GpulaunchError
from ...formatting import machines_text
from ...parallel import on_live
from ...plan.facts import RunPaths
from ...runs.record import RunRecord
from ..checkpoints.unprotected import folder_of

# Python's own words, which safetensors gives with other quotes or none, and those of transformers.
_MISSING = re.compile(
    r"""(?:No such file or directory: |Can't find a valid checkpoint at )['"]?(.+?)['"]?$"""
)


def explain(record: RunRecord, conns: Sequence[Connection], cause: Cause) -> Cause:
    """Return the cause, with the true reason if the missing file is on another machine."""
    failed = next((conn for conn in conns if conn.index == cause.machine), None)
    found = next(filter(None, map(_MISSING.search, [cause.said, *cause.evidence[::-1]])), None)
    if not (failed and found and len(conns) > 1):
        return cause
    path = _portable(record, failed, found[1])

    def has_file(conn: Connection) -> bool:
        return any(conn.agent.file_kinds(_places(record, conn, path)))

    with suppress(GpulaunchError, OSError):
        answers = on_live(conns, has_file)
        holders = [conn.index for conn, has in answers.items() if has]
        if holders and failed.index not in holders:
            note = (
                f"{path} is on {machines_text(holders)}, and not on machine {failed.index}. "
                "Each machine has its own folders, and the script expects one that all share."
            )
            notes, hint = [note, *cause.notes], _remedy(record, path)
            return replace(cause, kind="unshared_file", notes=notes, hint=hint)
    return cause


def _folders(record: RunRecord, conn: Connection) -> dict[str, str]:
    """Return the folders whose paths differ between machines, by how their files are named."""
    paths = RunPaths(conn.facts, record.number)
    return {
        "{checkpoint_dir}/": paths.checkpoints,
        "{output_dir}/": paths.outputs,
        "": record.directory(conn.machine),
    }


def _portable(record: RunRecord, conn: Connection, path: str) -> str:
    """Return a name for the file that holds on all machines."""
    path = posixpath.normpath(posixpath.join(record.directory(conn.machine), path))
    for prefix, folder in _folders(record, conn).items():
        if path.startswith(f"{folder}/"):
            return prefix + path.removeprefix(f"{folder}/")
    return path


def _places(record: RunRecord, conn: Connection, path: str) -> list[str]:
    """Return where a machine may have the file."""
    folders = _folders(record, conn)
    prefix = next(prefix for prefix in folders if path.startswith(prefix))
    places = [posixpath.join(folders[prefix], path.removeprefix(prefix))]
    own = record.spec.checkpoint_dir
    if own and not prefix and (own == "." or path.startswith(f"{own}/")):
        # The attempt is over, so what was saved there has moved to the run's folder.
        places.append(posixpath.join(folders["{checkpoint_dir}/"], path.removeprefix(f"{own}/")))
    return places


def _remedy(record: RunRecord, path: str) -> str:
    spec, steps = record.spec, []
    if not spec.rental.shared_fs:
        is_cloud = registry.capabilities(spec.cloud).provisions
        steps.append("--shared-fs" if is_cloud else "--shared-dir PATH, on storage that all mount")
    if path.startswith(("/", "{output_dir}")):
        steps.append("the file in {checkpoint_dir}")
    elif not path.startswith("{checkpoint_dir}"):
        steps.append(f"--checkpoint-dir {shlex.quote(folder_of(path))}")
    return (
        f"For one folder on all machines, launch with {' and '.join(steps[::-1])}. "
        "Or save the file where LOCAL_RANK is 0, which is once on each machine."
    )
