"""Following a script that prunes its saves on machine 0 alone, as if all machines shared a disk.

A wrong guess loses data, so only one pattern counts: a numbered folder in which machine 0 had
saved is deleted whole, with no copy of it left, and a later folder of its series has been saved.
"""

from __future__ import annotations

import os
import posixpath
import re
from contextlib import suppress
from typing import Callable, Collection, Iterable, Iterator, Mapping

from ...common import file_tree
from ...common.checkpoints.quiescence import without_numbers
from ...common.file_tree import FILE, Entry
from .digests import digest

_MOST_FOLDERS = 100  # Each takes a descriptor.
_SAMPLED_FILES = 8  # A folder is recognized by its largest files.

# Yields the files outside the checkpoint folder that the run has written, by full path.
Elsewhere = Callable[[], Iterable[Entry]]


class _Save:
    """A numbered folder of machine 0, and what it held."""

    def __init__(self, path: str) -> None:
        # An open folder has no links once it is deleted, and keeps them wherever it is moved.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        self.samples: dict[Entry, str] = {}
        self.copy: Entry | None = None  # A file by which it was last seen to live on.


class PrunedSaves:
    """Finds the folders that the script has pruned on machine 0."""

    def __init__(self, root: str, elsewhere: Elsewhere) -> None:
        self._root = root
        self._elsewhere = elsewhere
        self._saves: dict[str, _Save] = {}
        self._pruned: list[str] = []
        self._latest: dict[str, list[Entry]] = {}

    def note(self, entries: Iterable[Entry]) -> None:
        """Take in machine 0's own files, as they are in a whole save."""
        self._latest = by_folder(entries)
        for folder, files in sorted(self._latest.items(), key=lambda f: f[0].count("/")):
            with suppress(OSError):  # What cannot be read is not followed.
                if save := self._follow(folder):
                    files = sorted((e for e in files if e.kind == FILE), key=lambda e: -e.size)
                    save.samples = {
                        entry: save.samples.get(entry) or _sample(self._root, entry)
                        for entry in files[:_SAMPLED_FILES]
                    }

    def look(self) -> list[str]:
        """Return the pruned folders of which machine 0 has saved a successor."""
        for folder, save in list(self._saves.items()):
            with suppress(OSError):  # In doubt, it is kept.
                is_deleted = self._is_gone(folder) and not os.fstat(save.descriptor).st_nlink
                if is_deleted and save.samples and not self._has_copy(folder, save):
                    os.close(self._saves.pop(folder).descriptor)
                    self._pruned.append(folder)
        self._pruned = list(filter(self._is_gone, self._pruned))[-_MOST_FOLDERS:]
        # What is inside a folder that was moved or copied stays with it.
        kept = tuple(f"{folder}/" for folder in self._saves if self._is_gone(folder))
        pruned = [folder for folder in self._pruned if not folder.startswith(kept)]
        return with_successor(pruned, {}, self._latest)

    def close(self) -> None:
        while self._saves:
            os.close(self._saves.popitem()[1].descriptor)

    def _follow(self, folder: str) -> _Save | None:
        path = os.path.join(self._root, folder)
        info, save = os.lstat(path), self._saves.get(folder)
        if save and not os.path.samestat(info, os.fstat(save.descriptor)):
            os.close(self._saves.pop(folder).descriptor)
        if folder not in self._saves and len(self._saves) == _MOST_FOLDERS:
            deepest = max(self._saves, key=lambda other: other.count("/"))
            if deepest.count("/") > folder.count("/"):
                os.close(self._saves.pop(deepest).descriptor)
        if folder not in self._saves and len(self._saves) < _MOST_FOLDERS:
            self._saves[folder] = _Save(path)
        return self._saves.get(folder)

    def _is_gone(self, folder: str) -> bool:
        return not os.path.lexists(os.path.join(self._root, folder))

    def _has_copy(self, folder: str, save: _Save) -> bool:
        """Return whether a deleted save lives on in an archive, or under a name such as `best`."""
        with suppress(FileNotFoundError):
            if save.copy and file_tree.describe(self._root, save.copy.path) == save.copy:
                return True
        sizes, series = {entry.size for entry in save.samples}, without_numbers(f"{folder}/")
        name = re.escape(posixpath.basename(folder))
        archive = re.compile(rf"(?<!\d){name}\.(tar(\.\w+)?|tgz|zip|7z)$")
        in_series: set[str] = set()
        outside: dict[str, Entry] = {}
        top = os.path.realpath(self._root) + "/"  # It may be inside the working folder.
        elsewhere = [e for e in self._elsewhere() if not os.path.realpath(e.path).startswith(top)]
        for entry in (*file_tree.scan(self._root), *elsewhere):
            if archive.search(entry.path):
                save.copy = entry
                return True
            if entry.kind == FILE and entry.size in sizes:
                if without_numbers(entry.path).startswith(series):
                    in_series.add(_sample(self._root, entry))
                else:
                    outside[_sample(self._root, entry)] = entry
        # A file that every save has, such as a configuration, says nothing about this one.
        samples = set(save.samples.values())
        telling = samples - in_series or samples
        save.copy = next((outside[each] for each in telling if each in outside), None)
        return save.copy is not None


def by_folder(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Return the files below each folder that has a number in its name."""
    by_parent: dict[str, list[Entry]] = {}
    for entry in entries:
        by_parent.setdefault(entry.path.rpartition("/")[0], []).append(entry)
    found: dict[str, list[Entry]] = {}
    for parent, files in by_parent.items():
        for folder in _numbered(parent):
            found.setdefault(folder, []).extend(files)
    return found


def with_successor(
    pruned: Collection[str], files: Mapping[str, list[Entry]], saved: Mapping[str, list[Entry]]
) -> list[str]:
    """Return the pruned folders whose `files` are older than another of their series in `saved`."""
    newest: dict[str, int] = {}
    for folder in saved.keys() - set(pruned):
        series = without_numbers(folder)
        newest[series] = max(newest.get(series, 0), *(entry.mtime for entry in saved[folder]))
    return [
        folder
        for folder in pruned
        if max((entry.mtime for entry in files.get(folder, ())), default=0)
        < newest.get(without_numbers(folder), 0)
    ]


def delete(root: str, folder: str) -> None:
    """Delete a folder. It leaves the checkpoint folder in one step, however long the rest takes."""
    trash = f"{os.path.realpath(root)}.gpulaunch-pruned"
    with suppress(FileNotFoundError):
        file_tree.remove_tree(trash)
    os.rename(os.path.join(root, folder), trash)
    file_tree.remove_tree(trash)


def _numbered(folder: str) -> Iterator[str]:
    while folder:
        if any(map(str.isdigit, posixpath.basename(folder))):
            yield folder
        folder = posixpath.dirname(folder)


def _sample(root: str, entry: Entry) -> str:
    with open(os.path.join(root, entry.path), "rb") as file:
        return digest(file, is_sample=True)
