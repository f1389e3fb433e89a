"""Messages between the supervisor and a run's daemon.

Most are also files in the run's folder, which a daemon of an earlier release may read or write. So
their keys cannot change.
"""

from __future__ import annotations

from typing import Sequence, Tuple, TypedDict

from .checkpoints import EntryRow, FolderRow, GenerationSummary
from .storage import BucketConfig

DaemonAddress = Tuple[str, int]  # A private address, and the port on which the run daemon listens.


class RunConfig(TypedDict):
    """What a run daemon is told once."""

    token: str
    index: int  # The machine's number in the job.
    address: str  # Where to listen for the other daemons.
    metadata: str  # Whose metadata service gives preemption notices: "aws", "aliyun" or empty.


class SaveTimes(TypedDict):
    """Seconds that a save takes, with its copies. 0 is not known."""

    stated: float  # By --save-time.
    longest: float  # Of those in earlier attempts.


class _LaterAttemptFields(TypedDict, total=False):
    save_times: SaveTimes


class AttemptConfig(_LaterAttemptFields):
    """What a run daemon is told for each attempt."""

    attempt: int
    machine: int  # The node rank.
    peers: list[DaemonAddress | None]  # By node rank.
    workers: int  # On this machine.
    command: str  # The name of the command that starts them.
    only_serves: bool  # That command only waits, while mpirun on machine 0 starts the workers.
    directory: str  # The workers' working folder.
    borrowed: list[str]  # Restored files that are another machine's, unless this one edits them.
    takes_generations: bool
    is_committed: bool  # The restored generation is a commit, so the script will commit again.


class StartedAttempt(AttemptConfig):
    """An attempt's configuration as the agent stores it for the daemon."""

    found: Sequence[EntryRow]  # The checkpoint folder at the start.
    skew: float  # Seconds by which the client's clock is ahead of this machine's.


class StoreAccess(TypedDict):
    """How a run daemon reaches the checkpoint store."""

    place: BucketConfig  # The run's folder in the store.
    env: dict[str, str]  # The user's variables, without the secrets.


class Deadline(TypedDict):
    """The end of a run, by the machine's clock."""

    ask: float  # When the stop file appears.
    end: float  # When the run's processes are ended.


class Notice(TypedDict):
    """A preemption notice."""

    until: float  # When the machine goes, by its own clock.
    seconds: float  # How long that was from the notice.
    returns: bool  # The machine stays, and only loses the run's state: see `gpulaunch preempt`.


class _ReportFields(TypedDict):
    generation: GenerationSummary | None  # The newest. Only machine 0 reports it.
    warnings: list[str]


class DaemonReport(_ReportFields, total=False):
    """What a run daemon writes down for the supervisor. An earlier release's lacks these keys."""

    stored: GenerationSummary  # The newest that the checkpoint store has.
    risks: dict[str, list[str]]  # By kind: what puts work at risk now, and the remedy.
    has_rebalance: bool  # The cloud says that the machine may soon be taken back.


class StopTime(TypedDict, total=False):
    """When a notice leads to the stop file. Without the key, that is at once."""

    stop_at: float | None  # By the machine's clock. None until there is a notice, and it is known.


class DaemonStatus(DaemonReport, StopTime):
    """All that the supervisor hears of a living run daemon."""

    port: int
    notice: Notice | None


class Heartbeat(TypedDict):
    """A run daemon's status, and the time on its machine."""

    status: DaemonStatus
    time: float


class Completion(TypedDict):
    """Left on every machine once all workers of an attempt have succeeded."""

    needed: list[int]  # The node ranks that hold outputs. The run can do without the others.
    is_done: bool  # The workers had finished, and did not just obey the stop file.


class SaveActivity(TypedDict):
    """The signs of a save on one machine. Logs in the checkpoint folder do not count."""

    heeds: bool  # A worker has asked for the stop file's path.
    quiet: float | None  # Seconds since a checkpoint file last changed. None if there is none.
    writing: dict[str, float]  # The same for each that is open for writing.


class LastSave(TypedDict):
    """A machine's checkpoint folder at the moment when its attempt was closed."""

    was_saving: bool  # A file in it was open for writing.
    view: FolderRow | None  # Its `FolderStatus`. None if the script commits, or if that is unknown.
    shape: list[int] | None  # That of the newest generation's manifest.
    has_generation: bool


class AttemptResult(LastSave):
    """How an attempt ended on one machine."""

    is_asked: bool  # The stop file exists.
    is_complete: bool  # The script has said that the training is complete.
    finale: Completion | None  # None unless the coordinator saw all workers succeed.
