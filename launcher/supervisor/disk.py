"""Waiting out a disk on the client that is full or read-only, and saying so meanwhile."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from .. import state_dir
from ..runs import deferred
from ..runs.journal import Journal
from ..runs.record import HOME_REMEDY, RunRecord

_POLL_SECONDS = 0.5
_OUTPUT_REMEDY = (
    "Training goes on, and the logs and results will catch up. Free some room there, or make it "
    "writable."
)


class ClientDisk:
    """The two folders that a run writes to: its own in $GPULAUNCH_HOME, and its output folder."""

    def __init__(self, record: RunRecord, journal: Journal) -> None:
        self.home, self.output = record.files.folder, record.outputs.root
        self._record = record
        self._journal = journal
        self._probed: set[Path] = set()  # Each is probed until it can be written to again.
        self._lock = threading.Lock()

    def catch_up(self) -> set[Path]:
        """Make the deferred writes, and keep the risks true. Return the folders that still fail."""
        with self._lock:
            errors = {
                self.home if path.is_relative_to(self.home) else self.output: error
                for path, error in deferred.catch_up().items()
            }
            for folder in self._probed.copy():
                if error := deferred.probe(folder):
                    errors[folder] = error
                else:
                    self._probed.discard(folder)
            self._report("home_disk", state_dir.home(), errors.get(self.home), HOME_REMEDY)
            self._report("output_disk", self.output, errors.get(self.output), _OUTPUT_REMEDY)
            return set(errors)

    def is_failing(self, *folders: Path) -> bool:
        """Return whether any of these folders cannot be written to. That is then reported."""
        failing = {folder for folder in folders if deferred.probe(folder)}
        self._probed |= failing
        return bool(failing)

    def wait(self, *folders: Path, should_stop: Callable[[], bool]) -> bool:
        """Wait until these folders are up to date and have room. Return whether one had none."""
        has_failed = self.is_failing(*folders)
        while self.catch_up() & set(folders) and not should_stop():
            time.sleep(_POLL_SECONDS)
        return has_failed

    def _report(self, kind: str, folder: Path, error: OSError | None, remedy: str) -> None:
        if error:
            text = deferred.problem_text(folder, error)
            if self._record.note_risk(kind, text, remedy):
                self._journal.warn(f"{text}\n  {remedy}")
        elif kind in self._record.risks:
            self._record.clear_risk(kind)
            self._journal.say(f"This computer can write to {folder} again.")
