"""A sweep's one --max-time and --max-cost, as limits that each job's machines can enforce alone.

All jobs have the sweep's deadline, and an equal share of its money.

A trial's limit allows only for what a rented controller had cost when the trial began. So the
dispatcher cancels the trials once the total reaches the limit (`is_spent`). If it hangs, the jobs
keep their limits, and the controller's further cost comes on top.
"""

import time
from dataclasses import replace

from ...clouds import billing, registry
from ...errors import LimitReached
from ...runs.controller.location import Controller
from ...spec.run import RunSpec
from ...sweeps.record import SweepRecord


class Budget:
    """What a sweep has spent, and what is left of its limits."""

    def __init__(self, sweep: SweepRecord, controller: Controller | None) -> None:
        self._sweep = sweep
        self._rental = sweep.spec.rental
        self._is_paid = registry.capabilities(sweep.spec.cloud).bills
        self._controller = controller.machine if controller else None

    def limited(self, spec: RunSpec) -> RunSpec:
        """Give a trial what is left for its job. Raises LimitReached if that is nothing."""
        sweep, seconds, money = self._sweep, None, None
        if sweep.spec.max_time:
            seconds = sweep.started + sweep.spec.max_time - time.time()
            if seconds <= 0:
                raise LimitReached("--max-time has been reached")
        if self._is_paid and self._rental.max_cost:
            share = (self._rental.max_cost - self._controller_cost()) / sweep.parallel
            money = share - (self._cost_of(self._bills(spec.name), self._rental.max_price) or 0)
            if money <= 0:
                raise LimitReached("--max-cost has been reached")
        rental = replace(spec.rental, max_time=seconds, max_cost=money)
        return replace(spec, max_time=seconds, rental=rental)

    def is_spent(self) -> bool:
        """Return whether the controller's cost, which no machine knows of, has used up the rest."""
        most = self._rental.max_cost
        return bool(most and self._controller_cost() and (self.total()[0] or 0) >= most)

    def total(self) -> tuple[float | None, str]:
        """Return the cost so far and its currency. None if nothing bills, or it is unknown."""
        bills = [bill for job in self._sweep.jobs if self._is_paid for bill in self._bills(job)]
        currencies = [bill.currency for bill in bills if bill.currency]
        currencies += [self._controller.currency] if self._controller else []
        cost = self._cost_of(bills, None)
        if cost is None or not any(currencies):
            return None, ""
        return cost + self._controller_cost(), currencies[0]

    def _bills(self, job: str) -> list[billing.Bill]:
        # The live one is read first: it is archived before it is removed.
        live = registry.rented_job(self._sweep.spec.cloud, job)
        bills = [*([live.bill] if live else []), *billing.archived(job)]
        own = {bill.job_id: bill for bill in bills if bill.started >= self._sweep.started}
        return list(own.values())

    def _cost_of(self, bills: list[billing.Bill], unknown: float | None) -> float | None:
        costs = [bill.cost(self._sweep.started, time.time(), unknown) for bill in bills]
        return None if None in costs else sum(filter(None, costs))

    def _controller_cost(self) -> float:
        machine = self._controller
        return (machine.price or 0) * (time.time() - machine.created) / 3600 if machine else 0
