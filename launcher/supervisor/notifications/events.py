"""Which notifications a run's record calls for.

They are worked out from the record alone, so a new supervisor sends what an earlier one did not.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...clouds import registry
from ...errors import UnreadableRecord
from ...formatting import count_text, duration_text
from ...notify.services import Notification
from ...runs import limits, risks
from ...runs.controller.location import Controller
from ...runs.controller.stored_results import may_upload
from ...runs.cost import receipt
from ...runs.record import TRAINING, RunRecord

_RISK_SECONDS = 10  # A risk that clears sooner is not worth a message.
_REPEAT_SECONDS = 3600  # A risk or a hang that comes and goes is told of once in this time.
_LONGEST_WARNING = 1800  # Before the workers are stopped for a limit.


class _Event(NamedTuple):
    time: float
    key: str  # Tells it from the run's other events.
    event: str
    message: str


def unsent(record: RunRecord, recipient: int) -> list[Notification]:
    """Return, oldest first, what the run's URL with this index has not been sent."""
    sent = set(record.notified.get(str(recipient), ()))
    due = [event for event in _events(record) if f"{record.id}-{event.key}" not in sent]
    cost, currency = _cost(record) if due else (None, "")
    return [
        Notification(
            id=f"{record.id}-{event.key}",
            event=event.event,
            name=record.name,
            run=record.number,
            message=event.message,
            time=event.time,
            cost=cost,
            currency=currency,
        )
        for event in sorted(due)
    ]


def _events(record: RunRecord) -> Iterator[_Event]:
    yield from _attempts(record)
    for number, incident in enumerate(record.incidents):
        yield _Event(incident["time"], f"loss-{number}", "machine_lost", incident["text"])
    if hang := record.last_hang:
        key = f"hang-{hang['time'] // _REPEAT_SECONDS:.0f}"
        yield _Event(hang["time"], key, "hang", hang["text"])
    if record.is_over:
        yield _end(record)
    else:
        yield from _risks(record)
        yield from _limit(record)


def _attempts(record: RunRecord) -> Iterator[_Event]:
    for span in record.timeline:
        if span["phase"] != TRAINING:
            continue
        attempt, began, restored = span["attempt"], span["began"], span["restored"]
        where = count_text(len(span["machines"]), "machine")
        if not attempt:
            yield _Event(began, "start", "started", f"The workers have started on {where}.")
            continue
        source = "with no checkpoint"
        if restored:
            source = f"from a checkpoint that is {duration_text(max(0, began - restored))} old"
        message = f"The workers have started again on {where}, {source}."
        yield _Event(began, f"attempt-{attempt}", "recovered", message)


def _risks(record: RunRecord) -> Iterator[_Event]:
    for kind, risk in risks.of_job(record.spec.cloud, record.name, record).items():
        if time.time() > risk["since"] + _RISK_SECONDS:
            key = f"risk-{kind}-{risk['since'] // _REPEAT_SECONDS:.0f}"
            yield _Event(risk["since"], key, "at_risk", f"{risk['text']}\n  {risk['remedy']}")
    if record.out_of_touch:
        message = (
            f"the supervisor has lost touch with the run, and has left it: {record.out_of_touch}\n"
            f"  Pick it up with: gpulaunch attach {record.name}"
        )
        yield _Event(time.time(), f"out-of-touch-{record.attempts}", "at_risk", message)


def _limit(record: RunRecord) -> Iterator[_Event]:
    """Warn for the last tenth of the time, and again after each `extend`."""
    try:
        stops, job, own = limits.times(record).ask, limits.job_of(record), limits.own_limits(record)
    except (UnreadableRecord, OSError):  # The other events are still sent.
        return
    if stops is None:
        return
    warns = stops - min(_LONGEST_WARNING, (stops - record.started) / 10)
    if (now := time.time()) >= warns:
        both = (own, job.limits) if job else (own,)
        key = "-".join(f"{each.ends or 0:.0f}-{each.max_cost or 0:g}" for each in both)
        message = (
            f"The run is stopped in {duration_text(max(0, stops - now))}, for its time or cost "
            f"limit.\n  To go on for longer: gpulaunch extend {record.name}"
        )
        yield _Event(warns, f"limit-{key}", "limit_near", message)


def _end(record: RunRecord) -> _Event:
    ended = record.ended or time.time()
    lines = [f"The run ended after {duration_text(ended - record.started)}: {record.state}."]
    controller = _own_controller(record)
    if record.error:  # A controller's output folder is not where the reader will look.
        lines.append(record.error.replace(f"{record.output}/", "") if controller else record.error)
    left = risks.of_job(record.spec.cloud, record.name, record).values()
    lines += [f"Warning: {risk['text']}\n  {risk['remedy']}" for risk in left]
    if record.released:
        lines.append("Its machines have been released.")
    elif registry.capabilities(record.spec.cloud).bills and record.job_id and not left:
        lines.append(f"Its machines are kept, and bill until: gpulaunch down {record.name}")
    if controller:
        lines.append(f"To download the results: gpulaunch attach {record.name}")
        if not (controller.host or may_upload(record)):
            lines.append("Until then, the controller's disk bills.")
    return _Event(ended, "end", record.state, "\n".join(lines))


def _own_controller(record: RunRecord) -> Controller | None:
    """Return the run's controller, if this process runs on it."""
    with suppress(UnreadableRecord, OSError):
        if (controller := Controller.load(record.files)) and controller.is_this_computer:
            return controller
    return None


def _cost(record: RunRecord) -> tuple[float | None, str]:
    try:
        found = receipt(record)
    except (UnreadableRecord, OSError):
        return None, ""
    return found.cost, found.currency
