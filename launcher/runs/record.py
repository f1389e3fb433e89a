"""A run's record and its files on this computer."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .. import store
from ..agent.state import is_held
from ..errors import RunCancelled
from ..spec.run import RunSpec

STARTING, RUNNING, FINISHING = "starting", "running", "finishing"
SUCCEEDED, FAILED, CANCELLED = "succeeded", "failed", "cancelled"

RUN = "run"  # The step that starts the workers.


@dataclass
class Record:
    """Written by the launcher once, and from then on only by the run's supervisor."""

    name: str
    number: int
    spec: RunSpec
    output: str
    directories: list[str]  # Where the workers start, on each machine.
    workers: int
    # Random. It names the run's commands, and is the id of the job if this run makes it.
    token: str
    keep: bool
    started: float
    window: int = 0
    resume_from: str | None = None  # The checkpoint folder that an earlier run left here.
    state: str = STARTING
    job_id: str | None = None
    launched: bool = False
    exit_status: int | None = None
    error: str | None = None
    out_of_touch: str | None = None  # Why the last supervisor left the run to itself.
    collected: bool = False
    left_behind: list[str] = field(default_factory=list)
    may_fetch_more: bool = False  # Some of that was left only because a fetch failed.
    released: bool = False
    ended: float | None = None

    @property
    def machines(self) -> int:
        return len(self.directories)

    @property
    def is_over(self) -> bool:
        return self.state in (SUCCEEDED, FAILED, CANCELLED)

    @property
    def files(self) -> "RunFiles":
        return RunFiles(self.name, self.number)

    @property
    def outputs(self) -> "OutputFolder":
        return OutputFolder(Path(self.output))

    def command(self, step: str) -> str:
        return f"{self.token}-{step}"

    def check_not_cancelled(self) -> None:
        if self.files.cancel.exists():
            raise RunCancelled("the run was cancelled")

    def save(self) -> None:
        # The copy goes first: whoever sees the run end may read it at once.
        with suppress(OSError):
            store.write_record(self.outputs.record, asdict(self))
        store.write_record(self.files.record, asdict(self))


class RunFiles:
    """What the launcher keeps for itself."""

    def __init__(self, name: str, number: int) -> None:
        self.folder = store.home() / "runs" / name / str(number)
        self.record = self.folder / "run.json"
        self.journal = self.folder / "journal"
        self.restored = self.folder / "restored.json"
        self.cancel = self.folder / "cancel"
        self.supervisor_lock = self.folder / "supervisor.lock"
        self.supervisor_log = self.folder / "supervisor.log"

    def load(self) -> Record:
        fields: dict[str, Any] = store.read_record(self.record)
        return Record(**{**fields, "spec": RunSpec.from_record(fields["spec"])})

    @property
    def is_supervised(self) -> bool:
        return is_held(str(self.supervisor_lock))


class OutputFolder:
    """What the user gets."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = root / "run.json"
        self.logs = root / "logs"
        self.checkpoints = root / "checkpoints"
        self.checkpoint_owners = root / "checkpoints.json"
        self.outputs = root / "outputs"

    def command(self, machine: int) -> Path:
        return self.root / f"task-{machine}.cmd"


def numbers(name: str) -> list[int]:
    """The runs that a name has had, oldest first."""
    records = (store.home() / "runs" / name).glob("*/run.json")
    return sorted(int(p.parent.name) for p in records if re.fullmatch("[0-9]+", p.parent.name))


def latest(name: str) -> Record | None:
    found = numbers(name)
    return RunFiles(name, found[-1]).load() if found else None


def names() -> list[str]:
    return sorted(path.name for path in store.home().glob("runs/*") if numbers(path.name))
