"""The names of the objects in a checkpoint store."""

from __future__ import annotations

import re

MANIFEST = re.compile(r"[0-9]+-[0-9]+\.json")
RUN = re.compile(r"[0-9]{8}T[0-9]{6}Z-[0-9a-f]+")
FINISHED, RESULTS = "finished", "results"


def plain_key(path: str) -> str:
    """Escape a path: rclone's lists cannot hold a line break, nor a bucket's keys broken text."""
    return "".join(c if c.isprintable() and c != "%" else f"%{ord(c):02X}" for c in path)
