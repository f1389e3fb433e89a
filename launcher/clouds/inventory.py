"""What `local` and `hosts` share: clouds with no service, whose machines are records here."""

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import records, state_dir
from ..common.file_tree import remove_tree
from ..errors import MachineError, UnreadableRecord
from ..formatting import machines_text
from ..parallel import on_all
from .base import RUNNING, STOPPED, Machine, Observer, Preview, Request, difference
from .capabilities import CAPABILITIES

_RECORD = "machine.json"


class InventoryCloud(ABC):
    """The part of a `Cloud` that only reads and writes its `Inventory`."""

    name: str

    def __init__(self) -> None:
        self.capabilities = CAPABILITIES[self.name]
        self._inventory = Inventory(self.name)

    def machines(self, job: str | None = None, *, online: bool = True) -> list[Machine]:
        return self._inventory.machines(job)

    def preview_reuse(
        self,
        job: str,
        request: Request,
        existing: Sequence[Machine],
        missing: Sequence[int],
        online: bool,
    ) -> Preview:
        if not missing:
            return Preview([])
        like = self.machines(job)[0]
        note = f"The job lacks {machines_text(missing)}: planned like its machine {like.index}."
        return Preview([replace(like.facts, index=index) for index in missing], notes=[note])

    def why_unsuitable(self, machines: Sequence[Machine], request: Request) -> str:
        return difference(machines[0], request.rental)

    def start_cost(self, machines: Sequence[Machine]) -> list[str]:
        return []

    def check_stop(self, machines: Sequence[Machine]) -> None:  # noqa: B027
        """Any of them can be stopped."""

    def check_not_released(self, job: str) -> None:  # noqa: B027
        """No other computer knows a job here."""

    def renumber(self, machine: Machine, index: int) -> Machine:
        return self._inventory.renumber(machine, index)

    def start(self, machines: Sequence[Machine], observer: Observer) -> None:
        for machine in machines:
            self._inventory.set_state(machine, RUNNING)

    def stop(self, machines: Sequence[Machine]) -> None:
        on_all(machines, self._stop)

    def release(self, machines: Sequence[Machine]) -> None:
        on_all(machines, self._release)

    def close(self, job: str, job_id: str | None) -> None:  # noqa: B027
        """A job here is nothing but its machines."""

    def readable(self, job: str) -> list[Machine]:
        """Return those of the job's machines whose records can be read."""
        return [machine for machine in self._inventory.survey(job).values() if machine]

    def damage(self, job: str) -> list[str]:
        """Return what is wrong with each of the job's records that cannot be read."""
        paths = [folder / _RECORD for folder, ok in self._inventory.survey(job).items() if not ok]
        return [records.why_unreadable(p, Machine) or f"the record {p} is missing" for p in paths]

    def job_id(self, job: str) -> str | None:
        return next((machine.job_id for machine in self.readable(job)), None)

    def discard(self, job: str, forget: bool) -> list[str]:
        """Release a job whose records may be damaged, and remove its folder.

        With `forget`, what cannot be cleaned is dropped all the same. Returns a warning for each.
        """
        problems = []
        for folder, machine in self._inventory.survey(job).items():
            try:
                self._discard(folder, machine)
            except (MachineError, OSError) as error:
                what = machine.label if machine else f"a machine of {job}"
                problems.append(f"{what} may keep the job's processes, files and secrets: {error}")
        if problems and not forget:
            raise MachineError(*problems, f"To give up on it: gpulaunch down {job} --forget")
        with suppress(FileNotFoundError):
            remove_tree(str(self._inventory.root / job))
        return problems

    def _discard(self, folder: Path, machine: Machine | None) -> None:
        if not machine:
            raise MachineError(f"{folder / _RECORD} no longer says where it is")
        self._release(machine)

    @abstractmethod
    def _stop(self, machine: Machine) -> None: ...

    @abstractmethod
    def _release(self, machine: Machine) -> None: ...


