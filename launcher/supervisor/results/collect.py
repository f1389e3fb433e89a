"""Downloading a run's results, with none lost to a file of the same name."""

import itertools
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from ...cluster.connection import Connection
from ...cluster.progress import ProgressMeter, Show
from ...common import file_tree
from ...common.checkpoints.file_names import looks_like_checkpoint
from ...common.file_tree import FILE, FOLDER, UNREADABLE, Entry
from ...common.run_folder import COMMIT_FILE
from ...errors import JobError
from ...formatting import count_text, size_text
from ...parallel import at_once, on_all
from ...plan.facts import RunPaths
from ...remote import transfer
from ...runs import large_results
from ...runs.record import RunRecord
from ..checkpoints import unprotected
from ..checkpoints.output_paths import OutputPaths
from ..checkpoints.ownership import RestoredFiles, load_owners, save_owners

_MOST_LISTED = 1000


@dataclass(eq=False, slots=True)
class Item:
    """A file or link on a machine."""

    conn: Connection
    root: str
    entry: Entry
    wanted: str  # Its path in the output folder, if nothing else has that path.
    is_untracked: bool = False  # Written in the working folder, and not asked for.
    digest: str = ""
    target: str | None = None  # The path that it gets there. None if it is not downloaded.
    original: "Item | None" = None  # The one that is downloaded, of all that are identical.

    @property
    def is_checkpoint(self) -> bool:
        return self.wanted.startswith("checkpoints/")

    @property
    def path(self) -> str:
        return file_tree.join(self.root, self.entry.path)


Found = dict[int, list[Item]]  # By machine.


@dataclass
class CollectResult:
    """What could not be downloaded, and whether another try may get some of it."""

    left_behind: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failed: bool = False


def collect(
    record: RunRecord,
    conns: Sequence[Connection],
    active: Sequence[Connection],
    show: Show,
    sift: Callable[[Found], Found],
) -> CollectResult:
    """Download what `sift` leaves from all that answer; checkpoints only from the `active`."""
    result = CollectResult()
    found: Found = {}
    matched: set[str] = set()

    def on_each(conns: Sequence[Connection], action: Callable[[Connection], None]) -> None:
        try:
            on_all(conns, action)
        except JobError as error:
            result.failed = True
            for conn in conns:
                if conn.index in error.failures:
                    reason = str(error.failures[conn.index]).split("\n")[0]
                    folder = RunPaths(conn.facts, record.number).root
                    result.left_behind.append(_line(record, conn, folder, f"not fetched: {reason}"))

    def look(conn: Connection) -> None:
        items = _items(record, conn, matched, conn in active)
        found[conn.index] = [item for item in items if item.entry.kind != UNREADABLE]
        unreadable = [item.path for item in items if item.entry.kind == UNREADABLE]
        lines = [_line(record, conn, path, "no permission to read it") for path in unreadable]
        result.left_behind.extend(lines)

    on_each(conns, look)
    found = sift(found)
    conns = [conn for conn in conns if conn.index in found]
    saved = [item for conn in conns for item in found[conn.index] if item.is_checkpoint]
    stale = RestoredFiles.load(record).stale((item.conn.index, item.entry) for item in saved)
    saved = [item for item in saved if (item.conn.index, item.entry.path) not in stale]
    # The first machine's commit stands for all.
    others = [item for item in saved if item.entry.path == COMMIT_FILE][1:]
    saved = [item for item in saved if item.entry.path != COMMIT_FILE or item not in others]
    items = saved + [i for conn in conns for i in found[conn.index] if not i.is_checkpoint]
    alike = _possible_copies(items)
    on_each(conns, lambda conn: _take_digests(conn, alike))
    taken = OutputPaths()
    if len(conns) < record.machines:
        # What an earlier try downloaded may be the only copy of an absent machine's files.
        for entry in file_tree.scan(record.output):
            if entry.kind != FOLDER:
                taken.take(entry.path, 0)
    result.left_behind += _listed(record, _assign(items, record, taken))
    owned: dict[int, dict[str, str]] = {}
    for item in saved:
        target = str((item.original or item).target).partition("/")[2]
        owned.setdefault(item.conn.index, {})[item.entry.path] = target
    if owned:  # Machines that are absent keep what an earlier try recorded.
        save_owners(record.outputs, {**load_owners(record.outputs), **owned})
    with ProgressMeter("collecting", show) as meter:
        meter.total = sum(item.entry.size for item in items if item.target)
        on_each(conns, lambda conn: _download(conn, found[conn.index], record, meter))
    result.warnings += [
        f"--collect {path} matched nothing" for path in record.spec.collect if path not in matched
    ]
    return result


def evacuate(record: RunRecord, conn: Connection, folder: str) -> list[str]:
    """Download the outputs of a machine that is about to go, the smallest first.

    The record says so for as long as some are missing. Return those that are passed over.
    """
    found = plan_evacuation(record, conn, folder)
    if any(item.target for item in found):
        record.note_incomplete(folder, True)
        _download(conn, found, record, ProgressMeter("", None))
        record.note_incomplete(folder, False)
    return [item.path for item in found if not item.target]


def evacuation_folder(record: RunRecord, machine: int) -> str:
    return f"outputs/attempt-{record.attempts - 1}-machine-{machine}"


