"""Running a function in a background thread."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Any, Callable


def in_background(action: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Call `action` in a new thread, which does not keep the process alive."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(action(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
