"""Which of a folder's files are synced: git's own list, less `.gpulaunchignore`."""

import os
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Protocol

from .. import state_dir
from ..common import file_tree
from ..common.file_tree import FOLDER, LINK, Entry
from ..errors import UsageError
from ..formatting import size_text
from ..spec import ignore

IGNORE_FILE = ".gpulaunchignore"
RUNS_FOLDER = "gpulaunch-runs"
# A folder that holds a file of this name is never synced. Each run's output folder gets one.
NO_SYNC_MARK = ".gpulaunch-output"

MOST_FILES = 1_000_000
MOST_LEVELS = 100

_NEVER = {".git", "__pycache__", RUNS_FOLDER}
_SCRIPT_SUFFIXES = (".sh", ".bash")


class Skip(Protocol):
    """Tests a path. A caller that knows whether it leads to a folder spares a look at the disk."""

    def __call__(self, path: str, is_folder: bool | None = None) -> bool: ...


@dataclass(frozen=True)
class Selection:
    """The files and links of a folder that are to be synced."""

    root: Path
    entries: tuple[Entry, ...]
    warnings: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


def select(folder: Path, limit: int, leave_out: Iterable[Path] = ()) -> Selection:
    """Return the files and links to sync from `folder`. More than `limit` bytes is an error."""
    root = folder.expanduser().resolve()
    if not root.is_dir():
        raise UsageError(f"cannot sync {folder}: it is not a folder")
    skip = skipper(root, [*leave_out, state_dir.home()])
    paths = list(islice(_paths(root, skip), MOST_FILES + 1))
    if len(paths) > MOST_FILES:
        raise _too_many(root, paths)
    entries = []
    for path in sorted(set(paths)):
        try:
            entry = file_tree.describe(str(root), path)
        except (FileNotFoundError, NotADirectoryError):  # Deleted, but git still lists it.
            continue
        if entry and entry.kind != FOLDER:
            entries.append(entry)
    selection = Selection(root, tuple(entries), tuple(_warnings(root, entries)))
    if selection.size > limit:
        raise _too_large(selection, limit)
    return selection


def git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    """Run git in a folder, and capture its output."""
    # Under a git hook these variables would point every call at one repository.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    return subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True)


def _paths(root: Path, skip: Skip, inside: str = "") -> Iterator[str]:
    listed = _git_list(root / inside)
    if listed is None:
        yield from _walk(root, inside, [], skip)
        return
    for name in listed:
        path = os.path.join(inside, name.rstrip("/"))
        is_folder = os.path.isdir(full := f"{root}/{path}")
        if skip(path, is_folder):
            continue
        if is_folder and not os.path.islink(full):  # A submodule or nested repository.
            if os.path.exists(os.path.join(full, ".git")):
                yield from _paths(root, skip, path)
        else:
            yield path


def _git_list(folder: Path) -> list[str] | None:
    """Return git's tracked and untracked files, or None where git has no say."""
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return None
    try:
        listing = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    except FileNotFoundError:
        return None
    if listing.returncode:
        # Guessing at the list could send a file that git would have kept back.
        raise UsageError(f"git cannot list the files in {folder}", os.fsdecode(listing.stderr))
    names = [name for name in os.fsdecode(listing.stdout).split("\0") if name not in ("", "./")]
    for name in names:
        if name.endswith(".gitignore"):
            ignore.check_that_git_reads(folder / name)
    # A folder that the repository around it ignores is, for our purpose, outside git.
    return None if not names and git(folder, "check-ignore", "-q", ".").returncode == 0 else names


def _walk(
    root: Path, inside: str, rules: list[tuple[str, ignore.Rules]], skip: Skip
) -> Iterator[str]:
    """Yield the files of a folder outside git, applying each .gitignore as git would."""
    own = ignore.read(root / inside / ".gitignore")
    rules = [(inside, own), *rules] if own else rules
    with os.scandir(root / inside) as listing:
        children = list(listing)
    for child in children:
        path = f"{inside}/{child.name}" if inside else child.name
        is_folder = child.is_dir(follow_symlinks=False)
        if skip(path, None if child.is_symlink() else is_folder):
            continue
        if _is_ignored(f"{path}/" if is_folder else path, rules):
            continue
        if is_folder:
            yield from _walk(root, path, rules, skip)
        else:
            yield path


