"""Messages about checkpoints.

Some are stored, or pass between run daemons of different releases, so keys and rows cannot change.
"""

from __future__ import annotations

from typing import Dict, Optional, Sequence, Tuple, TypedDict

# Rows travel as JSON lists. `Entry`, `ManifestEntry` and `FolderStatus` name their fields.
EntryRow = Tuple[str, str, int, int, int, int, str]
ManifestRow = Tuple[int, EntryRow, str, bool]
FolderRow = Tuple[Dict[str, float], int, float, int, Optional[str], bool, bool, bool, bool, bool]


class _ManifestFields(TypedDict):
    version: int
    name: str  # See `generations.name_for`.
    attempt: int
    machines: int
    commit: str | None  # The id that the script gave the save, if it commits its saves.
    taken: float  # When, by the client's clock.
    files: Sequence[ManifestRow]
    shape: list[int] | None  # How many files each machine changed. None for a commit.
    save_seconds: float


class Manifest(_ManifestFields, total=False):
    """A generation: one version of the checkpoint, with the files of all machines."""

    keys: dict[str, str]  # Only in the checkpoint store: each blob's key there.
    is_inherited: str  # If the run resumed from it: its address in an earlier run's store folder.


class _SummaryFields(TypedDict):
    name: str
    attempt: int
    commit: str | None
    taken: float
    seconds: float  # What saving and replicating it took.


class GenerationSummary(_SummaryFields, total=False):
    """A generation that has all its replicas."""

    # If it is no commit, `seconds` has only the copying. Its files were seen to change this long.
    write_seconds: float


class BlobInventory(TypedDict):
    """The generations whose manifests a machine has, and the size of each of its blobs."""

    names: list[str]
    blobs: dict[str, int]
    links: list[str]  # Those that are lost if the script writes over its file.


class StoredGeneration(TypedDict):
    """A generation in the checkpoint store, and the address of its run's folder there."""

    url: str
    manifest: Manifest


class UploadPlan(TypedDict):
    """A manifest as it is or will be in the checkpoint store, and the blobs still to be sent."""

    manifest: Manifest
    missing: list[str]


class _SurveyFields(TypedDict):
    commits: list[tuple[str, float]]  # The id of each that is held, and what its save took.
    view: FolderRow | None  # The folder's `FolderStatus`. None if the script commits its saves.
    has_succeeded: bool
    has_ended: bool
    has_outputs: bool | None  # Besides checkpoints. None until the workers have ended.
    was_asked: bool  # A worker ended because it was asked to stop.
    is_complete: bool  # The script has said that the training is complete.
    is_doomed: bool  # The machine has had a preemption notice.
    complaint: str | None  # A warning for the user.


class Holding(TypedDict):
    """What a machine whose workers have ended keeps for the client."""

    blobs: list[str]  # Of those that were asked about. None if it has had a notice.
    has_outputs: bool  # So it waits in any case.
    downloaded: str  # The newest generation that it knows the client to have, or empty.


class Survey(_SurveyFields, total=False):
    """One machine's checkpoint folder and workers, for the coordinator."""

    # Its replicas are filling its disk. A daemon that omits this knows none of the later verbs.
    is_crowded: bool
    has_new_links: bool  # Copies have become hard links since it last reported its replicas.


class _StagedFields(TypedDict):
    files: Sequence[ManifestRow]
    taken_over: list[str]  # Files of other machines that this one has changed.
    untouched: list[str]  # Its own that are as they were restored.
    complaint: str | None


class StagedFiles(_StagedFields, total=False):
    """One machine's part of a generation."""

    pruned: list[str]  # Only from machine 0: the saves that the script has deleted there.


class ReplicaReport(TypedDict):
    """What a machine holds of a generation, and its disk's bytes for checkpoints."""

    owners: list[int]  # The other machines whose files it has.
    has_links: bool  # Some of its own blobs are links that the script can write over.
    room: int  # What is free, and what the checkpoint folder and the copies take.
    to_train: int  # What they need, with all copies.
    to_restart: int
