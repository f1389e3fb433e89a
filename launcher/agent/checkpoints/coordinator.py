"""Taking generations. Machine 0 can coordinate, since any lost machine ends the attempt anyway.

Every request names its attempt, which fences off a machine that was given up. A file goes to two
other machines and not to all, so that a sharded checkpoint's cost for each machine does not grow
with the job.
"""

from __future__ import annotations

import errno
import os
import threading
import time
from contextlib import suppress
from typing import Callable, Sequence, TypeVar

from ...common.checkpoints import generations, quiescence
from ...common.checkpoints.generations import ManifestEntry
from ...common.checkpoints.quiescence import FolderStatus, SaveDetector
from ...common.file_tree import Entry
from ...common.protocol.checkpoints import (
    GenerationSummary,
    Manifest,
    ReplicaReport,
    StagedFiles,
    Survey,
)
from ...common.protocol.run import StartedAttempt
from ...common.threads import in_background
from ..peers import PeerClient
from ..tls import Refused
from . import pruning, replication, room
from .reporter import Reporter

T = TypeVar("T")

REPLICAS = 2  # Besides the one on the machine that wrote the file.

_PAUSE_SECONDS, _ENDED_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 1, 5
_UNREACHED_SECONDS, _INCOMPLETE_SECONDS = 30, 300  # Until the user is warned.
_HURRIED_SECONDS = 30  # For this long, a save that is under way is surveyed more often.


