"""Calls a pickled function as one rank, and stores what it returned or raised.

    python -m gpulaunch_training.call PAYLOAD

PAYLOAD is a folder; a relative one is in this package. The outcome goes below
GPULAUNCH_OUTPUT_DIR. This needs no torch, and starts on Python 3.8, to report a version mismatch.
"""

from __future__ import annotations

import json
import linecache
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import IO, Any

from . import _horovod_variables


def main(payload: str) -> None:
    payload = os.path.join(os.path.dirname(os.path.abspath(__file__)), payload)
    with open(os.path.join(payload, "call.json"), encoding="utf-8") as file:
        about = json.load(file)
    if about["size"] and not _take_part(about["size"]):
        return
    _horovod_variables.set_all()
    if caller := os.environ.pop("GPULAUNCH_CALLER", None):
        threading.Thread(target=_end_with, args=[int(caller)], daemon=True).start()
    outcome = _Outcome()
    if (version := "{}.{}".format(*sys.version_info)) != about["python"]:
        outcome.store({"python": version, "executable": sys.executable})
        sys.exit(f"this is Python {version}, and the function comes from {about['python']}")
    # The function may import from the project, which must not hide the standard library.
    installed = (at for at, path in enumerate(sys.path) if path.endswith("-packages"))
    sys.path.insert(next(installed, len(sys.path)), os.getcwd())
    sys.path.insert(0, os.path.join(payload, "modules"))
    for name, lines in about["sources"].items():
        linecache.cache[name] = (0, None, lines, name)
    try:
        with open(os.path.join(payload, "call.pickle"), "rb") as data:
            *_, function, args, kwargs = pickle.load(data)
        result = function(*args, **kwargs)
        outcome.store({}, result if about["every_result"] or not outcome.rank else None)
    except BaseException as error:
        # An exit with 0 is how a function that was asked to stop says that it has saved.
        if not isinstance(error, SystemExit) or error.code:
            _fail(outcome, error)
    # Left standing, Gloo's threads now and then abort a process that is already finishing.
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


def _take_part(size: int) -> bool:
    """Cut the world down to `size` ranks. Launchers start the same number on each machine."""
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    for name, most in (("WORLD_SIZE", size), ("LOCAL_WORLD_SIZE", size - (rank - local_rank))):
        os.environ[name] = str(min(int(os.environ[name]), most))
    return rank < size


def _end_with(parent: int) -> None:
    """End this worker if its caller is killed, since no command runner would."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _fail(outcome: _Outcome, error: BaseException) -> None:
    below_us = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, below_us))
    try:
        outcome.store({"traceback": text}, error)
    except Exception:
        outcome.store({"traceback": text})
    print(text, end="", file=sys.stderr, flush=True)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)  # A thread that waits for the other ranks would hold up an ordinary exit.


class _Outcome:
    """A line of JSON, and then a pickle."""

    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self._place = {
            "attempt": int(os.environ.get("GPULAUNCH_ATTEMPT", "0")),
            "rank": self.rank,
            "size": int(os.environ["WORLD_SIZE"]),
        }
        self._path = os.path.join(
            os.environ["GPULAUNCH_OUTPUT_DIR"],
            "attempt-{attempt}-rank-{rank}.outcome".format(**self._place),
        )

    def store(self, head: dict[str, str], value: Any = None) -> None:
        with open(f"{self._path}.part", "wb") as file:
            file.write(json.dumps({**self._place, **head}).encode() + b"\n")
            if value is None:
                pickle.dump(None, file)
            else:
                _dump(value, file)
        os.replace(f"{self._path}.part", self._path)


def _dump(value: Any, file: IO[bytes]) -> None:
    import cloudpickle  # It comes in the payload.

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            # The caller may well have no GPU.
            torch = sys.modules.get("torch")
            if torch and type(item) is torch.Tensor and item.is_cuda:
                moved = item.detach().cpu().requires_grad_(item.requires_grad)
                return moved.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return super().reducer_override(item)

    Pickler(file).dump(value)


if __name__ == "__main__":
    main(sys.argv.pop())  # It comes last: `torch.distributed.launch` puts --local-rank before it.
