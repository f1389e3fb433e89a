"""Training on after a preemption notice, until only a safe margin for the save is left.

Machine 0 times the saves, so it says how large the margin is. The machine with the notice counts
down by its own clock. Whatever is unknown or fails makes the workers stop at once, and the
supervisor asks them to stop sooner when their next machines are ready.
"""

from __future__ import annotations

import os
import time
from contextlib import closing, suppress

from ...common.checkpoints.generations import entries_of
from ...common.protocol.checkpoints import GenerationSummary, Manifest
from ...common.protocol.run import AttemptConfig, Notice, SaveTimes, StopTime
from ...common.state_files import save_json
from ..checkpoints.room import bytes_of
from ..checkpoints.watcher import CheckpointWatcher
from ..peers import PeerClient

_SLOWER = 2  # The last save may take this many times as long as any before it.
# For the step that is under way, and the machine's outputs: a part of the notice, at least this.
_RESERVE_SHARE, _LEAST_RESERVE_SECONDS = 1 / 6, 5
_WAY_OUT_BYTES_PER_SECOND = 10**7  # To the client or the store, which no save's time includes.
_ANSWER_SECONDS = 2
_PAUSE_SECONDS = 0.5


class Margin:
    """On machine 0: how much of a notice to leave for an attempt's last save."""

    def __init__(self, config: AttemptConfig) -> None:
        times = config.get("save_times") or SaveTimes(stated=0, longest=0)
        self._stated, self._longest = times["stated"], times["longest"]
        self._is_committed = config["is_committed"]
        self._staying = set(range(len(config["peers"])))

    def note_save(self, generation: GenerationSummary) -> None:
        seconds = generation["seconds"] + generation.get("write_seconds", 0)
        self._longest = max(self._longest, seconds)
        self._is_committed = generation["commit"] is not None

    def of_notice(self, machine: int, seconds: float, newest: Manifest | None) -> float:
        """Return the margin for this machine's notice of `seconds`: all of them, if in doubt."""
        self._staying.discard(machine)
        # Only a script that commits says when its save began. Other times may be far too short.
        is_exact = self._is_committed and self._longest
        save = self._longest if is_exact else max(self._longest, self._stated)
        if not save:
            return seconds
        margin = _SLOWER * save + max(_RESERVE_SHARE * seconds, _LEAST_RESERVE_SECONDS)
        if newest and not self._staying:
            margin += bytes_of(entries_of(newest)) / _WAY_OUT_BYTES_PER_SECOND
        return margin


class Countdown:
    """On a machine with a notice: the time until the stop file. It never gets longer."""

    def __init__(self, notice: Notice, watcher: CheckpointWatcher) -> None:
        self._notice = notice
        self._watcher = watcher
        self._answer_by = time.time() + _ANSWER_SECONDS
        self._stop_at: float | None = None
        self._reported: float | None = None
        self._is_over = False

    def keep_up(self, machine_0: PeerClient) -> None:
        """Keep asking for the margin, since a slow save or another notice makes it larger."""
        watcher, notice = self._watcher, self._notice
        with closing(machine_0):
            while not self._is_over:
                try:
                    margin = machine_0.notice_margin(
                        watcher.run.attempt, watcher.machine, notice["seconds"]
                    )
                except OSError:  # It is out of reach, or of an earlier release.
                    margin = notice["seconds"]
                self._stop_at = min(self._stop_at or notice["until"], notice["until"] - margin)
                time.sleep(_PAUSE_SECONDS)

    def is_over(self) -> bool:
        """Return whether the workers have to stop now, and tell the supervisor when they must."""
        run, now, stop_at = self._watcher.run, time.time(), self._stop_at
        if self._is_over:
            return True
        has_begun = os.path.exists(run.stop_file) or bool(self._watcher.exits())
        if has_begun or now >= (stop_at or self._answer_by):
            self._is_over, stop_at = True, now
        if stop_at != self._reported:
            with suppress(OSError):  # The stop file matters more.
                save_json(run.stop_time, StopTime(stop_at=stop_at))
                self._reported = stop_at
        return self._is_over
