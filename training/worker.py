"""Runs one rank's command, and keeps its output and how it ended in GPULAUNCH_LOG_DIR.

    python -m gpulaunch_training.worker PROGRAM ARGUMENTS...

Where that folder does not exist, as when a command from a dry run is pasted into a shell, the
output goes to the terminal. Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import IO, Any

from . import _git, _horovod_variables, _rendezvous, _standby, _trackers
from ._stop_awareness import StopAwareness

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_POLL_SECONDS = 0.25
_EVIDENCE_POLLS = 120  # A large process takes long to die after the kernel has chosen it.


def main(argv: list[str]) -> int:
    _horovod_variables.set_all()
    folder = os.environ.get("GPULAUNCH_LOG_DIR", "")
    if not os.path.isdir(folder):
        return _shell_status(_run(argv, None, None)["code"])
    rank = int(os.environ["RANK"])
    stem = os.path.join(folder, f"rank-{rank}")
    # A standby worker with imports to make waits in the script's own Python: see the hook.
    if _standby.early_imports(stem) == [] and not _standby.wait(stem):
        return os.EX_TEMPFAIL
    _hook_python(stem)
    stopped_mark = os.environ["GPULAUNCH_STOPPED_MARK"] = f"{stem}.stopped"
    _raise_file_limit()
    _rendezvous.note_address()
    _trackers.name_wandb_run(rank)
    with suppress(OSError):  # A full disk must not keep the script from starting.
        _git.answer_rev_parse(f"{stem}.git")
    # The room is taken now, since the disk may be full by the end.
    with open(f"{stem}.part", "wb", buffering=0) as file:
        file.write(b" " * 256)
        with open(f"{stem}.log", "ab", buffering=0) as log:
            awareness = StopAwareness(stem, argv)
            ending = {"rank": rank, **_run(argv, log, awareness), "time": time.time()}
        has_finished = not (ending["code"] or ending["stopped"]) and awareness.is_surely_unaware()
        ending["asked"] = (_is_asked() or _has_notice()) and not has_finished
        if os.path.exists(stopped_mark):  # Auto-resume has saved. Its status was for any shell.
            ending.update(code=0, asked=True)
        file.seek(0)
        file.write(json.dumps(ending).encode())
    os.replace(f"{stem}.part", f"{stem}.exit")
    # A failure would make the launcher end the other ranks, which may still be saving.
    return 0 if ending["asked"] else _shell_status(ending["code"])


def _hook_python(stem: str) -> None:
    """Have the rank's Python answer when the launcher asks for its stack."""
    hook = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_hook")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [hook, os.environ.get("PYTHONPATH")]))
    os.environ["GPULAUNCH_STACKS"] = stem


def _raise_file_limit() -> None:
    """A DataLoader takes a descriptor for each tensor that it shares, and 1,024 are soon gone."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, max(soft, 10_240)):  # macOS refuses its own hard limit.
        with suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def _run(argv: list[str], log: IO[bytes] | None, awareness: StopAwareness | None) -> dict[str, Any]:
    """The command's code (negative for a signal), and what is known of its cause."""
    signals: list[int] = []

    # Launchers signal the whole process group, so the command has had the signal already.
    def note(number: int, _: Any) -> None:
        signals.append(number)

    for number in _STOP_SIGNALS:
        signal.signal(number, note)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    kills = deque([_memory_kills()], _EVIDENCE_POLLS)
    try:
        # Descriptors stay open because MPI may talk to its ranks through them.
        command = subprocess.Popen(argv, stdout=log, stderr=log, close_fds=False)
    except OSError as error:
        message = f"cannot run {argv[0]}: {error.strerror}\n"
        (log or sys.stderr.buffer).write(os.fsencode(message))
        return {"code": 127 if isinstance(error, FileNotFoundError) else 126, "stopped": False}
    if awareness:
        threading.Thread(target=awareness.follow, args=[command.pid], daemon=True).start()
    threading.Thread(target=_watch, args=[command, kills], daemon=True).start()
    code = command.wait()
    is_short = _shell_status(code) == 128 + signal.SIGKILL and _memory_kills() > kills[0]
    return {"code": code, "stopped": bool(signals), "out_of_memory": is_short}


def _watch(command: subprocess.Popen[bytes], kills: deque[int]) -> None:
    """The stop signal goes to the rank's own process, and not to its data loaders."""
    wanted = os.environ.get("GPULAUNCH_STOP_SIGNAL")
    while True:
        time.sleep(_POLL_SECONDS)
        kills.append(_memory_kills())
        if wanted and _is_asked():
            command.send_signal(signal.Signals[wanted])
            wanted = None


def _has_notice() -> bool:
    """A script may learn of a notice by itself, and stop before the stop file appears."""
    stop_file = os.environ.get("GPULAUNCH_STOP_FILE")
    return bool(stop_file and os.path.exists(os.path.join(os.path.dirname(stop_file), "notice")))


def _is_asked() -> bool:
    return os.path.exists(os.environ.get("GPULAUNCH_STOP_FILE", ""))


def _memory_kills() -> int:
    """How many processes Linux has killed for want of memory, in this control group or in all."""
    group = re.search(r"^0::(.*)", _text("/proc/self/cgroup"), re.MULTILINE)
    counters = (group and _text(f"/sys/fs/cgroup{group[1]}/memory.events")) or _text("/proc/vmstat")
    found = re.search(r"^oom_kill (\d+)", counters, re.MULTILINE)
    return int(found[1]) if found else 0


def _text(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""


def _shell_status(code: int) -> int:
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
