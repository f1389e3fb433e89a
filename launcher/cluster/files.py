"""Where files land: the rules of upload, rsync, sync and download."""

import errno
import glob
import os
import posixpath
from pathlib import Path

from ..agent import files
from ..agent.files import FOLDER
from ..errors import UsageError
from ..plan import shell
from ..remote import transfer
from ..remote.selection import Selection
from .link import Link, new_name

_RSYNC_EXCLUDES = {".ssh", ".cache", "__pycache__", ".eggs"}


def upload(link: Link, source: str, target: str, dont_overwrite: bool = False) -> None:
    source = os.path.expanduser(source)
    if "*" in source and not os.path.exists(source):
        for match in sorted(glob.glob(source)):
            _upload(link, match, posixpath.join(target, _base_name(match)), dont_overwrite)
    else:
        _upload(link, source, target or _base_name(source), dont_overwrite)


def rsync(link: Link, source: str, target: str, exclude_git: bool = False) -> None:
    source = _existing(os.path.expanduser(source))
    excludes = _RSYNC_EXCLUDES | ({".git"} if exclude_git else set())

    def skip(path: str) -> bool:
        return os.path.basename(path) in excludes or "/wandb/run-" in f"/{path}"

    if not os.path.isdir(source):
        destination = _file_target(link, source, target or "~")
    elif os.path.basename(source) in ("", ".", ".."):
        destination = link.path(target)
    else:
        destination = posixpath.join(link.path(target), _base_name(source))
    entries = list(files.scan(source, skip=skip))
    transfer.update(link.channel, Path(source), entries, destination, prune=False)


def sync(link: Link, selection: Selection, target: str | None = None, window: int = 0) -> None:
    """Mirror a selection. A shell that is still at home moves to the default target."""
    folder = link.facts.workdir if target is None else link.path(target)
    transfer.update(link.channel, selection.root, selection.entries, folder, prune=True)
    if target is None and link.call("directory", window=window) == link.facts.home:
        text = f'[ "$PWD" != {shell.quote(link.facts.home)} ] || cd {shell.quote(folder)}'
        link.call("enter", name=new_name(), text=text, window=window)


def download(link: Link, source: str, target: str) -> Path:
    path = link.path(source)
    entries = transfer.scan(link.channel, path, follow=True)
    if not entries:
        raise OSError(errno.EINVAL, f"Not a file or a folder on {link.machine.label}", path)
    destination = Path(os.path.expanduser(target) or posixpath.basename(path))
    if entries[0].kind != FOLDER and (destination.is_dir() or target.endswith("/")):
        destination /= posixpath.basename(path)
    destination.parent.mkdir(parents=True, exist_ok=True)
    transfer.fetch(link.channel, path, entries, destination.resolve())
    return destination


def _upload(link: Link, source: str, target: str, dont_overwrite: bool) -> None:
    is_folder = os.path.isdir(_existing(source))
    destination = link.path(target) if is_folder else _file_target(link, source, target)
    if not (dont_overwrite and link.call("kinds", paths=[destination])[0]):
        entries = list(files.scan(source, follow=True))
        transfer.send(link.channel, Path(source), entries, destination)


def _file_target(link: Link, source: str, target: str) -> str:
    """The path for one file, whose folder is made if need be."""
    path = link.path(target)
    if target.endswith("/") or link.call("kinds", paths=[path]) == [FOLDER]:
        path = posixpath.join(path, _base_name(source))
    link.call("make_folders", paths=[posixpath.dirname(path)])
    return path


def _existing(source: str) -> str:
    if not (os.path.isfile(source) or os.path.isdir(source)):
        raise UsageError(f"cannot send {source}: there is no such file or folder")
    return source


def _base_name(path: str) -> str:
    return os.path.basename(os.path.abspath(path))
