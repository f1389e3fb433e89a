"""Where a run's generations are, and moving one to where it is needed."""

import os
import random
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...cluster.broadcast import broadcast
from ...cluster.connection import Connection
from ...cluster.progress import ProgressMeter, Show
from ...common import file_tree
from ...common.checkpoints import blob_files
from ...common.checkpoints.generations import BlobStore, ManifestEntry, entries_of
from ...common.file_tree import FILE, Entry
from ...common.protocol.checkpoints import Manifest
from ...common.protocol.run import DaemonAddress
from ...parallel import on_live
from ...plan.facts import RunPaths
from ...remote import transfer
from ...runs.record import CLIENT, RunRecord

_SOURCES = 3  # How many of a blob's holders a machine may try.


@dataclass(frozen=True)
class Generation:
    """A generation of which every blob has a replica somewhere."""

    manifest: Manifest
    files: list[ManifestEntry]
    holders: dict[str, list[Connection]]  # By blob. One with none is on the client.
    # By machine: the blobs that it loses if the script writes over their files.
    links: dict[Connection, set[str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.manifest["name"]

    @property
    def size(self) -> int:
        return sum({saved.blob: saved.entry.size for saved in self.files}.values())


class ReplicaIndex:
    """Finds the replicas of a run's generations, on its machines and on the client."""

    def __init__(self, record: RunRecord) -> None:
        self.local = BlobStore(str(record.outputs.generations))
        self._record = record

    def newest(self, conns: Sequence[Connection], up_to: str | None = None) -> Generation | None:
        """Return the newest generation that these machines and the client have all of."""
        held = on_live(conns, lambda conn: conn.agent.list_generations(self._paths(conn).root))
        names = set(self.local.names()).union(*(each["names"] for each in held.values()))
        here = self.local.sizes()
        names = {name for name in names if name <= (up_to or name)}
        for name in sorted(filter(self._record.may_restore, names), reverse=True):
            manifest = self._manifest(name, [conn for conn in held if name in held[conn]["names"]])
            if not manifest:
                continue
            files = entries_of(manifest)
            sizes = {saved.blob: saved.entry.size for saved in files if saved.blob}
            holders = {
                blob: [conn for conn in held if held[conn]["blobs"].get(blob) == size]
                for blob, size in sizes.items()
            }
            if all(holders[blob] or here.get(blob) == size for blob, size in sizes.items()):
                links = {conn: set(each["links"]) for conn, each in held.items()}
                return Generation(manifest, files, holders, links)
        return None

    def gather(
        self,
        found: Generation,
        conns: Sequence[Connection],
        address_of: Callable[[Connection], DaemonAddress | None],
        show: Show,
    ) -> None:
        """Put its blobs on each machine: from other machines, or else through the client."""
        holding = {conn for holders in found.holders.values() for conn in holders}
        addresses = {conn: address_of(conn) for conn in holding}
        involved = [*conns, *addresses]

        def gather(conn: Connection) -> list[str]:
            sources = _sources(found, conn, addresses)
            return conn.agent.gather_blobs(self._paths(conn).root, found.manifest, sources)

        missing = on_live(conns, gather, lambda: any(conn.given_up for conn in involved))
        raise_if_lost(involved)
        if wanted := {blob for blobs in missing.values() for blob in blobs}:
            self.download(found, show, wanted)
            entries = _holding(wanted, file_tree.scan(self.local.folder))
            needy = [conn for conn, blobs in missing.items() if blobs]
            broadcast(needy, Path(self.local.folder), entries, self._blob_folder, "copy", show)

    def prefetch(
        self,
        found: Generation,
        conns: Sequence[Connection],
        addresses: dict[Connection, DaemonAddress | None],
        leaving: Container[Connection],
        unless: Callable[[], bool],
    ) -> None:
        """Have each machine fetch what it can of it. Those that are leaving are asked last."""

        def prefetch(conn: Connection) -> None:
            sources = _sources(found, conn, addresses, leaving)
            conn.agent.prefetch_blobs(self._paths(conn).root, found.manifest, sources)

        on_live(conns, prefetch, unless)

    def download(self, found: Generation, show: Show, only: set[str] | None = None) -> None:
        """Bring its blobs to the client. `show` may raise, to end that."""
        self.local.add_manifest(found.manifest)
        wanted = [s for s in self.local.missing(found.files) if only is None or s.blob in only]
        shares: dict[Connection, set[str]] = {}
        for saved in wanted:
            if not (holders := [conn for conn in found.holders[saved.blob] if not conn.given_up]):
                raise FileNotFoundError(f"no machine has {saved.entry.path} any more")
            shares.setdefault(holders[0], set()).add(saved.blob)

        def download(conn: Connection) -> None:
            root, share = self._paths(conn).root, shares[conn]
            conn.agent.pin_blobs(root, sorted(share))
            source, target = self._blob_folder(conn), Path(self.local.folder)
            files = _holding(share, conn.agent.scan(source))
            conn.retry(lambda c: transfer.fetch(c, source, files, target, _unchecked, meter.count))
            if links := [e.path for e in files if blob_files.link_time(e.path) is not None]:
                intact = conn.agent.list_generations(root)["blobs"]
                for name in links:
                    if (blob := blob_files.id_of(name)) and blob in intact:
                        os.replace(target / _unchecked(name), self.local.path(blob))
                    else:
                        os.remove(target / _unchecked(name))
            conn.agent.pin_blobs(root, [])

        with ProgressMeter("downloading the checkpoint", show) as meter:
            meter.total = sum(saved.entry.size for saved in wanted)
            on_live(list(shares), download)
        if missing := self.local.missing(wanted):
            raise FileNotFoundError(f"{missing[0].entry.path} of the checkpoint did not arrive")
        if only is None:
            self._record.note_copy(CLIENT, found.manifest)

    def _manifest(self, name: str, conns: Sequence[Connection]) -> Manifest | None:
        def ask(conn: Connection) -> Manifest | None:
            return conn.agent.read_manifest(self._paths(conn).root, name)

        answers = (on_live([conn], ask).get(conn) for conn in conns)
        return self.local.manifest(name) or next(filter(None, answers), None)

    def _paths(self, conn: Connection) -> RunPaths:
        return RunPaths(conn.facts, self._record.number)

    def _blob_folder(self, conn: Connection) -> str:
        return BlobStore(self._paths(conn).generations).folder


def _sources(
    found: Generation,
    conn: Connection,
    addresses: dict[Connection, DaemonAddress | None],
    last: Container[Connection] = (),
) -> dict[str, list[DaemonAddress]]:
    """Return where a machine may ask for each blob that it lacks."""

    def choose(holders: list[Connection]) -> list[DaemonAddress]:
        chosen = random.sample(holders, min(_SOURCES, len(holders)))
        chosen.sort(key=lambda holder: holder in last)
        return [address for holder in chosen if (address := addresses[holder])]

    return {blob: choose(each) for blob, each in found.holders.items() if conn not in each}


def _holding(blobs: set[str], entries: Iterable[Entry]) -> list[Entry]:
    """Return those files of a folder of blobs that hold these."""
    files = {entry.path: entry for entry in entries if entry.kind == FILE}
    return [files[name] for name in sorted(blob_files.holding(blobs, files))]


def _unchecked(name: str) -> str:
    """Return a downloaded file's name. A link counts only if the script has not written to it."""
    return name if blob_files.link_time(name) is None else f"{name}.part"


def raise_if_lost(conns: Sequence[Connection]) -> None:
    for conn in conns:
        if conn.given_up:
            raise conn.given_up
