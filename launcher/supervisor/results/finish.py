"""The end of a run: its results are downloaded, and its machines are cleaned or released."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

from ...clouds import registry
from ...clouds.base import STOPPED
from ...cluster import machines, mounts
from ...cluster.connection import Connection
from ...errors import GpulaunchError, JobError, MachineError
from ...formatting import machines_text
from ...parallel import on_all
from ...runs import deferred
from ...runs.record import RUN, SHARED_FS
from ..checkpoints.backup import Backup
from ..context import RunContext
from ..logs import LogFollower
from ..machines.provision import Provisioner
from . import collect, lost_work
from .upload import ResultUploader


class Finisher:
    """The steps that end a run, in their order: `stop_work`, `collect`, `clean` and `release`."""

    def __init__(self, ctx: RunContext, provisioner: Provisioner, backup: Backup) -> None:
        self._ctx = ctx
        self._provisioner = provisioner
        self._backup = backup
        self._unfetched: list[str] = []
        self._published: float | None = None  # When the generation that was published was taken.

    def stop_work(self, conns: Sequence[Connection]) -> None:
        """End the run's work, since nothing may be left running while results are read."""

        def stop(conn: Connection) -> None:
            try:
                conn.agent.end_work(self._ctx.paths(conn).root, self._ctx.record.token)
                conn.agent.note_rewrites(conn.facts.workdir, self._ctx.paths(conn).baseline)
            except MachineError as error:
                conn.give_up(error)  # Or each later step would wait for it all over again.

        with suppress(JobError):
            on_all(conns, stop)

    def collect(self, conns: Sequence[Connection], has_succeeded: bool) -> None:
        """Download the results. The checkpoint is the machines' if whole, or else a generation."""
        record = self._ctx.record
        self._await_disk()
        self._backup.stop()
        active = self._active(conns) if record.active_ids else list(conns)
        if record.may_fetch_more:
            with suppress(JobError):
                on_all(active, lambda conn: LogFollower(self._ctx, conn, RUN).drain())
        is_short = sum(not conn.given_up for conn in active) < record.machines
        self._unfetched, self._published = [], None
        uploader = ResultUploader(self._ctx)
        is_stored = uploader.upload_checkpoint(conns, has_succeeded)
        is_doubtful = (is_short or record.checkpoint_may_be_torn) and not is_stored
        if (is_doubtful and self._publish_generation(conns)) or (is_short and record.resume_from):
            active = []  # A part of a checkpoint would hide the whole one that the run began with.
        elif self._unfetched and not is_short:
            active = []  # The copy that is here stays until the generation can be fetched.
        else:
            self._backup.unpublish()
        # A machine that was replaced long ago has nothing that is worth keeping the others for.
        asked = [c for c in conns if not c.given_up or c.machine.id in record.active_ids]
        result = collect.collect(record, asked, active, self._ctx.journal.progress, uploader.sift)
        if not (is_short or is_stored) and any(conn.given_up for conn in active):
            self._publish_generation(conns)
        if has_succeeded:
            for warning in result.warnings:
                self._ctx.journal.warn(warning)
        may_fetch_more = result.failed or bool(self._unfetched)
        record.note_left_behind([*result.left_behind, *self._unfetched], may_fetch_more)
        if not (has_succeeded or may_fetch_more):
            self._count_lost_work(uploader.taken or self._published, is_short)

    def advice(self, conns: Sequence[Connection]) -> str | None:
        """Return what to do about the last attempt's machines that do not answer. Notes them."""
        name = self._ctx.record.name
        silent = [conn.index for conn in self._active(conns) if conn.given_up]
        self._ctx.record.note_unreached([])
        if not silent:
            return None
        last_seen = self._ctx.cloud.machines(name, online=False)
        stopped = [machine.index for machine in last_seen if machine.state == STOPPED]
        self._ctx.record.note_unreached([index for index in silent if index not in stopped])
        if stopped:
            return (
                f"Results are on the disks of {machines_text(stopped)}, now stopped. Download them "
                f"with `gpulaunch attach {name}`; past a limit, first run "
                f"`gpulaunch extend {name} --time 15m` (or --cost)."
            )
        return (
            f"Its processes may still be running on {machines_text(silent)}. "
            f"Once that is back, `gpulaunch cancel {name}` ends them and downloads the results."
        )

    def clean(self, conns: Sequence[Connection]) -> None:
        """Close the run on the machines, and drop the generations that are no longer needed."""
        record = self._ctx.record

        def close(conn: Connection) -> None:
            # A download that is tried again may need any machine's part of a generation.
            has_some = any(k.startswith(f"{record.name}/{conn.index}:") for k in record.left_behind)
            is_collected = not (has_some or record.may_fetch_more)
            conn.agent.close_run(self._ctx.paths(conn).root, record.token, is_collected)

        try:
            on_all([conn for conn in conns if not conn.given_up], close)
        except JobError as error:
            if record.keep or record.left_behind or not record.is_own_job:
                self._ctx.journal.warn(
                    f"the run could not be closed on all machines: {error}\n  They may keep its "
                    f"secrets, and outstay the idle limit, until `gpulaunch down {record.name}`."
                )
        if not record.may_fetch_more:
            self._backup.remove()

    def release(
        self,
        conns: Sequence[Connection],
        gone: Sequence[str],
        leaving: Sequence[str],
        pending: Sequence[int],
    ) -> None:
        """Release the job if the run made it, or else those that are leaving or came late.

        Those that are `gone` have nothing to download, so they go even if results keep the others.
        """
        record = self._ctx.record
        if record.left_behind:
            if gone:
                self._release_some(gone)
        elif record.is_own_job and not record.keep:
            if not self._release_without_disk(conns):
                self._release_job({conn.machine.id: conn for conn in conns})
        elif record.job_id:
            self._release_some([*gone, *leaving], pending)
            self._provisioner.close_gaps([conn.machine.id for conn in conns])

    def _await_disk(self) -> None:
        """Wait for an output folder that takes nothing, until a cancel or the deadline."""
        ctx = self._ctx

        def should_stop() -> bool:
            return ctx.is_cancel_requested() or time.time() > (ctx.policy.end_at or math.inf)

        ctx.disk.wait(ctx.disk.output, should_stop=should_stop)

    def _count_lost_work(self, taken: float | None, is_short: bool) -> None:
        """`taken` is the time of the generation that the run leaves, if it leaves one."""
        record = self._ctx.record
        if shared := record.copies.get(SHARED_FS):
            taken = shared["taken"]
        elif not (taken or is_short):
            taken = lost_work.last_save_in_folder(record)
        # With all machines there and no checkpoint, the script may keep its work among its outputs.
        if taken or is_short:
            lost_work.count(record, taken)

    def _active(self, conns: Sequence[Connection]) -> list[Connection]:
        return [conn for conn in conns if conn.machine.id in self._ctx.record.active_ids]

    def _release_some(self, ids: Sequence[str], indexes: Sequence[int] = ()) -> None:
        listed = self._provisioner.job_machines()
        if going := [each for each in listed if each.id in ids or each.index in indexes]:
            self._provisioner.release(going)

    def _release_without_disk(self, conns: Sequence[Connection]) -> bool:
        """Release a rented job by its tags if $GPULAUNCH_HOME takes nothing. Return whether so."""
        ctx, record = self._ctx, self._ctx.record
        if not (ctx.cloud.capabilities.bills and ctx.disk.is_failing(ctx.disk.home)):
            return False
        job = registry.by_tags(ctx.cloud.name, record.name)
        if not (job.find(lambda: record.spec.rental) and job.job_id == record.token):
            return False
        kept = mounts.lasting(conns[0]) if conns else ""
        for conn in conns:
            conn.give_up(MachineError(f"{conn.machine.label} has been released"))
        # A successor would read that the run is going, so it must find the job marked as released.
        job.release(may_be_renting=True, say=ctx.journal.say)
        deferred.write(job.folder, job.forget)
        if kept:
            ctx.journal.say(kept)
        record.note_released(bool(record.job_id))
        return True

    def _release_job(self, known: dict[str, Connection]) -> None:
        record, cloud = self._ctx.record, self._ctx.cloud
        conns = [known.get(m.id) or Connection(cloud, m) for m in self._provisioner.job_machines()]
        away = [conn for conn in conns if conn.given_up and not cloud.capabilities.has_api]
        if here := [conn for conn in conns if conn not in away]:
            kept = mounts.lasting(here[0])
            for conn in here:  # Or a late request would connect again, and make the folder anew.
                conn.refuse_requests(MachineError(f"{conn.machine.label} has been released"))
            machines.release(here)
            if kept:
                self._ctx.journal.say(kept)
        elif not away:
            machines.close(cloud, record.name, record.token)
        for conn in away:
            self._ctx.journal.warn(
                f"{conn.given_up}\n  It may keep the run's processes and files until "
                f"`gpulaunch down {record.name}`."
            )
        record.note_released(bool(record.job_id or here) and not away)

    def _publish_generation(self, conns: Sequence[Connection]) -> bool:
        """Make the newest generation the output folder's checkpoint. Return whether it is."""
        try:
            found = self._backup.replicas.newest([conn for conn in conns if not conn.given_up])
            if found:
                self._backup.replicas.download(found, self._ctx.journal.progress)
                self._backup.publish(found)
                self._published = found.manifest["taken"]
        except (GpulaunchError, OSError) as error:
            reason = str(error).split("\n")[0]
            self._unfetched = [f"the last whole checkpoint (not fetched: {reason})"]
            return False
        return bool(found)
