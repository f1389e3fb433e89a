"""Bringing a run's results home, with none lost to a file of the same name."""

import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ..agent import files
from ..agent.files import FILE, FOLDER, Entry
from ..cluster.link import Link
from ..cluster.progress import Meter, Show
from ..errors import JobError
from ..parallel import on_all
from ..plan.facts import RunPaths
from ..remote import transfer
from ..spec.units import size_text
from .record import Record


@dataclass
class _Item:
    """A file or link on a machine."""

    link: Link
    root: str
    entry: Entry
    wanted: str  # Its place in the output folder, if nothing else has that place.
    is_stray: bool = False  # Written in the working folder, and not asked for.
    digest: str = ""
    place: str | None = None

    @property
    def path(self) -> str:
        return files.join(self.root, self.entry.path)


@dataclass
class Harvest:
    left_behind: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failed: bool = False


def collect(record: Record, links: Sequence[Link], show: Show) -> Harvest:
    """Fetch from every machine that answers. What stays on a machine is listed."""
    harvest = Harvest()
    found: dict[int, list[_Item]] = {}
    matched: set[str] = set()

    def look(link: Link) -> None:
        found[link.index] = list(_items(record, link, matched))

    _each(links, look, harvest)
    links = [link for link in links if link.index in found]
    items = [item for link in links for item in found[link.index]]
    _mark_candidates_for_copies(items)
    _each(links, lambda link: _take_digests(link, found[link.index]), harvest)
    for item in _assign(items, record.spec.collect_limit):
        size = size_text(item.entry.size)
        harvest.left_behind.append(f"{record.name}/{item.link.index}:{item.path} ({size})")
    with Meter("collecting", show) as meter:
        meter.total = sum(item.entry.size for item in items if item.place)
        _each(links, lambda link: _fetch(link, found[link.index], record, meter), harvest)
    harvest.warnings += [
        f"--collect {path} matched nothing" for path in record.spec.collect if path not in matched
    ]
    return harvest


def to_restore(
    folder: Path, links: Sequence[Link]
) -> Iterator[tuple[Sequence[Link], Path, list[Entry]]]:
    """What to send to whom, in order, to undo the merging of the machines' checkpoint folders."""

    def is_a_machines(path: str) -> bool:
        return bool(re.fullmatch(r"machine-[0-9]+", path))

    yield links, folder, list(files.scan(str(folder), skip=is_a_machines))
    for link in links:
        if (own := folder / _machine_folder(link.index)).is_dir():
            yield [link], own, list(files.scan(str(own)))


def _items(record: Record, link: Link, matched: set[str]) -> Iterator[_Item]:
    paths, directory = RunPaths(link.facts, record.number), record.directories[link.index]
    roots = [(paths.checkpoints, "checkpoints"), (paths.outputs, "outputs")]
    roots = [pair for pair in roots if link.call("kinds", paths=[pair[0]])[0]]
    for pattern in record.spec.collect:
        from_home = pattern == "~" or pattern.startswith("~/")
        start, rest = (link.facts.home, pattern[2:]) if from_home else (directory, pattern)
        for match in map(posixpath.normpath, link.call("matches", start=start, pattern=rest)):
            matched.add(pattern)
            inside = PurePosixPath(match).is_relative_to(directory)
            name = posixpath.relpath(match, directory) if inside else posixpath.basename(match)
            roots.append((match, posixpath.normpath(f"outputs/{name}")))
    asked = [
        _Item(link, root, entry, files.join(place, entry.path))
        for root, place in roots
        for entry in link.scan(root)
        if entry.kind != FOLDER
    ]
    strays = [
        _Item(link, directory, entry, f"outputs/{entry.path}", is_stray=True)
        for entry in map(Entry._make, link.call("changes", root=directory, record=paths.baseline))
    ]
    seen = set()
    for item in [*asked, *strays]:
        if item.path not in seen:
            seen.add(item.path)
            yield item


_WANTED = "?"


def _mark_candidates_for_copies(items: Sequence[_Item]) -> None:
    """Only files with the same name and size can be copies, so only they are read twice."""
    groups: dict[tuple[str, int], list[_Item]] = {}
    for item in items:
        if item.entry.kind == FILE:
            groups.setdefault((item.wanted, item.entry.size), []).append(item)
        else:
            item.digest = f"link to {item.entry.target}"
    for group in groups.values():
        for item in group if len(group) > 1 else ():
            item.digest = _WANTED


def _take_digests(link: Link, items: Sequence[_Item]) -> None:
    wanted = [item for item in items if item.digest == _WANTED]
    for item in wanted:
        item.digest = ""  # Should this fail, they count as different.
    digests = link.call("digests", paths=[item.path for item in wanted])
    for item, digest in zip(wanted, digests, strict=True):
        item.digest = digest


def _assign(items: Sequence[_Item], limit: int) -> list[_Item]:
    """Give each item a place, unless it is a copy. Returns the strays that go over the limit."""
    unique: dict[object, _Item] = {}
    for item in sorted(items, key=lambda item: item.is_stray):
        unique.setdefault((item.wanted, item.digest) if item.digest else id(item), item)
    strays = sorted((i for i in unique.values() if i.is_stray), key=lambda i: i.entry.size)
    totals = itertools.accumulate(item.entry.size for item in strays)
    left = [item for item, total in zip(strays, totals, strict=True) if total > limit]
    left_ids = set(map(id, left))
    places = _Places()
    for item in unique.values():
        if id(item) not in left_ids:
            item.place = places.take(item.wanted, item.link.index)
    return left[::-1]


class _Places:
    """Paths that are taken. Letter case does not tell them apart, as on macOS and Windows."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()

    def take(self, wanted: str, machine: int) -> str:
        top, _, rest = wanted.partition("/")
        place = wanted
        for attempt in itertools.count():
            key = place.casefold()
            parents = {str(parent) for parent in PurePosixPath(key).parents}
            if key not in self._files and key not in self._folders and not parents & self._files:
                break
            suffix = f".{attempt}" if attempt else ""
            place = f"{top}/{_machine_folder(machine)}{suffix}/{rest}"
        self._files.add(key)
        self._folders |= parents
        return place


def _machine_folder(machine: int) -> str:
    return f"machine-{machine}"


def _fetch(link: Link, items: Sequence[_Item], record: Record, meter: Meter) -> None:
    places = {item.path: item.place for item in items if item.place}
    entries = [item.entry._replace(path=item.path) for item in items if item.place]
    output, place = Path(record.output), places.__getitem__
    link.persist(lambda channel: transfer.fetch(channel, "/", entries, output, place, meter.count))


def _each(links: Sequence[Link], action: Callable[[Link], None], harvest: Harvest) -> None:
    try:
        on_all(links, action)
    except JobError as error:
        harvest.failed = True
        for index, cause in error.failures.items():
            reason = str(cause).split("\n")[0]
            harvest.left_behind.append(f"results on machine {index} could not be fetched: {reason}")
