"""The cause of a failure or a hang, and the file in which each attempt's is kept."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from .. import records
from ..errors import CommandError, GpulaunchError, MachineError
from ..formatting import machines_text
from ..lines import printable
from ..runs import deferred
from ..runs.record import RunRecord

COLLECTIVES_HINT = "Every rank must make the same collective calls in the same order."
NETWORK_HINT = "Check the network with `gpulaunch doctor {name} --network`."

_WIDEST = 300


@dataclass(frozen=True)
class Cause:
    """Why an attempt or a run failed or is stuck: where, on what evidence, and what to do."""

    kind: str
    message: str
    hint: str = ""
    machine: int | None = None
    rank: int | None = None
    evidence: list[str] = field(default_factory=list)  # A traceback, stacks or kernel lines.
    notes: list[str] = field(default_factory=list)  # What followed from it, and what is in doubt.
    certain: bool = True
    attempt: int | None = None
    log: str | None = None
    said: str = ""  # The line of the evidence that says most.
    is_lasting: bool = False  # The machine is left in a state in which a restart would fail too.

    @property
    def is_machine_fault(self) -> bool:
        """Whether another machine, and no change to the script, is the cure."""
        return self.kind == "gpu_fault"

    @property
    def headline(self) -> str:
        """The message with the line that says most, for where the evidence is not shown."""
        return f"{self.message}: {self.said[:_WIDEST]}" if self.said else self.message

    def for_job(self, name: str) -> "Cause":
        """Return it with the job's name in its hint."""
        return replace(self, hint=self.hint.replace("{name}", name))

    def error(self) -> GpulaunchError:
        """Return it as an error. Only a script's fault is worth a restart on the same machines."""
        is_script = not (self.is_machine_fault or self.is_lasting)
        return (CommandError if is_script else MachineError)(self.text())

    def as_json(self) -> dict[str, object]:
        fields = asdict(replace(self, message=self.headline))
        return {key: value for key, value in fields.items() if key not in ("said", "is_lasting")}

    def text(self) -> str:
        lines = [self.message, *(f"| {line[:_WIDEST]}" for line in self.evidence), *self.notes]
        if self.hint:
            lines.append(f"Hint: {self.hint}")
        if self.log:
            lines.append(f"Its whole log: {self.log}")
        return printable("\n  ".join(lines))


def keep(record: RunRecord, cause: Cause, attempt: int | None = None) -> Cause:
    """Store the cause of an attempt, by default the last. It replaces any earlier one."""
    attempt = record.attempts - 1 if attempt is None else attempt
    cause = replace(cause.for_job(record.name), attempt=attempt)
    with suppress(OSError):  # A local run may have filled this very disk.
        records.write_record(_path(record, attempt), cause)
    return cause


def drop(record: RunRecord, attempt: int) -> None:
    path = _path(record, attempt)
    deferred.write(path, lambda: path.unlink(missing_ok=True))  # The disk may be read-only.


def kept(record: RunRecord) -> dict[int, Cause]:
    """Return the stored causes, by attempt."""
    causes = (records.read_record(path, Cause) for path in record.files.folder.glob("cause-*.json"))
    return {cause.attempt or 0: _with_log_here(record, cause) for cause in causes}


def _with_log_here(record: RunRecord, cause: Cause) -> Cause:
    """A controller has stored the path of its own copy."""
    if not cause.log:
        return cause
    return replace(cause, log=str(record.outputs.logs.joinpath(*Path(cause.log).parts[-2:])))


def ranks_text(ranks: Iterable[int]) -> str:
    """Return, for example, "rank 3" or "ranks 0-2, 5". A long list is cut short."""
    spans = machines_text(ranks).replace("machine", "rank").split(", ")
    return ", ".join(spans if len(spans) <= 6 else [*spans[:5], "..."])


def _path(record: RunRecord, attempt: int) -> Path:
    return record.files.folder / f"cause-{attempt}.json"
