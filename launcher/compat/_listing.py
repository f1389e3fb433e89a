"""What a script would have done, for a dry run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class ListedTask:
    """What a script would have done on one machine."""

    name: str
    # Each has an `action`, and that action's details.
    steps: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class ListedJob:
    """A job that a script would have made."""

    name: str
    cloud: str
    requests: Sequence[Mapping[str, Any]] = ()
    notes: Sequence[str] = ()
    tasks: list[ListedTask] = field(default_factory=list)


Listing = list[ListedJob]
