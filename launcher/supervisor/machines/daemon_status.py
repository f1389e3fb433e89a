"""Turning what the run daemons report into events for the policy, and risks for the user."""

import threading
from collections import deque

from ...cluster.connection import Connection
from ...common.metadata import SERVICES
from ...common.protocol.run import DaemonStatus
from ...formatting import duration_text
from ...runs.record import DAEMON, SHARED_FS, STORE
from ..context import RunContext
from ..policy import events

_SLOW_SAVE = "slow_save"
_RECENT_SAVES = 3


class DaemonStatusReader:
    """Finds new generations, notices, risks and warnings in the run daemons' statuses."""

    def __init__(self, ctx: RunContext) -> None:
        self._ctx = ctx
        self._warned: set[str] = set()
        self._risks: dict[Connection, dict[str, list[str]]] = {}
        self._notice_seconds: float | None = None
        self._save_seconds: deque[float] = deque(maxlen=_RECENT_SAVES)
        self._lock = threading.Lock()

    def read(self, conn: Connection, status: DaemonStatus, skew: float) -> None:
        """Act on one machine's status. The client's clock is `skew` seconds ahead of its own."""
        record, generation = self._ctx.record, status["generation"]
        with self._lock:
            for warning in status["warnings"]:
                if warning not in self._warned:
                    self._warned.add(warning)
                    self._ctx.journal.warn(warning)
            if service := SERVICES.get(conn.facts.metadata):
                self._notice_seconds = service.period
            is_current = generation and generation["attempt"] == record.attempts - 1
            if generation and is_current and generation["name"] > (record.newest_generation or ""):
                seconds = generation["seconds"]
                record.note_generation(generation["name"], seconds)
                self._save_seconds.append(seconds)
                writing = generation.get("write_seconds", 0)
                self._ctx.post(events.Saved(generation["commit"] is not None, seconds, writing))
                if self._ctx.spec.rental.shared_fs:
                    record.note_copy(SHARED_FS, generation)
            if notice := status["notice"]:
                self._notice_seconds = self._notice_seconds or notice["seconds"]
                until, stop_at = notice["until"] + skew, status.get("stop_at", 0)
                stop_at = stop_at + skew if stop_at else stop_at
                self._ctx.post(events.Noticed(conn.machine.id, until, notice["returns"], stop_at))
            elif status.get("has_rebalance"):
                self._ctx.post(events.AtRisk(conn.machine.id))
            if (stored := status.get("stored")) and self._is_newer(STORE, stored["name"]):
                record.note_copy(STORE, stored)
            self._read_risks(conn, status)
            self._judge_save_time()

    def _judge_save_time(self) -> None:
        """Show a risk while any of the last few saves has taken longer than a notice."""
        if not (self._notice_seconds and self._save_seconds):
            return
        if (seconds := max(self._save_seconds)) <= self._notice_seconds:
            self._ctx.record.clear_risk(_SLOW_SAVE)
            return
        self._ctx.warn_of_risk(
            _SLOW_SAVE,
            f"saving and copying a checkpoint takes {duration_text(seconds)}, "
            f"and a notice gives only {duration_text(self._notice_seconds)}. "
            "So a lost machine costs all work since the last regular save",
            "Have the script save often, or save less.",
        )

    def _read_risks(self, conn: Connection, status: DaemonStatus) -> None:
        """Keep each kind of risk on show for as long as any machine of the run reports it."""
        self._risks[conn] = status.get("risks", {})
        self._risks = {each: risks for each, risks in self._risks.items() if not each.given_up}
        standing = {DAEMON + k: risk for risks in self._risks.values() for k, risk in risks.items()}
        for kind, (text, remedy) in standing.items():
            self._ctx.warn_of_risk(kind, text, remedy)
        for kind in self._ctx.record.risks.keys() - standing.keys():
            if kind.startswith(DAEMON):
                self._ctx.record.clear_risk(kind)

    def _is_newer(self, place: str, generation: str) -> bool:
        known = self._ctx.record.copies.get(place)
        return not known or generation > known["generation"]
