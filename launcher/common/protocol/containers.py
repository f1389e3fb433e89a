"""Messages about a machine's container, and its image."""

from __future__ import annotations

from typing import TypedDict


class Mount(TypedDict):
    """A file or folder of the machine that a container sees."""

    source: str
    target: str
    is_read_only: bool


class ContainerConfig(TypedDict):
    """The container that a machine should have."""

    image: str  # In full, with its digest once that is known. Or the id of a machine's own image.
    folder: str  # The job's, on the machine. It is the value of the container's label.
    workdir: str
    mounts: list[Mount]
    if_present: list[str]  # Paths that are mounted, as they are, where they exist.
    options: list[str]  # The user's own, for the engine.
    gpus: str  # "all", their numbers with commas between, or none.
    variables: list[str]  # Those of the machine's shell that are passed in, besides the usual.
    may_sudo: bool


class PullConfig(TypedDict):
    """How a machine gets an image."""

    image: str
    user: str  # With the password, which is a secret. Empty: no login was given.
    cloud: str  # Whose metadata service has the keys of the machine's role, if any.
    may_sudo: bool
    needs_gpus: bool
    stall_seconds: float  # A pull that shows no progress for this long is given up.


class PulledImage(TypedDict):
    """An image that a machine has."""

    pinned: str  # The name that means this very image on any machine.
    is_new: bool
    warnings: list[str]


class StartedContainer(TypedDict):
    """A machine's running container."""

    id: str
    replaces_jobs: bool  # It took the place of another that `up` had started.
