"""Masking secrets in log output."""

from __future__ import annotations

import json
import os
import re
from typing import Container, Iterable, Iterator

from .state_files import load_json

# Masking a shorter value would blot out ordinary words and numbers, and so give it away.
SHORTEST_SECRET = 4
SHORTEST_GUESS = 8  # Of what may be a secret. A shorter value is more likely a switch.

_SHORTEST_LINE = 8
_SECRET_NAME = re.compile(r"TOKEN(?!IZ)|SECRET|PASSWORD|API_?KEY|ACCESS_KEY", re.IGNORECASE)


def secret_forms(path: str | None) -> list[bytes]:
    """Return what to mask, from a run's file of secrets."""
    secrets = load_json(path) if path else None
    return forms_of(secrets.values()) if secrets else []


def forms_of(values: Iterable[str]) -> list[bytes]:
    """Return what to mask for secrets with these values."""
    return list({os.fsencode(form) for value in values for form in _forms(value)})


def likely_secrets(declared: Container[str] = ()) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each variable that is `declared`, or named as a secret is."""
    for name, value in list(os.environ.items()):
        if (name in declared or _SECRET_NAME.search(name)) and len(value) >= SHORTEST_GUESS:
            yield name, value


def mask(data: bytes, secrets: list[bytes]) -> bytes:
    """Put stars over each secret. The length is kept, so offsets mean the same on both sides."""
    masked = bytearray(data)
    for secret in secrets:
        start = data.find(secret) if len(secret) >= SHORTEST_SECRET else -1
        while start >= 0:
            masked[start : start + len(secret)] = b"*" * len(secret)
            start = data.find(secret, start + 1)
    return bytes(masked)


def _forms(secret: str) -> list[str]:
    """Return a value as it is, as Python, JSON and `set -x` quote it, and its longer lines."""
    quoted = [repr(secret)[1:-1], json.dumps(secret)[1:-1], secret.replace("'", "'\\''")]
    return [secret, *quoted, *(line for line in secret.splitlines() if len(line) >= _SHORTEST_LINE)]
