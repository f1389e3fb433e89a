"""Unpacking tar and zip archives that are not trusted. Nothing lands outside the folder."""

from __future__ import annotations

import hashlib
import os
import stat
import tarfile
import zipfile
import zlib
from contextlib import contextmanager, suppress
from typing import IO, Any, Iterator

from ...common.errors import OperationError, bad_input

_BLOCK = 1 << 20
_LONGEST_HEADER = 1 << 20  # A name, a link's target or a list of attributes is read whole.
_HEADERS = (b"L", b"K", b"x", b"X", b"g")  # The kinds of tar entry that hold those.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE: tuple[type[Exception], ...]
_DAMAGE = (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
with suppress(ImportError):  # Many a Python is built without it.
    import lzma

    _DAMAGE += (lzma.LZMAError,)


def unpack(path: str, folder: str, label: str) -> None:
    """Unpack a tar or zip archive. Errors call it `label`."""
    with _unpacking(folder, label) as tree:
        try:
            archive = tarfile.open(path, tarinfo=_Header)  # noqa: SIM115
        except tarfile.ReadError:
            if not zipfile.is_zipfile(path):
                raise bad_input(f"{label} is not a tar or zip archive") from None
            _unzip(path, tree)
            return
        with archive:
            _untar(archive, tree)


def unpack_stream(stream: IO[bytes], folder: str, label: str) -> str:
    """Unpack a plain tar archive as it arrives. Returns its SHA-256."""
    reader: Any = _Forward(stream)
    with _unpacking(folder, label) as tree:
        _untar(tarfile.TarFile(fileobj=reader, tarinfo=_Header), tree)
        if tree.links:  # Another stream could be writing through it before it is checked.
            raise tree.refusal(tree.links[0][0], "is a link")
    return str(reader.digest.hexdigest())


@contextmanager
def _unpacking(folder: str, label: str) -> Iterator[_Tree]:
    tree = _Tree(folder, label)
    try:
        yield tree
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise bad_input(f"{label} is damaged: {error}") from None
    tree.finish()


def _untar(archive: Any, tree: _Tree) -> None:
    is_empty = True
    while member := archive.next():
        is_empty = False
        archive.members.clear()  # Or it would keep a million of them.
        if member.isdir():
            tree.add_folder(member.name)
        elif member.isreg():
            tree.add_file(member.name, archive.extractfile(member), member.mode)
        elif member.issym():
            tree.links.append((member.name, member.linkname))
        elif member.islnk():
            os.link(tree.prepare(member.linkname), tree.prepare(member.name, replace=True))
        else:
            raise tree.refusal(member.name, "is a device or a pipe")
    while block := archive.fileobj.read(_BLOCK):  # A compressed one has its checksum last.
        if b"ustar" in block:
            raise tarfile.ReadError("entries follow its end: it has a hole, or is several in one")
    if is_empty:
        raise tarfile.ReadError("it has no entries")


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or broken header for the end. The real end is a block of zeros."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        try:
            header = super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if len(buf) == tarfile.BLOCKSIZE and not any(buf):
                raise
            raise tarfile.ReadError(f"{error}: it is cut short, or has a broken entry") from None
        if header.type in _HEADERS and header.size > _LONGEST_HEADER:
            raise tarfile.ReadError("an entry's header is over 1 MiB")
        return header


def _unzip(path: str, tree: _Tree) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            mode = member.external_attr >> 16
            if member.flag_bits & 1:
                raise tree.refusal(member.filename, "is encrypted")
            if member.compress_type not in _ZIP_METHODS:
                raise tree.refusal(member.filename, "has a compression that Python cannot read")
            if member.is_dir():
                tree.add_folder(member.filename)
            elif stat.S_ISLNK(mode):
                if member.file_size > _LONGEST_HEADER:
                    raise tree.refusal(member.filename, "is a link with an endless target")
                tree.links.append((member.filename, os.fsdecode(archive.read(member))))
            else:
                with archive.open(member) as source:
                    tree.add_file(member.filename, source, mode)


class _Tree:
    """The folder being filled. Symbolic links come last, so that no file is written through one."""

    def __init__(self, root: str, label: str) -> None:
        self.links: list[tuple[str, str]] = []
        self._root = os.path.realpath(root)
        self._label = label
        self._folders: set[str] = set()

    def prepare(self, name: str, replace: bool = False) -> str:
        """Return an entry's path, once it is known to be inside and its folder exists."""
        if name.startswith("/") or ".." in name.split("/"):
            raise self.refusal(name, "leads outside its folder")
        path = os.path.normpath(f"{self._root}/{name}")
        parent = os.path.dirname(path)
        if parent not in self._folders and path != self._root:
            self._check_inside(name, parent)
            os.makedirs(parent, exist_ok=True)
            self._folders.add(parent)
        if replace:
            with suppress(FileNotFoundError):
                os.remove(path)
        return path

    def add_folder(self, name: str) -> None:
        os.makedirs(self.prepare(name), exist_ok=True)

    def add_file(self, name: str, source: IO[bytes], mode: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with open(os.open(self.prepare(name), flags, 0o644 | mode & 0o111), "wb") as file:
            while block := source.read(_BLOCK):
                file.write(block)

    def finish(self) -> None:
        made = []
        for name, target in self.links:
            self._folders.clear()  # A link may have changed where they lead.
            if os.path.isabs(target):
                raise self.refusal(name, "leads outside its folder")
            made.append((name, self.prepare(name, replace=True)))
            os.symlink(target, made[-1][1])
        for name, path in made:  # Only now, since one link may lead through a later one.
            self._check_inside(name, path)

    def refusal(self, name: str, why: str) -> OperationError:
        return bad_input(f"{self._label} is refused: its entry {name!r} {why}")

    def _check_inside(self, name: str, path: str) -> None:
        if os.path.commonpath([self._root, os.path.realpath(path)]) != self._root:
            raise self.refusal(name, "leads outside its folder")


class _Forward:
    """A pipe as a file that seeks only forwards. tarfile's own stream mode copies far more."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.digest = hashlib.sha256()
        self._stream = stream
        self._position = 0

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.digest.update(data)
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while position > self._position and self.read(min(position - self._position, _BLOCK)):
            pass

    def seekable(self) -> bool:
        return True
