"""Running a function in a background thread."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, Callable

if TYPE_CHECKING:
    from concurrent.futures import Future


def in_background(action: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Call `action` in a new thread, which does not keep the process alive."""
    from concurrent.futures import Future  # Slow to import, and a dry run may not need it.

    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(action(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
