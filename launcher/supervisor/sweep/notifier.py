"""Sending the events in a sweep's journal to the URLs of --notify."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ...common.state_files import load_json, save_json
from ...notify.sender import Sender
from ...notify.services import Notification
from ...sweeps.record import Entry, SweepJournal

_LAST_SECONDS = 120  # For which what is unsent at the end is tried.


class SweepNotifier:
    """Sends from one thread for each URL, and goes on where an earlier dispatcher stopped."""

    def __init__(self, journal: SweepJournal) -> None:
        self._journal = journal
        self._sweep = sweep = journal.sweep
        self._urls: list[str] = load_json(str(sweep.files.notify_urls)) or []
        self._sent: list[list[str]] = load_json(str(sweep.files.notified)) or [
            [] for _ in self._urls
        ]
        self._lock = threading.Lock()

    def start(self) -> None:
        for index, url in enumerate(self._urls):
            on_sent, on_failure = partial(self._on_sent, index), partial(self._on_failure, index)
            sender = Sender(url, partial(self._unsent, index), on_sent, on_failure)
            threading.Thread(target=sender.run, daemon=True).start()

    def finish(self) -> None:
        """Wait a while for all to be sent, and delete the URLs."""
        end = time.monotonic() + _LAST_SECONDS
        while any(map(self._unsent, range(len(self._urls)))) and time.monotonic() < end:
            time.sleep(0.1)
        self._sweep.files.notify_urls.unlink(missing_ok=True)

    def _unsent(self, index: int) -> list[Notification]:
        sweep, ending, sent = self._sweep, self._journal.ending, set(self._sent[index])
        paid = [
            t for t in list(self._journal.trials.values()) if t.cost and not sweep.is_resumed(t)
        ]
        cost = sum(trial.cost or 0 for trial in paid) if paid else None
        return [
            Notification(
                id=key,
                event=entry.event,
                name=sweep.name,
                run=sweep.number,
                message=entry.message,
                time=entry.time,
                cost=ending.cost if ending else cost,
                currency=ending.currency if ending else paid[0].currency if paid else "",
            )
            for entry in list(self._journal.events)
            if (key := f"{sweep.token[:8]}-{entry.key}") not in sent
        ]

    def _on_sent(self, index: int, sent: Sequence[Notification]) -> None:
        with self._lock, suppress(OSError):  # At worst, the next dispatcher sends them again.
            self._sent[index] += [notification.id for notification in sent]
            save_json(str(self._sweep.files.notified), self._sent)

    def _on_failure(self, index: int, reason: str) -> None:
        text = f"a notification to {self._sweep.spec.notify[index]} was not sent: {reason}"
        with suppress(OSError):
            self._journal.add(Entry(f"{text}\n  It is tried again.", True, key=f"notify-{index}"))
