"""Fetching the results of a run that has ended on its controller, and then releasing that."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ... import state_dir
from ...cluster.connection import Connection
from ...cluster.progress import ProgressMeter, Show
from ...common import file_tree
from ...common.file_tree import FILE, LINK, Entry
from ...errors import GpulaunchError, MachineError
from ...remote import transfer
from ...remote.channel import Channel
from ..record import RunRecord
from . import access, loss, stored_results
from .access import ControllerGone
from .mirror import Mirror, in_charge, lacks_keys

_MIRRORED = ("", "run.json", "logs")  # The mirror writes these.
_NOTIFY_SECONDS = 10


def collect(mirror: Mirror, show: Show | None = None) -> None:
    """Fetch the output folder, and only then release the controller. Safe to repeat.

    The controller stays if it has the only keys to machines that stay.
    """
    record, name = mirror.record, mirror.record.name
    with state_dir.lock(f"results-{name}"):
        with _explained(f"the results of {name} are still on its controller", f"attach {name}"):
            if in_charge(record.files):
                mirror.update(logs=True, may_start=True)
            if not in_charge(record.files):  # Another process here has done it.
                return
            if mirror.has_answered:
                _fetch(mirror, show)
        if lacks_keys(record):
            mirror.observer.say(
                "The controller stays, as this computer has no keys to the machines. "
                f"To release all: gpulaunch down {name}"
            )
            return
        problem = f"the results are in {record.output}, but the controller was not released"
        with _explained(problem, f"down {name}"):
            if mirror.has_answered:
                _await_notifications(mirror)
                mirror.controller = mirror.controller.save(record.files, is_fetched=True)
            loss.remove_inputs(record.files)  # After the release, no command would come back to it.
            release(mirror)


def release(mirror: Mirror) -> None:
    """Release the controller with all that it has, and delete what only a live run needs here."""
    files = mirror.record.files
    mirror.close()
    with state_dir.lock(f"mirror-{mirror.record.name}"):
        access.release(
            mirror.controller, files, lambda text: mirror.observer.say(f"warning: {text}")
        )
    loss.remove_inputs(files)


@contextmanager
def _explained(problem: str, command: str) -> Iterator[None]:
    try:
        yield
    except ControllerGone:
        raise
    except (GpulaunchError, OSError) as error:
        raise MachineError(f"{problem}: {error}", f"To try again: gpulaunch {command}") from None


def _fetch(mirror: Mirror, show: Show | None) -> None:
    record, source = mirror.record, mirror.controller.paths.output
    listed = mirror.conn.agent.scan(source)
    entries = [entry for entry in listed if entry.path.partition("/")[0] not in _MIRRORED]
    for entry in entries:
        if entry.kind == LINK:
            stored_results.check_link(entry.path)
    _drop_earlier_checkpoint(record, entries)
    fetch_missing(mirror.conn, source, entries, record.outputs.root, show, mirror.visit)


def fetch_missing(
    conn: Connection,
    source: str,
    entries: Sequence[Entry],
    target: Path,
    show: Show | None,
    visit: Callable[[], None],
) -> None:
    """Fetch those entries of a controller's folder that are not here yet. Calls `visit` often."""
    missing = [entry for entry in entries if not _is_here(target, entry)]
    with ProgressMeter("downloading results", show) as meter:
        meter.total = sum(entry.size for entry in missing)

        def count(size: int) -> None:
            meter.count(size)
            visit()

        def fetch_rest(channel: Channel) -> None:
            rest = [entry for entry in missing if not _is_here(target, entry)]
            transfer.fetch(channel, source, rest, target, count=count)

        conn.retry(fetch_rest)


def _drop_earlier_checkpoint(record: RunRecord, entries: Sequence[Entry]) -> None:
    """Delete the rest of a save from before the hand-over, if the controller has a later one."""
    outputs = record.outputs
    kinds = {entry.path: entry.kind for entry in entries}
    if not ({outputs.checkpoints.name, "stored.json"} & kinds.keys()):
        return
    for folder in (outputs.checkpoints, outputs.generations):
        if folder.is_dir() and not folder.is_symlink():
            for entry in reversed(list(file_tree.scan(str(folder)))):
                path = file_tree.join(folder.name, entry.path)
                if kinds.get(path) != entry.kind:
                    _remove(outputs.root / path)


def _is_here(target: Path, entry: Entry) -> bool:
    with suppress(OSError):
        here = file_tree.describe(str(target), entry.path)
        return bool(here and here.version == entry.version)
    return False


def _await_notifications(mirror: Mirror) -> None:
    """Give the controller a moment for the last notification. It deletes the URLs after that."""
    record = mirror.record
    urls = f"{mirror.controller.paths.run(record.number)}/{record.files.notify_urls.name}"
    end = time.monotonic() + _NOTIFY_SECONDS
    while mirror.conn.agent.file_kinds([urls]) == [FILE] and time.monotonic() < end:
        mirror.visit()
        time.sleep(0.1)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        file_tree.remove_tree(str(path))
    else:
        path.unlink(missing_ok=True)
