"""Whose each checkpoint file is, in the output folder and on the machines.

Machines share no disk, and a script may save on one rank and load on all. So each machine gets its
own files back, and borrows those of the others. A borrowed file is no result unless it is changed.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from ... import records
from ...common.file_tree import Entry
from ...runs.record import OutputFolder, RunRecord

# For each machine: its files' paths there, and their paths below the output's `checkpoints/`.
Owned = Mapping[int, Mapping[str, str]]


def save_owners(folder: OutputFolder, owned: Owned) -> None:
    records.write_record(folder.checkpoint_owners, {"machines": owned})


def load_owners(folder: OutputFolder) -> Owned:
    with suppress(FileNotFoundError):
        fields = records.read_record(folder.checkpoint_owners)
        return {int(machine): paths for machine, paths in fields["machines"].items()}
    return {}


@dataclass(frozen=True)
class RestoredFiles:
    """The checkpoint files that the last attempt began with, whatever they came from."""

    # By path, those that all machines got: the file's `Entry.version`, and its owners.
    shared: Mapping[str, tuple[list[object], list[int]]] = field(default_factory=dict)
    # By machine, those of which it got its own version in place of the shared one.
    own: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        shared: Iterable[tuple[Entry, Iterable[int]]],
        own: Mapping[int, Iterable[str]],
        machines: int,
    ) -> Self:
        """Take each shared file with those that wrote it. If none is left, machine 0 owns it."""
        versions = {
            entry.path: (entry.version, sorted(m for m in writers if m < machines) or [0])
            for entry, writers in shared
        }
        return cls(versions, {str(machine): list(paths) for machine, paths in own.items()})

    @classmethod
    def load(cls, record: RunRecord) -> Self:
        path = record.files.restored
        return records.read_record(path, cls) if path.exists() else cls()

    def borrowed(self, machine: int) -> list[str]:
        """Return the paths of the files that this machine got and does not own."""
        own = set(self.own.get(str(machine), ()))
        foreign = [path for path, (_, owners) in self.shared.items() if machine not in owners]
        return [path for path in foreign if path not in own]

    def stale(self, found: Iterable[tuple[int, Entry]]) -> set[tuple[int, str]]:
        """Return those of the machines' checkpoint files that are no result."""
        own = {(int(machine), path) for machine, paths in self.own.items() for path in paths}
        borrowed: set[tuple[int, str]] = set()
        untouched: set[tuple[int, str]] = set()
        taken_over = set()
        for machine, entry in found:
            if (machine, entry.path) in own or entry.path not in self.shared:
                continue
            version, owners = self.shared[entry.path]
            if entry.version == version:
                (untouched if machine in owners else borrowed).add((machine, entry.path))
            elif machine not in owners:
                taken_over.add(entry.path)
        return borrowed | {(machine, path) for machine, path in untouched if path in taken_over}
