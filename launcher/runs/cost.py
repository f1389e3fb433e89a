"""Where a run's time and money went."""

import time
from dataclasses import dataclass
from itertools import pairwise

from ..clouds import registry
from ..clouds.billing import Bill, archived
from . import limits
from .record import BOOT, SET_UP, TRAINING, RunRecord, Span

LOST, OTHER = "lost work", "other"
PARTS = (BOOT, SET_UP, TRAINING, LOST, OTHER)

# A replacement boots while the others train, and that time counts as training.
_PRECEDENCE = (LOST, TRAINING, SET_UP, BOOT)


@dataclass
class Part:
    """The time and the money that one phase of a run took."""

    seconds: float = 0
    cost: float | None = None  # None where the machines are free, or their price is unknown.


@dataclass(frozen=True)
class Receipt:
    """What a run has cost, in all and by phase."""

    is_paid: bool
    currency: str
    cost: float | None  # Of compute, so far.
    rate: float | None  # For an hour, while the run goes on.
    parts: dict[str, Part]  # `other` is waiting, restarting and collecting.
    is_prepaid: bool = False


def receipt(record: RunRecord) -> Receipt:
    """Work out a run's receipt from the client's records: no cloud is asked."""
    bill = _bill(record)
    end = record.ended or time.time()
    spans = []
    for span in record.timeline:
        ended = _end_of(span, bill, end)
        spans.append((span["phase"], span["began"], ended))
        if kept := span.get("kept"):
            spans.append((LOST, kept, ended))
    moments = {record.started, end, *(at for _, *ends in spans for at in ends)}
    total = bill.cost(record.started, end) if bill else None
    parts = {name: Part(cost=None if total is None else 0.0) for name in PARTS}
    for start, stop in pairwise(sorted(at for at in moments if record.started <= at <= end)):
        phases = {phase for phase, began, ended in spans if began <= start and stop <= ended}
        part = parts[next((phase for phase in _PRECEDENCE if phase in phases), OTHER)]
        part.seconds += stop - start
        if bill and part.cost is not None:
            part.cost += bill.cost(start, stop) or 0
    rate = bill.rate() if bill and not record.is_over else None
    is_paid, is_prepaid = bool(bill and bill.spans), bool(bill and bill.is_prepaid)
    return Receipt(is_paid, bill.currency if bill else "", total, rate, parts, is_prepaid)


def unsaved_seconds(record: RunRecord) -> float:
    """Return for how long a run that is over trained after the checkpoint that it left."""
    bill, end = _bill(record), record.ended or time.time()
    return sum(
        max(0, _end_of(span, bill, end) - max(kept, record.last_save or 0))
        for span in record.timeline
        if (kept := span.get("kept"))
    )


def _end_of(span: Span, bill: Bill | None, end: float) -> float:
    """Return a span's end. Training ends with its first machine, however late that is noticed."""
    ends = [span["ended"] or end]
    if bill and span["phase"] == TRAINING:
        billed = (each for each in bill.spans if each.instance in span["machines"])
        ends += [each.end for each in billed if each.end and each.end > span["began"]]
    return min(ends)


def _bill(record: RunRecord) -> Bill | None:
    if not registry.capabilities(record.spec.cloud).bills:
        return None
    if job := limits.job_of(record):
        return job.bill
    job_id = record.job_id or record.token
    return next((bill for bill in archived(record.name) if bill.job_id == job_id), None)
