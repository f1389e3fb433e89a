"""A run's record, the only ways in which it changes, and the run's files on the client."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from .. import records, state_dir
from ..clouds.base import Machine
from ..common.protocol.checkpoints import GenerationSummary, Manifest
from ..common.run_folder import ATTEMPT_SUFFIX
from ..common.state_files import is_held
from ..records import stored_as
from ..spec.run import RunSpec
from ..state_dir import run_numbers
from . import deferred
from .policy_state import Failure, PolicyState

STARTING, RUNNING, RECOVERING, FINISHING = "starting", "running", "recovering", "finishing"
SUCCEEDED, FAILED, CANCELLED = "succeeded", "failed", "cancelled"

RUN = "run"  # The step that starts the workers.
BOOT, SET_UP, TRAINING = "boot", "set-up", "training"  # The phases of the timeline.
# Where a copy of the checkpoint can be.
MACHINES, CLIENT, STORE, SHARED_FS = "machines", "client", "store", "shared_fs"
CONTROLLER = "controller"  # What a supervisor there records as CLIENT.
BILLING = "billing"  # A risk whose kind starts with this outlasts the run.
DAEMON = "machine_"  # One whose kind starts with this is reported by a run daemon.

AWAKE_SECONDS = 2  # This often, a supervisor touches the file `awake`.
_ASLEEP_SECONDS = 15

HOME_REMEDY = (
    "Training goes on, but what is shown of it may be old, and no machine is replaced "
    "meanwhile. Free some room there, or make it writable."
)

_lock = threading.RLock()  # Held to change or save a record.


class Span(TypedDict):
    """One phase in a run's timeline. Only a span of training has the optional keys."""

    phase: str
    began: float
    ended: float | None
    machines: Sequence[str]  # Their ids.
    workers: NotRequired[Sequence[int]]  # How many on each machine.
    attempt: NotRequired[int]
    restored: NotRequired[float | None]  # When the generation that it started from was taken.
    training_began: NotRequired[float]  # Until then, the workers were starting up.
    kept: NotRequired[float | None]  # Its work after this time was lost.


class Incident(TypedDict):
    """Something that went wrong with a machine."""

    kind: str
    text: str
    time: float
    attempt: int
    id: str
    machine: int  # Its index.
    rank: int | None  # Its first rank, if it was training.


class Risk(TypedDict):
    """A condition that puts work or money at risk, for as long as it lasts."""

    text: str
    remedy: str
    since: float


class Hang(TypedDict):
    """The finding that the workers make no progress."""

    text: str
    time: float


class Copy(TypedDict):
    """The newest generation that one place has all of."""

    generation: str
    commit: str | None
    taken: float
    holders: Sequence[Sequence[str]]  # Each file is on all machines of one of these lists of ids.


class Outcome(TypedDict):
    """How a run ended."""

    exit_status: int | None
    error: str | None


