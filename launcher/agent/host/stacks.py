"""Where each rank's Python is, from the hook that the worker shim puts into it.

The hook answers from a thread. A debugger would have to be installed, and needs the right to trace.
A signal interrupts system calls, and reading a running thread's frames from a handler can crash it.
So the signal is kept for when no Python code can run.
"""

from __future__ import annotations

import ast
import glob
import linecache
import os
import re
import signal
from contextlib import suppress

from ...common.masking import mask, secret_forms
from ...common.polling import polls
from ...common.protocol.host import RankStack, StackFrame
from ...common.state_files import load_json, locked
from ..paths import AgentPaths

_ANSWER_SECONDS = 3
_DUMP_SECONDS = 2
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def stacks(agent_dir: AgentPaths, folder: str, secrets: str) -> list[RankStack]:
    stems = _stems(folder)
    if not stems:
        return []
    with locked(os.path.join(agent_dir.root, "stacks.lock")):
        asked = [stem for stem in stems.values() if _ask(stem)]
        for _ in polls(_ANSWER_SECONDS):
            silent = [stem for stem in asked if not os.path.exists(f"{stem}.stack")]
            if not silent:
                break
        _force(silent)
        linecache.clearcache()
        hidden = secret_forms(secrets)
        return [_report(rank, stem, stem in asked, hidden) for rank, stem in stems.items()]


def last_stacks(folder: str, secrets: str) -> list[RankStack]:
    """Return where the ranks were when they were told to end."""
    found = ((rank, _dumped(stem)) for rank, stem in _stems(folder).items())
    hidden = secret_forms(secrets)
    return [{"rank": n, "frames": _with_source(frames, hidden)} for n, frames in found if frames]


def newest_change(agent_dir: AgentPaths, folders: list[str]) -> float:
    newest = 0.0
    for folder in folders:
        for count, (parent, _, names) in enumerate(os.walk(folder)):
            for name in ["", *names[:1000]]:
                # What a script logs is judged by its text, since it may only repeat itself.
                if not name.endswith((".log", ".txt")):
                    with suppress(OSError):
                        newest = max(newest, os.lstat(os.path.join(parent, name)).st_mtime)
            if count > 1000:
                break
    return newest


def _stems(folder: str) -> dict[int, str]:
    """Return, for each rank, the path of its files without their endings."""
    logs = glob.glob(os.path.join(glob.escape(folder), "rank-*.log"))
    stems = (path[: -len(".log")] for path in logs)
    return dict(sorted((int(stem.rpartition("-")[2]), stem) for stem in stems))


def _ask(stem: str) -> bool:
    """Ask for a stack. The pipe has a reader only while the process lives and its id holds."""
    try:
        pipe = os.open(f"{stem}.ask", os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(FileNotFoundError):
        os.remove(f"{stem}.stack")
    with suppress(OSError):
        os.write(pipe, b"?")
    os.close(pipe)
    return True


def _force(stems: list[str]) -> None:
    """Signal for a dump. No Python has run in these for seconds, so it needs no lock."""
    for stem in stems:
        with suppress(OSError, ValueError):
            os.truncate(f"{stem}.dump", 0)
            os.kill(int(load_json(f"{stem}.pid")), signal.SIGURG)
    before = None
    for _ in polls(_DUMP_SECONDS if stems else 0, pause=0.05):
        dumps = [_dumped(stem) for stem in stems]
        if all(dumps) and dumps == before:
            break
        before = dumps


def _report(rank: int, stem: str, was_asked: bool, hidden: list[bytes]) -> RankStack:
    status = load_json(f"{stem}.exit")
    if status:
        return {"rank": rank, "state": f"has ended with status {status['code']}"}
    if not was_asked:
        return {"rank": rank, "state": "is not running Python"}
    with suppress(OSError):
        answer = ast.literal_eval(_text(f"{stem}.stack"))
        shown = _with_source(answer["frames"], hidden)
        return {"rank": rank, "frames": shown, "collectives": answer["collectives"]}
    frames = _dumped(stem)
    with suppress(OSError):
        os.truncate(f"{stem}.dump", 0)
    if not frames:
        return {"rank": rank, "state": _why_silent(stem)}
    return {"rank": rank, "frames": _with_source(frames, hidden)}


def _why_silent(stem: str) -> str:
    with suppress(OSError, ValueError, IndexError):
        letter = _text(f"/proc/{load_json(stem + '.pid')}/stat").rpartition(")")[2].split()[0]
        if letter in "TtD":
            return "is stuck in the kernel" if letter == "D" else "is suspended by a signal"
    return "does not answer"


def _dumped(stem: str) -> list[tuple[str, int, str]]:
    with suppress(OSError):
        last = _text(f"{stem}.dump").rpartition("(most recent call first)")[2]
        return [(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(last)][::-1]
    return []


def _with_source(frames: list[tuple[str, int, str]], hidden: list[bytes]) -> list[StackFrame]:
    def masked(text: str) -> str:
        return mask(text.encode(errors="replace"), hidden).decode(errors="replace")

    def source(file: str, line: int) -> str:
        is_there = os.path.isabs(file) and os.path.isfile(file)
        return masked(linecache.getline(file, line)).strip()[:200] if is_there else ""

    return [(masked(file), line, name, source(file, line)) for file, line, name in frames]


def _text(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()
