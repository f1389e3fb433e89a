"""What a new run goes on from: a checkpoint here, in its store, or on the shared file system."""

import calendar
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..cluster.task import log
from ..common.checkpoints import bucket_layout
from ..errors import UnreadableRecord, UsageError
from ..spec.run import RunSpec
from ..state_dir import run_numbers
from . import buckets, tolerant
from .handle import refuse_if_live
from .record import SUCCEEDED, RunFiles, RunRecord


class _Unfinished(UsageError):
    """The user has to choose between resuming and starting over."""

    def __init__(self, run: str, where: object) -> None:
        self.problem = f"{run} is unfinished, and has a checkpoint in {where}"
        advice = "Pass --resume to go on from it, or --fresh to start over."
        super().__init__(self.problem, advice)


@dataclass(frozen=True)
class _Remote:
    where: str
    started: float
    is_finished: bool


def choose_checkpoint(
    spec: RunSpec, resume: bool | None, ask: Callable[[str], bool] | None = None
) -> tuple[RunSpec, Path | None]:
    """Return the spec, marked if it resumes remotely, and any folder here to resume from.

    With `resume` None, an unfinished run's checkpoint is not passed over: `ask` is told of it and
    says whether to resume, or else UsageError is raised.
    """
    try:
        return _choose(spec, resume)
    except _Unfinished as unfinished:
        if not ask:
            raise
        return _choose(spec, ask(unfinished.problem))


def _choose(spec: RunSpec, resume: bool | None) -> tuple[RunSpec, Path | None]:
    # That reads all of a job's records, and a sweep has thousands that a trial has no use for.
    for note in [] if spec.sweep else tolerant.restore(spec.name):
        log.warning("%s", note)
    last = refuse_if_live(spec.name)
    if resume is False:
        return spec, None
    if not last and (numbers := run_numbers(spec.name)):
        raise UnreadableRecord(
            tolerant.damage(RunFiles(spec.name, numbers[-1])),
            "So it is not known whether that run left a checkpoint. Pass --fresh to start over, or",
            "put the run.json of its output folder in the record's place.",
        )
    remote, is_sure = _remote(spec, last)
    if last and _is_newest_here(spec, last, remote):
        if resume and spec.rental.shared_fs:
            raise UsageError(
                f"the checkpoint of {spec.name} is in {_checkpoints_of(last)}, and a run with "
                f"{_flag(spec)} resumes only from the shared file system",
                "Resume on machines that do not have one, or pass --fresh to start over.",
            )
        return spec, _local(spec.name, last, resume)
    is_elsewhere = last and not remote and _flag(last.spec) != _flag(spec) and _recorded(last)
    if last and is_elsewhere and (resume or last.state != SUCCEEDED):
        raise UsageError(
            f"run {last.number} of {spec.name} kept its checkpoint with {_flag(last.spec)}",
            "Pass that again with --resume, or --fresh to start over.",
        )
    if resume is None and remote and not remote.is_finished:
        raise _Unfinished(f"the last run of {spec.name}", remote.where)
    if not resume or not _flag(spec):
        return spec, _local(spec.name, last, resume)
    if is_sure and not remote:
        job = f"{spec.checkpoint_store}/{spec.name}"
        raise UsageError(f"cannot resume {spec.name}: no run left a checkpoint in {job}")
    return replace(spec, resumes_remotely=True), None


def _local(name: str, last: RunRecord | None, resume: bool | None) -> Path | None:
    """Return the folder on the client to resume from."""
    folder = _checkpoints_of(last) if last else None
    if resume and not folder:
        why = f"run {last.number} left no checkpoint in {last.output}" if last else "it has no runs"
        raise UsageError(f"cannot resume {name}: {why}")
    if resume is None and last and folder and last.state != SUCCEEDED:
        raise _Unfinished(f"run {last.number} of {name}", folder)
    return folder if resume else None


def _checkpoints_of(record: RunRecord) -> Path | None:
    # A resumed run that failed before it had machines leaves the earlier checkpoint as the last.
    folders = [record.outputs.checkpoints, *map(Path, filter(None, [record.resume_from]))]
    return next((folder for folder in folders if folder.is_dir() and any(folder.iterdir())), None)


def _is_newest_here(spec: RunSpec, last: RunRecord, remote: _Remote | None) -> bool:
    """Return whether the newest checkpoint is on the client.

    What the last run only began with is outdated by the saves that it kept elsewhere.
    """
    folder = _checkpoints_of(last)
    if not folder or (remote and remote.started > last.started):
        return False
    if folder == last.outputs.checkpoints:
        return True
    if _flag(last.spec) != _flag(spec):
        return not _recorded(last)
    return not (remote and remote.started >= int(last.started))


def _remote(spec: RunSpec, last: RunRecord | None) -> tuple[_Remote | None, bool]:
    """Return any remote checkpoint, and whether that is sure. If not, the machines will look."""
    if spec.checkpoint_store:
        with suppress(buckets.Inconclusive):
            return _in_store(spec, spec.checkpoint_store), True
    return (_recorded(last) if last and _flag(last.spec) == _flag(spec) else None), False


def _in_store(spec: RunSpec, url: str) -> _Remote | None:
    bucket = buckets.Bucket(spec, url, "--checkpoint-store")
    is_finished = False
    for name in sorted(filter(bucket_layout.RUN.fullmatch, bucket.names(spec.name)), reverse=True):
        inside = bucket.names(spec.name, name)
        # A resumed run can finish with no save of its own.
        is_finished |= bucket_layout.FINISHED in inside
        if any(map(bucket_layout.MANIFEST.fullmatch, inside)):
            started = calendar.timegm(time.strptime(name.partition("-")[0], "%Y%m%dT%H%M%SZ"))
            return _Remote(f"{url}/{spec.name}/{name}", started, is_finished)
    return None


def _recorded(last: RunRecord) -> _Remote | None:
    spec = last.spec
    if _flag(spec) and (last.newest_generation or spec.resumes_remotely):
        where = spec.checkpoint_store or spec.shared_dir or "/ncluster"
        return _Remote(where, last.started, last.state == SUCCEEDED)
    return None


def _flag(spec: RunSpec) -> str:
    if spec.checkpoint_store:
        return f"--checkpoint-store {spec.checkpoint_store}"
    if spec.shared_dir:
        return f"--shared-dir {spec.shared_dir}"
    return "--shared-fs" if spec.rental.shared_fs else ""