def plan_evacuation(
    record: RunRecord, conn: Connection, folder: str, unlimited: Collection[str] = ()
) -> list[Item]:
    """List a machine's outputs, the smallest first. Those to download get a target in `folder`."""
    found = sorted(_items(record, conn, set(), False), key=lambda item: item.entry.size)
    readable = [item for item in found if item.entry.kind != UNREADABLE]
    limited = [item for item in readable if item.is_untracked and item.path not in unlimited]
    if unprotected.RISK in record.risks:  # They are all that is left of the training.
        limited = [item for item in limited if not looks_like_checkpoint(item.entry.path)]
    left = set(over_limit(limited, record.spec.collect_limit))
    taken = OutputPaths()
    for item in readable:
        if item not in left:
            item.target = f"{folder}/{taken.take(item.wanted, conn.index).partition('/')[2]}"
    return found


def over_limit(items: Iterable[Item], limit: int) -> list[Item]:
    """Return the items that do not fit in `limit` bytes if the smallest go first."""
    by_size = sorted(items, key=lambda item: item.entry.size)
    totals = itertools.accumulate(item.entry.size for item in by_size)
    return [item for item, total in zip(by_size, totals, strict=True) if total > limit]


def _items(record: RunRecord, conn: Connection, matched: set[str], is_active: bool) -> list[Item]:
    """List each of a machine's results once. `matched` gets the --collect patterns that match."""
    paths, directory = RunPaths(conn.facts, record.number), record.directory(conn.machine)
    roots = [(paths.outputs, "outputs")]
    if is_active:
        roots.insert(0, (paths.checkpoints, "checkpoints"))
    *listings, changed = at_once(
        *(partial(conn.agent.list_results, root, missing_ok=True) for root, _ in roots),
        lambda: conn.agent.changed_since_baseline(directory, paths.baseline),
    )
    for pattern in record.spec.collect:
        from_home = pattern == "~" or pattern.startswith("~/")
        start, rest = (conn.facts.home, pattern[2:]) if from_home else (directory, pattern)
        for match in map(posixpath.normpath, conn.agent.match_paths(start, rest)):
            matched.add(pattern)
            inside = PurePosixPath(match).is_relative_to(directory)
            name = posixpath.relpath(match, directory) if inside else posixpath.basename(match)
            roots.append((match, posixpath.normpath(f"outputs/{name}")))
            listings.append(conn.agent.list_results(match))
    items = []
    for (root, top), listing in zip(roots, listings, strict=True):
        for entry in listing:
            # A script may have put a file where its output or checkpoint folder was.
            is_replaced = not entry.path and "/" not in top
            wanted = f"outputs/{top}" if is_replaced else file_tree.join(top, entry.path)
            items.append(Item(conn, root, entry, wanted))
    for entry in changed:
        items.append(Item(conn, directory, entry, f"outputs/{entry.path}", is_untracked=True))
    first: dict[str, Item] = {}
    for item in items:
        first.setdefault(item.path, item)
    return list(first.values())


def _listed(record: RunRecord, left: Sequence[Item]) -> Iterator[str]:
    """Yield a line for each of the first, and sum up the rest, since the record holds them."""
    for item in left[:_MOST_LISTED]:
        yield _line(record, item.conn, item.path, size_text(item.entry.size))
    rest: dict[tuple[Connection, str], list[int]] = {}
    for item in left[_MOST_LISTED:]:
        rest.setdefault((item.conn, item.root), []).append(item.entry.size)
    for (conn, root), sizes in rest.items():
        amount = f"{count_text(len(sizes), 'more file')}, {size_text(sum(sizes))}"
        yield _line(record, conn, root, amount)


def _line(record: RunRecord, conn: Connection, path: str, note: str) -> str:
    return f"{record.name}/{conn.index}:{path} ({note})"


def _possible_copies(items: Sequence[Item]) -> list[Item]:
    """Return the files that share a name and a size. Only they are worth reading twice."""
    files = [item for item in items if item.entry.kind == FILE]
    counts = Counter((item.wanted, item.entry.size) for item in files)
    return [item for item in files if counts[item.wanted, item.entry.size] > 1]


def _take_digests(conn: Connection, items: Sequence[Item]) -> None:
    """Give the machine's items their digests. Should this fail, they count as different."""
    own = [item for item in items if item.conn is conn]
    if not own:
        return
    for item, digest in zip(own, conn.agent.digests([item.path for item in own]), strict=True):
        item.digest = digest


def _assign(items: Sequence[Item], record: RunRecord, taken: OutputPaths) -> list[Item]:
    """Give each item a target, unless it is a copy. Return the untracked ones over the limit."""
    unique: dict[object, Item] = {}
    for item in sorted(items, key=lambda item: item.is_untracked):
        content = item.digest if item.entry.kind == FILE else f"link to {item.entry.target}"
        item.original = unique.setdefault((item.wanted, content) if content else item, item)
    untracked = (item for item in unique.values() if item.is_untracked)
    left = over_limit(untracked, record.spec.collect_limit)
    if left and sum(item.entry.size for item in left) <= large_results.allowance(record):
        left = []  # All or none, since a single file that stays keeps its machine.
    skipped = set(left)
    for item in unique.values():
        if item not in skipped:
            item.target = taken.take(item.wanted, item.conn.index)
    return left[::-1]


def _download(
    conn: Connection, items: Sequence[Item], record: RunRecord, meter: ProgressMeter
) -> None:
    targets = {item.path: item.target for item in items if item.target}
    entries = [item.entry._replace(path=item.path) for item in items if item.target]
    output, target_of = Path(record.output), targets.__getitem__
    conn.retry(lambda c: transfer.fetch(c, "/", entries, output, target_of, meter.count))
