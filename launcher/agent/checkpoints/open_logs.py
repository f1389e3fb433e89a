"""Telling a log from a save in progress, by what happens to a file that stays open."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from typing import Collection, Iterable, Mapping

from ...common.checkpoints import quiescence
from ...common.file_tree import FILE, Entry
from ..exec import processes

# How long a file must stay open: one to which lines of text are added, and any other.
_TEXT_SECONDS, _OTHER_SECONDS = 5, 120
_CLOSED_SECONDS = 3  # A worker that fails closes its log a moment before its exit is known.
_LOOK_SECONDS = 2  # Between searches of the processes, while only logs change.
_MOST_BYTES_A_SECOND = 100_000  # Any save is written faster.
_SAMPLE_BYTES = 4096
_NOT_TEXT = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_DOCUMENT = re.compile(rb"[\[{]\s*\n|<\?xml")  # JSON or XML, which is of no use until it ends.
# Text under such a name is more likely a slow save, unless the name also speaks of a log.
_SAVE_NAME = re.compile(
    r"model|ckpt|checkpoint|weight|state|param|optim|shard|embed|vec|vocab", re.I
)
_LOG_NAME = re.compile(r"log|metric|loss|hist|progress|stats", re.I)


class _OpenFile:
    """What has been seen of a file since it was opened, or since it last did more than grow."""

    def __init__(self, entry: Entry, first_size: int) -> None:
        self.entry = entry
        self.last_open = self._since = time.monotonic()
        self._first_size = first_size
        self._growths = 0
        self._head = self._tail = b""

    def has_only_grown(self, path: str, entry: Entry) -> bool:
        """Take in the file's present state, and return whether its old bytes are still there."""
        old = self.entry
        if entry == old and (self._head or not entry.size):
            return True
        if entry != old and (entry.inode != old.inode or entry.size <= old.size):
            return False
        with open(path, "rb") as file:
            head = file.read(min(entry.size, _SAMPLE_BYTES))
            file.seek(old.size - len(self._tail))
            is_intact = head.startswith(self._head) and file.read(len(self._tail)) == self._tail
            file.seek(max(0, entry.size - _SAMPLE_BYTES))
            self._head, self._tail = head, file.read(len(head))
        self._growths += entry != old
        self.entry = entry
        return is_intact

    def is_log(self) -> bool:
        seconds = time.monotonic() - self._since
        if self.entry.size - self._first_size > seconds * _MOST_BYTES_A_SECOND:
            return False
        has_lines = b"\n" in self._tail or b"\r" in self._tail
        is_text = has_lines and not _NOT_TEXT.search(self._head + self._tail)
        is_text = is_text and not _DOCUMENT.match(self._head)
        keeps_growing = self._growths >= 2
        name = os.path.basename(self.entry.path)
        if is_text and keeps_growing and (_LOG_NAME.search(name) or not _SAVE_NAME.search(name)):
            return seconds >= _TEXT_SECONDS
        return seconds >= _OTHER_SECONDS and (is_text or keeps_growing or not self.entry.size)


class Logs:
    """The logs in a checkpoint folder: files that are named like one, or behave like one.

    Taking a save for a log would put half a file in a generation, so a file in doubt is no log.
    """

    def __init__(self, folder: str, found: Mapping[str, Entry], known: Iterable[str] = ()) -> None:
        """`found` is the folder at the attempt's start, and `known` an earlier `recognized`."""
        self.recognized = set(known)  # By their behaviour.
        self._folder = folder
        self._found = found
        self._open: dict[str, _OpenFile] = {}
        self._saved: set[str] = set()  # The names of files that were part of a save, numbers aside.
        self._next_look = 0.0

    def __contains__(self, path: str) -> bool:
        return path in self.recognized or quiescence.is_log(path)

    def without(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """Return the entries that are no logs."""
        return {path: entry for path, entry in entries.items() if path not in self}

    def note_saved(self, paths: Iterable[str]) -> None:
        """Rule out files that are named like these, which a save has written and closed."""
        self._saved.update(map(quiescence.without_numbers, paths))

    def look(
        self, entries: Mapping[str, Entry], changed: Collection[str], has_ended: bool = False
    ) -> set[str]:
        """Judge the open files anew, and return them all, unless only logs have `changed`."""
        now = time.monotonic()
        is_due = (self._open or self.recognized) and (has_ended or now >= self._next_look)
        if self.recognized.issuperset(changed) and not is_due:
            return set()
        self._next_look = now + _LOOK_SECONDS
        writing = processes.being_written(self._folder)
        followed = {}
        for path in (writing | self._open.keys()) & entries.keys():
            may_be_log = entries[path].kind == FILE and (path in writing or not has_ended)
            if may_be_log and not quiescence.is_log(path):
                with suppress(OSError):  # What cannot be read is in doubt.
                    if file := self._follow(entries[path], path in writing):
                        followed[path] = file
        self._open = followed
        self.recognized = {
            path
            for path, file in followed.items()
            if file.is_log() and quiescence.without_numbers(path) not in self._saved
        }
        return writing

    def _follow(self, entry: Entry, is_open: bool) -> _OpenFile | None:
        path, file = os.path.join(self._folder, entry.path), self._open.get(entry.path)
        if file and not file.has_only_grown(path, entry):
            file = None
        if not is_open:
            is_lingering = file and time.monotonic() < file.last_open + _CLOSED_SECONDS
            return file if is_lingering and entry.path in self.recognized else None
        if not file:
            found = self._found.get(entry.path)  # A restored log may be long already.
            file = _OpenFile(entry, found.size if found and found.size <= entry.size else 0)
            file.has_only_grown(path, entry)
        file.last_open = time.monotonic()
        return file
