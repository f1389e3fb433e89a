"""Noticing the saves that a script commits, and holding on to their files."""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from typing import NamedTuple

from ...common import file_tree
from ...common.checkpoints.generations import BlobStore, ManifestEntry, new_blob
from ...common.file_tree import FILE, FOLDER, Entry
from ...common.run_folder import COMMIT_FILE
from . import packing

_HELD = 3


class Commit(NamedTuple):
    """A save that the script has declared whole, with blobs of this machine's files."""

    id: str
    seconds: float  # What the save took.
    mtime: int
    saved: list[ManifestEntry]


class Commits:
    """One machine's commits in one attempt. The blobs' lock must be held for `look`."""

    def __init__(self, folder: str, blobs: BlobStore, machine: int, found: Entry | None) -> None:
        """`found` is the commit file with which the attempt began."""
        self.held: list[Commit] = []  # Oldest first.
        self.offered: list[Commit] = []  # The coordinator knows of these, and may yet ask for one.
        self.paths: set[str] = {COMMIT_FILE}  # Of every commit so far.
        self.warning: str | None = None
        self._folder = folder
        self._blobs = blobs
        self._machine = machine
        self._seen = found
        self._linked: dict[Entry, str] = {}

    @property
    def pinned(self) -> set[str]:
        return {saved.blob for commit in (*self.held, *self.offered) for saved in commit.saved}

    def is_new(self) -> bool:
        with suppress(FileNotFoundError):
            return file_tree.describe(self._folder, COMMIT_FILE) != self._seen
        return False

    def look(self) -> None:
        """Link the latest commit's files at once, since the script will delete or replace them."""
        entry = self._seen = file_tree.describe(self._folder, COMMIT_FILE)
        linked = dict(self._linked)
        try:
            commit = self._hold(entry) if entry else None
        except (OSError, ValueError, KeyError, TypeError) as error:
            self._linked = linked  # Any new packs are about to be pruned.
            if not self.is_new():  # Or a later commit has overtaken this one.
                self.warning = f"{COMMIT_FILE} on machine {self._machine} cannot be used: {error!r}"
            return
        if commit:
            self.warning = None
            self.held = [*(old for old in self.held if old.id != commit.id), commit][-_HELD:]
            self._linked = {saved.entry: saved.blob for saved in commit.saved}

    def note_taken(self, id_: str) -> None:
        """Let go of the commits before one that is now a generation."""
        ids = [commit.id for commit in self.held]
        if id_ in ids:
            self.held = self.held[ids.index(id_) :]
            self.offered = [commit for commit in self.offered if commit in self.held]

    def _hold(self, entry: Entry) -> Commit:
        own = self._link(entry)
        with open(self._blobs.path(own.blob), "rb") as file:
            fields = json.load(file)
        if fields["version"] != 1 or not isinstance(fields["files"], list):
            raise ValueError("expected version 1, with a list of files")
        entries = [found for path in fields["files"] for found in self._below(path)]
        self.paths.update(found.path for found in entries)
        small = packing.worth_packing(found for found in entries if found not in self._linked)
        if small and self._blobs.room() >= 2 * sum(found.size for found in small):
            with suppress(OSError):  # They are linked instead.
                self._linked.update(packing.pack(self._blobs, self._folder, small))
        saved = {item.entry.path: item for item in (*map(self._link, entries), own)}
        seconds = float(fields.get("save_seconds") or 0)
        return Commit(str(fields["id"]), seconds, own.entry.mtime, list(saved.values()))

    def _below(self, path: str) -> list[Entry]:
        path = os.path.normpath(path)
        if os.path.isabs(path) or path.split("/")[0] in ("..", "."):
            raise ValueError(f"{path} is not inside the checkpoint folder")
        found = file_tree.scan(os.path.join(self._folder, path))
        return [e._replace(path=file_tree.join(path, e.path)) for e in found if e.kind != FOLDER]

    def _link(self, entry: Entry) -> ManifestEntry:
        if entry.kind != FILE:
            return ManifestEntry(self._machine, entry, "", True)
        blob = self._linked.get(entry)
        if not blob:
            blob, path = new_blob(), os.path.realpath(os.path.join(self._folder, entry.path))
            try:
                os.link(path, self._blobs.path(blob))
            except OSError:  # Not every file system has hard links.
                shutil.copy2(path, self._blobs.path(blob))
            # The file may have been replaced since it was listed.
            if linked := file_tree.describe(self._blobs.folder, blob):
                entry = linked._replace(path=entry.path)
        return ManifestEntry(self._machine, entry, blob, True)
