"""A run's checkpoint store, from the supervisor's side. Only machines move bytes to and from it."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ...cluster.connection import Connection
from ...cluster.progress import Show
from ...common.checkpoints.generations import BlobStore, entries_of, name_for
from ...common.protocol.checkpoints import StoredGeneration
from ...common.protocol.storage import BucketConfig
from ...errors import UsageError
from ...parallel import on_all
from ...plan.storage import bucket_config
from ...remote.client import LongOperation
from ...runs.record import STORE
from .. import transfers
from ..context import RunContext
from .replicas import Generation

T = TypeVar("T")


class CheckpointStore:
    """The run's folder in the user's bucket, reached through the machines' long operations."""

    def __init__(self, ctx: RunContext, show: Show) -> None:
        self.url = f"{ctx.spec.checkpoint_store}/{ctx.record.name}/{ctx.record.lasting_name}"
        self._ctx = ctx
        self._show = show

    def open(self, conns: Sequence[Connection]) -> None:
        """Check that each machine can write to it, and tell the run daemons how."""
        ctx = self._ctx

        def start(conn: Connection) -> LongOperation[None]:
            root, config = ctx.paths(conn).root, self._config(conn)
            opening = conn.agent.open_checkpoint_store(root, config, list(ctx.spec.secret))
            return transfers.start_operation(ctx, conn, opening)

        transfers.follow(on_all(conns, start), "", self._show, ctx.raise_if_ending)

    def find_newer(self, found: Generation | None, conn: Connection) -> StoredGeneration | None:
        """Return a stored generation that is better than the one `found` on the machines."""
        record = self._ctx.record
        if found and found.name >= (record.newest_generation or ""):
            return None
        own = self._find(conn, earlier=False) if record.attempts else None
        if own and (not found or own["manifest"]["name"] > found.name):
            return own
        if found or not record.spec.resumes_remotely:
            return None
        if not (earlier := self._find(conn, earlier=True)):
            job = self.url.rpartition("/")[0]
            raise UsageError(f"cannot resume {record.name}: no run left a checkpoint in {job}")
        # It comes before all that this run takes, and is not stored a second time.
        earlier["manifest"] |= {
            "name": name_for(0, 0),
            "attempt": 0,
            "is_inherited": earlier["url"],
        }
        return earlier

    def download(self, stored: StoredGeneration, conns: Sequence[Connection]) -> Generation:
        """Put a stored generation's blobs on each machine."""
        ctx, manifest = self._ctx, stored["manifest"]

        def start(conn: Connection) -> LongOperation[None]:
            config: BucketConfig = {**self._config(conn), "url": stored["url"]}
            download = conn.agent.download_stored_generation(ctx.paths(conn).root, config, manifest)
            return transfers.start_operation(ctx, conn, download)

        transfers.follow(on_all(conns, start), "downloading the checkpoint", self._show)
        files = entries_of(manifest)
        return Generation(manifest, files, {s.blob: list(conns) for s in files if s.blob})

    def upload_generation(self, found: Generation, conn: Connection) -> dict[str, str]:
        """Return when the store has this generation, with the address of each of its files.

        It needs no run daemon and no particular machine: any that holds a blob can send it.
        """
        if found.manifest.get("is_inherited"):
            return {}
        agent, config = conn.agent, self._config(conn)
        plan = self._start(conn, agent.plan_checkpoint_upload(config, found.manifest)).result()
        keys = plan["manifest"]["keys"]
        owners = {saved.blob: saved.machine for saved in found.files}
        shares: dict[Connection, dict[str, str]] = {}
        for blob in plan["missing"]:
            if not (holders := found.holders[blob]):
                raise FileNotFoundError("no machine has all of the checkpoint")
            # Its owner may be sending it already.
            holder = next((each for each in holders if each.index == owners[blob]), holders[0])
            source = BlobStore(self._ctx.paths(holder).generations).path(blob)
            shares.setdefault(holder, {})[keys[blob]] = source
        self.upload_files(shares, "storing the checkpoint")
        self._start(conn, agent.commit_checkpoint_upload(config, plan["manifest"])).result()
        self._ctx.record.note_copy(STORE, found.manifest)
        # Of files with one name, the first machine's is the one that is listed.
        files = sorted(found.files, key=lambda saved: -saved.machine)
        return {s.entry.path: f"{self.url}/{keys[s.blob]}" for s in files if s.blob}

    def upload_files(self, shares: Mapping[Connection, dict[str, str]], verb: str) -> None:
        """Upload each machine's files, which are given by their keys."""

        def start(conn: Connection) -> LongOperation[None]:
            root, config = self._ctx.paths(conn).root, self._config(conn)
            return self._start(conn, conn.agent.upload_to_store(root, config, shares[conn]))

        transfers.follow(on_all(list(shares), start), verb, self._show)

    def mark_finished(self, conn: Connection) -> None:
        self._start(conn, conn.agent.mark_run_finished(self._config(conn))).result()

    def _find(self, conn: Connection, earlier: bool) -> StoredGeneration | None:
        search = conn.agent.find_stored_generation(self._config(conn), earlier)
        return self._start(conn, search).result()

    def _start(self, conn: Connection, operation: LongOperation[T]) -> LongOperation[T]:
        # A deadline ends the run's own processes, and must not end the saving of its results.
        return transfers.start_operation(self._ctx, conn, operation, outlasts=True)

    def _config(self, conn: Connection) -> BucketConfig:
        spec = self._ctx.spec
        region = conn.machine.region if conn.cloud.capabilities.bucket_scheme == "oss" else ""
        return {**bucket_config(spec, spec.checkpoint_store or "", region), "url": self.url}
