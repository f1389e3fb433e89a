"""Gathering a generation's blobs from other machines, and putting its files in place."""

from __future__ import annotations

import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import IO, TYPE_CHECKING, Callable, Iterator, Mapping, Optional, Sequence, cast

from ...common import file_tree
from ...common.checkpoints.blob_files import Slice
from ...common.checkpoints.generations import BlobStore, ManifestEntry, entries_of
from ...common.checkpoints.quiescence import is_log
from ...common.confinement import Fence
from ...common.protocol.checkpoints import BlobInventory, Manifest, ManifestRow
from ...common.protocol.run import DaemonAddress
from ...common.run_folder import RunFolder
from ...common.state_files import load_json, save_json
from .. import tls
from ..files import filesystem
from ..paths import AgentPaths
from ..peers import PeerClient
from . import digests, room
from .packing import SMALL_BYTES
from .watcher import listing

if TYPE_CHECKING:
    import ssl

_STREAMS = 4
_BATCH_BYTES, _BATCH_BLOBS = 1 << 23, 2000


Sources = Mapping[str, Sequence[Optional[DaemonAddress]]]  # By blob: who has it.


def list_generations(agent_dir: AgentPaths, root: str) -> BlobInventory:
    blobs = BlobStore(RunFolder(root).generations)
    return {"names": blobs.names(), "blobs": blobs.sizes(), "links": sorted(blobs.links())}


def read_manifest(agent_dir: AgentPaths, root: str, name: str) -> Manifest | None:
    return BlobStore(RunFolder(root).generations).manifest(name)


def pin_blobs(agent_dir: AgentPaths, root: str, blobs: list[str]) -> None:
    """Keep these blobs from being pruned, until others are pinned."""
    BlobStore(RunFolder(root).generations).pin(blobs)


def gather_blobs(
    agent_dir: AgentPaths, root: str, manifest: Manifest, sources: dict[str, list[DaemonAddress]]
) -> list[str]:
    """Fetch all of a generation, given who has each blob. Return those still missing."""
    run = RunFolder(root)
    filesystem.remove(agent_dir, [run.prefetching])
    _gather(run, manifest, sources, lambda: True)
    open(run.uncollected, "a").close()  # It may soon be the only machine that has them.
    return [saved.blob for saved in BlobStore(run.generations).missing(entries_of(manifest))]


def prefetch_blobs(
    agent_dir: AgentPaths, root: str, manifest: Manifest, sources: dict[str, list[DaemonAddress]]
) -> None:
    """Fetch what it can of a generation, until a gathering or a restore needs the machine."""
    run = RunFolder(root)
    open(run.prefetching, "a").close()
    _gather(run, manifest, sources, lambda: os.path.exists(run.prefetching))


def _gather(
    run: RunFolder, manifest: Manifest, sources: Sources, goes_on: Callable[[], bool]
) -> None:
    blobs = BlobStore(run.generations)
    blobs.add_manifest(manifest)
    wanted = entries_of(manifest)
    with suppress(OSError):  # The supervisor will send the rest, and hear why if that fails too.
        link_identical_blobs(run, wanted, sources)
        if os.path.exists(run.knows_blob_forms):
            with blobs.locked():
                size = room.bytes_of(blobs.missing(wanted))
                copies = [s for s in _copies(run) if not is_log(s.entry.path)]
                room.make_room(blobs, size, manifest["name"], run.checkpoints, copies)
        fetch_blobs(run, wanted, sources, goes_on)


def link_identical_blobs(run: RunFolder, wanted: Sequence[ManifestEntry], sources: Sources) -> None:
    """Make the blobs whose bytes this machine has already, so that they need not be fetched."""
    blobs = BlobStore(run.generations)
    large = blobs.missing(saved for saved in wanted if saved.entry.size > SMALL_BYTES)
    for source, share in _by_source(large, sources).items():
        with closing(PeerClient.over(tls.Peer(tls.contexts(run.key)[1], source))) as peer:
            digests.link_identical(blobs, share, peer)


def fetch_blobs(
    run: RunFolder,
    wanted: Sequence[ManifestEntry],
    sources: Sources,
    goes_on: Callable[[], bool] = lambda: True,
) -> None:
    """Get each file's blob from the first of its sources that has it. Raise if any is missing."""
    blobs = BlobStore(run.generations)
    missing = sorted(blobs.missing(wanted), key=lambda s: s.entry.size)
    if not missing:
        return
    context = tls.contexts(run.key)[1]
    failures: dict[DaemonAddress, OSError] = {}
    # A request for each would cost more than its bytes.
    small = _by_source([saved for saved in missing if saved.entry.size <= SMALL_BYTES], sources)
    for source, share in small.items():
        try:
            _fetch_small(blobs, context, source, share)
        except OSError as error:  # What is left is asked for singly, which any release can answer.
            failures[source] = error
    missing = blobs.missing(missing) if small else missing

    def fetch(share: list[ManifestEntry]) -> None:
        peers: dict[DaemonAddress, PeerClient] = {}
        for saved in share:
            for host, port in filter(None, sources.get(saved.blob, ())):
                address = (host, port)
                if address in failures and not isinstance(failures[address], tls.Refused):
                    continue
                peer = peers.setdefault(address, PeerClient.over(tls.Peer(context, address)))
                try:
                    with blobs.writing(saved.blob, saved.entry) as file:
                        peer.read_blob(saved.blob, cast(IO[bytes], _Abortable(file, goes_on)))
                    break
                except OSError as error:
                    failures[address] = error
        for peer in peers.values():
            peer.close()

    with ThreadPoolExecutor(_STREAMS) as pool:
        list(pool.map(fetch, [missing[at::_STREAMS] for at in range(_STREAMS)]))
    if blobs.missing(missing):
        raise next(iter(failures.values()), OSError("no machine has a part of the checkpoint"))


