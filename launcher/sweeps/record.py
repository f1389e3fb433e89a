"""What is stored of a sweep: a record that never changes, and a journal of all that happens."""

import json
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from .. import records, state_dir
from ..errors import UnreadableRecord
from ..runs.record import CANCELLED, FAILED, RUNNING, SUCCEEDED, SupervisedFiles
from ..spec.run import RunSpec, is_name

WAITING, NOT_RUN = "waiting", "not run"  # A trial's other states are those of a run.
NOW = "now"  # In the file `cancel`: no save may finish first.


@dataclass(frozen=True)
class Trial:
    """How one trial stands."""

    number: int  # From 1.
    state: str = WAITING
    job: str | None = None
    run: int | None = None  # Its number among that job's runs.
    began: float | None = None
    ended: float | None = None
    score: float | None = None
    cost: float | None = None
    currency: str = ""
    error: str | None = None


@dataclass(frozen=True)
class Ending:
    """How a sweep ended."""

    exit_status: int
    error: str | None
    cost: float | None  # Of all jobs and the controller. None if free or unknown.
    currency: str = ""
    kept: Sequence[str] = ()  # The jobs that were not released.
    time: float = field(default_factory=time.time)

    @property
    def state(self) -> str:
        return {0: SUCCEEDED, 130: CANCELLED}.get(self.exit_status, FAILED)


@dataclass(frozen=True)
class Entry:
    """A line of the journal. The last one about a trial holds."""

    message: str = ""
    is_warning: bool = False
    trial: Trial | None = None
    ending: Ending | None = None
    event: str = ""  # If --notify is to be told.
    key: str = ""  # One with the key of an earlier entry is not added.
    time: float = field(default_factory=time.time)


@dataclass(frozen=True)
class SweepRecord:
    """What was asked for, as `sweep.json`."""

    name: str
    number: int  # Among the sweeps of this name.
    spec: RunSpec  # With the placeholders still in it, and the limits of the whole sweep.
    parameters: Sequence[Mapping[str, str]]  # Of each trial.
    goal: str  # The field that is the score, if any.
    is_maximized: bool
    parallel: int
    first_run: int  # No job has had a run with so high a number.
    output: str
    token: str
    started: float
    # What --resume has taken over: the trials, and their output folders by their numbers.
    resumed: Sequence[Trial] = ()
    resumed_outputs: Mapping[str, str] = field(default_factory=dict)
    failed_earlier: Sequence[int] = ()  # The numbers of the trials that --resume starts last.

    @property
    def files(self) -> "SweepFiles":
        return SweepFiles(self.name, self.number)

    @property
    def jobs(self) -> list[str]:
        """The jobs on which the trials run, one after another."""
        return job_names(self.name, self.parallel)

    def output_of(self, trial: Trial) -> Path:
        earlier = self.resumed_outputs.get(str(trial.number))
        return Path(earlier) if earlier else Path(self.output, f"trial-{trial.number}")

    def is_resumed(self, trial: Trial) -> bool:
        return str(trial.number) in self.resumed_outputs


class SweepFiles(SupervisedFiles):
    """The paths in a sweep's state folder. Its dispatcher stands where a run has a supervisor."""

    def __init__(self, name: str, number: int, home: Path | None = None) -> None:
        super().__init__((home or state_dir.home()) / "sweeps" / name / str(number))
        self.record = self.folder / "sweep.json"
        self.notified = self.folder / "notified.json"
        self.visited = self.folder / "visited"  # A client touches it on the controller.

    def load(self) -> SweepRecord:
        return records.read_record(self.record, SweepRecord)

    def cancel_request(self) -> str | None:
        """Return NOW, "" if a save may finish first, or None if nobody has cancelled."""
        with suppress(FileNotFoundError):
            return self.cancel.read_text()
        return None


class SweepJournal:
    """A sweep's state, as its journal gives it. Any thread may use it; only one process writes."""

    def __init__(self, sweep: SweepRecord) -> None:
        self.sweep = sweep
        self.trials = {n: Trial(n) for n in range(1, len(sweep.parameters) + 1)}
        self.trials.update((trial.number, trial) for trial in sweep.resumed)
        self.ending: Ending | None = None
        self.events: list[Entry] = []
        self._keys: set[str] = set()
        self._path = sweep.files.journal
        self._offset = 0
        self._lock = threading.RLock()
        self.read()

    @property
    def state(self) -> str:
        return self.ending.state if self.ending else RUNNING

    def read(self) -> list[Entry]:
        """Take in the entries that are new, and return them."""
        with self._lock, self._path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
            entries = list(self._entries(lines))
            for entry in entries:
                self._take(entry)
            self._offset += sum(map(len, lines))
        return entries

    def past(self) -> list[Entry]:
        """Return the entries that have been taken in so far."""
        return list(self._entries(self._path.read_bytes()[: self._offset].splitlines()))

    def add(self, entry: Entry) -> None:
        """Return once the entry is on the disk."""
        with self._lock:
            self.read()
            if entry.key in self._keys:
                return
            stored = {key: value for key, value in records.encode(entry).items() if value}
            with self._path.open("ab") as file:
                is_torn = file.tell() > self._offset
                file.write(("\n" if is_torn else "").encode() + json.dumps(stored).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            self.read()

    def say(self, text: str) -> None:
        self.add(Entry(text))

    def warn(self, text: str) -> None:
        self.add(Entry(text, is_warning=True))

    def end(self, ending: Ending) -> None:
        """Regard the sweep as ended. Nothing is written."""
        for trial in list(self.trials.values()):
            if state := {WAITING: NOT_RUN, RUNNING: FAILED}.get(trial.state):
                ended = ending.time if trial.began else None
                self.trials[trial.number] = replace(trial, state=state, ended=ended)
        self.ending = ending

    def _entries(self, lines: Iterable[bytes]) -> Iterator[Entry]:
        for line in lines:
            try:
                yield records.decode(Entry, json.loads(line))
            except ValueError:
                pass  # Its writer was killed in the middle of it, and so never acted on it.
            except TypeError as error:
                raise UnreadableRecord(f"the journal {self._path} is damaged: {error}") from None

    def _take(self, entry: Entry) -> None:
        if entry.trial and entry.trial.number in self.trials:
            self.trials[entry.trial.number] = entry.trial
        if entry.key:
            self._keys.add(entry.key)
        if entry.event:
            self.events.append(entry)
        if entry.ending:
            self.end(entry.ending)


def job_names(name: str, count: int) -> list[str]:
    return [f"{name}-{index}" for index in range(count)]


def sweep_numbers(name: str) -> list[int]:
    """Return the numbers of a name's sweeps, oldest first."""
    paths = (state_dir.home() / "sweeps" / name).glob("*/sweep.json") if is_name(name) else ()
    return sorted(int(p.parent.name) for p in paths if re.fullmatch("[0-9]+", p.parent.name))


def sweep_names() -> list[str]:
    return sorted(p.name for p in state_dir.home().glob("sweeps/*") if sweep_numbers(p.name))


def latest_sweep(name: str) -> SweepRecord | None:
    numbers = sweep_numbers(name)
    return SweepFiles(name, numbers[-1]).load() if numbers else None
