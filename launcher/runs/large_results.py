"""Results over --collect-limit: fetching them, if that costs less than their machine's wait."""

import math
import shutil

from ..clouds.base import RentedJob
from ..clouds.billing import HOLD_SECONDS
from ..spec.run import RunSpec
from . import limits
from .record import RunRecord

# Assumptions for this choice alone, and not prices: clouds charge for traffic by region and volume.
_COST_OF_A_GB = {"USD": 0.15, "CNY": 1.0}
_BYTES_A_SECOND = 5e6


def has_default_limit(spec: RunSpec) -> bool:
    """Return whether the limit may give way. One that the user chose does not."""
    return spec.collect_limit == RunSpec.collect_limit


def allowance(record: RunRecord) -> float:
    """Return how many bytes over the limit are worth fetching, and have room on the client."""
    job = limits.job_of(record)
    if not (job and has_default_limit(record.spec)):
        return 0
    worth = break_even(job, is_released=record.is_own_job and not record.keep)
    return min(worth, shutil.disk_usage(record.output).free / 2) if worth else 0


def break_even(job: RentedJob, is_released: bool) -> float:
    """Return the size whose download costs as much as leaving it on one machine.

    A job that `is_released` at the run's end would otherwise stay until its idle limit.
    """
    rate = job.bill.rate(job.rental.max_price) if job.rental else None
    traffic = _COST_OF_A_GB.get(job.bill.currency)
    if not (job.rental and rate and traffic):
        return 0
    idle = job.idle_timeout or math.inf
    whole = rate / 3600 if is_released else 0  # What a second of delay costs.
    waiting = whole * idle if is_released else 0
    if job.rental.spot:
        machines = sum(span.end is None for span in job.bill.spans)
        waiting += rate / 3600 / machines * max(0, HOLD_SECONDS - idle)
    return waiting / (traffic / 1e9 + whole / _BYTES_A_SECOND)
