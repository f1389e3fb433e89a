"""Ignore files, with the meaning that git gives them."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .limits import LARGEST_FILE
from .text import read_text

# For a path, with a "/" after a folder's: True to leave out, False to keep, None for no opinion.
Rules = Callable[[str], bool | None]

# pathspec applies a pattern to all that is below what it names, so `!src` would bring back
# src/key.pem. With a mark at the end of both, a pattern meets only the path itself, as in git.
_FILE, _FOLDER, _EITHER = "\x01f", "\x01d", "\x01?"


def read(path: Path) -> Rules | None:
    """Read an ignore file, if there is one. The caller must skip what is in an ignored folder."""
    if not path.is_file():
        return None
    from pathspec import GitIgnoreSpec

    lines = os.fsdecode(read_text(path).encode()).split("\n")
    patterns: list[Any] = []
    for number, line in enumerate(lines, 1):
        try:
            patterns += GitIgnoreSpec.from_lines([_marked(line)]).patterns
        except ValueError:
            raise UsageError(
                f"{path}:{number}: {line[:200]!r} is not a pattern", "Write folders with /, not \\."
            ) from None
    spec = GitIgnoreSpec(patterns)
    return lambda name: (
        spec.check_file(name[:-1] + _FOLDER if name.endswith("/") else name + _FILE).include
    )


def check_that_git_reads(path: Path) -> None:
    """Refuse a .gitignore that git would silently skip, such as the UTF-16 of PowerShell's `>`."""
    if path.name != ".gitignore" or not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(LARGEST_FILE).rstrip()
    if b"\0" in start or (b"\r" in start and b"\n" not in start):
        line = start.count(b"\n", 0, max(start.find(b"\0"), 0)) + 1
        problem = "UTF-16" if b"\0" in start else "lines that end in CR alone"
        raise UsageError(
            f"{path}:{line}: git cannot read {problem}, so what it lists would be sent",
            "Save it as UTF-8, with LF or CRLF line ends.",
        )


def _marked(line: str) -> str:
    pattern = line.rstrip()
    if pattern.endswith("\\") and pattern != line:
        pattern = line[: len(pattern) + 1]
    if not pattern or pattern.endswith("\\"):
        return pattern
    mark = _FOLDER if pattern.endswith("/") else _EITHER
    return re.sub(r"/\*\*$", "/**/*", pattern.removesuffix("/")) + mark
