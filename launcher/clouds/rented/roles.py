"""A role, its policies, and the requests that make it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Document = dict[str, Any]  # A policy, in its cloud's own JSON.


@dataclass(frozen=True)
class Policy:
    """One thing that a role may do."""

    name: str  # The same for the same purpose, and unique in the account.
    purpose: str  # As in "read s3://bucket/set".
    document: Document


@dataclass(frozen=True)
class Role:
    """A role that machines can be launched with."""

    name: str
    holder: str  # As in "controllers".
    policies: Sequence[Policy]


@dataclass(frozen=True)
class Request:
    """One call that makes a part of a role. `action` is as in a policy: "iam:CreateRole"."""

    action: str
    parameters: Mapping[str, str]
    update: "Request | None" = None  # What to send if that part exists already.
