"""What this process has committed, and how that reaches the processes that follow it.

Horovod keeps its workers alive through a reset. gpulaunch starts new ones, so the commits must
pass through files: a checkpoint now and then and before a stop, and a rescue file after a loss.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..._errors import InputError
from ..._files import replacing
from ..._pickling import dump
from ..._placement import whole_number
from ..._randomness import seed_from
from ..._state import load_state, restore_randomness, save_state
from ..basics import local_rank, membership, rank
from ..exceptions import exchanging
from ..functions import share
from ._snapshots import Snapshot

_SAVE_SECONDS = 60
_TRAINING_PER_SAVING = 20


@dataclass
class Progress:
    """How far a script's elastic functions have come."""

    commits: int = 0
    begun: int = 0
    """The calls of elastic functions so far."""
    finished: list[dict[str, Any]] = field(default_factory=list)
    """The state's plain values at the end of each call."""
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """The last of each state, by the order of their first use."""


class Ledger:
    """Keeps a script's committed states in memory, and in files for the next attempt."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.lock = threading.RLock()
        """Held while a snapshot changes, since another thread may come to rescue it."""
        self._folder = os.environ.get("GPULAUNCH_CHECKPOINT_DIR")
        self._interval = whole_number(os.environ, "GPULAUNCH_ELASTIC_SAVE_SECONDS")
        self._safe = 0  # The commit that a file has.
        self._plan_save(0.0)

    @property
    def has_files(self) -> bool:
        return bool(self._folder)

    def record(self, slot: int, snapshot: Snapshot) -> None:
        with self.lock:
            self.progress.commits += 1
            self.progress.snapshots[slot] = snapshot

    def save_is_due(self) -> bool:
        return self.has_files and time.monotonic() >= self._next_save

    def save(self) -> None:
        """For all workers together."""
        if self.has_files:
            started = time.monotonic()
            with exchanging():
                save_state({"elastic": vars(self.progress)}, self._folder)
            self._plan_save(time.monotonic() - started)

    def rescue(self) -> None:
        """Leave the last commit on this machine, with no help from the other workers."""
        path = self._rescue_file()
        with self.lock:
            if path and self.progress.commits > self._safe:
                try:
                    with replacing(path) as file:
                        dump(vars(self.progress), file)
                    self._safe = self.progress.commits
                except Exception as error:  # It must not hide why the worker is ending.
                    sys.stderr.write(f"warning: cannot keep the last commit in {path}: {error}\n")

    def resume(self) -> None:
        """Take up the newest of the checkpoint and the rescue files. For all workers together."""
        if not self.has_files:
            return
        if saved := load_state(self._folder):
            if "elastic" not in saved:
                raise InputError(f"the checkpoint in {self._folder} is not hvd.elastic's")
            self.progress = Progress(**saved["elastic"])
            restore_randomness(saved["random"])
        rescued = self._rescued()
        counts = membership().world.gather(rescued["commits"] if rescued else 0)
        if max(counts) > self.progress.commits:
            self.progress = Progress(**share(rescued, counts.index(max(counts)), "cpu"))
            self.save()
        if self.progress.commits and rank() == 0:
            sys.stderr.write(f"hvd.elastic: going on from commit {self.progress.commits}\n")

    def _plan_save(self, last_took: float) -> None:
        paced = max(_SAVE_SECONDS, _TRAINING_PER_SAVING * last_took)
        self._next_save = time.monotonic() + (paced if self._interval is None else self._interval)

    def _rescue_file(self) -> Path | None:
        scratch = os.environ.get("GPULAUNCH_SCRATCH_DIR")
        if not (scratch and self.has_files and local_rank() == 0):
            return None
        # The scratch folder outlives the run, and the checkpoint folder's path tells runs apart.
        return Path(scratch, f".elastic-{seed_from(self._folder):08x}.pt")

    def _rescued(self) -> dict[str, Any] | None:
        path = self._rescue_file()
        if path and not whole_number(os.environ, "GPULAUNCH_ATTEMPT"):
            for stale in path.parent.glob(".elastic-*.pt"):
                stale.unlink(missing_ok=True)
        if not (path and path.exists()):
            return None
        rescued: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=False)
        return rescued
