"""Holding other machines' files, as far as the disk allows, and saying what that leaves at risk."""

from __future__ import annotations

import errno
from typing import Sequence

from ...common.checkpoints.generations import BlobStore, ManifestEntry, entries_of
from ...common.protocol.checkpoints import Manifest, ReplicaReport
from . import restore
from .room import NEGLIGIBLE, bytes_of, bytes_taken
from .watcher import CheckpointWatcher

ROOM_REMEDY = "Use larger disks, or have the script keep fewer saves."
HAS_LINKS = (
    "A disk is too full for another copy, so some copies are hard links, "
    "which are lost if the script writes over their files"
)
UNREPLICATED = (
    "If it is lost, so is the checkpoint, unless the client or the checkpoint store has it by then"
)


def hold(watcher: CheckpointWatcher, manifest: Manifest, holders: list[list[int]]) -> ReplicaReport:
    """Fetch this machine's replicas of a generation, leaving room for the script's next save."""
    blobs, me, files = watcher.blobs, watcher.machine, entries_of(manifest)
    blobs.add_manifest(manifest)
    own = [saved for saved in files if saved.machine == me]
    if changed := blobs.missing(own):
        raise OSError(errno.EAGAIN, "File changed while it was copied", changed[0].entry.path)
    owners = [machine for machine, chosen in enumerate(holders) if me in chosen]
    owners.sort(key=lambda owner: holders[owner].index(me))
    theirs = [saved for saved in files if saved.machine in owners]
    sources = {saved.blob: [watcher.config["peers"][saved.machine]] for saved in theirs}
    new_bytes = bytes_of(blobs.missing(theirs))
    restore.link_identical_blobs(watcher.run, theirs, sources)
    watcher.make_room(bytes_of(blobs.missing(theirs)))
    restore.fetch_blobs(watcher.run, _what_fits(watcher, theirs, owners), sources)

    watcher.has_new_links = False
    lacking = {saved.machine for saved in blobs.missing(theirs)}
    save_bytes, folder_bytes = watcher.save_size.bytes, watcher.folder_bytes
    return {
        "owners": [owner for owner in owners if owner not in lacking],
        "has_links": not blobs.links().isdisjoint(saved.blob for saved in own),
        "room": blobs.room() + bytes_taken(blobs) + folder_bytes,
        # The script's files and its next save, and the copies of this generation and the next.
        "to_train": folder_bytes + save_bytes + bytes_of(own + theirs) + save_bytes + new_bytes,
        "to_restart": bytes_of(files) + save_bytes,
    }


def is_crowding(watcher: CheckpointWatcher) -> bool:
    """Return whether the disk is all but full, and would not be without the replicas."""
    room = watcher.blobs.room()
    if room >= 0 or room + bytes_taken(watcher.blobs) < 0:
        return False
    return room + bytes_of(_replicas(watcher)) >= watcher.save_size.bytes


def drop_replicas(watcher: CheckpointWatcher) -> None:
    _drop(watcher, [])


def unreplicated(files: Sequence[ManifestEntry], reports: Sequence[ReplicaReport]) -> list[int]:
    """Return the machines whose files no other holds, though there are others."""
    held = {owner for report in reports for owner in report["owners"]}
    return sorted({s.machine for s in files if s.blob} - held) if len(reports) > 1 else []


def describe_shortage(
    files: Sequence[ManifestEntry], holders: list[list[int]], reports: Sequence[ReplicaReport]
) -> str | None:
    """Return what a lack of disk space puts at risk, if there is one."""
    alone = unreplicated(files, reports)
    has_fewer = any(
        owner not in reports[m]["owners"] for owner, chosen in enumerate(holders) for m in chosen
    )
    has_links = any(report["has_links"] for report in reports)
    lacks = [max(each["to_train"], each["to_restart"]) - each["room"] for each in reports]
    machine = lacks.index(max(lacks))
    if lacks[machine] <= 0 and not (has_fewer or has_links):
        return None
    room = reports[machine]["room"]
    text = f"machine {machine} is short of disk space"
    if lacks[machine] > 0:
        text += f": checkpoints need {_size(room + lacks[machine])}, and have {_size(room)}"
    effects = []
    if alone:
        effects.append(f"No other machine holds the files of machine {alone[0]}. {UNREPLICATED}")
    elif has_fewer:
        effects.append("Some files have one replica and not two")
    if has_links:
        effects.append(HAS_LINKS)
    if any(report["to_restart"] > report["room"] for report in reports):
        effects.append("A restart puts all machines' files on each, and may not fit")
    return ". ".join([text, *(effects or ["Later saves will have fewer copies"])])


def _what_fits(
    watcher: CheckpointWatcher, theirs: list[ManifestEntry], owners: list[int]
) -> list[ManifestEntry]:
    """Return the files to hold, having dropped the replicas that must go for them."""
    blobs, save_bytes = watcher.blobs, watcher.save_size.bytes
    room, needed = blobs.room(), bytes_of(blobs.missing(theirs))
    is_negligible = bytes_of(theirs) <= save_bytes // NEGLIGIBLE
    if room >= needed + (0 if is_negligible else save_bytes):
        return theirs
    held = _replicas(watcher)
    first = [saved for saved in theirs if saved.machine == owners[0]]
    earlier = [saved for saved in held if saved.machine in owners[:1]]
    # The second owner's files go first, as another machine has them. Then the first's earlier ones.
    for wanted, kept in ((first, first + earlier), (first, first)):
        names = {saved.blob for saved in kept}
        freed = bytes_of(saved for saved in held if saved.blob not in names)
        if room + freed >= bytes_of(blobs.missing(wanted)) + save_bytes:
            _drop(watcher, kept)
            return wanted
    if room < save_bytes and room + bytes_of(held) >= 0 and not is_negligible:
        _drop(watcher, [])
    return []


def _replicas(watcher: CheckpointWatcher) -> list[ManifestEntry]:
    """Return the other machines' files that are held here, in any generation."""
    blobs = watcher.blobs
    here, own = blobs.sizes(), _own(watcher)
    return [s for s in _all_files(blobs) if s.blob in here and s.blob not in own]


def _drop(watcher: CheckpointWatcher, kept: Sequence[ManifestEntry]) -> None:
    with watcher.blobs.locked():
        if not watcher.is_closed:
            going = {saved.blob for saved in _replicas(watcher)}
            watcher.blobs.drop(going, _own(watcher) | {saved.blob for saved in kept})


def _own(watcher: CheckpointWatcher) -> set[str]:
    files = _all_files(watcher.blobs)
    return watcher.pinned() | {saved.blob for saved in files if saved.machine == watcher.machine}


def _all_files(blobs: BlobStore) -> list[ManifestEntry]:
    manifests = filter(None, map(blobs.manifest, blobs.names()))
    return [saved for manifest in manifests for saved in entries_of(manifest)]


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count, 0) / 1e6:.0f} MB"
