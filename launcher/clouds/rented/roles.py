"""What a cloud has to provide for roles: its policies, and the requests that make a role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .service import LaunchRequest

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


class Roles(Protocol):
    """One cloud's IAM or RAM."""

    # These need no credentials and no network.

    def jobs_policy(self, owner: str) -> Document:
        """Allow all that a supervisor does, on what has this owner's tag."""

    def pass_policy(self, role: str) -> Document:
        """Allow launching machines with this role."""

    def lookup_policy(self, role: str) -> Document:
        """Allow `exists` for this role."""

    def bucket_policy(self, name: str, folder: str, may_write: bool) -> Document:
        """Allow reading a folder or an archive in a bucket. An empty `folder` is all of it."""

    def shared_fs_policy(self, owner: str) -> Document:
        """Allow finding or making the owner's shared file system, and its mount targets."""

    def requests(self, role: Role) -> list[Request]:
        """Return what makes the role, or adds these policies to it. Its others stay."""

    def command(self, request: Request) -> list[str]:
        """Return the request as a command of the cloud's own CLI."""

    # These only read.

    def exists(self, role: str) -> bool: ...

    def try_renting(self, order: LaunchRequest) -> None:
        """Raise CloudError unless the cloud's own dry run permits this order. It needs no stock."""

    def try_releasing(self, region: str, instance: str) -> None:
        """Raise CloudError unless the cloud's own dry run permits terminating this instance."""

    # This changes things.

    def create(self, request: Request) -> bool:
        """Send a request. Returns False if what it makes exists already."""
