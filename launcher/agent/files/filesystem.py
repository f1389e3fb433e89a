"""The operations that list, read, write and delete a machine's files."""

from __future__ import annotations

import glob
import os
import time
from contextlib import suppress
from typing import Sequence

from ...common import file_tree, wire
from ...common.file_tree import FILE, FOLDER, Entry, remove_tree
from ...common.protocol.files import Extent, Piece
from ..paths import AgentPaths

_partials: dict[str, str] = {}  # The half-written file of each transfer, by its token.


def file_kinds(agent_dir: AgentPaths, paths: list[str]) -> list[str | None]:
    return [FOLDER if os.path.isdir(p) else FILE if os.path.exists(p) else None for p in paths]


def scan(agent_dir: AgentPaths, root: str, follow: bool = False) -> list[Entry]:
    return file_tree.bounded(file_tree.scan(root, follow), root)


def match_paths(agent_dir: AgentPaths, start: str, pattern: str) -> list[str]:
    if os.path.exists(os.path.join(start, pattern)):
        return [os.path.join(start, pattern)]
    found = glob.glob(os.path.join(glob.escape(start), pattern), recursive=True)
    return sorted(filter(os.path.exists, found))


def read(agent_dir: AgentPaths, path: str) -> bytes:
    with open(path, "rb") as file:
        wire.check_size(os.fstat(file.fileno()).st_size, path)
        data = bytearray()
        while block := file.read(1 << 20):  # A device or a growing file may have no end.
            data += block
            wire.check_size(len(data), path)
    return bytes(data)


def write(agent_dir: AgentPaths, path: str, data: bytes = b"", mode: int | None = None) -> None:
    path = os.path.realpath(path)
    old = file_tree.describe(path) if os.path.exists(path) else None
    mode = mode or (old.mode if old else 0o644)
    entry = Entry("", FILE, len(data), time.time_ns(), mode)
    file_tree.write_pieces(path, [(entry, 0, len(data))], os.urandom(4).hex(), data)


def read_pieces(agent_dir: AgentPaths, root: str, pieces: list[Extent]) -> bytes:
    return file_tree.read_pieces(root, pieces)


def write_pieces(
    agent_dir: AgentPaths,
    root: str,
    pieces: Sequence[Piece],
    token: str,
    data: bytes = b"",
    confine: bool = False,
) -> None:
    # Only a batch's last file can be unfinished.
    _partials[token] = file_tree.partial_name(file_tree.join(root, pieces[-1][0][0]), token)
    file_tree.write_pieces(root, pieces, token, data, confine)
    if not os.path.lexists(_partials[token]):
        del _partials[token]


def drop_partial(token: str | None = None) -> None:
    """Remove the half file of a transfer that broke off, or of every transfer."""
    for name in [token] if token else list(_partials):
        with suppress(KeyError, OSError):
            os.remove(_partials.pop(name))


def abandon_transfer(agent_dir: AgentPaths, token: str) -> None:
    drop_partial(token)


def digests(agent_dir: AgentPaths, paths: list[str]) -> list[str]:
    return [file_tree.digest(path) for path in paths]


def make_folders(agent_dir: AgentPaths, paths: list[str]) -> None:
    for path in paths:
        os.makedirs(path, exist_ok=True)


def make_pipe(agent_dir: AgentPaths, path: str) -> None:
    with suppress(FileExistsError):
        os.mkfifo(path, 0o600)


def claim_folder(agent_dir: AgentPaths, path: str) -> str:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    number = 0
    while True:
        candidate = f"{path}.{number:02d}" if number else path
        with suppress(FileExistsError):
            os.mkdir(candidate)
            return candidate
        number += 1


def make_room(agent_dir: AgentPaths, path: str, suffix: str) -> None:
    """Move what is at `path` aside, to `path.suffix`."""
    if os.path.lexists(path) and not os.path.lexists(f"{path}.{suffix}"):
        os.rename(path, f"{path}.{suffix}")


def remove(agent_dir: AgentPaths, paths: list[str]) -> None:
    for path in paths:
        if os.path.isdir(path) and not os.path.islink(path):
            remove_tree(path)
        else:
            with suppress(FileNotFoundError):
                os.remove(path)
