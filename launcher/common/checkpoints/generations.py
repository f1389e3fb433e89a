"""Generations on a disk, that of a machine or of the client.

A generation is one version of the checkpoint: a manifest that lists every machine's files. Each
file's bytes are a blob, which never changes and is shared by the generations that have that version
of the file. `blob_files.py` has the forms in which a blob is kept.
"""

from __future__ import annotations

import errno
import fcntl
import io
import os
import re
import shutil
import sys
from contextlib import contextmanager, suppress
from typing import IO, Callable, Collection, ContextManager, Iterable, Iterator, NamedTuple

from ..confinement import Fence
from ..file_tree import FILE, Entry
from ..protocol.checkpoints import Manifest, ManifestRow
from ..state_files import load_json, locked, save_json
from . import blob_files
from .blob_files import LinkReader, Slice

_RESERVE_BYTES = 10**9
_BLOCK = 1 << 20
_FICLONE = 0x40049409  # Linux's request for a clone, as on XFS and Btrfs.
_BLOB = re.compile("[0-9a-f]+")


class ManifestEntry(NamedTuple):
    """A file or link of a generation."""

    machine: int
    entry: Entry
    blob: str  # Empty for a link.
    is_fixed: bool  # The script never changes it in place, so it may share the blob's bytes.

    @classmethod
    def of(cls, row: ManifestRow) -> ManifestEntry:
        """Decode a row, and refuse a path that leads outside the checkpoint folder."""
        return cls(row[0], Entry.of(row[1]), *row[2:])


def name_for(attempt: int, number: int) -> str:
    """Return a generation's name. Names sort from the oldest to the newest."""
    return f"{attempt:06d}-{number:09d}"


def entries_of(manifest: Manifest) -> list[ManifestEntry]:
    return list(map(ManifestEntry.of, manifest["files"]))


def new_blob() -> str:
    return blob_files.new_id()


