"""Beside a running attempt: warning of checkpoints in folders that go with their machine."""

import posixpath
import re
import shlex
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from ...cluster.connection import Connection
from ...common.protocol.working_folder import Leftovers
from ...common.threads import in_background
from ...errors import GpulaunchError
from ...parallel import on_live
from ...runs.protection import SAVED_ELSEWHERE
from ..context import RunContext
from ..policy.events import Ended
from .working_folders import find_leftovers, is_protected

RISK = SAVED_ELSEWHERE

_NUMBERED = re.compile(r"^\d|(step|epoch|iter\w*|checkpoint|ckpt|version|run)[_=-]?\d")
_PAUSE_SECONDS, _PROTECTED_PAUSE_SECONDS = 2, 300
_REST_FACTOR = 20  # After a slow look, as at a large folder, rest this many times as long.


class UnprotectedCheckpointMonitor:
    """Looks at the machines' working and output folders while it is entered."""

    def __init__(self, ctx: RunContext, conns: Sequence[Connection]) -> None:
        self._ctx = ctx
        self._conns = conns
        self._over = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        in_background(self._repeat)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._over.set()

    def conclude(self, ended: Ended) -> None:
        """Look once more if the attempt was cut short. A finished run has nothing at risk."""
        if not ended.is_own_end:
            self._judge(self._look())
        elif not ended.failure:
            self._ctx.record.clear_risk(RISK)

    def _repeat(self) -> None:
        pause: float = _PAUSE_SECONDS
        was_seen = RISK in self._ctx.record.risks
        while not self._over.wait(pause):
            began = time.monotonic()
            found = self._look()
            with self._lock:
                # At first sight it may be the result of a script that is about to exit.
                if was_seen and not self._over.is_set():
                    self._judge(found)
            was_seen |= any(each["working"] or each["outputs"] for each in found.values())
            is_settled = is_protected(list(found.values())) and RISK not in self._ctx.record.risks
            least = _PROTECTED_PAUSE_SECONDS if is_settled else _PAUSE_SECONDS
            pause = max(least, _REST_FACTOR * (time.monotonic() - began))

    def _look(self) -> dict[Connection, Leftovers]:
        conns = [conn for conn in self._conns if conn.is_connected]
        with suppress(GpulaunchError, OSError):  # The script may delete a folder as it is listed.
            return on_live(conns, lambda conn: find_leftovers(self._ctx, conn))
        return {}

    def _judge(self, found: dict[Connection, Leftovers]) -> None:
        ctx = self._ctx
        if is_protected(list(found.values())):
            ctx.record.clear_risk(RISK)
        elif RISK not in ctx.record.risks:
            for conn, each in sorted(found.items(), key=lambda pair: pair[0].index):
                if each["working"]:
                    path = each["working"][0]
                    remedy = f"Launch with --checkpoint-dir {shlex.quote(folder_of(path))}"
                elif each["outputs"]:
                    path = f"{{output_dir}}/{each['outputs'][0]}"
                    remedy = "Have the script save in {checkpoint_dir}"
                else:
                    continue
                ctx.warn_of_risk(
                    RISK,
                    f"{path} on machine {conn.index} looks like a checkpoint, but its folder is "
                    "not copied. If a machine is lost, the training starts over.",
                    f"{remedy}, and with --resume-args if the script needs arguments to resume. "
                    "If the file is only the final model, ignore this.",
                )
                return


def folder_of(path: str) -> str:
    """Return the folder that holds a file and later saves too: numbered folders come and go."""
    parts = posixpath.dirname(path).split("/")
    lasting = next((at for at, part in enumerate(parts) if _NUMBERED.search(part)), len(parts))
    return "/".join(parts[:lasting]) or "."
