"""The list of machines, for clouds that have no service to keep it: one record for each."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from .. import store
from ..agent.folders import remove_tree
from ..errors import MachineError
from ..plan.facts import Facts
from .base import STOPPED, Machine

_RECORD = "machine.json"


class Records:
    def __init__(self, cloud: str) -> None:
        self.root = store.home() / cloud

    def folder(self, machine: Machine) -> Path:
        return self.root / machine.job / str(machine.facts.index)

    def machines(self, job: str | None) -> list[Machine]:
        found = []
        for path in self.root.glob(f"{job or '[!.]*'}/*/{_RECORD}"):
            with suppress(FileNotFoundError):
                found.append(_load(path))
        return sorted(found, key=lambda machine: (machine.job, machine.facts.index))

    def add(
        self, machines: Sequence[Machine], furnish: Callable[[Path], None] = lambda folder: None
    ) -> None:
        """Record a new job, whole or not at all."""
        job = machines[0].job
        draft = store.folder(self.root.name) / f".{job}"
        for leftover in (draft, self.root / job):
            if leftover.exists():
                remove_tree(str(leftover))
        for machine in machines:
            folder = draft / str(machine.facts.index)
            folder.mkdir(parents=True)
            furnish(folder)
            store.write_record(folder / _RECORD, asdict(machine))
        draft.rename(self.root / job)

    def state(self, machine: Machine) -> str | None:
        """The machine's state now; None if it is gone."""
        with suppress(FileNotFoundError):
            current = _load(self.folder(machine) / _RECORD)
            return current.state if current.job_id == machine.job_id else None
        return None

    def require_running(self, machine: Machine) -> None:
        state = self.state(machine)
        if not state:
            raise MachineError(f"{machine.label} is gone")
        if state == STOPPED:
            raise MachineError(f"{machine.label} is stopped", f"Run: gpulaunch start {machine.job}")

    def set_state(self, machine: Machine, state: str) -> None:
        if self.state(machine):
            changed = replace(machine, state=state)
            store.write_record(self.folder(machine) / _RECORD, asdict(changed))

    def remove(self, machine: Machine) -> None:
        if self.state(machine):
            remove_tree(str(self.folder(machine)))
            with suppress(OSError):
                self.folder(machine).parent.rmdir()


def _load(path: Path) -> Machine:
    fields = store.read_record(path)
    return Machine(**{**fields, "facts": Facts(**fields["facts"])})
