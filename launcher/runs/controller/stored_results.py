"""A finished run in its checkpoint store, where a controller leaves it so that it can terminate.

It is one tar file. `output/` is the output folder, and `home/` has the run's and the job's records,
by their paths in $GPULAUNCH_HOME. As with a mirror, only names that are chosen here are stored.
"""

import errno
import io
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from ... import records, state_dir
from ...common.checkpoints import bucket_layout
from ...common.confinement import Fence
from ...errors import UnreadableRecord
from ...spec import settings
from ...spec.run import RunSpec
from ..buckets import Bucket
from ..record import RunRecord
from . import replicas

_ARCHIVE = "results.tar"
_CAUSE = re.compile(r"cause-[0-9]{1,9}\.json")
# As on any run, links from the machines are only in these. Elsewhere this computer writes by name.
_MAY_HAVE_LINKS = ("outputs", "checkpoints", "checkpoints.incomplete")


def may_upload(record: RunRecord) -> bool:
    """Return whether a run has a store that its client could read, and nothing else is left."""
    is_readable = record.spec.buckets.get(record.spec.checkpoint_store or "", {}).get("is_checked")
    return bool(is_readable and record.released and not record.left_behind)


def address(record: RunRecord) -> str:
    return f"{record.spec.checkpoint_store}/{record.name}/{record.lasting_name}/{_ARCHIVE}"


def upload(record: RunRecord, secrets: Mapping[str, str], region: str) -> None:
    """Store all that a client would fetch from this controller, which is in `region`."""
    files = record.files
    causes = [path for path in files.folder.iterdir() if _CAUSE.fullmatch(path.name)]
    with tempfile.TemporaryFile(dir=files.folder) as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for path in (files.record, files.journal, *causes):
                archive.add(path, f"home/{path.relative_to(state_dir.home())}")
            for name, text in replicas.of_job(record).items():
                member = tarfile.TarInfo(f"home/{name}")
                member.size = len(data := text.encode())
                archive.addfile(member, io.BytesIO(data))
            archive.add(record.output, "output")
        file.seek(0)
        bucket = Bucket.of_store(record.spec, secrets, region)
        bucket.upload(file, record.name, record.lasting_name, _ARCHIVE)


@contextmanager
def download(spec: RunSpec, run: str | None, is_own: bool) -> Iterator["Archive | None"]:
    """Yield the archive of one of the job's runs, by default the last, or None if it has none.

    Unless the spec `is_own`, it does not say where this computer's keys are sent.
    """
    if not is_own:
        own = settings.resolve(settings.arguments(cloud=spec.cloud))
        endpoints = {key: own.get(key, "") for key in ("s3_endpoint", "oss_endpoint")}
        spec = replace(spec, buckets={}, env={}, secret=(), **endpoints)
    bucket = Bucket.of_store(spec, os.environ)
    with bucket.conclusively():
        run = run or max(filter(bucket_layout.RUN.fullmatch, bucket.names(spec.name)), default="")
        is_there = bool(run) and _ARCHIVE in bucket.names(spec.name, run)
    if not is_there:
        yield None
        return
    with tempfile.TemporaryFile(dir=state_dir.folder()) as file:
        bucket.download(file, spec.name, run, _ARCHIVE)
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                yield Archive(archive, spec.name)
        except (tarfile.TarError, KeyError) as error:
            raise UnreadableRecord(f"{_ARCHIVE} of {spec.name} is damaged: {error}") from None


class Archive:
    """A run's archive. `record` is as the controller had it."""

    def __init__(self, archive: tarfile.TarFile, job: str) -> None:
        self._archive = archive
        first, name = archive.next(), rf"home/runs/{re.escape(job)}/([0-9]{{1,9}})/run\.json"
        if not (first and (found := re.fullmatch(name, first.name))):
            raise tarfile.TarError("it does not start with the run's record")
        self.number = int(found[1])
        self.record = records.parse_record(self._open(first).read(), RunRecord, first.name)

    def unpack(self, record: RunRecord) -> None:
        """Write all but the run's record into this computer's folders. Safe to repeat."""
        fence, folder = Fence(record.output), f"home/runs/{record.name}/{self.number}"
        journal, texts = self._archive.getmember(f"{folder}/journal"), {}
        for member in self._archive:
            top, _, path = member.name.partition("/")
            name = member.name.removeprefix(f"{folder}/")
            if top == "output" and path not in ("", record.outputs.record.name):
                self._write_result(member, path, Path(fence.admit(path)))
            elif _CAUSE.fullmatch(name):
                self._write(member, record.files.folder / name)
            elif top == "home" and member is not journal:
                texts[path] = self._open(member).read()
        self._write(journal, record.files.journal)  # After the logs, as it says how far they go.
        replicas.store_others(texts, record)

    def _write_result(self, member: tarfile.TarInfo, path: str, target: Path) -> None:
        if member.isdir():
            target.mkdir(exist_ok=True)
        elif member.issym():
            check_link(path)
            target.unlink(missing_ok=True)
            target.symlink_to(member.linkname)
        else:
            if not path.startswith("logs/"):
                target.unlink(missing_ok=True)
            self._write(member, target)
            target.chmod(member.mode & 0o777)
            with suppress(OverflowError, ValueError):
                os.utime(target, (member.mtime, member.mtime))

    def _write(self, member: tarfile.TarInfo, target: Path) -> None:
        """Write in place, since a terminal may have a log or the journal open."""
        with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
            shutil.copyfileobj(self._open(member), file)
            file.truncate()

    def _open(self, member: tarfile.TarInfo) -> IO[bytes]:
        if not (file := self._archive.extractfile(member)):
            raise tarfile.TarError(f"{member.name!r} is not a file")
        return file


def check_link(path: str) -> None:
    """Raise unless a controller may have a link at this path of the output folder."""
    top, _, rest = path.partition("/")
    if not (rest and top in _MAY_HAVE_LINKS):
        raise OSError(errno.EPERM, "The controller has a link in place of a result", path)
