"""How long a cloud is waited for."""

import random
import time
from collections.abc import Callable, Iterator

from ...common.polling import polls


def tries(seconds: float) -> Iterator[None]:
    """Yield at once, and then after growing pauses until the time is up."""
    return polls(seconds, longest=5, pause=0.25)


def back_off() -> Iterator[float]:
    """Yield pauses between the tries of a call. Calls that fail together come back apart."""
    pause = 0.15
    while True:
        yield random.uniform(pause / 2, pause)
        pause = min(2 * pause, 8)


def wait(seconds: float, check: Callable[[], None]) -> None:
    """Sleep, and call `check` often meanwhile."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        check()
        time.sleep(min(left, 0.2))
