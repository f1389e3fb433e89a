"""The headers of the frames between the launcher and its agent. `wire` encodes them."""

from __future__ import annotations

from typing import Any, TypedDict


class Request(TypedDict):
    """A call of one operation. The frame's bytes are its `data` argument."""

    id: int
    operation: str  # The handler, as "module.function" below the `agent` package.
    arguments: dict[str, Any]


class Reply(TypedDict, total=False):
    """The answer to the request with this `id`, or a heartbeat if that is None.

    A handler's result is a `value`, the frame's bytes, or both. A failure is one of the last two.
    """

    id: int | None
    value: Any
    has_data: bool
    os_error: tuple[int | None, str, str | None]  # Its number, reason and path.
    traceback: str  # Of any other exception, which is a fault of the agent's.


class ShellProfile(TypedDict):
    """How the machine's shells start. The launcher passes it when it starts the agent."""

    login: bool
    env: dict[str, str]
    activate: str