class CheckpointCoordinator:
    """Surveys all machines, and has each whole save staged, replicated and announced."""

    def __init__(
        self,
        config: StartedAttempt,
        peers: Sequence[PeerClient],
        newest: Manifest | None,
        reporter: Reporter,
        warn: Callable[[str], None],
        announce: Callable[[GenerationSummary], None],
    ) -> None:
        self.newest = newest
        self._attempt = config["attempt"]
        self._skew = config["skew"]
        self._peers = peers
        self._reporter = reporter
        self._warn = warn
        self._replicated = newest["name"] if newest else None  # The last with all files replicated.
        self._pruned: list[str] = []  # As of the last generation.
        self._announce = announce
        shape = newest["shape"] if newest and newest["machines"] == len(peers) else None
        self._detector = SaveDetector(shape)
        self._commit: tuple[str | None, bool] = (None, False)  # The last, and whether it was final.
        self._turn = threading.Lock()
        self._survey_seconds = 0.0
        self._first_changed: dict[str, float] = {}  # When each file of the next save was seen.
        self._has_ended = False  # The workers have, on all machines.
        self._is_complete = False
        self._is_short_of_room = False

    def run(self, goes_on: Callable[[], bool]) -> None:
        """Take generations until all workers have succeeded, or the attempt is over."""
        stuck_since, failures = time.monotonic(), 0
        while goes_on() and not self._is_complete:
            try:
                obstacle = self._round()
                failures = 0
            except OSError as error:
                obstacle = str(error)
                failures += 1
            limit = _UNREACHED_SECONDS if failures else _INCOMPLETE_SECONDS
            if not obstacle:
                stuck_since = time.monotonic()
                self._reporter.clear_risk("replication")
            elif (_is_full(obstacle) or time.monotonic() > stuck_since + limit) and goes_on():
                text = f"checkpoints are not being copied: {obstacle}"
                self._reporter.note_risk("replication", text, _remedy(obstacle, bool(failures)))
            least = _ENDED_PAUSE_SECONDS if self._has_ended else _PAUSE_SECONDS
            is_hurried = obstacle and 0 <= time.monotonic() - stuck_since < _HURRIED_SECONDS
            rest = (1 if is_hurried else 20) * self._survey_seconds
            pause = max(least, _PAUSE_SECONDS * (failures - 3), rest)
            time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))

    def flush(self) -> None:
        """Take what the workers saved last, giving it a moment to become quiet."""
        deadline = time.monotonic() + quiescence.FIRST_QUIET + 2 * _PAUSE_SECONDS
        while self._round() and not self._has_ended and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)

    def close(self) -> None:
        """Close the connections, once no round is using them."""
        with self._turn:
            for peer in self._peers:
                peer.close()

    def _round(self) -> str | None:
        """Take a generation if there is a new one. Return why not, if something has changed."""
        with self._turn:
            began = time.monotonic()
            surveys = self._on_all(lambda peer: peer.survey(self._attempt))
            slack = time.monotonic() - began
            # One slow answer must not slow down the rounds.
            self._survey_seconds = min(slack, 2 * self._survey_seconds + 0.001)
            self._pass_on_warnings(surveys)
            self._relieve_crowded(surveys)
            folders = [FolderStatus(*survey["view"]) for survey in surveys if survey["view"]]
            if len(folders) == len(surveys):
                obstacle = self._take_quiet(surveys, folders, slack)
            else:
                obstacle = self._take_committed(surveys)
            self._has_ended = all(survey["has_ended"] for survey in surveys)
            if not obstacle and not self._is_complete:
                self._note_completion(surveys)
            return obstacle

    def _pass_on_warnings(self, answers: Sequence[Survey | StagedFiles]) -> None:
        if complaint := next(filter(None, (answer["complaint"] for answer in answers)), None):
            remedy = "See 'Stored files' in the manual's page on training."
            self._reporter.note_risk("commit", complaint, remedy)
        else:
            self._reporter.clear_risk("commit")

    def _relieve_crowded(self, surveys: list[Survey]) -> None:
        """Have replicas dropped that fill a disk. Their owners have just answered."""
        for machine, survey in enumerate(surveys):
            if survey.get("is_crowded"):
                text = (
                    f"machine {machine} is short of disk space, and has dropped its replicas. "
                    "Some files of the checkpoint may now be on one machine alone"
                )
                self._note_shortage(text)
                self._peers[machine].drop_replicas(self._attempt)
            elif survey.get("has_new_links") and not self._is_short_of_room:
                text = f"machine {machine} is short of disk space. {replication.HAS_LINKS}"
                self._note_shortage(text)

    def _note_shortage(self, text: str | None) -> None:
        self._is_short_of_room = bool(text)
        if text:
            self._reporter.note_risk("disk", text, replication.ROOM_REMEDY)
        else:
            self._reporter.clear_risk("disk")

    def _note_completion(self, surveys: list[Survey]) -> None:
        """Once all workers have succeeded, tell all machines which of them the run still needs."""
        if all(s["has_succeeded"] and s["has_outputs"] is not None for s in surveys):
            needed = [machine for machine, s in enumerate(surveys) if s["has_outputs"]]
            was_asked = any(survey["was_asked"] for survey in surveys)
            is_done = not was_asked or any(survey["is_complete"] for survey in surveys)
            self._on_all(lambda peer: peer.note_completion(self._attempt, needed, is_done))
            self._is_complete = True

    def _take_quiet(
        self, surveys: list[Survey], folders: list[FolderStatus], slack: float
    ) -> str | None:
        now, seen = time.monotonic(), self._first_changed
        self._first_changed = {
            path: seen.get(path, now) for folder in folders for path in folder.changed
        }
        if not self._first_changed:
            return None
        obstacle = self._detector.why_incomplete(folders, slack)
        if not obstacle:
            last_change = now - min(folder.quiet for folder in folders)
            writing = max(0, last_change - min(self._first_changed.values()))
            self._take(surveys, shape=quiescence.shape_of(folders), write_seconds=writing)
            self._first_changed = {}
            self._detector.note_taken(folders)
        return obstacle

    def _take_committed(self, surveys: list[Survey]) -> str | None:
        offers = [dict(survey["commits"]) for survey in surveys]
        common = [commit for commit in offers[0] if all(commit in offer for offer in offers)]
        if not common:
            return "no commit is on all machines" if any(offers) else None
        commit = common[-1]
        is_final = all(survey["has_succeeded"] for survey in surveys)
        if (commit, is_final) != self._commit:
            self._take(surveys, commit, is_final, max(offer[commit] for offer in offers))
            self._commit = (commit, is_final)
        return None

    def _take(
        self,
        surveys: list[Survey],
        commit: str | None = None,
        is_final: bool = False,
        save_seconds: float = 0,
        shape: list[int] | None = None,
        write_seconds: float = 0,
    ) -> None:
        began = time.time()
        last, attempt = self.newest, self._attempt
        is_lone = commit is None and self._detector.is_lone
        parts = self._on_all(lambda peer: peer.stage(attempt, commit, is_final, is_lone))
        self._pass_on_warnings(parts)  # After an attempt's last save there may be no next round.
        pruned = parts[0].get("pruned", [])
        files = _without_pruned(_union(parts), pruned)
        blobs = {saved.blob for saved in files}
        if last and commit and blobs == {saved.blob for saved in generations.entries_of(last)}:
            return
        name = generations.name_for(attempt, int(last["name"].partition("-")[2]) + 1 if last else 0)
        taken = began + self._skew
        manifest = Manifest(
            version=1,
            name=name,
            attempt=attempt,
            machines=len(surveys),
            commit=commit,
            taken=taken,
            files=files,
            shape=shape,
            save_seconds=save_seconds,
        )
        leaving = {machine for machine, survey in enumerate(surveys) if survey["is_doomed"]}
        holders = [holders_of(machine, len(surveys), leaving) for machine in range(len(surveys))]
        reports = self._replicate(surveys, manifest, holders)
        self.newest = manifest
        kept = [name, self._replicated] if self._replicated else [name]
        self._on_all(lambda peer: peer.prune(attempt, kept))
        if not replication.unreplicated(files, reports):
            self._replicated = name
        self._note_shortage(replication.describe_shortage(files, holders, reports))
        seconds = save_seconds + time.time() - began
        self._announce(
            GenerationSummary(
                name=name,
                attempt=attempt,
                commit=commit,
                taken=taken,
                seconds=seconds,
                write_seconds=write_seconds,
            )
        )
        # One save later, so that ranks which prune for themselves have had the time.
        self._discard([folder for folder in pruned if folder in self._pruned])
        self._pruned = pruned

    def _replicate(
        self, surveys: list[Survey], manifest: Manifest, holders: list[list[int]]
    ) -> list[ReplicaReport]:
        def replicate(peer: PeerClient) -> ReplicaReport:
            machine = self._peers.index(peer)
            if "is_crowded" in surveys[machine]:
                return peer.hold_replicas(self._attempt, manifest, holders)
            peer.replicate(self._attempt, manifest, holders)
            owners = [owner for owner, chosen in enumerate(holders) if machine in chosen]
            return ReplicaReport(owners=owners, has_links=False, room=0, to_train=0, to_restart=0)

        return self._on_all(replicate)

    def _discard(self, pruned: list[str]) -> None:
        def discard(peer: PeerClient) -> bool:
            with suppress(OSError):  # The files stay, and the next save asks again.
                return peer.discard(self._attempt, pruned)
            return False

        if pruned and any(self._on_all(discard)):
            self._warn(
                "the script deletes earlier saves on machine 0 only, so the other machines' files "
                "in those folders are deleted too. To keep them, leave the folder on machine 0."
            )

    def _on_all(self, request: Callable[[PeerClient], T]) -> list[T]:
        def ask(machine: int) -> T:
            try:
                return request(self._peers[machine])
            except Refused as error:
                raise OSError(f"on machine {machine}: {error}") from None
            except OSError as error:
                raise OSError(f"machine 0 cannot reach machine {machine}: {error}") from None

        answers = [in_background(ask, machine) for machine in range(len(self._peers))]
        for answer in answers:
            answer.exception()  # All must be back before the connections are used again.
        return [answer.result() for answer in answers]


