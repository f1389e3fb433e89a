"""Downloading the outputs of machines that leave, while the run goes on without them."""

import time
from concurrent.futures import Future, wait
from dataclasses import dataclass

from ...cluster.connection import Connection
from ...common.threads import in_background
from ...errors import MachineError
from ...formatting import count_text
from ...runs.policy_state import READY, RELEASING, PolicyState
from ..context import RunContext
from ..machines.liveness import LivenessMonitor
from . import collect


@dataclass(frozen=True)
class _Evacuation:
    conn: Connection  # Its own, because the usual one is given up before the release.
    work: Future[list[str]]
    until: float


class OutputEvacuator:
    """Runs one download in the background for each machine that leaves between attempts."""

    def __init__(self, ctx: RunContext, liveness: LivenessMonitor) -> None:
        self._ctx = ctx
        self._liveness = liveness
        self._evacuations: dict[str, _Evacuation] = {}

    def begin(self, policy: PolicyState) -> None:
        """Start on those that leave, once their workers have ended. A successor starts again."""
        record = self._ctx.record
        is_between = record.attempts and not (policy.is_training or policy.is_over)
        for key, member in policy.members.items():
            if member.is_staying:  # After a rehearsal, the same machine can leave again.
                self._evacuations.pop(key, None)
            is_due = is_between and member.is_active and member.is_leaving and member.stage == READY
            is_begun = member.stage == RELEASING and key in record.evacuation_folders
            if key in self._evacuations or not (is_due or is_begun):
                continue
            for known in self._liveness.of([key]):
                if is_due:
                    record.begin_evacuation(key, collect.evacuation_folder(record, member.index))
                conn = Connection(known.cloud, known.machine)
                work = in_background(collect.evacuate, record, conn, record.evacuation_folders[key])
                until = member.notice_ends or time.time() + policy.rules.recovery_timeout
                self._evacuations[key] = _Evacuation(conn, work, until)

    def abandon(self, key: str) -> None:
        if each := self._evacuations.get(key):
            each.conn.give_up(MachineError("the machine was lost"))

    def finish(self, key: str) -> None:
        """Wait until the machine's outputs are downloaded, or its time is up."""
        if not (each := self._evacuations.get(key)):
            return
        while not (each.work.done() or each.conn.given_up) and time.time() < each.until:
            wait([each.work], 0.1)
        folder = self._ctx.record.evacuation_folders[key]
        if not each.work.done() or each.work.exception():
            # Unless the machine got to list its outputs, it may have had none.
            verb = "is" if folder in self._ctx.record.incomplete else "may be"
            self._ctx.journal.warn(
                f"{folder} {verb} incomplete: its machine went before all outputs were downloaded"
            )
        elif skipped := each.work.result():
            self._ctx.journal.warn(
                f"{folder} lacks {count_text(len(skipped), 'file')}, unreadable or over "
                f"--collect-limit, such as {skipped[-1]}"
            )
        self.abandon(key)