def _is_ignored(path: str, rules: list[tuple[str, ignore.Rules]]) -> bool:
    """Return what the innermost .gitignore with a matching line says."""
    for base, rule in rules:
        if (is_ignored := rule(path[len(base) :].lstrip("/"))) is not None:
            return is_ignored
    return False


def skipper(root: Path, leave_out: Iterable[Path]) -> Skip:
    """Return a test of whether a path is kept from the sync, whatever git says of it."""
    ignored = ignore.read(root / IGNORE_FILE)
    left_out = {os.path.relpath(path.resolve(), root) for path in leave_out}

    @cache
    def is_shut(folder: str) -> bool:
        # Git goes on listing the files of a folder that has since been replaced by a link.
        return bool(folder) and (skip(folder) or os.path.islink(f"{root}/{folder}"))

    def skip(path: str, is_folder: bool | None = None) -> bool:
        if path.count("/") > MOST_LEVELS:
            if is_shut("/".join(path.split("/")[: MOST_LEVELS + 1])):
                return True
            raise UsageError(
                f"{root / path.partition('/')[0]} has folders over {MOST_LEVELS} levels deep",
                f"List it in {IGNORE_FILE}.",
            )
        folder, _, name = path.rpartition("/")
        if is_shut(folder) or name in _NEVER or path in left_out:
            return True
        full = f"{root}/{path}"
        is_folder = os.path.isdir(full) if is_folder is None else is_folder
        # A virtual environment holds absolute paths, and works only where it was made.
        if is_folder and any(os.path.exists(f"{full}/{m}") for m in (NO_SYNC_MARK, "pyvenv.cfg")):
            return True
        return bool(ignored and ignored(f"{path}/" if is_folder else path))

    return skip


def _warnings(root: Path, entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        if entry.kind == LINK:
            lands = os.path.normpath(os.path.join(os.path.dirname(entry.path), entry.target))
            if os.path.isabs(lands) or lands.split("/")[0] == "..":
                yield (
                    f"{entry.path} is a link to {entry.target}, outside the synced folder; "
                    "the link is sent, and what it leads to is not"
                )
        elif entry.path.endswith(_SCRIPT_SUFFIXES) or entry.mode & 0o100:
            with open(root / entry.path, "rb") as file:
                line = file.readline(4096)
            is_script = line.startswith(b"#!") or entry.path.endswith(_SCRIPT_SUFFIXES)
            if is_script and line.endswith(b"\r\n"):
                yield f"{entry.path} has Windows line ends, which break a script; it is sent as is"


def _too_large(selection: Selection, limit: int) -> UsageError:
    sizes: Counter[str] = Counter()
    for entry in selection.entries:
        sizes[_top(entry.path)] += entry.size
    return UsageError(
        f"{selection.root} holds {size_text(selection.size)} to sync, "
        f"over the limit of {size_text(limit)}",
        "The largest entries:",
        *(f"  {size_text(size):>9}  {name}" for name, size in sizes.most_common(5)),
        f"List them in {IGNORE_FILE}, pass data with --data, or raise --sync-limit.",
    )


def _too_many(root: Path, paths: list[str]) -> UsageError:
    return UsageError(
        f"{root} holds more files to sync than the limit of {MOST_FILES:,}",
        "The most, of those counted so far:",
        *(f"  {count:>9,}  {name}" for name, count in Counter(map(_top, paths)).most_common(5)),
        f"List them in {IGNORE_FILE}, or pass data with --data.",
    )


def _top(path: str) -> str:
    return "".join(path.partition("/")[:2])
