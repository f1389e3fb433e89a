"""Letting other people, and the user's other computers, log in to a controller."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...cluster.connection import Connection
from ...errors import UsageError
from ...spec import public_keys
from ...spec.document import Value


def admit(conn: Connection, keys: Sequence[str]) -> None:
    """Authorise these public keys until the controller is released. Safe to repeat.

    A rented controller also takes the user's own, which a host has already.
    """
    own = [] if conn.machine.host else _own_keys()
    # The comment keeps two jobs on one host from removing each other's lines.
    lines = [f"{key} gpulaunch-team-{conn.machine.job}" for key in (*keys, *own)]
    conn.agent.add_managed_lines(conn.path("~/.ssh/authorized_keys"), lines)


def _own_keys() -> list[str]:
    """Return the public halves of the keys that ssh offers by default."""
    found = []
    for kind in ("ed25519", "ed25519_sk", "ecdsa", "ecdsa_sk", "rsa"):
        with suppress(UsageError):
            path = Path.home() / ".ssh" / f"id_{kind}.pub"
            found += public_keys.parse(Value.of([str(path)], "the key"))
    return found
