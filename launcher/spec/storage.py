"""Where data comes from and checkpoints go: the addresses, and how those settings are read."""

import re
from urllib.parse import urlsplit

from .document import Value

BUCKETS = ("s3://", "oss://")
WEB = ("https://", "http://")
REMOTE = "remote:"  # Before a data path that the machines already have.

_BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")


def is_fetched(data: str | None) -> bool:
    """Return whether the machines fetch this data themselves."""
    return (data or "").startswith((*BUCKETS, *WEB))


def is_elsewhere(data: str | None) -> bool:
    """Return whether the machines fetch this data or have it, so that the client never sees it."""
    return is_fetched(data) or (data or "").startswith(REMOTE)


def split_checksum(source: str) -> tuple[str, str]:
    url, _, checksum = source.partition("#sha256=")
    return url, checksum


def source(value: Value) -> str:
    """Parse a --data that is an address."""
    url, mark, checksum = value.text().partition("#sha256=")
    if mark and not re.fullmatch("[0-9a-fA-F]{64}", checksum):
        raise value.error("expected 64 hexadecimal digits after #sha256=")
    if url.startswith(BUCKETS):
        return _bucket(value, url) + mark + checksum.lower()
    if not url.startswith(WEB):
        raise value.error("expected a folder, remote:PATH, or an s3://, oss:// or https:// address")
    if "#" in _web(value, url):
        raise value.error("only #sha256= and the archive's checksum can follow the address")
    if url.startswith("http://") and not mark:
        raise value.error(
            "anyone on the way could change what comes over http://",
            "Use https://, or add #sha256= and the archive's checksum.",
        )
    return url + mark + checksum.lower()


def store(value: Value) -> str | None:
    """Parse the address of a checkpoint store. None turns it off."""
    if value.text().lower() in ("", "none", "off"):
        return None
    if not value.text().startswith(BUCKETS):
        raise value.error("expected s3://BUCKET/FOLDER or oss://BUCKET/FOLDER")
    return _bucket(value, value.text())


def endpoint(value: Value) -> str:
    """Parse the address of a bucket service, which is https:// unless it says otherwise."""
    text = value.text()
    return _web(value, text if "://" in text else f"https://{text}").rstrip("/")


def _bucket(value: Value, url: str) -> str:
    bucket, *path = url.partition("://")[2].rstrip("/").split("/")
    if not _BUCKET.fullmatch(bucket):
        raise value.error("expected a bucket's name: 3 to 63 small letters, digits, '.' and '-'")
    if {"", ".", ".."} & set(path) or not url.isprintable():
        raise value.error("the path in the bucket has an empty part, '.', '..' or a line break")
    return url.rstrip("/")


def _web(value: Value, url: str) -> str:
    """Check a web address. No message repeats it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        is_whole = url.startswith(WEB) and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or not re.fullmatch("[!-~]+", url):
        raise value.error("expected https://HOST/PATH, with spaces and the like written as %20")
    if parts.username:
        raise value.error("the address is kept in records, so it cannot hold a user or password")
    return url


def label(source: str) -> str:
    """Return a source as messages show it: with no query, which may be a signature."""
    url = split_checksum(source)[0]
    return url.partition("?")[0] if url.startswith(WEB) else url
