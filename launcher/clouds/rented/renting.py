"""Renting one set of machines: trying the offers in turn, and seeing a request through.

A request is stored in the job's ledger, with its token, before it is sent. It stays there until its
machines accept logins or are seen to be gone; one that was never listed is not taken for gone. A
request that had no answer is sent again as it was, or looked for by its tag. Only then may another
zone be tried.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ... import timeouts
from ...errors import CloudError, JobError, LimitReached, NoCapacity
from ...formatting import count_text, duration_text
from ...spec.rental import Rental
from ..base import Observer
from ..billing import NAT_GATEWAY, price_or
from . import cleanup, limits, nat, release_marker, requirements, timing
from .access import Keys
from .boot import BootWaiter
from .ledger import Ledger, MachineTemplate, Pending
from .requirements import Candidates
from .service import (
    CAPACITY,
    PRICE,
    QUOTA,
    QUOTA_HELD,
    QUOTA_HELD_SECONDS,
    UNSUPPORTED,
    NoRoomInGroup,
    Offer,
    Refusal,
    Service,
    Unanswered,
)

_LEAST_USE_SECONDS = 600
_REPLAY_SECONDS = 600  # After that, a request that may never have arrived is no longer wanted.

_MOST_LINES = 20


class Renting:
    """Rents machines for one job, all or none, and writes each request down before it is sent."""

    def __init__(self, service: Service, ledger: Ledger, observer: Observer) -> None:
        self._service = service
        self._ledger = ledger
        self._observer = observer
        self._warnings: set[str] = set()

    def rent(
        self,
        indexes: Sequence[int],
        rental: Rental,
        candidates: Candidates,
        choose_again: Callable[[], Candidates],
        leaving: Collection[str] = (),
    ) -> None:
        """Rent them, and wait for logins. If it raises, none is left, or the error says so."""
        # A run that lacks a replacement has other things to try, and asks again by itself.
        failover = OfferFailover(rental, time.time(), waits_for_quota=not self._ledger.bill.spans)
        say = self._observer.say
        while True:
            for offer in failover.round(candidates.offers, time.time()):
                try:
                    return self._try_zone(offer, candidates.template(offer), indexes, leaving)
                except Refusal as refusal:
                    failover.refused(offer, refusal)
                    say(f"No {offer.label}: {_summary(refusal)}")
            pause = failover.pause(time.time(), timeouts.capacity_pause())
            if pause is None:
                raise failover.failure(self._service.title, len(indexes))
            say(f"Waiting for capacity; the next try is in {duration_text(pause)}.")
            timing.wait(pause, self._observer.check)
            candidates = choose_again()

    def resume(self, indexes: Collection[int], rental: Rental) -> None:
        """Finish or take back the request that a killed launcher left."""
        ledger, say = self._ledger, self._observer.say
        if not (pending := ledger.pending) or not ledger.template:
            return
        is_wanted = set(pending.indexes) <= set(indexes) and rental == ledger.template.rental
        if not pending.ids and not (is_wanted and time.time() < pending.sent + _REPLAY_SECONDS):
            ids = cleanup.trace(self._service, ledger, pending, say)
            if len(ids) < len(pending.indexes):
                return cleanup.undo(self._service, ledger, say)
            self._note_ids(ids)
        with suppress(Refusal):
            self._see_through(is_first=False)

    def _try_zone(
        self,
        offer: Offer,
        template: MachineTemplate,
        indexes: Sequence[int],
        leaving: Collection[str],
    ) -> None:
        """Try an offer. More machines may go outside a placement group that has no room."""
        try:
            self._try(offer, template, indexes, leaving)
        except NoRoomInGroup:
            if not any(each.zone == offer.zone for each in self._ledger.seen.values()):
                raise
            self._try(offer, template, indexes, leaving, in_group=False)
            self._observer.say(
                "warning: the new machines are outside the placement group, which had no room, "
                "so their traffic to the others may be slower."
            )

    def _try(
        self,
        offer: Offer,
        template: MachineTemplate,
        indexes: Sequence[int],
        leaving: Collection[str],
        in_group: bool = True,
    ) -> None:
        service, ledger, rental = self._service, self._ledger, template.rental
        self._observer.check()
        self._check_not_released()
        if rental.nat_gateway:
            nat.ensure(service, ledger, template, offer, indexes, self._observer)
        with ledger.edit():
            if not ledger.bill.spans:  # Waiting for capacity uses up none of the time.
                ledger.deadline = None
                ledger.ends = time.time() + rental.max_time if rental.max_time else None
            ledger.prepaid_until = offer.prepaid_until
            ledger.regions = [*(r for r in ledger.regions if r != offer.region), offer.region]
        adding = price_or(offer.price, rental.max_price) * len(indexes)
        before = ledger.deadline
        deadline = self._deadline_with(adding, leaving, rental)
        secrets = Keys(ledger.folder).secrets(service.key_kind)
        order = requirements.order(service, ledger, template, offer, indexes, deadline, secrets)
        if not in_group:
            order = replace(order, rental=replace(order.rental, placement_group=False))
        warning = service.check(order)
        if warning and not ledger.bill.spans and warning not in self._warnings:
            self._warnings.add(warning)
            self._observer.say(f"warning: {warning}")
        request = service.prepare(order)
        self._observer.check()
        self._observer.say(f"Asking for {len(indexes)} x {offer.label}.")
        try:
            self._observer.before_renting(adding, leaving)
            self._set_deadline(deadline, leaving)
            with ledger.edit():
                ledger.template = template
                ledger.bill.currency = offer.currency or ledger.bill.currency
                ledger.pending = Pending(offer, list(indexes), order.token, request, time.time())
            self._see_through(is_first=True)
        except BaseException:
            if not ledger.pending and ledger.deadline == deadline:  # The rate did not rise.
                with suppress(CloudError):
                    self._set_deadline(before, leaving)
            raise

    def _deadline_with(
        self, adding: float, leaving: Collection[str], rental: Rental
    ) -> float | None:
        ledger = self._ledger
        deadline = limits.deadline_with(ledger, rental.max_price, adding, leaving)
        left = deadline - time.time() if deadline else math.inf
        if left <= 0:
            raise LimitReached(
                f"the job {ledger.job} has reached its limit, so it gets no machines"
            )
        # The machines that it has would end before the new ones are of any use.
        if (
            left < _LEAST_USE_SECONDS
            and deadline != ledger.deadline
            and ledger.seen.keys() - {*leaving}
        ):
            raise NoCapacity(
                f"with more machines, {ledger.job} would have money for {duration_text(left)}",
                f"Give it more first: gpulaunch extend {ledger.job} --cost AMOUNT",
            )
        return deadline

    def _set_deadline(self, deadline: float | None, leaving: Collection[str]) -> None:
        with self._ledger.edit():
            before = self._ledger.deadline
            self._ledger.deadline = deadline
        try:
            if deadline != before:
                limits.publish(self._service, self._ledger, but=leaving)
        except JobError as error:
            self._observer.say(f"warning: not all machines have the new deadline: {error}")

    def _see_through(self, is_first: bool) -> None:
        service, ledger, say = self._service, self._ledger, self._observer.say
        try:
            assert ledger.pending
            if not ledger.pending.ids:
                self._note_ids(self._send(ledger.pending, is_first))
                say(f"Waiting for {count_text(len(ledger.pending.ids), 'machine')} to boot.")
            BootWaiter(service, ledger, ledger.pending.ids, self._observer).wait()
            try:
                self._check_not_released()
            except CloudError as error:  # No reason to give back machines that were hard to get.
                say(f"warning: could not tell whether {ledger.job} was released elsewhere: {error}")
        except BaseException:
            cleanup.undo(service, ledger, say)
            raise
        with ledger.edit():
            ledger.pending = None

    def _check_not_released(self) -> None:
        """Look for a release marker, which only a job that has been billing can have missed."""
        ledger = self._ledger
        new = ledger.pending.ids if ledger.pending else []
        had_gateway = any(span.instance == NAT_GATEWAY for span in ledger.bill.extras)
        if had_gateway or any(span.instance not in new for span in ledger.bill.spans):
            release_marker.check(self._service, ledger)

    def _send(self, pending: Pending, is_first: bool) -> list[str]:
        """The token holds for one zone: the same request is sent until it has an answer."""
        ledger = self._ledger
        in_doubt = not is_first
        for _ in timing.tries(timeouts.settle_seconds()):
            with ledger.edit():
                ledger.pending = replace(pending, sent=time.time())
            try:
                return self._service.launch(pending.offer.region, pending.request)
            except Unanswered as error:
                in_doubt = True
                failure = error
            except CloudError:
                # Once in doubt, even a refusal may be for the second copy of a request that worked.
                if not in_doubt:
                    with ledger.edit():
                        ledger.pending = None
                raise
        raise failure

    def _note_ids(self, ids: list[str]) -> None:
        ledger = self._ledger
        with ledger.edit():
            assert ledger.pending
            ledger.pending.ids = ids
            ledger.bill.open(ids, ledger.pending.offer.price, ledger.pending.sent)


class OfferFailover:
    """Rounds over the offers, until one is taken or the time to wait for capacity is over.

    It only decides: it calls no cloud and reads no clock.
    """

    def __init__(self, rental: Rental, began: float, waits_for_quota: bool = True) -> None:
        self._rental = rental
        self._ends = began + rental.wait_for_capacity
        self._refusals: dict[tuple[str, str, bool], tuple[Offer, Refusal]] = {}
        self._over_quota: set[tuple[str, str, bool]] = set()
        self._is_last = False
        self._quota_ends = began + QUOTA_HELD_SECONDS
        self._waits_for_quota = waits_for_quota
        self._is_quota_held = False  # In this round.

    def round(self, offers: Sequence[Offer], now: float) -> Iterator[Offer]:
        """Yield the offers that are worth a try, given what is refused meanwhile."""
        self._over_quota.clear()
        self._is_quota_held = False
        self._is_last = now >= self._ends
        yield from self._worthwhile([o for o in offers if o.spot == self._rental.spot])
        may_pass = any(r.kind in (CAPACITY, PRICE) for _, r in self._refusals.values())
        self._is_last |= not (may_pass or self._is_quota_held)
        # Whoever waits for spot machines does not want dearer ones sooner.
        if self._is_last and not self._awaits_quota(now):
            yield from self._worthwhile([o for o in offers if o.spot != self._rental.spot])

    def refused(self, offer: Offer, refusal: Refusal) -> None:
        self._refusals[offer.zone, offer.type.name, offer.spot] = (offer, refusal)
        self._is_quota_held |= refusal.kind == QUOTA_HELD
        if refusal.kind in (QUOTA, QUOTA_HELD):
            self._over_quota.add((offer.region, offer.type.name, offer.spot))

    def pause(self, now: float, usual: float) -> float | None:
        """Return how long to wait for the next round; None if there is none."""
        if self._waits_for_quota and self._awaits_quota(now):
            return usual
        return None if self._is_last else max(0, min(usual, self._ends - now))

    def failure(self, title: str, count: int) -> NoCapacity:
        tried = list(self._refusals.values())
        rental = self._rental
        lines = [f"{offer.label}: {_summary(refusal)}" for offer, refusal in tried]
        more = [f"... and {len(lines) - _MOST_LINES} more"] if lines[_MOST_LINES:] else []
        remedies = [line.strip() for _, refusal in tried for line in str(refusal).split("\n")[1:]]
        if any(refusal.kind == CAPACITY for _, refusal in tried):
            options = ["more types or regions"]
            if not rental.wait_for_capacity:
                options.append("--wait-for-capacity 2h")
            if rental.spot and not rental.on_demand_fallback:
                options.append("--on-demand-fallback")
            remedies.append(f"Try {', or '.join(options)}.")
        # A warning shows only the first line, so that has the cause.
        causes = ", ".join(dict.fromkeys(refusal.kind for _, refusal in tried)) or "no offer"
        return NoCapacity(
            f"could not get {count_text(count, 'machine')} from {title}: {causes}",
            *lines[:_MOST_LINES],
            *more,
            *dict.fromkeys(remedies),
        )

    def _awaits_quota(self, now: float) -> bool:
        return self._is_quota_held and now < self._quota_ends

    def _worthwhile(self, offers: Sequence[Offer]) -> Iterator[Offer]:
        limit = self._rental.max_price
        for offer in offers:
            earlier = self._refusals.get((offer.zone, offer.type.name, offer.spot))
            if earlier and earlier[1].kind == UNSUPPORTED:
                continue
            if limit and offer.price and offer.price > limit:
                self.refused(offer, Refusal(PRICE, f"--max-price is {limit:g}"))
            elif (offer.region, offer.type.name, offer.spot) not in self._over_quota:
                yield offer


def _summary(refusal: Refusal) -> str:
    return f"{refusal.kind} ({str(refusal).splitlines()[0]})"
