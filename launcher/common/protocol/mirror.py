"""Messages with which a client mirrors a run from its controller. Paths are the controller's."""

from __future__ import annotations

from typing import TypedDict


class ExportRequest(TypedDict):
    """What a client wants to know of a run."""

    lock: str  # The file that the supervisor locks.
    awake: str  # The file that the supervisor touches.
    visited: str  # It is touched, so that the controller stays while a client reads from it.
    records: list[str]  # Patterns of small files that are replaced whole.
    logs: list[str]  # Patterns of files that only grow.
    known: dict[str, str]  # The version of each record that the client has.


class Export(TypedDict):
    """A run on its controller, at one moment."""

    is_supervised: bool
    awake_age: float | None  # Seconds since the supervisor was last awake.
    versions: dict[str, str]  # Of every record that exists.
    texts: dict[str, str]  # Of those records whose version is new to the client.
    sizes: dict[str, list[int]]  # Each log's inode and size.
