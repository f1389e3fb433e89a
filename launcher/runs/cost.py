"""Where a run's time and money went."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ..clouds import registry
from ..clouds.billing import Bill, archived
from . import limits
from .record import BOOT, SET_UP, TRAINING, RunRecord, Span

LOST, OTHER = "lost work", "other"
START_UP = "start-up"  # From the workers' start to their first step. In `parts`, it is `other`.
IDLE = "idle machines"  # Spares and replacements, while the others train.
PARTS = (BOOT, SET_UP, TRAINING, LOST, OTHER)

# A replacement boots while the others train, and that time counts as training.
_PRECEDENCE = (START_UP, LOST, TRAINING, SET_UP, BOOT, OTHER)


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
    parts: dict[str, Part]  # `other` is waiting, starting up and collecting.
    is_prepaid: bool = False
    goodput: float | None = None  # The share of the machines' paid time that trained, and was kept.
    overhead: dict[str, float] = field(default_factory=dict)  # The shares of the rest, by phase.
    # The share of `cost` that is not the machines', by kind, such as "controller".
    extras: dict[str, float] = field(default_factory=dict)


class _Interval(NamedTuple):
    """A part of a run's time with one phase."""

    phase: str
    start: float
    stop: float
    training_on: Sequence[str]  # The ids of the attempt's machines, if there is one.


def receipt(record: RunRecord) -> Receipt:
    """Work out a run's receipt from the client's records: no cloud is asked."""
    bill = _bill(record)
    end = record.ended or time.time()
    intervals = list(_intervals(record, bill, end))
    total = bill.cost(record.started, end) if bill else None
    parts = {name: Part(cost=None if total is None else 0.0) for name in PARTS}
    for phase, start, stop, _ in intervals:
        part = parts[OTHER if phase == START_UP else phase]
        part.seconds += stop - start
        if bill and part.cost is not None:
            part.cost += bill.cost(start, stop) or 0
    shares = _shares(intervals, bill)
    return Receipt(
        is_paid=bool(bill and bill.started),
        currency=bill.currency if bill else "",
        cost=total,
        rate=bill.rate() if bill and not record.is_over else None,
        parts=parts,
        is_prepaid=bool(bill and bill.is_prepaid),
        goodput=shares.pop(TRAINING, None),
        overhead=shares,
        extras=bill.extra_costs(record.started, end) if bill else {},
    )


def goodput_text(paid: Receipt) -> str:
    """Return the goodput and where the rest went, largest first. Empty if nothing is known."""
    if paid.goodput is None:
        return ""
    # A receipt's own row of that name has start-up too, and so another figure.
    shares = {"waiting" if name == OTHER else name: share for name, share in paid.overhead.items()}
    rest = sorted(shares.items(), key=lambda item: -item[1])
    listed = ", ".join(f"{name} {share:.1%}" for name, share in rest if share >= 0.0005)
    return f"{paid.goodput:.1%}" + (f" ({listed})" if listed else "")


def unsaved_seconds(record: RunRecord) -> float:
    """Return for how long a run that is over trained after the checkpoint that it left."""
    bill, end = _bill(record), record.ended or time.time()
    return sum(
        max(0, _end_of(span, bill, end) - max(kept, _training_began(span), record.last_save or 0))
        for span in record.timeline
        if (kept := span.get("kept"))
    )


def _intervals(record: RunRecord, bill: Bill | None, end: float) -> Iterator[_Interval]:
    """Cut the run's time wherever a phase begins or ends."""
    spans = []
    for span in record.timeline:
        began, ended = span["began"], _end_of(span, bill, end)
        if span["phase"] != TRAINING:
            spans.append(_Interval(span["phase"], began, ended, ()))
            continue
        machines = span.get("machines", ())
        spans.append(_Interval(START_UP, began, min(_training_began(span), ended), machines))
        spans.append(_Interval(TRAINING, began, ended, machines))
        spans.append(_Interval(LOST, span.get("kept") or ended, ended, machines))
    spans.append(_Interval(OTHER, record.started, end, ()))
    spans.sort(key=lambda span: _PRECEDENCE.index(span.phase))
    moments = {at for span in spans for at in (span.start, span.stop)}
    for start, stop in pairwise(sorted(at for at in moments if record.started <= at <= end)):
        first = next(span for span in spans if span.start <= start and stop <= span.stop)
        yield first._replace(start=start, stop=stop)


def _shares(intervals: Sequence[_Interval], bill: Bill | None) -> dict[str, float]:
    """Return each phase's share of the machines' paid time, or of the run's time if it is free."""
    seconds = dict.fromkeys((TRAINING, BOOT, SET_UP, START_UP, LOST, IDLE, OTHER), 0.0)
    for phase, start, stop, training_on in intervals:
        if not (bill and bill.spans):
            seconds[phase] += stop - start
            continue
        for paid in bill.spans:
            is_idle = training_on and paid.instance not in training_on
            overlap = min(stop, paid.end or stop) - max(start, paid.start)
            seconds[IDLE if is_idle else phase] += max(0, overlap)
    total = sum(seconds.values())
    return {phase: part / total for phase, part in seconds.items()} if total else {}


def _training_began(span: Span) -> float:
    return span.get("training_began", span["began"])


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
