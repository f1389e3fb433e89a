"""A run's limits on time and money, and the one deadline that they come to.

A job that the run rents has those limits as its own, and its machines enforce them. On any other
machines they end only the run. They have a record of their own, so that `extend` can move them.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from .. import state_dir
from ..clouds import registry
from ..clouds.base import RentedJob
from ..clouds.billing import Limits
from ..cluster.connection import Connection
from ..plan.facts import RunPaths
from ..records import read_record, write_record
from .record import RunRecord

_LEAD_SECONDS = 300


class Times(NamedTuple):
    """When a run is stopped, ahead of its deadline."""

    ask: float | None = None  # The stop file appears.
    end: float | None = None  # The run's processes are ended. What time is left is for collecting.


def begin(record: RunRecord, is_new_job: bool) -> None:
    """Store a new run's limits, unless they go to the job that it rents."""
    spec = record.spec
    bills = registry.capabilities(spec.cloud).bills
    if not (bills and is_new_job):
        ends = record.started + spec.max_time if spec.max_time else None
        max_cost = spec.rental.max_cost if bills else None
        write_record(record.files.deadline, Limits(ends, ends, max_cost))


def own_limits(record: RunRecord) -> Limits:
    """Return the run's limits, apart from those of its job."""
    with suppress(FileNotFoundError):
        return read_record(record.files.deadline, Limits)
    return Limits()


def deadline(record: RunRecord) -> float | None:
    """Return the run's deadline, or its job's if that is sooner: results are collected by both."""
    job = job_of(record)
    both = [own_limits(record).deadline, job.limits.deadline if job else None]
    return min(filter(None, both), default=None)


def times(record: RunRecord) -> Times:
    """Return when to stop the run, so that it can save and be collected before the deadline."""
    ends = deadline(record)
    if ends is None:
        return Times()
    whole = max(0.0, ends - record.started)
    lead = max(min(_LEAD_SECONDS, whole / 5), min(4 * record.save_seconds, whole / 2))
    return Times(ends - lead, ends - lead / 2)


def send_deadline(record: RunRecord, conn: Connection) -> None:
    """Tell a run daemon the `times`, as seconds from now, since its clock may be wrong."""
    ask, end = (None if at is None else at - time.time() for at in times(record))
    conn.agent.set_deadline(RunPaths(conn.facts, record.number).root, ask, end)


def tighten(record: RunRecord, adding: float = 0, leaving: Collection[str] = ()) -> None:
    """Shorten the deadline to fit the spending rate, once that is `adding` more an hour."""
    with state_dir.lock(f"limits-{record.name}"):
        own = own_limits(record)
        if own.max_cost:
            _store_tightened(record, own, adding, leaving)


def extend(record: RunRecord, seconds: float, cost: float) -> None:
    """Add to those of the two limits that the run has."""
    with state_dir.lock(f"limits-{record.name}"):
        _store_tightened(record, own_limits(record).extended(seconds, cost))


def job_of(record: RunRecord) -> RentedJob | None:
    """Return the run's job, if it is rented and has not been released."""
    job = registry.rented_job(record.spec.cloud, record.name)
    return job if job and job.job_id == (record.job_id or record.token) else None


def _store_tightened(
    record: RunRecord, own: Limits, adding: float = 0, leaving: Collection[str] = ()
) -> None:
    if job := registry.rented_job(record.spec.cloud, record.name):
        unknown = record.spec.rental.max_price or (job.rental or record.spec.rental).max_price
        own = own.tightened(
            job.bill, since=record.started, unknown=unknown, adding=adding, leaving=leaving
        )
    write_record(record.files.deadline, own)
