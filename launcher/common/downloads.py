"""Fetching one file over HTTP, going on from where an earlier try got to."""

from __future__ import annotations

import http.client
import math
import os
import time
import urllib.error
import urllib.request
from typing import Any, Callable, NamedTuple, TypeVar

from .errors import OperationError, bad_input

_SECONDS = 60
_TRIES = 6  # In a row that bring nothing new.
_BLOCK = 1 << 20
_TRANSIENT = (OSError, http.client.HTTPException)

_T = TypeVar("_T")


class TooSlow(OperationError):
    """A download has reached its time limit."""


class Version(NamedTuple):
    """What the server says of a file."""

    size: int | None
    validator: str  # What the server tells versions apart by, if anything.


def label(url: str) -> str:
    """Return the address as it may be shown: without its query, which may be a signature."""
    return url.partition("#")[0].partition("?")[0]


def look(url: str, seconds: float = _SECONDS) -> Version:
    """Return the file's version. Raises OSError for a failure that is worth a retry."""
    # Not by HEAD, for which a signed address does not hold.
    with _open(url, {"Range": "bytes=0-0"}, seconds) as reply:
        headers = reply.headers
        whole = headers.get("Content-Range", "").rpartition("/")[2]
        size = whole if reply.status == 206 else headers.get("Content-Length", "")
    tag = headers.get("ETag", "")
    validator = tag if tag and not tag.startswith("W/") else headers.get("Last-Modified", "")
    return Version(int(size) if size.isdigit() else None, validator)


def retry(url: str, action: Callable[[], _T], progress: Callable[[], int] = lambda: 0) -> _T:
    """Repeat `action` until it succeeds, or fails too often in a row with no `progress`."""
    failures, best = 0, progress()
    while True:
        try:
            return action()
        except _TRANSIENT as error:
            if isinstance(error, OSError) and error.errno and error.filename:
                raise  # It is the disk's.
            failures = 0 if progress() > best else failures + 1
            best = max(best, progress())
            if failures == _TRIES:
                reason = getattr(error, "reason", None) or repr(error)
                raise OperationError(f"cannot download {label(url)}: {reason}") from None
            time.sleep(0.25 * (2**failures - 1))


def fetch(
    url: str, version: Version, path: str, count: Callable[[int], None], until: float = math.inf
) -> None:
    """Download the file to `path`, which may hold the start of this version.

    Raises TooSlow once `time.monotonic()` has passed `until`.
    """

    def time_left() -> float:
        if (left := until - time.monotonic()) <= 0:
            raise TooSlow(f"cannot download {label(url)} in time")
        return left

    def count_in_time(done: int) -> None:
        count(done)
        time_left()

    def have() -> int:
        return os.path.getsize(path) if os.path.exists(path) else 0

    def go_on() -> None:
        if have() and have() == version.size:
            return
        headers = {"Range": f"bytes={have()}-"} if have() else {}
        if headers and version.validator:
            headers["If-Range"] = version.validator
        with _open(url, headers, min(_SECONDS, time_left())) as reply:
            _append(reply, path, have() if reply.status == 206 else 0, count_in_time)

    retry(url, go_on, have)


def _append(reply: Any, path: str, done: int, count: Callable[[int], None]) -> None:
    with open(path, "ab" if done else "wb", buffering=0) as file:
        while block := reply.read1(_BLOCK):
            try:
                while block:
                    written = file.write(block)
                    done, block = done + written, block[written:]
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None
            count(done)
    if reply.length:
        raise ConnectionError("the connection was closed before the end")


def _open(url: str, headers: dict[str, str], seconds: float) -> Any:
    request = urllib.request.Request(url.partition("#")[0], headers=headers)
    try:
        reply = urllib.request.urlopen(request, timeout=seconds)
    except urllib.error.HTTPError as error:
        if error.code >= 500 or error.code in (408, 429):
            raise
        why = f"{error.code} {error.reason}"
        raise bad_input(f"cannot download {label(url)}: {why}") from None
    except urllib.error.URLError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error.reason):
            raise OperationError(f"cannot download {label(url)}: {error.reason}") from None
        raise
    is_downgraded = url.startswith("https:") and not reply.geturl().startswith("https:")
    if is_downgraded and "#sha256=" not in url:
        reply.close()
        why = "it leads to an address with no TLS. To allow that, end it in #sha256=DIGEST"
        raise bad_input(f"cannot download {label(url)}: {why}")
    return reply
