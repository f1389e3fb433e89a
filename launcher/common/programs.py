"""Downloading rclone, micromamba or uv, and checking the file. Machines and the client run this.

A machine that cannot reach the source asks the client for the file, through those of `Handover`.
"""

from __future__ import annotations

import os
import re
import shutil
import time
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from . import file_tree
from .errors import OperationError

SOURCES = {
    "rclone": "https://downloads.rclone.org/v1.73.3/rclone-v1.73.3-{platform}.zip",
    "micromamba": "https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/"
    "micromamba-{platform}",
    "uv": "https://github.com/astral-sh/uv/releases/download/0.14.0/uv-{platform}.tar.gz",
}
SECONDS = 1200  # The default limit for getting one program.


class WrongChecksum(OperationError):
    """The file arrived, and is not the one that was meant."""


class Handover(NamedTuple):
    """The files, in the agent's folder on a machine, by which the client gives it a program."""

    agent_dir: str

    @property
    def folder(self) -> str:
        return f"{self.agent_dir}/downloads"

    @property
    def offer(self) -> str:
        """Exists while the client answers requests, and holds the time limit."""
        return f"{self.folder}/offer"

    def request(self, name: str) -> str:
        """Return the file in which the machine names its platform."""
        return f"{self.folder}/{name}.request"

    def answer(self, name: str) -> str:
        """Return the file that appears last. It is empty, or says why the client has failed."""
        return f"{self.folder}/{name}.answer"

    def unchecked(self, name: str) -> str:
        """Return the file by which the machine says that its download had no checksum."""
        return f"{self.folder}/{name}.unchecked"

    def delivery(self, name: str) -> str:
        return f"{self.folder}/{name}"


def address(source: str, platform: str) -> str:
    return source.replace("{platform}", platform).partition("#")[0]


def download(name: str, source: str, platform: str, path: str, seconds: float) -> bool:
    """Download a program's file to `path`, which may hold some or all of it from an earlier try.

    Returns whether it was checked. Raises OperationError, at the latest after about `seconds`.
    """
    url, until = address(source, platform), time.monotonic() + seconds
    given = source.partition("#sha256=")[2].lower()
    # Released versions took the user's own rclone and micromamba with no checksum.
    needs_checksum = name == "uv" or source == SOURCES[name]
    digests = given.split(",") if given else _published(url, path, until, needs_checksum)
    if os.path.exists(path):
        if file_tree.digest(path) in digests:
            return True
        if digests:
            _resume(url, path, until)
            if file_tree.digest(path) in digests:
                return True
        os.remove(path)
    _fetch(url, path, until)
    if digests and (found := file_tree.digest(path)) not in digests:
        os.remove(path)
        raise WrongChecksum(f"its SHA-256 is {found}, not {' or '.join(digests)}")
    return bool(digests)


def _published(url: str, path: str, until: float, is_needed: bool) -> list[str]:
    """Return the SHA-256 in the file that the publisher keeps beside a download, if any."""
    plain, copy = url.partition("?")[0], f"{path}.sums"
    folder, _, file = plain.rpartition("/")
    # The digest stands alone or first in a file of its own, or before the name in a list.
    forms = {
        f"{plain}.sha256": r"\A\s*([0-9a-fA-F]{64})\b",
        f"{folder}/SHA256SUMS": rf"(?m)^([0-9a-fA-F]{{64}}) [ *]{re.escape(unquote(file))}\s*$",
    }
    for place, pattern in forms.items():
        with suppress(FileNotFoundError):
            os.remove(copy)
        try:
            _fetch(place, copy, until)
        except OperationError as error:
            if not error.is_input:  # Only the server's own refusal shows that there is none.
                raise
            continue
        with open(copy, errors="replace") as text:
            found = re.search(pattern, text.read())
        os.remove(copy)
        if found:
            return [found[1].lower()]
    if is_needed:
        raise OperationError("cannot download its checksum: no .sha256 or SHA256SUMS file has it")
    return []


def _resume(url: str, path: str, until: float) -> None:
    try:
        _fetch(url, path, until)
    except OperationError as error:
        if not error.is_input:  # A server refuses a range beyond the end of its file.
            raise


def _fetch(url: str, path: str, until: float) -> None:
    from . import downloads  # Slow to import.

    if not url.startswith("file:"):
        return downloads.fetch(url, downloads.Version(None, ""), path, lambda done: None, until)
    try:
        shutil.copyfile(unquote(urlsplit(url).path), path)
    except FileNotFoundError:
        raise OperationError(f"there is no {url}", is_input=True) from None
