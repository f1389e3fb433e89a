"""Money and time: what a job's machines have cost, and the limits of a job or a run."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from .. import records, state_dir
from ..errors import UnreadableRecord, UsageError

# How long a machine may go on billing beside its replacement.
OVERLAP_SECONDS = 300
# How long an idle spot machine waits with what exists nowhere else. The watchdog has its own copy.
HOLD_SECONDS = 12 * 3600

NAT_GATEWAY = "NAT gateway"  # Its name on a bill, and its kind as a `Resource`.


@dataclass
class Span:
    """A time for which one instance billed."""

    instance: str
    price: float | None  # For an hour.
    start: float
    end: float | None = None
    kind: str = ""  # What it is, if it is not one of the job's machines.


@dataclass
class Bill:
    """What a job's machines have cost: compute only, at the price at which each was rented."""

    job: str
    job_id: str
    cloud: str
    currency: str = ""
    spans: list[Span] = field(default_factory=list)
    # What bills beside the machines, such as a controller. One with no price counts as nothing.
    extras: list[Span] = field(default_factory=list)

    def open(self, instances: Collection[str], price: float | None, when: float) -> None:
        billing = {span.instance for span in self.spans if span.end is None}
        self.spans += [Span(name, price, when) for name in instances if name not in billing]

    def close(self, instances: Collection[str], when: float) -> None:
        for span in [*self.spans, *self.extras]:
            if span.end is None and span.instance in instances:
                span.end = max(span.start, when)

    def price_of(self, instance: str) -> float | None:
        return next((s.price for s in reversed(self.spans) if s.instance == instance), None)

    @property
    def started(self) -> float:
        """When the first of it began to bill, or 0 if nothing has."""
        return min((span.start for span in self._counted()), default=0)

    @property
    def is_prepaid(self) -> bool:
        """Whether the machines were paid for in advance, with their reservation."""
        return bool(self.spans) and all(span.price == 0 for span in self.spans)

    @property
    def nat_gateway(self) -> Span | None:
        """The span of the job's NAT gateway, if that may be billing."""
        return next((s for s in self.extras if s.instance == NAT_GATEWAY and s.end is None), None)

    def cost(self, start: float, end: float, unknown: float | None = None) -> float | None:
        """Return the cost between two times. `unknown` stands in for a price that is not known."""
        total = 0.0
        for span in self._counted():
            seconds = min(end, span.end or end) - max(start, span.start)
            price = unknown if span.price is None else span.price
            if seconds > 0:
                if price is None:
                    return None
                total += price * seconds / 3600
        return total

    def rate(self, unknown: float | None = None, but: Collection[str] = ()) -> float | None:
        """Return the price of an hour of all that bills now."""
        billing = [s for s in self._counted() if s.end is None and s.instance not in but]
        prices = [unknown if span.price is None else span.price for span in billing]
        return None if None in prices else sum(filter(None, prices))

    def extra_costs(self, start: float, end: float) -> dict[str, float]:
        """Return the part of `cost` that each kind of the `extras` has."""
        kinds: dict[str, list[Span]] = {}
        for span in self.extras:
            kinds.setdefault(span.kind or span.instance, []).append(span)
        bills = {kind: replace(self, spans=[], extras=spans) for kind, spans in kinds.items()}
        return {kind: cost for kind, bill in bills.items() if (cost := bill.cost(start, end))}

    def archive(self) -> None:
        """Save it apart from the job, which is about to be removed."""
        self.close([span.instance for span in self.extras], time.time())
        records.write_record(state_dir.folder("bills", self.job) / f"{self.job_id}.json", self)

    def _counted(self) -> list[Span]:
        return [*self.spans, *(span for span in self.extras if span.price is not None)]


def is_archived(job: str, job_id: str) -> bool:
    """Return whether this computer has seen the job to its end."""
    return (state_dir.home() / "bills" / job / f"{job_id}.json").exists()


def archived(job: str = "*", warn: Callable[[str], None] = lambda text: None) -> list[Bill]:
    """Return the bills of jobs that have ended. `warn` is told of each that cannot be read."""
    bills = []
    for path in sorted(state_dir.home().glob(f"bills/{job}/*.json")):
        try:
            bills.append(records.read_record(path, Bill))
        except UnreadableRecord as error:
            warn(f"{error}\n  What that job cost is left out.")
    return bills


@dataclass(frozen=True)
class Limits:
    """The limits on the time and the money of a job or a run, and the deadline that they give."""

    deadline: float | None = None  # `ends`, or sooner if the money would run out.
    ends: float | None = None  # By --max-time.
    max_cost: float | None = None
    prepaid_until: float | None = None  # By the reservation. Nothing here moves it.

    def tightened(
        self,
        bill: Bill | None,
        *,
        since: float = 0,
        unknown: float | None = None,
        adding: float = 0,
        leaving: Collection[str] = (),
    ) -> "Limits":
        """Return them with a deadline that fits the rate of spending. It never gets later.

        The arguments are those of `runs_out`.
        """
        times = [self.deadline, self.ends, self.prepaid_until]
        if bill and self.max_cost:
            now = time.time()
            times.append(
                runs_out(
                    bill, self.max_cost, since, now, unknown=unknown, adding=adding, leaving=leaving
                )
            )
        return replace(self, deadline=min(filter(None, times), default=None))

    def extended(self, seconds: float, cost: float) -> "Limits":
        """Return them with more of each limit that is set. They have to be `tightened` next."""
        ends = self.ends
        if ends and seconds:
            ends = max(ends, time.time()) + seconds
        max_cost = self.max_cost + cost if self.max_cost else None
        return replace(self, deadline=ends, ends=ends, max_cost=max_cost)


def runs_out(
    bill: Bill,
    budget: float,
    since: float,
    now: float,
    *,
    unknown: float | None,
    adding: float = 0,
    leaving: Collection[str] = (),
) -> float | None:
    """Return when the spending from `since` on reaches the budget. None if nothing bills.

    `adding` is the hourly price of what is about to be rented, `leaving` has the ids of the
    instances that it replaces, and `unknown` stands in for a price that is not known.
    """
    spent = bill.cost(since, now, unknown)
    whole = bill.rate(unknown)
    staying = bill.rate(unknown, leaving)
    if spent is None or whole is None or staying is None:
        raise no_price()
    left = budget - spent
    overlap = (whole + adding) * OVERLAP_SECONDS / 3600
    if left <= overlap or not staying + adding:
        return now + max(0, left) / (whole + adding) * 3600 if whole + adding else None
    return now + OVERLAP_SECONDS + (left - overlap) / (staying + adding) * 3600


def price_or(price: float | None, unknown: float | None) -> float:
    """Return a price, which is 0 if prepaid. `unknown` stands in for one that is not known."""
    return (unknown or 0) if price is None else price


def no_price() -> UsageError:
    return UsageError(
        "--max-cost cannot be kept, because the machines' price is not known",
        "Also pass --max-price: it then counts as their price.",
    )
