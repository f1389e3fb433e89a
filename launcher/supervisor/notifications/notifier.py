"""Sending a run's notifications beside its supervisor, so that a slow service delays nothing."""

import threading
import time
from collections.abc import Sequence
from functools import partial

from ...common.state_files import is_held, load_json
from ...detached import spawn_detached
from ...notify.sender import Sender
from ...notify.services import Notification
from ...runs.record import RunRecord
from ..context import RunContext
from .events import unsent

_RISK = "notify_"
_LAST_ANSWER_SECONDS = 1  # For a request that is under way at the end, which would be repeated.


class Notifier:
    """Sends a run's notifications while it is supervised, from one thread for each URL."""

    def __init__(self, ctx: RunContext) -> None:
        self._ctx = ctx
        self._running: list[tuple[Sender, threading.Thread]] = []

    def start(self) -> None:
        record = self._ctx.record
        for index, url in enumerate(urls_of(record)):
            on_sent, on_failure = partial(self._on_sent, index), partial(self._on_failure, index)
            sender = Sender(url, partial(self._unsent, index), on_sent, on_failure)
            self._running.append((sender, threading.Thread(target=sender.run, daemon=True)))
            self._running[-1][1].start()

    def stop(self) -> None:
        """End the threads. What they have not sent stays due, for whoever reads the record next."""
        for sender, _ in self._running:
            sender.stop()
        end = time.monotonic() + _LAST_ANSWER_SECONDS
        for _, thread in self._running:
            thread.join(max(0, end - time.monotonic()))

    def _unsent(self, index: int) -> list[Notification]:
        own_failure = f"{self._ctx.record.id}-risk-{_RISK}{index}-"
        return [n for n in unsent(self._ctx.record, index) if not n.id.startswith(own_failure)]

    def _on_sent(self, index: int, sent: Sequence[Notification]) -> None:
        self._ctx.record.note_notified(index, [notification.id for notification in sent])
        if not self._unsent(index):
            self._ctx.record.clear_risk(f"{_RISK}{index}")

    def _on_failure(self, index: int, reason: str) -> None:
        self._ctx.warn_of_risk(
            f"{_RISK}{index}",
            f"a notification to {self._ctx.spec.notify[index]} was not sent: {reason}",
            "It is tried again. If this lasts, check the URL of --notify.",
        )


def urls_of(record: RunRecord) -> list[str]:
    """Return the run's URLs. There are none once its last notification has been sent."""
    return (load_json(str(record.files.notify_urls)) or []) if record.spec.notify else []


def send_the_rest(record: RunRecord) -> None:
    """Have a detached process send what is still due, now that the supervisor is done."""
    if urls_of(record):
        spawn_detached(
            "gpulaunch.supervisor.notifications",
            [record.name, str(record.number)],
            lock=record.files.notify_lock,
            log=record.files.supervisor_log,
        )


def await_the_rest(record: RunRecord, seconds: float) -> None:
    """Wait at most this long for `send_the_rest`, as a computer that is about to stop has to."""
    end = time.monotonic() + seconds
    while is_held(str(record.files.notify_lock)) and time.monotonic() < end:
        time.sleep(0.1)
