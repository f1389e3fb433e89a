"""How the parts of a run daemon tell the supervisor what they see."""

from __future__ import annotations

import threading
from contextlib import suppress

from ...common.protocol.checkpoints import GenerationSummary, Manifest
from ...common.protocol.run import DaemonReport
from ...common.state_files import save_json


class Reporter:
    """Keeps a run daemon's report, and writes it when it changes. Any thread may call it."""

    def __init__(self, path: str, report: DaemonReport) -> None:
        self._path = path
        self._report = report
        self._is_saved = True
        self._lock = threading.RLock()

    @property
    def has_rebalance(self) -> bool:
        return bool(self._report.get("has_rebalance"))

    def has_warned(self, text: str) -> bool:
        return text in self._report["warnings"]

    def warn(self, text: str) -> None:
        """Report a warning, once."""
        with self._lock:
            if not self.has_warned(text):
                self._report["warnings"].append(text)
                self._note_change()

    def note_risk(self, kind: str, text: str, remedy: str) -> None:
        """Report a risk, which stays on show until `clear_risk`."""
        with self._lock:
            self._set_risks({**self._report.get("risks", {}), kind: [text, remedy]})

    def clear_risk(self, kind: str) -> None:
        with self._lock:
            self._set_risks({k: v for k, v in self._report.get("risks", {}).items() if k != kind})

    def note_rebalance(self) -> None:
        """Report that the cloud may soon take this machine back."""
        with self._lock:
            self._report["has_rebalance"] = True
            self._note_change()

    def announce(self, generation: GenerationSummary) -> None:
        """Report a new generation."""
        with self._lock:
            self._report["generation"] = generation
            self._note_change()

    def note_stored(self, manifest: Manifest) -> None:
        """Report that the checkpoint store has this generation."""
        with self._lock:
            self._report["stored"] = GenerationSummary(
                name=manifest["name"],
                attempt=manifest["attempt"],
                commit=manifest["commit"],
                taken=manifest["taken"],
                seconds=0,
            )
            self._note_change()

    def save(self) -> None:
        """Write the report if it has changed. While the disk is full, each call tries again."""
        with self._lock, suppress(OSError):
            if not self._is_saved:
                save_json(self._path, self._report)
                self._is_saved = True

    def _set_risks(self, risks: dict[str, list[str]]) -> None:
        if risks != self._report.get("risks", {}):
            self._report["risks"] = risks
            self._note_change()

    def _note_change(self) -> None:
        self._is_saved = False
        self.save()