@dataclass(frozen=True)
class RunRecord:
    """All that is stored about a run, as `run.json`.

    The launcher writes it once, and from then on only the run's supervisor does. It is frozen
    against everything but its own methods, which any thread may call. A method that does not say
    that it saves leaves that to the next one that does.
    """

    name: str
    number: int
    spec: RunSpec
    output: str
    directories: Sequence[str]  # Where the workers start, on each machine of the last attempt.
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
    left_behind: Sequence[str] = field(default_factory=list)
    may_fetch_more: bool = False  # Some of that was left only because a fetch failed.
    # The indexes of machines that did not answer at the end, so that their workers may go on.
    unreached: Sequence[int] = field(default_factory=list)
    released: bool = False
    unreleased: Outcome | None = None  # If releasing the machines failed: the outcome before that.
    ended: float | None = None
    policy_state: PolicyState | None = field(default=None, metadata=stored_as("policy"))
    attempts: int = 0  # How many have been started.
    # The ids of the last attempt's machines, by node rank.
    active_ids: Sequence[str] = field(default_factory=list, metadata=stored_as("seats"))
    # By machine id: where its workers start, if that is not the synced folder.
    custom_directories: Mapping[str, str] = field(
        default_factory=dict, metadata=stored_as("places")
    )
    # By machine id: where in the output folder the outputs of one that has left go.
    evacuation_folders: Mapping[str, str] = field(
        default_factory=dict, metadata=stored_as("salvaged")
    )
    incomplete: Sequence[str] = field(default_factory=list)  # Those folders that miss some.
    # The generation that the last attempt started from, and the last one that was replicated.
    restored_generation: str | None = field(default=None, metadata=stored_as("generation"))
    newest_generation: str | None = field(default=None, metadata=stored_as("saved"))
    save_seconds: float = 0  # The longest that saving and copying one has taken.
    # The machines' checkpoint folders may not make up one whole save.
    checkpoint_may_be_torn: bool = field(default=False, metadata=stored_as("is_torn"))
    last_save: float | None = None  # When the checkpoint that an unfinished run left was saved.
    timeline: Sequence[Span] = field(default_factory=list)
    incidents: Sequence[Incident] = field(default_factory=list)
    risks: Mapping[str, Risk] = field(default_factory=dict)  # By kind.
    copies: Mapping[str, Copy] = field(default_factory=dict)  # By place.
    last_hang: Hang | None = None
    # By the index of a URL of --notify: the ids of the notifications that it has taken.
    notified: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """A name that no other run has, on any computer. It is short enough for W&B."""
        return f"{self.name[:40]}-{self.number}-{self.token[:8]}"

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
    def lasting_name(self) -> str:
        """A name that sorts by age and, unlike the run's number, is the same on any client."""
        return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(self.started))}-{self.token[:8]}"

    @property
    def outputs(self) -> "OutputFolder":
        return OutputFolder(Path(self.output))

    @property
    def is_own_job(self) -> bool:
        """Whether this run made the job. Known once it has its first machines."""
        return self.job_id in (None, self.token)

    def directory(self, machine: Machine) -> str:
        """Return the folder in which the workers start on this machine."""
        return self.custom_directories.get(machine.id, machine.facts.workdir)

    def command(self, step: str, number: int) -> str:
        """Return the name of an attempt's command, or of a script on the machine `number`."""
        if step == RUN:
            return f"{self.token}{f'-{number}' if number else ''}{ATTEMPT_SUFFIX}"
        return f"{self.token}-{step}-{number}"

    def last_attempt(self) -> Span | None:
        return next((span for span in reversed(self.timeline) if span["phase"] == TRAINING), None)

    def ranks(self) -> dict[int, range]:
        """Return the ranks of each machine of the last attempt."""
        span = self.last_attempt()
        counts = span["workers"] if span else ()
        return dict(enumerate(starmap(range, pairwise([0, *accumulate(counts)]))))

    # The run as a whole

    def enter(self, state: str) -> None:
        """Change the run's state, and save."""
        self._commit(state=state)

    def pin_image(self, name: str) -> str:
        """Save the container's image, unless one has been pinned. Return the one that holds."""
        with _lock:
            if not self.spec.pinned_image:
                self._commit(spec=replace(self.spec, pinned_image=name))
            return self.spec.pinned_image

    def note_job(self, job_id: str, machines: Sequence[Machine]) -> None:
        """Note the job that the run's first machines belong to."""
        self._set(job_id=job_id)
        if not (self.spec.workdir or self.is_own_job):
            self._set(
                custom_directories={each.id: self.directories[each.index] for each in machines}
            )

    def note_policy(self, policy: PolicyState) -> None:
        """Save the policy's new state, and the run's outcome if that state ends it."""
        with _lock:
            if policy.is_over:
                self._set(exit_status=0)
                if policy.failure:
                    self.note_failure(policy.failure)
            self._commit(policy_state=policy)

    def note_failure(self, failure: Failure) -> None:
        """Add to the run's error. The first failure decides the exit status."""
        with _lock:
            error = f"{self.error}\n{failure.message}" if self.error else failure.message
            self._set(error=error, exit_status=self.exit_status or failure.status)

    def add_advice(self, advice: str) -> None:
        with _lock:
            if advice not in (self.error or ""):
                self._set(error=f"{self.error}\n  {advice}")

    def note_out_of_touch(self, reason: str | None) -> None:
        """Save why the supervisor leaves the run to itself."""
        self._commit(out_of_touch=reason)

    def clear_out_of_touch(self) -> None:
        self._set(out_of_touch=None)

    def note_incident(self, kind: str, key: str, index: int, text: str, is_training: bool) -> None:
        """Save what has happened to the machine with this id and index."""
        ranks = self.ranks().get(index) if is_training else None
        incident = Incident(
            kind=kind,
            text=text,
            time=time.time(),
            attempt=self.attempts - 1,
            id=key,
            machine=index,
            rank=ranks[0] if ranks else None,
        )
        with _lock:
            self._commit(incidents=[*self.incidents, incident])

    def note_risk(self, kind: str, text: str, remedy: str) -> bool:
        """Save a risk, in place of an earlier one of its kind. Return whether it is new."""
        with _lock:
            known = self.risks.get(kind)
            risk = Risk(text=text, remedy=remedy, since=known["since"] if known else time.time())
            if risk != known:
                self._commit(risks={**self.risks, kind: risk})
            return known is None

    def clear_risk(self, kind: str) -> None:
        """Save that a risk is over, if there was one."""
        with _lock:
            if kind in self.risks:
                self._commit(risks={key: risk for key, risk in self.risks.items() if key != kind})

    def note_hang(self, text: str) -> None:
        """Save that the workers hang."""
        self._commit(last_hang=Hang(text=text, time=time.time()))

    def note_notified(self, recipient: int, ids: Sequence[str]) -> None:
        """Save that the URL with this index has taken these notifications."""
        with _lock:
            key = str(recipient)
            self._commit(notified={**self.notified, key: [*self.notified.get(key, ()), *ids]})

    # The timeline

    @contextmanager
    def span(self, phase: str, machines: Sequence[str] = ()) -> Iterator[Span]:
        """Save a new span of the timeline, which ends with the block."""
        span = Span(phase=phase, began=time.time(), ended=None, machines=list(machines))
        with _lock:
            self._commit(timeline=[*self.timeline, span])
        try:
            yield span
        finally:
            with _lock:
                span["ended"] = time.time()

    def note_span_machines(self, span: Span, machines: Sequence[str]) -> None:
        with _lock:
            span["machines"] = machines

    def note_training_began(self, attempt: int, at: float) -> None:
        """Save when this attempt's start-up was over."""
        with _lock:
            for span in self.timeline:
                if span.get("attempt") == attempt:
                    span["training_began"] = max(span["began"], at)
            self.save()

    def drop_span(self, span: Span) -> None:
        with _lock:
            self._set(timeline=[other for other in self.timeline if other is not span])

    def end_span(self, phase: str, at: float | None = None) -> None:
        """End the open spans of this phase."""
        with _lock:
            for span in self.timeline:
                if span["phase"] == phase and span["ended"] is None:
                    span["ended"] = max(span["began"], at or time.time())

    # Attempts and checkpoints

    def begin_restore(self) -> None:
        """Save that the machines' checkpoint folders are about to be overwritten."""
        self._commit(checkpoint_may_be_torn=True)

    def note_kept(self, taken: float | None) -> None:
        """Note that the run goes on from, or ends with, a checkpoint taken then, or with none."""
        with _lock:
            for span in self.timeline:
                if span["phase"] == TRAINING and span["ended"]:
                    kept = max(taken or 0, span["began"])
                    span["kept"] = min(kept, span["kept"] or span["ended"])

    def note_last_save(self, saved: float | None) -> None:
        self._set(last_save=saved)

    def begin_attempt(
        self,
        machines: Sequence[Machine],
        workers: Sequence[int],
        generation: str | None,
        taken: float | None,
    ) -> None:
        """Save a new attempt, which starts from this generation with `workers` on each machine."""
        ids = [machine.id for machine in machines]
        span = Span(phase=TRAINING, began=time.time(), ended=None, machines=ids, workers=workers)
        span.update({"attempt": self.attempts, "restored": taken, "kept": None})
        with _lock:
            self._commit(
                directories=[self.directory(machine) for machine in machines],
                workers=sum(workers),
                active_ids=ids,
                attempts=self.attempts + 1,
                restored_generation=generation,
                launched=True,
                checkpoint_may_be_torn=False,
                timeline=[*self.timeline, span],
            )

    def adopt_attempt(self, machines: Sequence[Machine]) -> None:
        """Fill in the one attempt of a run from a release that recorded none."""
        self._set(
            attempts=int(self.launched),
            active_ids=[each.id for each in machines],
            custom_directories={each.id: self.directories[each.index] for each in machines},
        )

    def note_generation(self, name: str, seconds: float) -> None:
        """Note a new generation, and how long it took to save and copy."""
        with _lock:
            self._set(newest_generation=name, save_seconds=max(self.save_seconds, seconds))

    def may_restore(self, generation: str) -> bool:
        """Rule out what a machine that was given up has taken by going on with an old attempt."""
        is_current = int(generation.partition("-")[0]) == self.attempts - 1
        return is_current or generation <= (self.restored_generation or "")

    def note_copy(
        self, place: str, of: GenerationSummary | Manifest, holders: Sequence[Sequence[str]] = ()
    ) -> None:
        """Save the newest generation that a place has."""
        copy = Copy(
            generation=of["name"], commit=of["commit"], taken=of["taken"], holders=list(holders)
        )
        with _lock:
            if copy != self.copies.get(place):
                self._commit(copies={**self.copies, place: copy})

    def drop_copy(self, place: str) -> None:
        """Save that a place has no whole generation."""
        with _lock:
            if place in self.copies:
                self._commit(copies={key: c for key, c in self.copies.items() if key != place})

    def mark_torn(self) -> None:
        """Note that the machines' checkpoint folders may not make up one whole save."""
        self._set(checkpoint_may_be_torn=True)

    def begin_recovery(self) -> None:
        """Save that an attempt has ended early, and that another is to follow."""
        self._commit(checkpoint_may_be_torn=True, state=RECOVERING)

    # Results and the run's end

    def begin_evacuation(self, key: str, folder: str) -> None:
        """Save where the outputs of a machine that is leaving go."""
        with _lock:
            self._commit(evacuation_folders={**self.evacuation_folders, key: folder})

    def note_incomplete(self, folder: str, is_incomplete: bool) -> None:
        """Save whether an evacuated machine's folder still misses some outputs."""
        with _lock:
            others = [other for other in self.incomplete if other != folder]
            self._commit(incomplete=[*others, folder] if is_incomplete else others)

    def begin_finishing(self, policy: PolicyState) -> None:
        """Save the policy's last state, and that the run is finishing."""
        self._commit(policy_state=policy, state=FINISHING)

    def note_left_behind(self, lines: Sequence[str], may_fetch_more: bool) -> None:
        self._set(left_behind=lines, may_fetch_more=may_fetch_more)

    def note_unreached(self, indexes: Sequence[int]) -> None:
        self._set(unreached=indexes)

    def mark_collected(self) -> None:
        self._set(collected=True)

    def note_released(self, is_released: bool) -> None:
        self._set(released=is_released)

    def note_release_failed(self, has_failed: bool) -> None:
        """Keep the run's own outcome if its machines could not be released, for `reopen`."""
        outcome = Outcome(exit_status=self.exit_status, error=self.error)
        self._set(unreleased=outcome if has_failed else None)

    def mark_ended(self) -> None:
        self._set(ended=time.time())

    def reopen(self) -> None:
        """Save that a run which could not fetch or release everything is to try again."""
        with _lock:
            if self.unreleased:
                self._set(**self.unreleased)
            self._commit(state=FINISHING, collected=not self.may_fetch_more)

    def save(self) -> bool:
        """Save, and return whether that worked. A supervisor defers a save that fails."""
        with _lock:
            # The copy goes first: whoever sees the run end may read it at once.
            with suppress(OSError):
                deferred.write(self.outputs.record, partial(self._write, self.outputs.record))
            return deferred.write(self.files.record, partial(self._write, self.files.record))

    @property
    def is_saved(self) -> bool:
        """Whether the last save has reached the disk."""
        with _lock:
            return not deferred.is_waiting(self.files.record)

    def _write(self, path: Path) -> None:
        with _lock:
            records.write_record(path, self)

    def _set(self, **changes: Any) -> None:
        with _lock:
            vars(self).update(vars(replace(self, **changes)))  # It refuses an unknown name.

    def _commit(self, **changes: Any) -> None:
        with _lock:
            self._set(**changes)
            self.save()


