"""Copying a run's and its job's files from the client to their places on the controller."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from errno import EAGAIN, ENOENT
from pathlib import Path

from ... import records, state_dir
from ...cluster.broadcast import broadcast
from ...cluster.connection import Connection
from ...cluster.progress import Show
from ...common import file_tree
from ...errors import JobError
from ...runs.controller.location import Controller
from ...runs.record import CLIENT, OutputFolder, RunRecord
from ...spec import storage

_TRIES = 20
# A lock, a draft that is about to be renamed, or the launcher's code as a process is being started.
_PASSING = re.compile(r"\.(lock|part)$|\.json\.[0-9a-f]{8}$|^code-")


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
    send_tree(conn, record.files.snapshot, f"{folder}/{record.files.snapshot.name}", show=show)
    data = record.spec.data
    if data and not storage.is_elsewhere(data):
        send_tree(conn, Path(data), paths.data, follow=True, show=show)
    if record.resume_from:
        theirs = OutputFolder(Path(paths.resume))
        send_tree(conn, Path(record.resume_from), str(theirs.checkpoints), show=show)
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
            is_result = source == outputs.root and "/" in path  # It may have any name.
            return source / path in own or bool(not is_result and _PASSING.search(path))

        send_tree(conn, source, target, skip=skip)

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


def send_tree(
    conn: Connection,
    source: Path,
    target: str,
    *,
    follow: bool = False,
    skip: Callable[[str], bool] = lambda path: False,
    show: Show | None = None,
) -> None:
    conn.agent.make_folders([str(Path(target).parent)])
    for tries in range(1, _TRIES + 1):
        try:
            entries = file_tree.bounded(file_tree.scan(str(source), follow, skip), str(source))
            return broadcast([conn], source, entries, lambda _: target, "update", show)
        except (JobError, FileNotFoundError) as error:
            # The files are in use, and one may be replaced or removed while it is read.
            cause = error.__cause__ if isinstance(error, JobError) else error
            if tries == _TRIES or getattr(cause, "errno", None) not in (ENOENT, EAGAIN):
                raise