class Inventory:
    """The records of one cloud's machines, in CLOUD/JOB/FOLDER/machine.json."""

    def __init__(self, cloud: str) -> None:
        self.root = state_dir.home() / cloud

    def folder(self, machine: Machine) -> Path:
        """Return its folder, which keeps its first name when the machine gets another index."""
        return self.root / machine.job / str(machine.access.get("folder", machine.index))

    def machines(self, job: str | None) -> list[Machine]:
        found = []
        # Path.glob raises if a job is released meanwhile. This one also passes over drafts.
        for path in glob.glob(f"{job or '*'}/*/{_RECORD}", root_dir=self.root):
            try:
                found.append(_load(self.root / path))
            except FileNotFoundError:
                pass
            except UnreadableRecord:
                if job:  # One job's damaged record must not hide all others.
                    raise
        return sorted(found, key=lambda machine: (machine.job, machine.facts.index))

    def survey(self, job: str) -> dict[Path, Machine | None]:
        """Return each machine by its folder; None for one whose record is damaged or missing."""
        found: dict[Path, Machine | None] = {}
        for name in sorted(glob.glob("*/", root_dir=self.root / job)):
            folder = self.root / job / name
            with suppress(FileNotFoundError):
                # A late request to a local machine that has been released makes its home anew.
                if os.listdir(folder) != ["home"]:
                    found[folder] = None
                    with suppress(UnreadableRecord, OSError):
                        found[folder] = _load(folder / _RECORD)
        return found

    def add(
        self, machines: Sequence[Machine], prepare: Callable[[Path], None] = lambda folder: None
    ) -> None:
        """Record a new job, whole or not at all."""
        job = machines[0].job
        draft = state_dir.folder(self.root.name) / f".{job}"
        for leftover in (draft, self.root / job):
            if leftover.exists():
                remove_tree(str(leftover))
        for machine in machines:
            folder = draft / str(machine.facts.index)
            folder.mkdir(parents=True)
            prepare(folder)
            records.write_record(folder / _RECORD, machine)
        draft.rename(self.root / job)

    def extend(
        self, machines: Sequence[Machine], prepare: Callable[[Path], None] = lambda folder: None
    ) -> None:
        """Record more machines of a job."""
        for machine in machines:
            self.folder(machine).mkdir(parents=True)
            prepare(self.folder(machine))
            records.write_record(self.folder(machine) / _RECORD, machine)

    def taken(self, beside: Machine, indexes: Sequence[int]) -> tuple[list[Machine], list[int]]:
        """Return the job's machines that have one of these indexes, and the free indexes."""
        found = [machine for machine in self.machines(beside.job) if machine.index in indexes]
        return found, sorted(set(indexes) - {machine.index for machine in found})

    def renumber(self, machine: Machine, index: int) -> Machine:
        if any(o.index == index and o.id != machine.id for o in self.machines(machine.job)):
            raise MachineError(f"{machine.job} has a machine {index} already")
        access = {**machine.access, "folder": self.folder(machine).name}
        facts = replace(machine.facts, index=index)
        if changed := self._change(machine, facts=facts, access=access):
            return changed
        raise MachineError(f"{machine.label} is gone")

    def state(self, machine: Machine) -> str | None:
        """Return the machine's state now; None if it is gone."""
        current = self._current(machine)
        return current.state if current else None

    def require_running(self, machine: Machine) -> None:
        state = self.state(machine)
        if not state:
            raise MachineError(f"{machine.label} is gone")
        if state == STOPPED:
            raise MachineError(f"{machine.label} is stopped", f"Run: gpulaunch start {machine.job}")

    def set_state(self, machine: Machine, state: str) -> None:
        self._change(machine, state=state)

    def remove(self, machine: Machine) -> None:
        with state_dir.lock(f"records-{machine.job}"):
            if self.state(machine):
                remove_tree(str(self.folder(machine)))
                with suppress(OSError):
                    self.folder(machine).parent.rmdir()

    def _current(self, machine: Machine) -> Machine | None:
        with suppress(FileNotFoundError):
            current = _load(self.folder(machine) / _RECORD)
            return current if current.id == machine.id else None
        return None

    def _change(self, machine: Machine, **changes: Any) -> Machine | None:
        with state_dir.lock(f"records-{machine.job}"):
            if current := self._current(machine):
                current = replace(current, **changes)
                records.write_record(self.folder(machine) / _RECORD, current)
            return current


def later_name(index: int) -> str:
    """Return a folder name for a machine that joins a job: another may have had its index."""
    return f"{index}-{os.urandom(3).hex()}"


def _load(path: Path) -> Machine:
    machine = records.read_record(path, Machine)
    return replace(machine, id=machine.id or f"{machine.job_id}-{path.parent.name}")
