"""One machine's checkpoint folder during one attempt: what has changed, and copies of that."""

from __future__ import annotations

import errno
import glob
import os
import time
from contextlib import suppress
from typing import Iterable, TypedDict

from ...common.checkpoints import quiescence
from ...common.checkpoints.generations import (
    BlobStore,
    ManifestEntry,
    copy_bytes,
    name_for,
    new_blob,
)
from ...common.checkpoints.quiescence import FolderStatus, has_draft_suffix, has_shrunk
from ...common.file_tree import FILE, FOLDER, LINK, Entry
from ...common.protocol.checkpoints import StagedFiles, Survey
from ...common.protocol.run import StartedAttempt
from ...common.run_folder import COMMIT_FILE, RunFolder
from ...common.state_files import load_json, save_json
from ..exec import processes
from ..files import script_folder
from . import packing, pruning, room
from .commits import Commits
from .open_logs import Logs

_HELD_OPEN_SECONDS = 120  # A file that stays open and unchanged for this long is not being saved.
_REST = 20  # Making room takes at most one part in this many of the time.


class _Exit(TypedDict):
    """The file that a worker's shim leaves when the worker ends."""

    code: int
    asked: bool  # The stop file was there.
    time: float


def listing(folder: str) -> dict[str, Entry]:
    """Return the files and links. A link to a path inside is made relative, as folders differ."""
    if not os.path.isdir(folder):
        return {}
    top = os.path.realpath(folder)
    found = {}
    for entry in script_folder.scan(folder):
        if entry.kind == LINK and os.path.isabs(entry.target):
            target = os.path.realpath(entry.target)
            if os.path.commonpath([top, target]) == top:
                start = os.path.dirname(os.path.join(top, entry.path))
                entry = entry._replace(target=os.path.relpath(target, start))
        if entry.kind != FOLDER:
            found[entry.path] = entry
    return found