class _Abortable:
    """A file that takes no more bytes once they are not wanted."""

    def __init__(self, file: IO[bytes], goes_on: Callable[[], bool]) -> None:
        self._file = file
        self._goes_on = goes_on

    def write(self, data: bytes) -> int:
        if not self._goes_on():
            raise OSError("the fetch is no longer wanted")
        return self._file.write(data)


def _by_source(
    wanted: Sequence[ManifestEntry], sources: Sources
) -> dict[DaemonAddress, list[ManifestEntry]]:
    """Group files by the first machine that has them. Those of one pack stay together."""
    shares: dict[DaemonAddress, list[ManifestEntry]] = {}
    chosen: dict[str, DaemonAddress | None] = {}
    for saved in wanted:
        where = Slice.of(saved.blob)
        first = next(filter(None, sources.get(saved.blob, ())), None)
        if first := chosen.setdefault(where.pack if where else saved.blob, first):
            shares.setdefault((first[0], first[1]), []).append(saved)
    return shares


def _fetch_small(
    blobs: BlobStore, context: ssl.SSLContext, source: DaemonAddress, wanted: list[ManifestEntry]
) -> None:
    with closing(PeerClient.over(tls.Peer(context, source))) as peer:
        for pack in {where.pack for saved in wanted if (where := Slice.of(saved.blob))}:
            with suppress(tls.Refused), blobs.writing_pack(
                pack
            ) as file:  # It may have them singly.
                peer.read_pack(pack, file)
        for batch in _batches(blobs.missing(wanted)):
            joined = io.BytesIO()
            peer.read_blobs({saved.blob: saved.entry.size for saved in batch}, joined)
            joined.seek(0)
            for saved in batch:
                with blobs.writing(saved.blob, saved.entry) as file:
                    file.write(joined.read(saved.entry.size))


def _batches(wanted: list[ManifestEntry]) -> Iterator[list[ManifestEntry]]:
    batch: list[ManifestEntry] = []
    size = 0
    for saved in wanted:
        if size >= _BATCH_BYTES or len(batch) == _BATCH_BLOBS:
            yield batch
            batch, size = [], 0
        batch.append(saved)
        size += saved.entry.size
    if batch:
        yield batch


def restore_generation(
    agent_dir: AgentPaths,
    root: str,
    name: str | None,
    wanted: Sequence[ManifestRow],
    aside: str | None,
) -> bool:
    """Make the checkpoint folder hold exactly these files of a generation.

    With `aside`, what it held is moved there. Return whether that happened.
    """
    run = RunFolder(root)
    run.checkpoints = os.path.realpath(run.checkpoints)  # It may be on the local disks.
    blobs, new = BlobStore(run.generations), f"{run.checkpoints}.new"
    with blobs.locked():
        filesystem.remove(agent_dir, [run.prefetching, new])
        os.makedirs(new)
        present = listing(run.checkpoints)
        copies = {(s.entry, s.blob) for s in _copies(run)}
        placed = []
        for saved in map(ManifestEntry.of, wanted):
            _put_back(blobs, saved, run, new, (present.get(saved.entry.path), saved.blob) in copies)
            entry = file_tree.describe(new, saved.entry.path)
            placed.append(saved._replace(entry=entry or saved.entry))
        if name and not os.path.exists(run.knows_blob_forms):
            _unpack(blobs, placed)
        if aside and present:
            os.makedirs(os.path.dirname(aside), exist_ok=True)
            aside = filesystem.claim_folder(agent_dir, aside)
            os.rmdir(aside)
            shutil.move(run.checkpoints, aside)
        filesystem.remove(agent_dir, [run.checkpoints])
        os.rename(new, run.checkpoints)
        save_json(run.copies, placed)
        kept = [other for other in blobs.names() if name and other <= name][-2:]
        blobs.prune(lambda other: other in kept)
        filesystem.remove(agent_dir, filesystem.match_paths(agent_dir, blobs.folder, "*.part"))
    return bool(aside and present)


def _copies(run: RunFolder) -> list[ManifestEntry]:
    return list(map(ManifestEntry.of, load_json(run.copies) or ()))


def _unpack(blobs: BlobStore, files: Sequence[ManifestEntry]) -> None:
    """Give each packed blob a file of its own, for a daemon that knows no packs."""
    for saved in files:
        if Slice.of(saved.blob):
            with blobs.writing(saved.blob, saved.entry) as file:
                file.write(blobs.read(saved.blob, saved.entry.size))


def _put_back(
    blobs: BlobStore, saved: ManifestEntry, run: RunFolder, new: str, is_there: bool
) -> None:
    # A file that has not changed since it was copied need not be copied back.
    if is_there and saved.blob:
        path = Fence(new).admit(saved.entry.path)
        with suppress(OSError):
            os.link(os.path.join(run.checkpoints, saved.entry.path), path)
            return
    may_link = saved.entry.size > SMALL_BYTES and os.path.exists(run.knows_blob_forms)
    if not (may_link and room.restore_as_link(blobs, saved, new)):
        blobs.materialize(saved, new, share=saved.is_fixed)
