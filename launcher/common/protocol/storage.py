"""Where a machine's data lies, how the machine reaches it, and what it reports of staging it."""

from __future__ import annotations

from typing import TypedDict

# Where a rented machine mounts its data disk and the shared file system.
DATA_MOUNT, SHARED_MOUNT = "/data", "/ncluster"
ARCHIVE_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")


class BucketAccess(TypedDict, total=False):
    """What the client found out about a bucket. A web address has none of it."""

    endpoint: str  # Empty for AWS's own.
    region: str
    is_public: bool  # The machines have no keys, so requests go unsigned.
    role: str  # The machines' Alibaba RAM role, if they have one.
    is_checked: bool  # The client could list it.


class BucketConfig(BucketAccess):
    """A folder in a bucket, or an archive on the web, and how to reach it. It holds no keys."""

    url: str
    rclone_source: str  # Where a machine that has no rclone fetches it.


class StagedData(TypedDict):
    """The result of putting a run's data on a machine."""

    size: int
    is_new: bool  # It had to be fetched.