class SupervisedFiles:
    """The paths that the state folders of a run and of a sweep have in common."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.journal = self.folder / "journal"
        self.snapshot = self.folder / "snapshot"
        self.notify_urls = self.folder / "notify.json"  # Secret, and removed after the run.
        self.controller = self.folder / "controller.json"
        self.secrets = self.folder / "secrets.json"  # Only on a controller, while the run lasts.
        self.cancel = self.folder / "cancel"
        self.supervisor_lock = self.folder / "supervisor.lock"
        self.supervisor_log = self.folder / "supervisor.log"


class RunFiles(SupervisedFiles):
    """The paths of the files that gpulaunch keeps for a run, in its state folder."""

    def __init__(self, name: str, number: int) -> None:
        super().__init__(state_dir.home() / "runs" / name / str(number))
        self.record = self.folder / "run.json"
        self.restored = self.folder / "restored.json"
        self.deadline = self.folder / "deadline.json"
        self.model = self.folder / "model.json"  # The machine that replacements are made like.
        self.key = self.folder / "peers.pem"
        self.notify_lock = self.folder / "notify.lock"
        self.gpus = self.folder / "gpus.json"  # How busy they were a moment ago.
        self.may_save = self.folder / "may-save"  # While it exists, a cancel lets a save finish.
        # It exists while the controller's supervisor held its lock at the mirror's last update.
        self.supervised_elsewhere = self.folder / "supervised-elsewhere"
        self.connected = self.folder / "connected"  # Another computer started the run.
        self.awake = self.folder / "awake"

    def load(self) -> RunRecord:
        return records.read_record(self.record, RunRecord)

    @property
    def is_supervised(self) -> bool:
        return is_held(str(self.supervisor_lock)) or self.supervised_elsewhere.exists()

    @property
    def unwatched_since(self) -> float | None:
        """When a supervisor was last awake, if it has died or stands still."""
        try:
            touched = self.awake.stat().st_mtime
        except FileNotFoundError:  # It has only just started, or is of an earlier release.
            return None
        is_asleep = time.time() > touched + _ASLEEP_SECONDS
        return touched if is_asleep or not self.is_supervised else None


class OutputFolder:
    """The paths in a run's output folder, which is what the user gets."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = root / "run.json"
        self.report = root / "report.html"
        self.patch = root / "changes.patch"
        self.logs = root / "logs"
        self.checkpoints = root / "checkpoints"
        self.checkpoint_owners = root / "checkpoints.json"
        self.generations = root / ".generations"
        self.incomplete = root / "checkpoints.incomplete"
        self.outputs = root / "outputs"

    def has_generation(self, name: str) -> bool:
        return (self.generations / f"{name}.json").exists()

    def command(self, machine: int) -> Path:
        return self.root / f"task-{machine}.cmd"


def home_risk(folder: Path) -> Risk | None:
    """Return the risk that a supervisor cannot record: its run's folder is full or read-only."""
    error = deferred.probe(folder)
    if not error or isinstance(error, FileNotFoundError):
        return None
    text = deferred.problem_text(state_dir.home(), error)
    return Risk(text=text, remedy=HOME_REMEDY, since=time.time())


def run_names() -> list[str]:
    """Return the names that have had a run."""
    return sorted(path.name for path in state_dir.home().glob("runs/*") if run_numbers(path.name))


def all_runs(name: str) -> list[RunRecord]:
    return [RunFiles(name, number).load() for number in run_numbers(name)]


def latest_run(name: str) -> RunRecord | None:
    numbers = run_numbers(name)
    return RunFiles(name, numbers[-1]).load() if numbers else None


def live_run(name: str) -> RunRecord | None:
    """Return the name's last run, unless it is over."""
    last = latest_run(name)
    return last if last and not last.is_over else None
