"""Reading SSH public keys, given as text or as files."""

import binascii
import re
from contextlib import suppress

from .document import Value

_KEY = re.compile(r"((?:sk-)?(?:ssh|ecdsa)-[\w.@-]+)[ \t]+(\S+)([ \t].*)?", re.ASCII)
_MOST_BYTES = 1 << 20
_EXPECTED = "expected an SSH public key, as in ~/.ssh/id_ed25519.pub, or a file of such lines"


def parse(value: Value) -> list[str]:
    """Return each key as "TYPE BASE64". No error repeats the text, which may be a private key."""
    return [key for item in value.items() for key in _keys_in(item)]


def _keys_in(item: Value) -> list[str]:
    text = item.text().strip()
    if not ("\n" in text or _KEY.fullmatch(text)):
        text = _read(item)
    if "PRIVATE KEY" in text:
        raise item.error("this is a private key, which must not be shared", "Give its .pub file.")
    lines = [line.strip() for line in text.splitlines()]
    keys = [_key(item, line) for line in lines if line and not line.startswith("#")]
    if not keys:
        raise item.error(_EXPECTED)
    return keys


def _read(item: Value) -> str:
    try:
        with item.path().open(errors="replace") as file:
            return file.read(_MOST_BYTES)
    except OSError as error:
        raise item.error(_EXPECTED, f"As a file, it cannot be read: {error.strerror}.") from None


def _key(item: Value, line: str) -> str:
    if found := _KEY.fullmatch(line):
        kind, encoded = found[1], found[2]
        with suppress(ValueError):
            fields = _fields(binascii.a2b_base64(encoded, strict_mode=True))
            if len(fields) > 1 and fields[0] == kind.encode():
                return f"{kind} {encoded}"
        raise item.error(f"this {kind} key is damaged or cut short", "Copy the whole line again.")
    raise item.error(_EXPECTED, "A line starts with the key's type, and has no options before it.")


def _fields(data: bytes) -> list[bytes]:
    """Split a key into its fields, each of which starts with its length."""
    fields = []
    while data:
        end = 4 + int.from_bytes(data[:4])
        if end > len(data):
            raise ValueError("a field is cut short")
        fields.append(data[4:end])
        data = data[end:]
    return fields
