"""Deciding whether a machine has to wait for the client, past the idle limit.

Once its workers have ended, a machine is *held* if it has something that exists nowhere else. The
mark is the file `uncollected`, which the watchdog obeys. For the checkpoint, one machine takes all
files if it has the room, and the others go. Any machine may be lost, so there is no coordinator:
each relies only on those that come before it in a fixed order, and two never rely on each other.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Callable, Mapping, Sequence

from ...common.checkpoints.generations import BlobStore, ManifestEntry, entries_of
from ...common.checkpoints.quiescence import is_dispensable
from ...common.protocol.checkpoints import Holding
from ...common.state_files import load_json
from ...common.threads import in_background
from ..checkpoints import restore
from ..checkpoints.coordinator import REPLICAS
from ..checkpoints.watcher import CheckpointWatcher, listing
from ..files import results
from ..peers import PeerClient

_PAUSE_SECONDS = 1  # Between two rounds of questions, and more in a large job.
_GATHER_AFTER_SECONDS = 5  # A supervisor that is awake has closed the attempt by then.


class Hold:
    """One machine's hold after one attempt. `uploaded` gives the store's newest generation."""

    def __init__(self, watcher: CheckpointWatcher, uploaded: Callable[[], str | None]) -> None:
        self.attempt = watcher.run.attempt
        self._watcher = watcher
        self._run = watcher.run
        self._blobs = BlobStore(watcher.run.generations)
        self._uploaded = uploaded
        self._must_keep_outputs = bool(watcher.has_outputs) and not self._can_leave_outputs()
        self._spared: set[str] = set()  # Blobs that this machine need not keep.

    def is_needed(self) -> bool:
        """Return whether the machine has to wait. It asks no other machine."""
        if self._must_keep_outputs or self._watcher.has_unsaved() or self._has_earlier_saves():
            return True
        wanted = _blobs_of(self._only_on_machines(self._downloaded()))
        return bool((wanted - self._spared) & self._blobs.sizes().keys())

    def holding(self, attempt: int, blobs: list[str]) -> Holding:
        """Tell another machine which of these blobs it can rely on this one for."""
        is_going = attempt != self.attempt or os.path.exists(self._run.notice)
        return {
            "blobs": [] if is_going else sorted(self._blobs.sizes().keys() & blobs),
            "has_outputs": self._must_keep_outputs,
            "downloaded": self._downloaded(),
        }

    def keep_up(self, peers: Sequence[PeerClient], goes_on: Callable[[], bool]) -> None:
        """Keep finding out what the others hold, since one that is relied on may be lost."""
        gather_at = time.monotonic() + _GATHER_AFTER_SECONDS
        try:
            while goes_on():
                with suppress(OSError):
                    self._round(peers, time.monotonic() > gather_at and not self._watcher.is_closed)
                time.sleep(_PAUSE_SECONDS + len(peers) / 8)
        finally:
            for peer in peers:
                peer.close()

    def _round(self, peers: Sequence[PeerClient], may_gather: bool) -> None:
        me, generations = self._watcher.machine, self._only_on_machines(self._downloaded())
        blobs = _blobs_of(generations)
        if not blobs:
            return
        asked = [in_background(peer.holding, self.attempt, sorted(blobs)) for peer in peers]
        # One that is lost, or of an earlier release, gives no answer.
        answers = {m: answer.result() for m, answer in enumerate(asked) if not answer.exception()}
        answers[me] = self.holding(self.attempt, sorted(blobs))
        generations = self._only_on_machines(max(a["downloaded"] for a in answers.values()))
        held = {machine: set(answer["blobs"]) for machine, answer in answers.items()}
        is_whole = bool(generations) and _blobs_of(generations[-1:]) <= set().union(*held.values())
        ahead = machines_ahead(me, answers)
        needed = _blobs_of(generations[-1:] if is_whole else generations)
        self._spared = (blobs - needed).union(*(held[machine] for machine in ahead))
        if may_gather and is_whole and held[me] & needed and not any(held[m] for m in ahead):
            self._gather(generations[-1], held)

    def _gather(self, files: list[ManifestEntry], held: Mapping[int, set[str]]) -> None:
        missing, addresses = self._blobs.missing(files), self._watcher.config["peers"]
        if self._blobs.room() < 2 * sum(saved.entry.size for saved in missing):
            return  # A restore needs as much again.
        sources = {s.blob: [addresses[m] for m in held if s.blob in held[m]] for s in missing}
        restore.fetch_blobs(self._run, missing, sources)

    def _only_on_machines(self, downloaded: str) -> list[list[ManifestEntry]]:
        """Return the generations that are newer than the client's and the store's, oldest first."""
        safe = max(downloaded, self._uploaded() or "")
        manifests = (self._blobs.manifest(name) for name in self._blobs.names() if name > safe)
        return [entries_of(manifest) for manifest in manifests if manifest]

    def _downloaded(self) -> str:
        with suppress(FileNotFoundError), open(self._run.downloaded) as file:
            return file.read()
        return ""

    def _can_leave_outputs(self) -> bool:
        """Return whether all outputs are on the shared file system, and the run is not finished.

        If the machines of a finished run were gone, the supervisor would run the script again.
        """
        run, exits = self._run, self._watcher.exits()
        is_cut_short = len(exits) < self._watcher.config["workers"] or any(
            end["code"] or (end["asked"] and not os.path.exists(run.complete_file)) for end in exits
        )
        return (
            is_cut_short
            and os.path.islink(run.shared_checkpoints)
            and os.path.islink(run.outputs)
            and not results.has_changes(self._watcher.config["directory"], run.baseline)
        )

    def _has_earlier_saves(self) -> bool:
        """Return whether the script keeps saves that no generation has, and that are results.

        They are not while the run is to go on from a generation, which would replace them.
        """
        completion, newest = load_json(self._run.completion), self._blobs.newest()
        if not newest or not (self._uploaded() or (completion and completion["is_done"])):
            return False
        others = listing(self._run.checkpoints).keys() - {s.entry.path for s in entries_of(newest)}
        return not all(map(is_dispensable, others))


def machines_ahead(me: int, answers: Mapping[int, Holding]) -> list[int]:
    """Return the machines on which this one may rely.

    First come those that stay for their outputs anyway. Then neighbours, which have mostly the same
    replicas, are spread out, so that few are held even if none has room for all.
    """

    def place(machine: int) -> tuple[bool, int, int]:
        return not answers[machine]["has_outputs"], machine % (REPLICAS + 1), machine

    return [machine for machine in answers if place(machine) < place(me)]


def _blobs_of(generations: Sequence[list[ManifestEntry]]) -> set[str]:
    return {saved.blob for files in generations for saved in files if saved.blob}
