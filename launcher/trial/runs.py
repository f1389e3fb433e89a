"""A trial's runs: real ones, of a script that saves the file that was synced with it."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from .. import kept_code, state_dir
from ..common.polling import polls
from ..errors import GpulaunchError
from ..formatting import duration_text
from ..runs import planning
from ..runs.handle import raise_for
from ..runs.journal import Message, Reader
from ..runs.record import RunFiles, RunRecord
from ..runs.submit import submit
from ..state_dir import run_numbers
from .script import PAYLOAD, RESTORED
from .terms import MACHINES, SCRIPT, Terms

_PAYLOAD_BYTES = 100_000


class TrialRun:
    """One run of the trial's script. Making it starts it."""

    def __init__(
        self, terms: Terms, *, with_store: bool, resumes: "TrialRun | None" = None
    ) -> None:
        self._longest = terms.rental.max_time or 0
        self._saved = resumes.payload if resumes else None
        self.payload: bytes = os.urandom(_PAYLOAD_BYTES)
        output = state_dir.folder("trials", terms.name) / str(len(run_numbers(terms.name)) + 1)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, SCRIPT).write_text(kept_code.read("trial/script.py"))
            Path(folder, PAYLOAD).write_bytes(self.payload)
            arguments = ["resumed"] if resumes else []
            spec = terms.spec(Path(folder), *arguments, with_store=with_store)
            self.run = submit(planning.plan(spec, output), resume=bool(resumes))
        self._files = RunFiles(terms.name, self.run.number)

    @property
    def record(self) -> RunRecord:
        return self._files.load()

    def wait_until(
        self, what: str, is_done: Callable[[RunRecord], object], seconds: float | None = None
    ) -> RunRecord:
        """Wait for something to happen in the run. Raises if the run or the time ends first."""
        seconds = seconds or self._longest
        for _ in polls(seconds, longest=0.3):
            if is_done(record := self.record):
                return record
            if record.is_over:
                raise_for(record)
                raise GpulaunchError(f"the run ended before {what}")
        risks = [risk["text"] for risk in self.record.risks.values()]
        raise GpulaunchError(f"{duration_text(seconds)} passed before {what}", *risks)

    def check_resumed(self) -> None:
        """Wait for the run's end, and raise unless each machine got back what was saved."""
        record = self.wait_until("the results came", lambda record: record.is_over)
        raise_for(record)
        found = [path.read_bytes() for path in record.outputs.outputs.rglob(f"*{RESTORED}")]
        if (good := found.count(self._saved or self.payload)) < MACHINES:
            raise GpulaunchError(f"only {good} of {MACHINES} machines got their checkpoint back")

    def messages(self) -> list[str]:
        """Return what the supervisor has said."""
        events = Reader(self.record, lambda source: False).read()
        return [event.text for event in events if isinstance(event, Message)]
