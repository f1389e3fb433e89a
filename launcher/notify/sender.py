"""Sending notifications to a URL in order, and again until it takes them."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from .services import Notification, NotSent, send

_POLL_SECONDS = 1
_LONGEST_PAUSE = 60
_TRIES_IN_ORDER = 3  # After these, one that is refused no longer holds up those that follow it.


class Sender:
    """Sends whatever `unsent` returns to one URL, from the thread that calls `run`."""

    def __init__(
        self,
        url: str,
        unsent: Callable[[], Sequence[Notification]],
        on_sent: Callable[[Sequence[Notification]], None],
        on_failure: Callable[[str], None],
    ) -> None:
        """`unsent` must leave out what `on_sent` has been given. `on_failure` gets the reason."""
        self._url = url
        self._unsent = unsent
        self._on_sent = on_sent
        self._on_failure = on_failure
        self._failures = 0  # Rounds in a row in which something was not sent.
        self._stopped = threading.Event()

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Send until `stop` is called, or `until` returns True after a try."""
        while not self._stopped.is_set():
            self._failures = 0 if self._send_all() else self._failures + 1
            if until():
                break
            self._stopped.wait(min(_POLL_SECONDS * 2 ** min(self._failures, 6), _LONGEST_PAUSE))

    def stop(self) -> None:
        self._stopped.set()

    def _send_all(self) -> bool:
        """Return whether all were sent. Those of one event in a row go as one message."""
        are_all_sent = True
        for _, group in groupby(self._unsent(), key=lambda notification: notification.event):
            if self._stopped.is_set():
                break
            together = list(group)
            message = "\n".join(notification.message for notification in together)
            try:
                send(self._url, replace(together[-1], message=message))
            except NotSent as error:
                self._on_failure(str(error))
                are_all_sent = False
                if self._failures < _TRIES_IN_ORDER:
                    break
            else:
                self._on_sent(together)
        return are_all_sent


def send_for(
    seconds: float, url: str, notifications: Sequence[Notification], is_wanted: Callable[[], bool]
) -> str:
    """Try for at most this long to send them all. Return why some were not sent, or ""."""
    unsent, reasons, end = list(notifications), [""], time.monotonic() + seconds

    def on_sent(sent: Sequence[Notification]) -> None:
        unsent[:] = [notification for notification in unsent if notification not in sent]

    sender = Sender(url, unsent.copy, on_sent, reasons.append)
    sender.run(until=lambda: not unsent or time.monotonic() > end or not is_wanted())
    return reasons[-1] if unsent else ""
