"""A run's folders on the shared file system. The run's own folder on a machine links to them."""

from __future__ import annotations

import glob
import os
import time
from contextlib import suppress
from typing import Callable

from ...common.checkpoints.generations import name_for
from ...common.checkpoints.quiescence import is_draft, is_log
from ...common.errors import bad_input
from ...common.protocol.checkpoints import GenerationSummary
from ...common.run_folder import COMMIT_FILE, RunFolder
from ...common.state_files import load_json, save_json
from ..exec.long_operations import OperationContext
from ..files import filesystem
from .watcher import listing

_LOOK_SECONDS = 2


def link_shared_folders(
    context: OperationContext, root: str, shared: str, own: str, resume: bool, has_secrets: bool
) -> str:
    """Link the run's folders below `shared`, and return where the checkpoints are.

    `own` names this machine's folder there.
    """
    run, checkpoints = RunFolder(root), f"{shared}/checkpoints"
    os.makedirs(shared, exist_ok=True)
    with suppress(FileExistsError):  # All machines do the same.
        if resume and not os.path.lexists(checkpoints):
            os.symlink(_last_checkpoints(shared), checkpoints)
        os.mkdir(checkpoints)
    links = {run.shared_checkpoints: checkpoints, run.outputs: f"{shared}/{own}/outputs"}
    if not has_secrets:  # They may stand in the logs unmasked.
        links[run.logs] = f"{shared}/{own}/logs"
    for path, target in links.items():
        os.makedirs(target, exist_ok=True)
        if os.path.islink(path) or not os.path.exists(path) or not os.listdir(path):
            filesystem.remove(context.agent_dir, [path])
            os.symlink(target, path)
    return os.path.realpath(checkpoints)


def note_start(run: RunFolder) -> None:
    """Note what the folder holds before the workers start, since `watch` may begin after a save."""
    if os.path.islink(run.shared_checkpoints):
        with suppress(OSError):  # The workers must start. `watch` then goes by its first look.
            save_json(run.shared_listing, _saved_files(run))


def watch(
    run: RunFolder, announce: Callable[[GenerationSummary], None], goes_on: Callable[[], bool]
) -> None:
    """Announce each change as a generation. Nothing is copied, but the supervisor must hear."""
    seen, number = load_json(run.shared_listing), 0
    with suppress(FileNotFoundError):  # After a restart of the daemon, an old save is no news.
        os.remove(run.shared_listing)
    while goes_on() and os.path.islink(run.shared_checkpoints):
        with suppress(OSError):
            now = _saved_files(run)
            if seen is not None and now != seen:
                name = name_for(run.attempt, number)
                commit = name if COMMIT_FILE in now else None
                announce(
                    GenerationSummary(
                        name=name, attempt=run.attempt, commit=commit, taken=time.time(), seconds=0
                    )
                )
                number += 1
            seen = now
        time.sleep(_LOOK_SECONDS)


def _saved_files(run: RunFolder) -> dict[str, list[object]]:
    """Return each file's entry, as JSON has it."""
    found = listing(run.shared_checkpoints).items()
    return {path: list(entry) for path, entry in found if not (is_log(path) or is_draft(path))}


def _last_checkpoints(shared: str) -> str:
    job = os.path.dirname(shared)
    for folder in sorted(glob.glob(f"{glob.escape(job)}/*/checkpoints"), reverse=True):
        if os.path.dirname(folder) != shared and os.path.isdir(folder) and os.listdir(folder):
            return os.path.realpath(folder)
    raise bad_input(f"cannot resume: no run left a checkpoint in {job}")
