"""Copying a run's and its job's files from the client to their places on the controller."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ... import records, state_dir
from ...cluster.broadcast import broadcast
from ...cluster.connection import Connection
from ...cluster.progress import Show
from ...common import file_tree
from ...runs.controller.location import Controller
from ...runs.record import CLIENT, OutputFolder, RunRecord
from ...spec import storage


def send_inputs(
    record: RunRecord,
    controller: Controller,
    conn: Connection,
    secrets: Mapping[str, str],
    show: Show,
) -> None:
    """Send what a replacement needs, and what does not change during the run."""
    paths = controller.paths
    folder = paths.run(record.number)
    conn.agent.make_folders([folder, paths.output])
    conn.agent.write(f"{folder}/{record.files.secrets.name}", json.dumps(secrets).encode(), 0o600)
    _send(conn, record.files.snapshot, f"{folder}/{record.files.snapshot.name}", show=show)
    data = record.spec.data
    if data and not (storage.is_fetched(data) or data.startswith(storage.REMOTE)):
        _send(conn, Path(data), paths.data, follow=True, show=show)
    if record.resume_from:
        theirs = OutputFolder(Path(paths.resume))
        _send(conn, Path(record.resume_from), str(theirs.checkpoints), show=show)
        owners = OutputFolder(Path(record.resume_from).parent).checkpoint_owners
        if owners.exists():
            conn.agent.write(str(theirs.checkpoint_owners), owners.read_bytes())


def send_progress(record: RunRecord, controller: Controller, conn: Connection) -> None:
    """Send the records and logs. A second call sends only what has changed."""
    paths, files, outputs = controller.paths, record.files, record.outputs
    folder, cloud = paths.run(record.number), record.spec.cloud
    # Each computer has its own of these. The controller gets the checkpoint from the machines.
    own = {files.record, files.snapshot, files.awake, files.supervisor_log, files.controller}
    own |= {files.connected, files.supervised_elsewhere}
    own |= {outputs.record, outputs.checkpoints, outputs.checkpoint_owners, outputs.generations}

    def send(source: Path, target: str) -> None:
        def skip(path: str) -> bool:
            return source / path in own

        def is_transient(path: str) -> bool:  # A lock, or a draft that is about to be renamed.
            name = Path(path).name
            return name.endswith((".lock", ".part")) or name.startswith((".", "code-"))

        is_state = source != outputs.root
        _send(conn, source, target, skip=lambda p: skip(p) or (is_state and is_transient(p)))

    send(files.folder, folder)
    send(outputs.root, paths.output)
    job = f"{paths.home}/{cloud}/{record.name}"
    conn.agent.remove([job])  # The first copy may have machines that have gone since.
    if (state_dir.home() / cloud / record.name).exists():
        send(state_dir.home() / cloud / record.name, job)
    copies = {place: copy for place, copy in record.copies.items() if place != CLIENT}
    moved = replace(record, output=paths.output, copies=copies)
    conn.agent.write(f"{folder}/{files.record.name}", records.text_of(moved).encode())
    conn.agent.write(f"{folder}/{files.controller.name}", records.text_of(controller).encode())


def _send(
    conn: Connection,
    source: Path,
    target: str,
    *,
    follow: bool = False,
    skip: Callable[[str], bool] = lambda path: False,
    show: Show | None = None,
) -> None:
    entries = file_tree.bounded(file_tree.scan(str(source), follow, skip), str(source))
    conn.agent.make_folders([str(Path(target).parent)])
    broadcast([conn], source, entries, lambda _: target, "update", show)
