"""The requests that a run's daemons make of each other.

A peer may be of an earlier release, so the verbs and the names of their arguments cannot change.
Such a peer refuses the later verbs, so whoever sends one must be able to do without it.
"""

from __future__ import annotations

from typing import IO, Any, Callable, cast

from ..common.protocol.checkpoints import Holding, Manifest, ReplicaReport, StagedFiles, Survey
from ..common.protocol.files import Extent
from ..common.protocol.standby import CompileCache
from . import tls

# For each verb, the method of `PeerClient` that sends it and of `RunDaemon` that answers it.
METHODS = {
    "ping": "ping",
    "blob": "read_blob",
    "ship": "upload",
    "shipped": "note_uploaded",
    "stop": "ask_to_stop",
    "survey": "survey",
    "stage": "stage",
    "keep": "replicate",
    "settle": "prune",
    "seal": "flush",
    "finale": "note_completion",
    # The later verbs:
    "blobs": "read_blobs",
    "pack": "read_pack",
    "digest": "digest_blob",
    "hold": "hold_replicas",
    "drop": "drop_replicas",
    "discard": "discard",
    "holding": "holding",
    "margin": "notice_margin",
    "cache": "list_compile_cache",
    "cached": "read_compile_cache",
}


def dispatch(daemon: object, verb: str, arguments: dict[str, object]) -> object:
    """Have the daemon answer a peer's request."""
    return getattr(daemon, METHODS[verb])(**arguments)


class PeerClient:
    """One thread's way to a run daemon.

    A method raises `tls.Refused` if the daemon fails, and another OSError if it is not reached.
    Those that take an `attempt` are refused unless that attempt is running there.
    """

    def __init__(self, ask: Callable[..., Any], close: Callable[[], None] = lambda: None) -> None:
        self._ask = ask
        self.close = close

    @classmethod
    def over(cls, peer: tls.Peer) -> PeerClient:
        return cls(peer.ask, peer.close)

    @classmethod
    def within(cls, daemon: object) -> PeerClient:
        """Return a client for the daemon of this very process, which needs no TLS."""

        def ask(verb: str, **arguments: object) -> object:
            try:
                return dispatch(daemon, verb, arguments)
            except Exception as error:
                raise tls.Refused(str(error)) from None

        return cls(ask)

    def ping(self) -> None:
        self._ask("ping")

    def read_blob(self, blob: str, into: IO[bytes]) -> None:
        self._ask("blob", into, blob=blob)

    def read_blobs(self, sizes: dict[str, int], into: IO[bytes]) -> None:
        """Fetch small blobs, joined in this order. It is refused if one has another size."""
        self._ask("blobs", into, sizes=sizes)

    def read_pack(self, pack: str, into: IO[bytes]) -> None:
        self._ask("pack", into, pack=pack)

    def digest_blob(self, blob: str, is_sample: bool) -> str:
        """Return the digest of a blob, or of a sample of it."""
        return str(self._ask("digest", blob=blob, is_sample=is_sample))

    def list_compile_cache(self) -> CompileCache | None:
        cache: CompileCache | None = self._ask("cache")
        return cache

    def read_compile_cache(self, pieces: list[Extent], into: IO[bytes]) -> None:
        self._ask("cached", into, pieces=pieces)

    def upload(self, job: str, keys: dict[str, str]) -> bool:
        """Start to upload these blobs, unless this `job` has. Return whether it is done."""
        return bool(self._ask("ship", job=job, keys=keys))

    def note_uploaded(self, name: str) -> None:
        """Say that the checkpoint store has this generation."""
        self._ask("shipped", name=name)

    def ask_to_stop(self, attempt: int) -> None:
        self._ask("stop", attempt=attempt)

    def survey(self, attempt: int) -> Survey:
        return cast(Survey, self._ask("survey", attempt=attempt))

    def stage(self, attempt: int, commit: str | None, is_final: bool, is_lone: bool) -> StagedFiles:
        """Have it make blobs of a commit's files, or of those that it last surveyed."""
        how = {"commit": commit, "is_final": is_final, "is_lone": is_lone}
        return cast(StagedFiles, self._ask("stage", attempt=attempt, **how))

    def replicate(self, attempt: int, manifest: Manifest, holders: list[list[int]]) -> None:
        """Have it fetch its replicas. `holders` says who holds each machine's files."""
        self._ask("keep", attempt=attempt, manifest=manifest, holders=holders)

    def hold_replicas(
        self, attempt: int, manifest: Manifest, holders: list[list[int]]
    ) -> ReplicaReport:
        """Like `replicate`, but it holds fewer replicas if its disk is short of room."""
        return cast(
            ReplicaReport, self._ask("hold", attempt=attempt, manifest=manifest, holders=holders)
        )

    def drop_replicas(self, attempt: int) -> None:
        """Have it drop all other machines' files, to make room for the script's."""
        self._ask("drop", attempt=attempt)

    def discard(self, attempt: int, pruned: list[str]) -> bool:
        """Have it delete saves that machine 0 has pruned. Return whether any were its own."""
        return bool(self._ask("discard", attempt=attempt, pruned=pruned))

    def prune(self, attempt: int, keep: list[str]) -> None:
        """Say that what it staged is replicated, so that it may drop all other generations."""
        self._ask("settle", attempt=attempt, keep=keep)

    def flush(self, attempt: int) -> None:
        """Return when the coordinator has taken and replicated the attempt's last save."""
        self._ask("seal", attempt=attempt)

    def note_completion(self, attempt: int, needed: list[int], is_done: bool) -> None:
        self._ask("finale", attempt=attempt, needed=needed, is_done=is_done)

    def holding(self, attempt: int, blobs: list[str]) -> Holding:
        """Ask which of these blobs it keeps for the client. It answers once its workers end."""
        return cast(Holding, self._ask("holding", attempt=attempt, blobs=blobs))

    def notice_margin(self, attempt: int, machine: int, seconds: float) -> float:
        """Ask machine 0 how much of a machine's notice of `seconds` must be left for the save."""
        return cast(float, self._ask("margin", attempt=attempt, machine=machine, seconds=seconds))
