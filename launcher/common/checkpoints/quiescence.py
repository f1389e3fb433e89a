"""When a script that does not commit its saves can be taken to have finished one. No I/O."""

from __future__ import annotations

import posixpath
import re
from typing import Iterable, Mapping, NamedTuple, Sequence

from ..file_tree import Entry
from ..run_folder import COMMIT_FILE

# Seconds for which all machines' files must stay as they are.
QUIET, FIRST_QUIET, DOUBTFUL_QUIET = 1.0, 2.0, 15.0

_LOG = re.compile(r"\.(log|jsonl|csv|wandb)$|tfevents")
_DRAFT = re.compile(r"(^|[/._-])(tmp|(temp|part|partial|incomplete)(?![._-]\d))([/._-]|$)")
_DRAFT_SUFFIX = re.compile(r"\.(te?mp|part|partial|incomplete)(/|$)")
_NUMBER = re.compile(r"\d+")
_SLACK_BYTES = 4096  # Whole saves differ a little in size: by this much, and at most by 1%.
_SHARD, _METADATA = ".distcp", ".metadata"


def is_log(path: str) -> bool:
    """Return whether a file is named like a log, which is copied with a save and delays none."""
    return bool(_LOG.search(path))


def is_draft(path: str) -> bool:
    """Guess whether a file is temporary: well enough to wait on it, and not to drop it."""
    return bool(_DRAFT.search(path))


def has_draft_suffix(path: str) -> bool:
    return bool(_DRAFT_SUFFIX.search(path))


def without_numbers(path: str) -> str:
    """Return what the paths of a series have in common, such as `step-9.pt` and `step-10.pt`."""
    return _NUMBER.sub("0", path)


