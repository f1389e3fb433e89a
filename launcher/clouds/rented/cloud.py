"""A cloud that rents machines, built on its `Service`."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ... import state_dir
from ...errors import GpulaunchError, MachineError, NoCapacity, UsageError
from ...formatting import money_text
from ...remote.channel import Channel
from ...remote.openssh import OpenSsh
from ...spec.rental import Rental
from ..base import STOPPED, Machine, Needs, Observer, Preview, Request, difference
from ..billing import Bill
from ..capabilities import CAPABILITIES
from . import (
    access,
    boot,
    cleanup,
    controller_links,
    enforcer,
    listing,
    nat,
    offers,
    power,
    previews,
    release_marker,
    requirements,
    ssh_ranges,
    tags,
    volumes,
)
from .ledger import Closed, Ledger
from .renting import Renting
from .requirements import Candidates
from .service import GONE, Service

_FRESH_SECONDS = 10  # One command may plan twice and then create; it need ask only once.
_asked: dict[tuple[Path, str, Rental, int], tuple[float, Candidates]] = {}


class RentedCloud:
    """A `Cloud` that rents machines. All that differs between providers is in its `Service`."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.name = service.name
        self.capabilities = CAPABILITIES[service.name]

    def ledger(self, job: str) -> Ledger | None:
        return Ledger.load(self.name, job)

    def machines(self, job: str | None = None, *, online: bool = True) -> list[Machine]:
        found = []
        ledgers = [self.ledger(job)] if job else Ledger.every(self.name)
        for ledger in filter(None, ledgers):
            with suppress(Closed):
                if online:
                    listing.refresh(self.service, ledger)
                found += listing.machines(ledger)
        return found

    def preview(self, job: str, request: Request, *, online: bool) -> Preview:
        rental = request.rental
        indexes = range(request.count or 1)
        nat.check(self.service, request)
        if online:
            found = self._candidates(rental, len(indexes))
            seen = previews.online(self.service, rental, indexes, found)
            return nat.with_prices(self.service, request, found, seen)
        return previews.offline(self.service, job, rental, indexes, None, request.has_controller)

    def preview_reuse(
        self,
        job: str,
        request: Request,
        existing: Sequence[Machine],
        missing: Sequence[int],
        online: bool,
    ) -> Preview:
        ledger = _with_keys(self._ledger_of(self.machines(job, online=False)[0]))
        assert ledger.template
        seen = Preview([])
        rental = _for_more(ledger.template.rental, request.rental)
        mounts = replace(
            rental,
            volumes=request.rental.volumes or rental.volumes,
            shared_fs=request.rental.shared_fs or rental.shared_fs,
        )
        if missing and online:
            zone = next(iter(ledger.seen.values())).zone
            found = requirements.more_like(self.service, ledger, zone, elsewhere=False)
            if not found.offers:
                raise NoCapacity(f"{zone} no longer offers the machines of {job}")
            seen = previews.online(self.service, rental, missing, found, ledger)
        elif missing:
            seen = previews.offline(self.service, job, mounts, missing, ledger)
        elif not online:
            steps = volumes.preview_requests(
                self.service, ledger.regions[-1], ledger.owner, request.rental
            )
            seen = Preview([], steps)
        notes = [*seen.notes, *_range_notes(ledger, request.rental)]
        if not set(request.rental.tag) <= set(rental.tag):
            notes.append("It keeps the tags that it was made with, and so do any new machines.")
        return replace(seen, notes=notes, cost=[*self.start_cost(existing), *seen.cost])

    def why_unsuitable(self, machines: Sequence[Machine], request: Request) -> str:
        rental = request.rental
        first = machines[0]
        if request.on_demand_only and any(machine.spot for machine in machines):
            return "exists with spot machines, and on-demand ones are wanted"
        ledger = self.ledger(first.job)
        kind = ledger.template.type if ledger and ledger.template else None
        if kind and not offers.matching([kind], replace(rental, instance_type=(kind.name,))):
            return f"exists with the GPUs {kind.gpu}:{kind.gpus}, not {rental.gpus}"
        regions = () if offers.ALL_REGIONS in rental.region else rental.region
        return difference(first, rental, region=regions, zone=rental.zone)

    def why_cannot_add(self, beside: Machine, request: Request) -> str:
        return ""

    def check(self, needs: Needs) -> None:
        """What an image has is asked of the machines, after set-up."""

    def resume(self, job: str, request: Request, observer: Observer) -> None:
        """Finish or take back the request that a killed launcher left for this job."""
        if ledger := self.ledger(job):
            indexes = range(request.count or 1)
            Renting(self.service, ledger, observer).resume(indexes, request.rental)

    def create(self, job: str, job_id: str, request: Request, observer: Observer) -> list[Machine]:
        service = self.service
        rental = request.rental
        count = request.count or 1
        nat.check(service, request)
        found = self._candidates(rental, count)
        _asked.clear()
        bill, regions, template = Bill(job, job_id, self.name), [], None
        if ledger := self.ledger(job):  # Its machines are gone, but it may have left something.
            # A client that has handed the wait over shares this job's keys. It would delete its
            # own if it saw the job end.
            is_same = ledger.job_id == job_id
            cleanup.close(service, ledger, observer.say, keep_ledger=is_same)
            if is_same:
                bill, regions, template = ledger.bill, ledger.regions, ledger.template
        for region in dict.fromkeys(offer.region for offer in found.offers):
            named = service.instances(region, {tags.OWNER: found.owner, tags.JOB: job})
            if any(instance.state != GONE for instance in named):
                raise boot.name_taken(service, job, region)
        ledger = Ledger(self.name, job, job_id, found.owner, bill, found.account, regions, template)
        ledger.max_cost = rental.max_cost
        ledger.idle_timeout = rental.idle_timeout
        ledger.save()
        controller_links.set_handed_over(self.name, job, False)
        controller_links.join(service, ledger, rental, {offer.region for offer in found.offers})
        try:
            self._make_keys(ledger, found)
            again = partial(requirements.candidates, service, rental, count)
            Renting(service, ledger, observer).rent(range(count), rental, found, again)
            boot.refuse_twin(service, ledger, ledger.regions[-1])
        except BaseException as error:
            goes_on = request.has_fallback and isinstance(error, NoCapacity)
            # With a pending request, the clean-up has just failed, and the error says so.
            if not (ledger.pending or goes_on):
                self._give_up(ledger, observer)
            raise
        return listing.machines(ledger)

    def add(
        self,
        beside: Machine,
        indexes: Sequence[int],
        request: Request,
        observer: Observer,
        *,
        leaving: Sequence[Machine] = (),
        elsewhere: bool = False,
    ) -> list[Machine]:
        ledger = _with_keys(self._ledger_of(beside))
        assert ledger.template
        renting = Renting(self.service, ledger, observer)
        renting.resume(indexes, ledger.template.rental)
        listing.refresh(self.service, ledger)
        if missing := sorted(set(indexes) - set(map(ledger.index_of, ledger.seen.values()))):
            choose = partial(requirements.more_like, self.service, ledger, beside.zone, elsewhere)
            rental = _for_more(ledger.template.rental, request.rental)
            renting.rent(missing, rental, choose(), choose, {machine.id for machine in leaving})
        return [machine for machine in listing.machines(ledger) if machine.index in indexes]

    def check_not_released(self, job: str) -> None:
        if ledger := self.ledger(job):
            release_marker.check(self.service, ledger)

    def mark_released(self, job: str) -> None:
        """Keep the computer that rents for the job from renting again, if that is not this one."""
        ledger = self.ledger(job)
        if ledger and (not ledger.template or controller_links.is_handed_over(self.name, job)):
            release_marker.leave(self.service, ledger, Observer().say)

    def set_handed_over(self, job: str, is_handed_over: bool) -> None:
        """Leave the job's limits to a controller, or enforce them from this computer again."""
        was_handed_over = controller_links.is_handed_over(self.name, job)
        controller_links.set_handed_over(self.name, job, is_handed_over)
        if was_handed_over and (ledger := self.ledger(job)) and ledger.template:
            enforcer.ensure(self.service, ledger)

    def renumber(self, machine: Machine, index: int) -> Machine:
        ledger = self._ledger_of(machine)
        self.service.tag(machine.region, machine.id, {tags.INDEX: str(index)})
        with ledger.edit():
            ledger.indexes[machine.id] = index
        return replace(machine, facts=replace(machine.facts, index=index))

    def connect(self, machine: Machine) -> Channel:
        if not machine.is_controller:
            enforcer.ensure(self.service, access.current(self.name, machine)[0])
        return boot.connect(self.name, machine)

    def ssh(self, machine: Machine) -> OpenSsh:
        return access.open_ssh(*access.current(self.name, machine)[:2])

    def start_cost(self, machines: Sequence[Machine]) -> list[str]:
        stopped = [machine for machine in machines if machine.state == STOPPED]
        if not stopped:
            return []
        if all(machine.price == 0 for machine in stopped):
            return [f"Starting {len(stopped)} x {stopped[0].instance_type} again: prepaid."]
        prices = [machine.price for machine in stopped if machine.price]
        rate = money_text(sum(prices) if len(prices) == len(stopped) else None, stopped[0].currency)
        return [f"Starting {len(stopped)} x {stopped[0].instance_type} again: {rate} an hour."]

    def start(self, machines: Sequence[Machine], observer: Observer) -> None:
        controller_links.set_handed_over(self.name, machines[0].job, False)
        power.start(self.service, self._ledger_of(machines[0]), machines, observer)

    def check_stop(self, machines: Sequence[Machine]) -> None:
        power.check_stop(self.service, machines)

    def stop(self, machines: Sequence[Machine]) -> None:
        power.stop(self.service, self._ledger_of(machines[0]), machines)

    def release(self, machines: Sequence[Machine]) -> None:
        self._release(machines, is_for_good=True)

    def destroy(self, machine: Machine) -> None:
        self._release([machine], is_for_good=False)

    def _release(self, machines: Sequence[Machine], is_for_good: bool) -> None:
        ledger = self.ledger(machines[0].job) if machines else None
        if ledger and ledger.job_id == machines[0].job_id:
            if is_for_good:
                self.mark_released(ledger.job)
            ids = [machine.id for machine in machines]
            cleanup.release(self.service, ledger, ids, Observer().say)

    def forget(self, machine: Machine) -> None:
        raise UsageError(f"{machine.label} costs money, so it cannot be forgotten")

    def close(self, job: str, job_id: str | None) -> None:
        if (ledger := self.ledger(job)) and job_id in (None, ledger.job_id):
            cleanup.close(self.service, ledger, Observer().say)

    def logdir_root(self, machine: Machine) -> str:
        return f"{machine.facts.home}/gpulaunch-logs"

    def _candidates(self, rental: Rental, count: int) -> Candidates:
        key = (state_dir.home(), self.name, rental, count)
        if key not in _asked or time.monotonic() > _asked[key][0]:
            found = requirements.candidates(self.service, rental, count)
            _asked[key] = (time.monotonic() + _FRESH_SECONDS, found)
        return _asked[key][1]

    def _make_keys(self, ledger: Ledger, found: Candidates) -> None:
        """Give a new job its keys, and the template that says that they are here.

        A wait for capacity is handed to a controller with both, though no request may be sent.
        """
        first = found.offers[0]
        access.Keys(ledger.folder).secrets(self.service.key_kind)
        with ledger.edit():
            ledger.template = found.template(first)
            ledger.regions = ledger.regions or [first.region]

    def _give_up(self, ledger: Ledger, observer: Observer) -> None:
        """The error that led here matters more than one about leftovers that cost nothing."""
        try:
            cleanup.close(self.service, ledger, observer.say)
        except GpulaunchError as error:
            if ledger.bill.spans or ledger.bill.nat_gateway:
                observer.say(f"warning: {error}")

    def _ledger_of(self, machine: Machine) -> Ledger:
        ledger = self.ledger(machine.job)
        if not ledger or ledger.job_id != machine.job_id:
            raise MachineError(f"{machine.label} is gone")
        return ledger


def _for_more(first: Rental, now: Rental) -> Rental:
    """More machines are like the first, but the user may be more patient, or pay less."""
    max_price = min(filter(None, [first.max_price, now.max_price]), default=None)
    return replace(first, wait_for_capacity=now.wait_for_capacity, max_price=max_price)


def _range_notes(ledger: Ledger, wanted: Rental) -> list[str]:
    """Say that a job that exists does not take a new --ssh-range."""
    new = ",".join(ssh_ranges.not_covered(wanted.ssh_range, ledger.ssh_ranges))
    if not new or wanted.ssh_range == Rental().ssh_range or wanted.security_group:
        return []
    old = ",".join(ledger.ssh_ranges)
    return [f"It keeps its --ssh-range, {old}. To add to that: gpulaunch allow {ledger.job} {new}"]


def _with_keys(ledger: Ledger) -> Ledger:
    if not ledger.template:
        raise UsageError(
            f"the keys to {ledger.job} are not on this computer, so it cannot be used here",
            f"Choose another name, or release it: gpulaunch down {ledger.job}",
        )
    return ledger
