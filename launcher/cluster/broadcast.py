"""Sending files to many machines: one copy leaves the client, and the machines pass it on.

They form a binary tree and pass one stream on over TLS, which needs no login between them. A
machine that the stream misses is then sent to directly. `rsync()` uses this too, and not the rsync
program.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain, compress
from pathlib import Path
from typing import Literal, TypeVar

from ..common.file_tree import Entry
from ..common.protocol.files import Piece, Spans
from ..errors import JobError
from ..parallel import on_all
from ..remote import transfer
from ..remote.channel import Channel
from ..remote.client import AgentClient
from ..timeouts import silence_seconds
from .connection import Connection, new_name
from .progress import ProgressMeter, Show

T = TypeVar("T")

# Below this many extra bytes, sending to each machine is quicker than building a tree.
_WORTH_RELAYING = 500_000
_ENTRY_BYTES = 100  # About what a file's name and times take.
_CHILDREN = 2


def broadcast(
    conns: Sequence[Connection],
    source: Path,
    entries: Sequence[Entry],
    target: Callable[[Connection], str],
    mode: Literal["copy", "update", "mirror"],
    show: Show | None = None,
    save_edits: Callable[[Mapping[Connection, Spans]], None] = lambda needs: None,
) -> None:
    """Copy entries of `source` to each machine's `target`.

    "update" sends only what differs; "mirror" also deletes what it sent before and is now gone.
    If a mirror changes where there may be edits, `save_edits` is first told what each machine gets.
    """
    manifest = None if mode == "copy" else transfer.Manifest(entries, prune=mode == "mirror")
    is_confined = mode == "mirror"
    ends = [0, *accumulate(entry.size for entry in entries)]

    def missing(channel: Channel, conn: Connection) -> Spans:
        if manifest:
            return manifest.missing(channel, target(conn))
        return [(0, len(entries))] if entries else []

    def size(spans: Spans, overhead: int = 0) -> int:
        return sum(ends[stop] - ends[start] + overhead * (stop - start) for start, stop in spans)

    def chosen(spans: Spans) -> Iterator[Entry]:
        return (entries[at] for start, stop in spans for at in range(start, stop))

    found = on_all(conns, lambda conn: conn.retry(lambda channel: missing(channel, conn)))
    needs = {conn.index: spans for conn, spans in zip(conns, found, strict=True)}
    outdated = [conn for conn in conns if needs[conn.index]]
    if manifest and manifest.may_have_edits and (outdated or manifest.is_new):
        save_edits(dict(zip(conns, found, strict=True)))
    union = _union(found)
    extra = sum(size(spans, _ENTRY_BYTES) for spans in found) - size(union, _ENTRY_BYTES)

    with ProgressMeter("sending", show) as meter:
        if extra > _WORTH_RELAYING and not conns[0].facts.is_local:
            meter.total = size(union)
            whole = _Relay(outdated, target, is_confined).send(source, chosen(union), meter)
            outdated = [conn for conn in outdated if conn not in whole]
            needs.clear()  # Whoever is left has some of it by now.

        def send(channel: Channel, conn: Connection) -> None:
            spans = needs.pop(conn.index, None) or missing(channel, conn)
            meter.total += size(spans)
            transfer.send(channel, source, chosen(spans), target(conn), meter.count, is_confined)

        on_all(outdated, lambda conn: conn.retry(lambda channel: send(channel, conn)))


def _union(lists: Iterable[Spans]) -> Spans:
    merged: list[list[int]] = []
    for start, stop in sorted({(start, stop) for spans in lists for start, stop in spans}):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged


class _Relay:
    """One stream through a tree of machines. A machine on which it fails is left out."""

    def __init__(
        self, conns: Sequence[Connection], target: Callable[[Connection], str], confine: bool
    ) -> None:
        self._conns = list(conns)
        self._target = target
        self._confine = confine  # All get the same files, also one that has a link in their way.
        self._name = new_name()

    def send(
        self, source: Path, entries: Iterable[Entry], meter: ProgressMeter
    ) -> list[Connection]:
        """Send the entries, and return the machines that have all of them."""
        heads = self._build_tree()
        try:
            for pieces, data in transfer.read_batches(source, entries):
                heads = self._feed(heads, pieces, data)
                meter.count(len(data))
                if not heads:
                    break
        except BaseException:
            for conn in self._conns:
                conn.close()  # Each agent then ends, and removes its half file.
            raise
        self._feed(heads, None, b"")
        closed = _ask_once(self._conns, lambda conn, agent: agent.relay_close(self._name))
        return [conn for conn, is_whole in closed.items() if is_whole]

    def _build_tree(self) -> list[Connection]:
        """Connect each machine to its children. Returns those with no parent, which we feed."""
        from ..remote.certificate import new_pem

        pem, silence = new_pem(), silence_seconds()

        def listen(conn: Connection, agent: AgentClient) -> int:
            root, address = self._target(conn), conn.facts.address
            return agent.relay_open(self._name, root, pem, address, silence, self._confine)

        ports = _ask_once(self._conns, listen)
        tree = self._conns = list(ports)
        children = {
            conn: tree[_CHILDREN * position + 1 : _CHILDREN * (position + 1) + 1]
            for position, conn in enumerate(tree)
        }

        def connect(conn: Connection, agent: AgentClient) -> list[Connection]:
            addresses = [(child.facts.address, ports[child]) for child in children[conn]]
            return list(compress(children[conn], agent.relay_connect(self._name, addresses)))

        reached = _ask_once([conn for conn in tree if children[conn]], connect)
        with_parent = set(chain.from_iterable(reached.values()))
        return [conn for conn in tree if conn not in with_parent]

    def _feed(
        self, heads: list[Connection], pieces: Sequence[Piece] | None, data: bytes
    ) -> list[Connection]:
        """Send one batch, and return the machines that took it."""
        fed = _ask_once(heads, lambda conn, agent: agent.relay_feed(self._name, pieces, data))
        return list(fed)


def _ask_once(
    conns: Sequence[Connection], ask: Callable[[Connection, AgentClient], T]
) -> dict[Connection, T]:
    """Return the answers that came, in order. Nothing is retried: a relay ends with its agent."""
    answers = {}

    def ask_one(conn: Connection) -> None:
        if agent := conn.agent_if_connected:
            answers[conn] = ask(conn, agent)

    with suppress(JobError):
        on_all(conns, ask_one)
    return {conn: answers[conn] for conn in conns if conn in answers}
