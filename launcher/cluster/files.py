"""Where files land in upload, rsync, sync and download. `Task`'s methods state the rules."""

import errno
import glob
import logging
import os
import posixpath
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ..common import file_tree
from ..common.file_tree import FOLDER
from ..errors import UsageError
from ..parallel import on_all
from ..plan import shell
from ..remote import transfer
from ..remote.selection import Selection
from . import edits
from .broadcast import broadcast
from .connection import Connection, new_name
from .progress import ProgressMeter, Show

log = logging.getLogger("gpulaunch")

_RSYNC_EXCLUDES = {".ssh", ".cache", "__pycache__", ".eggs"}


def upload(
    conns: Sequence[Connection],
    source: str,
    target: str,
    dont_overwrite: bool = False,
    show: Show | None = None,
) -> None:
    source = os.path.expanduser(source)
    pairs = [(source, target or _base_name(source))]
    if "*" in source and not os.path.exists(source):
        pairs = [(m, posixpath.join(target, _base_name(m))) for m in sorted(glob.glob(source))]
    for path, path_target in pairs:
        entries = file_tree.bounded(file_tree.scan(_existing(path), follow=True), path)
        destination = _destination(conns, path, path_target)
        receivers = _missing(conns, destination) if dont_overwrite else conns
        broadcast(receivers, Path(path), entries, destination, "copy", show)


def rsync(
    conns: Sequence[Connection],
    source: str,
    target: str,
    exclude_git: bool = False,
    keep_back: Callable[[str], bool] = lambda path: False,
) -> None:
    source = _existing(os.path.expanduser(source))
    excludes = {*_RSYNC_EXCLUDES, ".git"} if exclude_git else _RSYNC_EXCLUDES

    def skip(path: str) -> bool:
        return os.path.basename(path) in excludes or "/wandb/run-" in f"/{path}" or keep_back(path)

    if os.path.isdir(source) and os.path.basename(source) not in ("", ".", ".."):
        target = posixpath.join(target, _base_name(source))
    entries = file_tree.bounded(file_tree.scan(source, skip=skip), source)
    broadcast(conns, Path(source), entries, _destination(conns, source, target or "~"), "update")


def sync(
    conns: Sequence[Connection],
    selection: Selection,
    target: str | None = None,
    window: int = 0,
    show: Show | None = None,
    warn: Callable[[str], None] = log.warning,
) -> None:
    """Mirror a selection. A shell that is still at home moves to the default target.

    Files that were changed on a machine are first saved on the client, and named through `warn`.
    """

    def folder(conn: Connection) -> str:
        return conn.facts.workdir if target is None else conn.path(target)

    def enter(conn: Connection) -> None:
        text = f'[ "$PWD" != {shell.quote(conn.facts.home)} ] || cd {shell.quote(folder(conn))}'
        conn.agent.enter_directory(new_name(), text, window)

    save_edits = partial(edits.save, source=selection.root, target=folder, warn=warn)
    broadcast(conns, selection.root, selection.entries, folder, "mirror", show, save_edits)
    if target is None:
        on_all(conns, enter)


def download(conn: Connection, source: str, target: str, show: Show | None = None) -> Path:
    path = conn.path(source)
    entries = conn.agent.scan(path, follow=True)
    if not entries:
        raise OSError(errno.EINVAL, f"Not a file or a folder on {conn.machine.label}", path)
    destination = Path(os.path.expanduser(target) or posixpath.basename(path))
    if entries[0].kind != FOLDER and (destination.is_dir() or target.endswith("/")):
        destination /= posixpath.basename(path)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with ProgressMeter("fetching", show) as meter:
        meter.total = sum(entry.size for entry in entries)
        root = destination.resolve()
        conn.retry(lambda channel: transfer.fetch(channel, path, entries, root, count=meter.count))
    return destination


def _destination(
    conns: Sequence[Connection], source: str, target: str
) -> Callable[[Connection], str]:
    """Return where a file, or a folder's contents, go on each machine. Parents are made."""
    if os.path.isdir(source):
        return lambda conn: conn.path(target)
    paths = {}

    def decide(conn: Connection) -> None:
        path = conn.path(target)
        if target.endswith("/") or conn.agent.file_kinds([path]) == [FOLDER]:
            path = posixpath.join(path, _base_name(source))
        conn.agent.make_folders([posixpath.dirname(path)])
        paths[conn.index] = path

    on_all(conns, decide)
    return lambda conn: paths[conn.index]


def _missing(conns: Sequence[Connection], path: Callable[[Connection], str]) -> list[Connection]:
    kinds = on_all(conns, lambda conn: conn.agent.file_kinds([path(conn)])[0])
    return [conn for conn, kind in zip(conns, kinds, strict=True) if not kind]


def _existing(source: str) -> str:
    if not (os.path.isfile(source) or os.path.isdir(source)):
        raise UsageError(f"cannot send {source}: there is no such file or folder")
    return source


def _base_name(path: str) -> str:
    return os.path.basename(os.path.abspath(path))