class CheckpointWatcher:
    """Reports one machine's checkpoint folder to the coordinator, and stages its files."""

    def __init__(self, root: str, config: StartedAttempt) -> None:
        self.run = run = RunFolder(root, config["attempt"])
        self.config = config
        self.blobs = BlobStore(run.generations)
        self.machine = config["machine"]
        self._found = {row[0]: Entry(*row) for row in config["found"]}
        self._borrowed = set(config["borrowed"])
        self._copies = {s.entry.path: s for s in map(ManifestEntry.of, load_json(run.copies) or ())}
        commit_file = self._found.get(COMMIT_FILE)
        self.commits = Commits(run.checkpoints, self.blobs, self.machine, commit_file)
        self.commits.paths.update(path for path, saved in self._copies.items() if saved.is_fixed)
        self._logs = Logs(run.checkpoints, self._found, load_json(run.open_logs) or ())
        self._staged: list[ManifestEntry] = []
        self._spare: dict[Entry, ManifestEntry] = {}
        self._seen = self._staged_from = self._found
        self._taken = {**self._found, **{path: s.entry for path, s in self._copies.items()}}
        self._changed_at = time.monotonic()
        self._edits = 0
        self._draft_warning: str | None = None
        self._commit: str | None = None  # The one that was last staged.
        earlier = [name for name in self.blobs.names() if name < name_for(run.attempt, 0)]
        self._newest = earlier[-1] if earlier else ""  # Of the generations that are replicated.
        self._next_look_at_disk = 0.0
        self.save_size = room.SaveSize(self.found_files())
        self.has_new_links = False  # Since its replicas were last reported.
        self.folder_bytes = 0  # When it was last staged.
        self.has_outputs: bool | None = None  # Besides checkpoints. Known once the workers end.

    @property
    def is_closed(self) -> bool:
        return os.path.exists(self.run.closed)

    def exits(self) -> list[_Exit]:
        return [load_json(path) for path in self._markers("exit")]

    def note_commit(self) -> None:
        """Hold on to the files of a new commit, if there is one."""
        if self.commits.is_new():
            with self.blobs.locked():
                if self.commits.is_new() and not self.is_closed:
                    self.commits.look()
                    self.blobs.prune(lambda name: True, self.pinned())

    def make_room(self, size: int = 0) -> None:
        """Try to have this many bytes free, besides what the script's next save needs."""
        size += self.save_size.bytes
        if self.blobs.room() < size:
            with self.blobs.locked():
                if not self.is_closed:
                    copies = {*self._staged, *self._spare.values(), *self._copies.values()}
                    # A log is about to change, so a link would not keep it.
                    logs = {s for s in copies if s.entry.path in self._logs}
                    files = [*(copies - logs), *(s._replace(is_fixed=True) for s in logs)]
                    if room.make_room(self.blobs, size, self._newest, self.run.checkpoints, files):
                        self.has_new_links = True

    def watch_disk(self) -> None:
        """Make room between saves too, since the script may write anything at any time."""
        if time.monotonic() >= self._next_look_at_disk:
            began = time.monotonic()
            self.make_room()
            self._next_look_at_disk = began + _REST * (time.monotonic() - began)

    def survey(self, has_stopped: bool) -> Survey:
        """Answer the coordinator. `has_stopped` is whether the attempt's command has ended."""
        self.note_commit()
        with self.blobs.locked():
            offered = self.commits.offered = list(self.commits.held)
        exits = self.exits()
        has_ended = len(exits) >= self.config["workers"]
        is_committing = offered or self.config["is_committed"]
        return {
            "commits": [(commit.id, commit.seconds) for commit in offered],
            "view": None if is_committing else self._status(exits, has_ended, has_stopped),
            "has_succeeded": has_ended and not any(end["code"] for end in exits),
            "has_ended": has_ended or has_stopped,
            "has_outputs": self.has_outputs,
            "was_asked": any(end["asked"] for end in exits),
            "is_complete": os.path.exists(self.run.complete_file),
            "has_new_links": self.has_new_links,
            "is_doomed": os.path.exists(self.run.notice),
            "complaint": self.commits.warning or self._draft_warning,
        }

    def stage(self, commit: str | None, is_final: bool, is_lone: bool) -> StagedFiles:
        """Make blobs of the files that were surveyed, or of a commit's."""
        now = listing(self.run.checkpoints)
        with self.blobs.locked():
            # Of a generation that came to nothing, the copies that are still good are used again.
            self._spare = {s.entry: s for s in self._staged if now.get(s.entry.path) == s.entry}
            self._staged = []
            if not self.is_closed:
                self.blobs.prune(lambda name: True, self.pinned())
            known = [*self._spare.values(), *self._copies.values()]
            lost = {saved.blob for saved in self.blobs.missing(known)}  # Links, written over.
            lost |= packing.in_sparse_packs(
                self.blobs, (s.blob for s in known if now.get(s.entry.path) == s.entry)
            )
            self._spare = {e: s for e, s in self._spare.items() if s.blob not in lost}
            self._copies = {p: s for p, s in self._copies.items() if s.blob not in lost}
        self._commit = commit
        self.folder_bytes = sum(entry.size for entry in now.values())
        if commit is not None:
            self._stage_commit(commit, now, is_final)
        else:
            now = self._staged_from = self._as_surveyed(now, is_lone)
            own = list(filter(self._is_own, now.values()))
            self._note_size(own)
            self._stage_files(own)
        touched = [p for p in self._borrowed & now.keys() if now[p] != self._found.get(p)]
        untouched = [s.entry.path for s in self._staged if s.entry == self._found.get(s.entry.path)]
        return {
            "files": self._staged,
            "taken_over": touched,
            "untouched": untouched,
            "complaint": self.commits.warning or self._draft_warning,
        }

    def prune(self, keep: list[str]) -> None:
        """Drop all but these generations, now that the one that was staged is replicated."""
        with self.blobs.locked():
            if not self.is_closed:
                self._logs.note_saved(self._changed(self._logs.without(self._staged_from)))
                self._taken = self._staged_from
                self._spare = {}
                self._newest = keep[0]
                if self._commit is not None:
                    self.commits.note_taken(self._commit)
                self._copies = {saved.entry.path: saved for saved in self._staged}
                self.blobs.prune(lambda name: name in keep, self.pinned())
                save_json(self.run.copies, self._staged)

    def found_files(self) -> list[Entry]:
        """Return this machine's own files as they were restored."""
        return list(filter(self._is_own, self._found.values()))

    def discard(self, pruned: list[str]) -> bool:
        """Delete saves that machine 0 has pruned. Return whether any had files of this machine."""
        folder = self.run.checkpoints
        if not any(os.path.isdir(os.path.join(folder, path)) for path in pruned):
            return False
        present = pruning.by_folder(listing(folder).values())
        own = {path: list(filter(self._is_own, files)) for path, files in present.items()}
        saved = pruning.by_folder(saved.entry for saved in self._copies.values())
        outdated = pruning.with_successor(pruned, own, saved)
        going = [path for path in pruned if path in own and (path in outdated or not own[path])]
        prefixes = tuple(f"{path}/" for path in going)
        # A rank that still reads one of them may be uploading all, to delete them itself.
        if any(path.startswith(prefixes) for path in processes.being_written(folder, or_read=True)):
            return False
        committed = pruning.by_folder(s.entry for s in self._copies.values() if s.is_fixed)
        going = [path for path in going if path not in committed]
        for path in going:
            if not self.is_closed:
                with suppress(FileNotFoundError):  # It was inside another, or the script was first.
                    pruning.delete(folder, path)
        return any(own[path] for path in going)

    def has_unsaved(self) -> bool:
        """Return whether the folder holds something that no generation has, a log's end aside."""
        files = filter(self._is_own, listing(self.run.checkpoints).values())
        own = (e for e in files if not (e.path in self._logs and e.path in self._copies))
        copied = {saved.entry for saved in self._copies.values()}
        return any(entry.path not in self.commits.paths and entry not in copied for entry in own)

    def last_status(self) -> FolderStatus | None:
        """Return what the workers left. None if they commit, as a commit is whole or absent."""
        status = self._status(self.exits(), has_ended=True, has_stopped=True, is_last=True)
        return None if COMMIT_FILE in self._seen else status

    def _status(
        self, exits: list[_Exit], has_ended: bool, has_stopped: bool, is_last: bool = False
    ) -> FolderStatus:
        seen = listing(self.run.checkpoints)
        has_crashed = any(end["code"] and not end["asked"] for end in exits)
        if is_last or has_crashed or (has_stopped and not has_ended):
            # The logs stay logs, or one that the crash has closed would look like a torn save.
            is_changed = self._changed(self._logs.without(seen))
            writing = processes.being_written(self.run.checkpoints) if is_changed else set()
        else:
            writing = self._look_for_logs(seen, has_ended)
        watched, now = self._logs.without(seen), time.time()
        if watched != self._logs.without(self._seen):
            self._changed_at = time.monotonic()
            self._edits += 1
        self._seen = seen
        quiet = time.monotonic() - self._changed_at
        changed = {path: now - watched[path].mtime / 1e9 for path in self._changed(watched)}
        # A shell reports its child's signal as a status above 128.
        killed = [e["time"] for e in exits if e["code"] < 0 or (e["code"] > 128 and not e["asked"])]
        # A save that had long been over when the worker died is good all the same.
        is_recent = min(changed.values(), default=now) < now - min(killed or [0]) + quiescence.QUIET
        is_smaller = has_shrunk([watched[path] for path in changed], self._taken)
        # A worker that was asked to stop may exit with any status, but its save may raise too.
        has_failed = any(end["code"] and (is_smaller or not end["asked"]) for end in exits)
        return FolderStatus(
            changed,
            total=len(watched),
            quiet=quiet,
            edits=self._edits,
            busy=min(writing & changed.keys(), default=None)
            if quiet < _HELD_OPEN_SECONDS
            else None,
            has_ended=has_ended,
            is_cut_short=bool(killed and is_recent) or (has_stopped and not has_ended),
            has_failed=has_failed,
            has_shrunk=is_smaller,
            has_raised=bool(self._markers("torn")),
        )

    def _changed(self, entries: dict[str, Entry]) -> list[str]:
        """Return the paths of those that the last generation does not have as they are."""
        return [path for path, entry in entries.items() if entry != self._taken.get(path)]

    def _look_for_logs(self, seen: dict[str, Entry], has_ended: bool) -> set[str]:
        """Bring the logs up to date, and return the files that are open for writing."""
        before = self._logs.recognized
        changed = [path for path in self._changed(seen) if not quiescence.is_log(path)]
        writing = self._logs.look(seen, changed, has_ended)
        if self._logs.recognized != before:
            # For the agent, which closes the attempt. Without it, it only doubts the last save.
            with suppress(OSError):
                save_json(self.run.open_logs, sorted(self._logs.recognized))
        return writing

    def _as_surveyed(self, now: dict[str, Entry], is_lone: bool) -> dict[str, Entry]:
        surveyed = self._logs.without(self._seen)
        # A lone file cannot be out of step with another, so its latest version will do.
        if is_lone and surveyed.keys() <= now.keys():
            writing = processes.being_written(self.run.checkpoints)
            latest = {path: now[path] for path in surveyed.keys() - writing}
            if not has_shrunk(latest.values(), surveyed):
                surveyed.update(latest)
        return {**{path: entry for path, entry in now.items() if path in self._logs}, **surveyed}

    def _stage_commit(self, id_: str, now: dict[str, Entry], is_final: bool) -> None:
        """Stage a commit's files, and what the script keeps beside them, such as its best model."""
        commit = {commit.id: commit for commit in self.commits.offered}[id_]
        self._staged += commit.saved
        self._note_size(saved.entry for saved in commit.saved)
        others = [e for e in now.values() if e.path not in self.commits.paths and self._is_own(e)]
        drafts = [entry for entry in others if has_draft_suffix(entry.path)]
        others = [entry for entry in others if not has_draft_suffix(entry.path)]
        old = [e.path for e in drafts if e.mtime < commit.mtime and e.path[0] != "."]
        self._draft_warning = None
        if old:
            self._draft_warning = (
                f"{min(old)} is named like a draft, so a restart will not bring it back"
            )
        writing = processes.being_written(self.run.checkpoints) if others else set()
        for entry in others:
            is_ready = entry.path not in writing and (is_final or entry.mtime <= commit.mtime)
            with suppress(FileNotFoundError, BlockingIOError):
                if is_ready or entry.path in self._logs:
                    self._stage_files([entry])
                    continue
            if entry.path in self._copies:
                self._staged.append(self._copies[entry.path]._replace(machine=self.machine))

    def _note_size(self, entries: Iterable[Entry]) -> None:
        copied = {saved.entry for saved in self._copies.values()}
        self.save_size.note(sum(entry.size for entry in entries if entry not in copied))

    def _stage_files(self, entries: list[Entry]) -> None:
        """Stage files, as hard links where copies would leave the script too little room."""
        new = []
        for entry in entries:
            old = self._spare.get(entry) or self._copies.get(entry.path)
            if entry.kind != FILE or (old and old.entry == entry):
                blob = old.blob if old and entry.kind == FILE else ""
                self._staged.append(ManifestEntry(self.machine, entry, blob, False))
            else:
                new.append(entry)
        if not new:
            return
        self.make_room(sum(entry.size for entry in new))
        packed = self._stage_packed([entry for entry in new if entry.path not in self._logs])
        for entry in sorted(set(new) - packed, key=lambda entry: (entry.size, entry.path)):
            saved = ManifestEntry(self.machine, entry, new_blob(), False)
            self._staged.append(saved)  # First, so that no pruning takes it.
            try:
                if self._should_copy(entry) or not room.link_instead(
                    self.blobs, saved, self.run.checkpoints
                ):
                    self._copy(saved)
            except OSError:
                self._staged.pop()
                raise

    def _stage_packed(self, entries: list[Entry]) -> set[Entry]:
        """Stage the small ones of these files in packs, if they are many. Return those."""
        small = packing.worth_packing(entries)
        if (
            not small
            or self.blobs.room() < sum(entry.size for entry in small) + self.save_size.bytes
        ):
            return set()
        with self.blobs.locked():
            packed = packing.pack(self.blobs, self.run.checkpoints, small)
            self._staged += [ManifestEntry(self.machine, e, b, False) for e, b in packed.items()]
        return set(packed)

    def _should_copy(self, entry: Entry) -> bool:
        free = self.blobs.room()
        if entry.path in self._logs:  # A link would change with it.
            if entry.size > max(free, packing.SMALL_BYTES):
                raise OSError(errno.ENOSPC, room.TOO_FULL)
            return True
        # A few bytes, such as the name of the latest save, are the likeliest to be written over.
        is_negligible = entry.size <= self.save_size.bytes // room.NEGLIGIBLE
        return free >= entry.size + (0 if is_negligible else self.save_size.bytes)

    def _copy(self, saved: ManifestEntry) -> None:
        # Not a hard link, because such a script may write its next save over this one.
        entry = saved.entry
        path = os.path.join(self.run.checkpoints, entry.path)
        with open(path, "rb") as source, self.blobs.writing(saved.blob, entry) as target:
            copy_bytes(source, target, entry.size)
            info = os.fstat(source.fileno())
            is_same = (info.st_size, info.st_mtime_ns) == (entry.size, entry.mtime)
            if not (is_same or entry.path in self._logs):
                raise OSError(errno.EAGAIN, "File changed while it was copied", path)

    def _markers(self, suffix: str) -> list[str]:
        return glob.glob(f"{glob.escape(self.run.attempt_logs)}/*.{suffix}")

    def _is_own(self, entry: Entry) -> bool:
        return entry.path not in self._borrowed or entry != self._found.get(entry.path)

    def pinned(self) -> set[str]:
        """Return the blobs of this machine's files, which no manifest may list yet."""
        held = (*self._staged, *self._spare.values(), *self._copies.values())
        return self.commits.pinned | {saved.blob for saved in held}
