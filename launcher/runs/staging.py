"""Putting on the machines all that a run needs: code, data, checkpoints and secrets."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from ..agent import files as trees
from ..cluster import files
from ..cluster.link import Link
from ..cluster.progress import Show
from ..cluster.spread import spread
from ..parallel import on_all
from ..plan.facts import RunPaths
from ..remote.selection import Selection
from ..spec.run import REMOTE
from ..spec.units import count_text, size_text
from . import planning
from .checkpoints import Restoration
from .journal import Journal
from .record import RUN, Record


def stage(
    record: Record, links: Sequence[Link], selection: Selection | None, journal: Journal
) -> None:
    def show(text: str) -> None:
        if text:
            record.check_not_cancelled()
        journal.progress(text)

    on_all(links, lambda link: _make_room(record, link))
    package = planning.training_package()
    library = list(trees.scan(str(package), True, lambda path: "__pycache__" in path))
    spread(
        links, package, library, lambda link: f"{link.facts.library}/gpulaunch_training", "mirror"
    )
    if selection:
        files.sync(links, selection, window=record.window, show=show)
        sent = f"{count_text(len(selection.entries), 'file')} ({size_text(selection.size)})"
        journal.say(f"Synced {sent} from {selection.root}.")
    data = record.spec.data
    if data and not data.startswith(REMOTE) and not links[0].facts.is_local:
        entries = list(trees.scan(data, follow=True))
        spread(links, Path(data), entries, lambda link: link.facts.data, "mirror", show)
        journal.say(f"Sent the data in {data} ({size_text(sum(e.size for e in entries))}).")
    if record.resume_from:
        journal.say(f"Resuming from the checkpoints in {record.resume_from}.")
        _restore(record, Path(record.resume_from), links, journal, show)


def _restore(
    record: Record, folder: Path, links: Sequence[Link], journal: Journal, show: Show
) -> None:
    def target(link: Link) -> str:
        return RunPaths(link.facts, record.number).checkpoints

    restoration = Restoration(folder, len(links))
    restoration.note(record)
    spread(links, folder, restoration.shared, target, "copy", show)
    for machine, root, entries in restoration.own_versions():
        if machine < len(links):
            spread([links[machine]], root, entries, target, "copy", show)
        else:
            journal.warn(f"this run has no machine {machine}, so its files in {root} are not used")


def _make_room(record: Record, link: Link) -> None:
    paths = RunPaths(link.facts, record.number)
    # An earlier run may have been given up while this machine was out of reach.
    link.call("clear_runs", suffix=f"-{RUN}")
    # And this number may have been used by a launcher whose records are lost.
    link.call("make_room", path=paths.root, suffix=record.token)
    folders = [paths.checkpoints, paths.outputs, paths.attempt_logs, paths.mpi, link.facts.scratch]
    link.call("make_folders", paths=[*folders, record.directories[link.index]])
    secrets = {name: os.environ[name] for name in record.spec.secret}
    link.write(paths.secrets, json.dumps(secrets).encode(), mode=0o600)