def holders_of(machine: int, count: int, leaving: set[int]) -> list[int]:
    """Return who holds a machine's replicas: the next in the ring, those with a notice last."""
    others = [(machine + step) % count for step in range(1, count)]
    return sorted(others, key=lambda other: other in leaving)[:REPLICAS]


def _is_full(obstacle: str) -> bool:
    return room.TOO_FULL in obstacle or os.strerror(errno.ENOSPC) in obstacle


def _remedy(obstacle: str, is_failure: bool) -> str:
    if _is_full(obstacle):
        return replication.ROOM_REMEDY
    if is_failure:
        return "Check that the machines reach each other, and can read their checkpoint folders."
    return "Have the script close its files and pause between saves, or commit them."


def _without_pruned(files: list[ManifestEntry], pruned: list[str]) -> list[ManifestEntry]:
    """Leave out each machine's files in pruned folders, if it has later ones of that series."""
    entries: dict[int, list[Entry]] = {}
    for saved in files if pruned else ():
        entries.setdefault(saved.machine, []).append(saved.entry)
    gone: set[tuple[int, Entry]] = set()
    for machine, own in entries.items():
        folders = pruning.by_folder(own)
        for folder in pruning.with_successor(pruned, folders, folders):
            gone.update((machine, entry) for entry in folders.get(folder, ()))
    return [saved for saved in files if saved.is_fixed or (saved.machine, saved.entry) not in gone]


def _union(parts: list[StagedFiles]) -> list[ManifestEntry]:
    """Join all machines' files. One that was borrowed and changed outdates its owner's version."""
    taken_over = {path for part in parts for path in part["taken_over"]}
    files = []
    for part in parts:
        stale = taken_over.intersection(part["untouched"])
        files += [s for s in map(ManifestEntry.of, part["files"]) if s.entry.path not in stale]
    return files