def has_shrunk(changed: Iterable[Entry], before: Mapping[str, Entry]) -> bool:
    """Return whether files are smaller than the last of their name, numbers in it aside."""
    by_age = sorted(before.values(), key=lambda entry: entry.mtime)
    alike = {without_numbers(entry.path): entry for entry in by_age}
    pairs = [(e, before.get(e.path) or alike.get(without_numbers(e.path))) for e in changed]
    now = sum(new.size for new, old in pairs if old)
    last = sum(old.size for _, old in pairs if old)
    return now < last - min(last // 100, _SLACK_BYTES)


class FolderStatus(NamedTuple):
    """One machine's checkpoint folder, logs aside. It travels as a row, so the order is fixed."""

    changed: dict[str, float]  # Since the last generation: each file, and its age in seconds.
    total: int  # How many files it has.
    quiet: float  # Seconds since anything was seen to change.
    edits: int  # How often that has happened.
    busy: str | None = None  # A file that is open for writing.
    has_ended: bool = False  # All workers have exited.
    is_cut_short: bool = False  # One was killed, perhaps in the middle of a save.
    has_failed: bool = False  # One has failed by itself.
    has_shrunk: bool = False  # The changed files have fewer bytes than those that they follow.
    has_raised: bool = False  # A worker's Python has ended with an exception from a save.


class SaveDetector:
    """Follows all machines' folders through one attempt, and tells when a save is complete."""

    def __init__(self, shape: Sequence[int] | None = None) -> None:
        self._shape = list(shape or ())  # That of the last save: see `shape_of`.
        self._lone: tuple[list[tuple[int, str]], list[int]] | None = None  # Paths, and edits.
        self._rewrites = 0
        self.is_lone = False  # The save that was last judged is one file.
        self._pause: tuple[list[int], list[int]] | None = None  # Shape, and edits.
        self._shrunk_at: list[int] | None = None

    def why_incomplete(self, folders: Sequence[FolderStatus], slack: float = 0) -> str | None:
        """Return why these changes are no generation yet. All were read within `slack` seconds."""
        for machine, folder in enumerate(folders):
            if folder.busy:
                return f"{folder.busy} is open for writing on machine {machine}"
        if reason := self.why_torn(folders):
            return reason
        if path := unfinished_folder(folders, slack):
            return f"{path} has shards, and no {_METADATA} that is as new"
        if min(folder.quiet for folder in folders) < self._quiet_needed(folders):
            return "its files keep changing"
        return None

    def why_torn(self, folders: Sequence[FolderStatus]) -> str | None:
        """Return why the way in which the workers ended may have torn these changes."""
        for machine, folder in enumerate(folders):
            if folder.is_cut_short:
                return f"a worker on machine {machine} was killed, perhaps while it saved"
            if folder.has_raised:
                return f"a worker on machine {machine} raised an exception while it saved"
        is_unfinished = self._is_doubtful(folders) or unfinished_folder(folders, QUIET)
        if is_unfinished and any(folder.has_failed for folder in folders):
            return "a worker failed, and the last save looks unfinished"
        return None

    def note_taken(self, folders: Sequence[FolderStatus]) -> None:
        self._shape = shape_of(folders)
        self._pause = self._shrunk_at = None

    def _quiet_needed(self, folders: Sequence[FolderStatus]) -> float:
        paths = [path for folder in folders for path in folder.changed]
        self.is_lone = self._is_one_file(folders) and not self._has_just_shrunk(folders)
        if self.is_lone or all(folder.has_ended for folder in folders):
            return 0
        if self._is_doubtful(folders) and not self._is_repeated(folders):
            return DOUBTFUL_QUIET
        if all(path.endswith((_SHARD, _METADATA)) for path in paths):
            return 0
        return QUIET if self._shape else FIRST_QUIET

    def _is_doubtful(self, folders: Sequence[FolderStatus]) -> bool:
        is_short = any(now < last for now, last in zip(shape_of(folders), self._shape))
        return is_short or _has_drafts(folders) or any(folder.has_shrunk for folder in folders)

    def _has_just_shrunk(self, folders: Sequence[FolderStatus]) -> bool:
        # A save that raises closes its file well before the worker exits, and none follows it.
        edits = [folder.edits for folder in folders]
        is_smaller = any(folder.has_shrunk for folder in folders)
        self._shrunk_at = (self._shrunk_at or edits) if is_smaller else None
        return self._shrunk_at == edits

    def _is_one_file(self, folders: Sequence[FolderStatus]) -> bool:
        """Return whether save after save has been one file, which is whole once it is closed."""
        paths = [
            (machine, path) for machine, folder in enumerate(folders) for path in folder.changed
        ]
        if sum(folder.total for folder in folders if folder.changed) != 1 or is_draft(paths[0][1]):
            return False
        if sum(self._shape) > 1:
            return False
        edits = [folder.edits for folder in folders]
        if not self._lone or self._lone[0] != paths:
            self._rewrites = 0
        elif self._lone[1] != edits:
            self._rewrites += 1
        self._lone = (paths, edits)
        return self._rewrites >= 2

    def _is_repeated(self, folders: Sequence[FolderStatus]) -> bool:
        """Return whether a second save has passed with no more files than the doubtful one."""
        if min(folder.quiet for folder in folders) < QUIET:
            return False
        shape, edits = shape_of(folders), [folder.edits for folder in folders]
        if not self._pause or self._pause[0] != shape:
            self._pause = (shape, edits)
        return self._pause[1] != edits and not _has_drafts(folders)


def unfinished_folder(folders: Sequence[FolderStatus], slack: float = 0) -> str | None:
    """Return a folder with shards newer than the metadata that torch.distributed writes last."""
    changed = [pair for folder in folders for pair in folder.changed.items()]
    metadata = {path: age for path, age in changed if posixpath.basename(path) == _METADATA}
    for path, age in changed:
        parent = posixpath.dirname(path)
        metadata_age = metadata.get(posixpath.join(parent, _METADATA), float("inf"))
        if path.endswith(_SHARD) and metadata_age > age + slack:
            return parent or "the checkpoint folder"
    return None


def shape_of(folders: Sequence[FolderStatus]) -> list[int]:
    """Return how many files each machine has changed."""
    return [len(folder.changed) for folder in folders]


def _has_drafts(folders: Sequence[FolderStatus]) -> bool:
    return any(is_draft(path) for folder in folders for path in folder.changed)


def is_dispensable(path: str) -> bool:
    """Return whether a file can go, given a later save.

    gpulaunch_training keeps the save before the last only in case the last is damaged.
    """
    return path == COMMIT_FILE or bool(re.search(r"(^|/)checkpoint-\d+-[0-9a-f]{8}/", path))