class BlobStore:
    """A folder of manifests and blobs. It may hold only some of a manifest's blobs."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = os.path.join(root, "blobs")
        self._pins = os.path.join(root, "lent")
        self._links: dict[str, str] = {}  # The paths of those that were last seen, by blob.

    @contextmanager
    def locked(self) -> Iterator[None]:
        os.makedirs(self.folder, exist_ok=True)
        with locked(os.path.join(self.root, "lock")):
            yield

    def path(self, blob: str) -> str:
        if not _BLOB.fullmatch(blob):
            raise OSError(errno.EINVAL, "Not the name of a blob", blob)
        return f"{self.folder}/{blob}"

    def sizes(self) -> dict[str, int]:
        """Return the size of each blob that is here."""
        found, packs = self._contents()
        for manifest in filter(None, map(self.manifest, self.names() if packs else ())):
            found.update(_packed((blob for _, _, blob, _ in manifest["files"]), packs))
        return found

    def missing(self, wanted: Iterable[ManifestEntry]) -> list[ManifestEntry]:
        """Return one of these entries for each blob that is not here."""
        entries = {saved.blob: saved for saved in wanted if saved.blob}
        found, packs = self._contents()
        found.update(_packed(entries, packs))
        return [saved for blob, saved in entries.items() if found.get(blob) != saved.entry.size]

    def open(self, blob: str) -> IO[bytes]:
        """Open a blob, in whichever form it is here."""
        where = Slice.of(blob)
        if where and self.pack_size(where.pack) >= where.offset + where.size:
            with self.open_pack(where.pack) as file:
                return io.BytesIO(os.pread(file.fileno(), where.size, where.offset))
        path = self.file_of(blob)
        return open(path, "rb") if blob_files.link_time(path) is None else LinkReader(path)

    def file_of(self, blob: str) -> str:
        """Return the path of a blob's copy or link. For one in a pack, nothing is there."""
        path = self.path(blob)
        if not os.path.exists(path):
            if not os.path.exists(self._links.get(blob, path)):
                self._contents()
            return self._links.get(blob, path)
        return path

    def read(self, blob: str, size: int) -> bytes:
        """Return a small blob, which must have this size."""
        with self.open(blob) as file:
            data = file.read(size + 1)
        if len(data) != size:
            raise OSError(errno.EAGAIN, "Blob has another size", blob)
        return data

    def is_same(self, one: str, other: str) -> bool:
        """Return whether two blobs have the same bytes."""
        with self.open(one) as first, self.open(other) as second:
            return have_same_bytes(first, second)

    def open_pack(self, pack: str) -> IO[bytes]:
        return open(f"{self.path(pack)}.pack", "rb", buffering=0)

    def pack_size(self, pack: str) -> int:
        """Return a pack's size, or -1 if it is not here."""
        with suppress(FileNotFoundError):
            return os.path.getsize(f"{self.path(pack)}.pack")
        return -1

    def link(self, blob: str, source: str, entry: Entry) -> None:
        """Hold a blob as a hard link to the script's file, in place of any copy."""
        path = f"{self.path(blob)}.{entry.mtime}.link"
        with suppress(FileExistsError):
            os.link(source, path)
        info = os.stat(path)
        if (info.st_ino, info.st_size, info.st_mtime_ns) != (entry.inode, entry.size, entry.mtime):
            os.remove(path)
            raise OSError(errno.EAGAIN, "File changed while it was copied", source)
        self._links[blob] = path
        with suppress(FileNotFoundError):
            os.remove(self.path(blob))

    def links(self) -> set[str]:
        """Return the blobs that are links which the script can write over."""
        self._contents()
        return set(self._links)

    def room(self) -> int:
        """Return the disk's free bytes, less a reserve. It can be negative."""
        os.makedirs(self.folder, exist_ok=True)
        disk = shutil.disk_usage(self.folder)
        return disk.free - min(disk.total // 20, _RESERVE_BYTES)

    def names(self) -> list[str]:
        return sorted(name[:-5] for name in _listing(self.root) if name.endswith(".json"))

    def manifest(self, name: str) -> Manifest | None:
        manifest: Manifest | None = load_json(self._manifest(name))
        return manifest

    def newest(self) -> Manifest | None:
        names = self.names()
        return self.manifest(names[-1]) if names else None

    def add_manifest(self, manifest: Manifest) -> None:
        with self.locked():
            save_json(self._manifest(manifest["name"]), manifest)

    def pin(self, blobs: list[str]) -> None:
        """Keep these while the supervisor downloads them, however old they get."""
        with self.locked():
            save_json(self._pins, blobs)

    def prune(self, is_kept: Callable[[str], bool], pinned: Collection[str] = ()) -> None:
        """Drop the other generations, and the blobs that nothing needs. The lock must be held."""
        needed = {*pinned, *(load_json(self._pins) or ())}
        for name in self.names():
            if not is_kept(name):
                os.remove(self._manifest(name))
            elif manifest := self.manifest(name):
                needed.update(blob for _, _, blob, _ in manifest["files"])
        self._remove(lambda names: names - blob_files.holding(needed, names))

    def drop_before(self, newest: str, kept: Collection[str]) -> None:
        """Drop earlier generations, even while they are downloaded. The lock must be held."""
        going, needed = set(load_json(self._pins) or ()), set(kept)
        for manifest in filter(None, map(self.manifest, self.names())):
            is_earlier = manifest["name"] < newest
            (going if is_earlier else needed).update(blob for _, _, blob, _ in manifest["files"])
            if is_earlier:
                os.remove(self._manifest(manifest["name"]))
        self.drop(going, needed)

    def drop(self, blobs: Collection[str], kept: Collection[str]) -> None:
        """Remove blobs, except the `kept` and those in their packs. The lock must be held."""
        self._remove(
            lambda names: blob_files.holding(blobs, names) - blob_files.holding(kept, names)
        )

    @contextmanager
    def writing(self, blob: str, entry: Entry) -> Iterator[IO[bytes]]:
        """Open a new blob, which gets its name only when it is whole."""
        with self._writing(self.path(blob)) as file:
            yield file
            file.flush()
            if os.fstat(file.fileno()).st_size != entry.size:
                raise OSError(errno.EAGAIN, "File changed while it was copied", entry.path)
            stamp(file.name, entry)

    def writing_pack(self, pack: str) -> ContextManager[IO[bytes]]:
        """Open a new pack, which gets its name only when it is whole."""
        return self._writing(f"{self.path(pack)}.pack")

    def materialize(self, saved: ManifestEntry, root: str, share: bool) -> None:
        """Put one file in a new folder. With `share` it is a hard link, where there are those."""
        entry, path = saved.entry, Fence(root).admit(saved.entry.path)
        if entry.kind != FILE:
            os.symlink(entry.target, path)
            return
        if share:
            with suppress(OSError):
                # The blob may have been made of another file with the same bytes.
                info = os.stat(self.path(saved.blob))
                if (info.st_mtime_ns, info.st_mode & 0o777) == (entry.mtime, entry.mode):
                    os.link(self.path(saved.blob), path)
                    return
        with self.open(saved.blob) as source, open(path, "xb") as target:
            copy_bytes(source, target, entry.size)
        stamp(path, entry)

    def _contents(self) -> tuple[dict[str, int], dict[str, int]]:
        """Return the sizes of the blobs that have a file of their own, and those of the packs."""
        blobs, packs, links = {}, {}, {}
        for name in _listing(self.folder):
            if id_ := blob_files.id_of(name):
                path = f"{self.folder}/{name}"
                with suppress(FileNotFoundError):
                    info = os.stat(path)
                    if name == id_:
                        blobs[id_] = info.st_size
                    elif name.endswith(".pack"):
                        packs[id_] = info.st_size
                    elif blob_files.link_time(name) == info.st_mtime_ns:
                        blobs[id_], links[id_] = info.st_size, path
        self._links = links
        return blobs, packs

    def _remove(self, choose: Callable[[set[str]], set[str]]) -> None:
        for name in choose(set(filter(blob_files.id_of, _listing(self.folder)))):
            os.remove(f"{self.folder}/{name}")

    @contextmanager
    def _writing(self, path: str) -> Iterator[IO[bytes]]:
        partial = f"{path}.{os.urandom(4).hex()}.part"
        if not os.path.isdir(self.folder):
            os.makedirs(self.folder, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                yield file
            os.replace(partial, path)
        except BaseException:
            with suppress(FileNotFoundError):
                os.remove(partial)
            raise

    def _manifest(self, name: str) -> str:
        if not re.fullmatch("[0-9-]+", name):
            raise OSError(errno.EINVAL, "Not the name of a generation", name)
        return os.path.join(self.root, f"{name}.json")


def copy_bytes(source: IO[bytes], target: IO[bytes], size: int) -> None:
    """Copy a file's first bytes to a new file, as a clone where the file system has those.

    A clone takes no time or room at first, and unlike a hard link does not change with its source.
    """
    if size >= _BLOCK and sys.platform == "linux":
        try:
            fcntl.ioctl(target.fileno(), _FICLONE, source.fileno())
        except OSError:
            target.truncate(0)
        else:
            target.truncate(min(size, os.fstat(target.fileno()).st_size))
            return
    while size and (block := source.read(min(size, _BLOCK))):
        size -= target.write(block)


def have_same_bytes(one: IO[bytes], other: IO[bytes]) -> bool:
    """Return whether two open files are equal. It reads only up to the first difference."""
    while (block := one.read(_BLOCK)) == other.read(_BLOCK):
        if not block:
            return True
    return False


def stamp(path: str, entry: Entry) -> None:
    """Give a file the entry's mode and time."""
    os.chmod(path, entry.mode & 0o777)
    os.utime(path, ns=(entry.mtime, entry.mtime))


def _packed(blobs: Iterable[str], packs: dict[str, int]) -> dict[str, int]:
    """Return the sizes of those blobs that lie within these packs."""
    slices = ((blob, Slice.of(blob)) for blob in (blobs if packs else ()))
    return {b: s.size for b, s in slices if s and s.offset + s.size <= packs.get(s.pack, -1)}


def _listing(folder: str) -> list[str]:
    with suppress(FileNotFoundError):
        return os.listdir(folder)
    return []
