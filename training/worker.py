"""Runs one rank's command, and keeps its output and how it ended in GPULAUNCH_LOG_DIR.

    python -m gpulaunch_training.worker PROGRAM ARGUMENTS...

Where that folder does not exist, as when a command from a dry run is pasted into a shell, the
output goes to the terminal. Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from typing import IO, Any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def main(argv: list[str]) -> int:
    folder = os.environ.get("GPULAUNCH_LOG_DIR", "")
    if not os.path.isdir(folder):
        return _shell_status(_run(argv, None)[0])
    rank = int(os.environ["RANK"])
    stem = os.path.join(folder, f"rank-{rank}")
    with open(f"{stem}.log", "ab", buffering=0) as log:
        code, was_stopped = _run(argv, log)
    with open(f"{stem}.part", "w") as file:
        json.dump({"rank": rank, "code": code, "stopped": was_stopped, "time": time.time()}, file)
    os.replace(f"{stem}.part", f"{stem}.exit")
    return _shell_status(code)


def _run(argv: list[str], log: IO[bytes] | None) -> tuple[int, bool]:
    """The command's code (negative for a signal), and whether it had been told to stop."""
    signals: list[int] = []

    # Launchers signal the whole process group, so the command has had the signal already.
    def note(number: int, _: Any) -> None:
        signals.append(number)

    for number in _STOP_SIGNALS:
        signal.signal(number, note)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    try:
        # Descriptors stay open because MPI may talk to its ranks through them.
        code = subprocess.call(argv, stdout=log, stderr=log, close_fds=False)
    except OSError as error:
        message = f"cannot run {argv[0]}: {error.strerror}\n"
        (log or sys.stderr.buffer).write(os.fsencode(message))
        code = 127 if isinstance(error, FileNotFoundError) else 126
    return code, bool(signals)


def _shell_status(code: int) -> int:
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
