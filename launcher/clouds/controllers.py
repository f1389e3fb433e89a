"""Rented controllers: the small on-demand machines on which runs are supervised.

A controller is rented like a job of one machine, with a ledger, keys and tags of its own. So it
boots while its job's machines do, and nothing that lists or releases those can touch it.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace

from .. import records, state_dir
from ..errors import CloudError, GpulaunchError, JobError, MachineError, NoCapacity, Unreachable
from ..formatting import duration_text, money_text
from ..spec.rental import Rental
from ..timeouts import boot_seconds, controller_grace_seconds
from .account import Account
from .base import RUNNING, STOPPED, Machine, Observer, Preview
from .billing import Bill
from .rented import (
    access,
    cleanup,
    controller_lifetime,
    controller_links,
    controller_tags,
    limits,
    listing,
    offers,
    power,
    requirements,
    ssh_ranges,
    timing,
)
from .rented.access import Keys
from .rented.ledger import OWN_CONTROLLER, Closed, ControllerLedger, Ledger, MachineTemplate
from .rented.renting import Renting
from .rented.service import STOPPING, Image, InstanceType, Offer, Refusal, Service

_IMAGE = "controller"
# What a controller takes over from its job's settings. It has the default of all others.
_INHERITED = (
    *("owner", "tag", "encrypt_disk", "key_pair", "pip_mirror", "conda_mirror", "bandwidth"),
    *("subnet", "security_group", "ssh_range", "private_ip", "jump_host", "proxy_command"),
)
_FETCH_SECONDS = 6 * 3600  # For which a controller that was started again stays on.
_NOBODY = Observer()


class Controllers:
    """The controllers at one cloud. `Connection(cloud, machine)` logs in to one."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.cloud = service.name

    # On the client.

    def preview(self, job: str, rental: Rental, *, patience: float, online: bool) -> Preview:
        """Say what `rent` would do and cost. Unless `online`, it needs no credentials."""
        if not online:
            return self._dry_run(job, rental, patience)
        own = self._rental(rental, self._region(job, rental), "", patience)
        offer = requirements.candidates(self._service, own, 1).offers[0]
        price = "its price is unknown, and is left out of the cost"
        if offer.price is not None:
            price = f"{money_text(offer.price, offer.currency)} an hour more, within any --max-cost"
        what = f"A controller, on-demand {offer.type.name} in {offer.region}"
        return Preview([], cost=[f"{what}: {price}.", *self._fate(own)])

    def rent(
        self,
        job: str,
        controller_id: str,
        rental: Rental,
        *,
        job_id: str,
        role: str,
        patience: float,
        observer: Observer = _NOBODY,
    ) -> Machine:
        """Return a running controller for the job that has this `rental`. Safe to repeat.

        `job_id` is the id that the job gets if it is new. `patience` is the most seconds for which
        it may rightly have no machines. An hour after that, the controller ends by itself.
        """
        say = observer.say
        observer = Observer(lambda text: say(f"Controller: {text}"), observer.check)
        with self._lock(controller_id):
            ledger = self._resumed(job, controller_id, observer)
            if not ledger:
                own = self._rental(rental, self._region(job, rental), role, patience)
                existing = Ledger.load(self.cloud, job)
                job_id = existing.job_id if existing and existing.seen else job_id
                ledger = self._rent(job, job_id, controller_id, own, observer)
            [machine] = listing.machines(ledger)
            pin = Keys(ledger.folder).pin(machine.id)
            assert pin and pin.facts
            login = controller_tags.of_login(pin.facts.user, pin)
            self._service.tag(machine.region, machine.id, login)
            self._charge(ledger)
        return machine if machine.state == RUNNING else self.start(machine, observer)

    def admit(self, machine: Machine) -> None:
        """Let the controller reach its job's machines, and fit the job's deadline to its price."""
        ledger = self._ledger(machine)
        self._charge(ledger)
        if not (job := Ledger.load(self.cloud, machine.job)):
            return  # `controller_links.join` does this for a job that comes later.
        assert ledger.template
        rental = (job.template or ledger.template).rental
        missing = controller_links.missing_ranges(
            self._service, job, ledger, rental, job.regions[-1:]
        )
        if missing and job.template:
            ssh_ranges.allow(self._service, job, missing)
        with job.edit():
            job.allowed_ranges += ssh_ranges.not_covered(missing, job.allowed_ranges)
            before = job.deadline
            if job.seen:
                job.deadline = limits.deadline_with(job, rental.max_price)
        if job.deadline != before:
            with suppress(JobError):  # The supervisor ends the run by the ledger's deadline.
                limits.publish(self._service, job)

    def files(self, machine: Machine) -> dict[str, bytes]:
        """Return what the controller's launcher needs, by path in its $GPULAUNCH_HOME."""
        stored = {"version": records.FORMAT, **records.encode(self._ledger(machine))}
        return {OWN_CONTROLLER: json.dumps(stored).encode()}

    def variables(self, machine: Machine) -> dict[str, str]:
        """Return the variables with which the controller's launcher acts as the client would."""
        ledger = self._ledger(machine)
        assert ledger.template
        region = self._service.default_region() or machine.region
        of_cloud = self._service.variables(region, ledger.template.rental.role)
        return {"GPULAUNCH_OWNER": ledger.owner, **of_cloud}

    def host_variables(self, owner: str) -> dict[str, str]:
        """Return the same for a controller on a host, which has credentials of its own."""
        region = self._service.default_region()
        of_cloud = self._service.variables(region, role="") if region else {}
        return {"GPULAUNCH_OWNER": owner, **{name: v for name, v in of_cloud.items() if v}}

    def known(self, job: str | None = None, *, online: bool = True) -> list[Machine]:
        """Return the controllers that this computer knows and that exist, of one job or of all."""
        found = []
        for ledger in ControllerLedger.of_job(self.cloud, job):
            with suppress(Closed):
                if online:
                    self._refresh(ledger)
                found += listing.machines(ledger)
        return found

    def damage(self, job: str) -> list[str]:
        """Return what is wrong with the record of each controller that `known` has to leave out."""
        return list(ControllerLedger.damage(self.cloud, job).values())

    def find(self, job: str, rental: Rental, regions: Sequence[str] = ()) -> list[Machine]:
        """Search by tags for the job's controllers, of `rental.owner` or else of the user.

        They are `known` from then on. One from another computer takes the user's own SSH key.
        """
        account = Account(self._service)
        search = account.search(rental, regions)
        account.adopt(replace(search, instances={}, gateways=[]), job)
        found = [m for m in self.known(job) if self._ledger(m).owner == search.owner]
        if search.failures and not found:
            region, error = min(search.failures.items())
            raise CloudError(f"{job} was not found, and {region} was not searched: {error}")
        return found

    def start(self, machine: Machine, observer: Observer = _NOBODY) -> Machine:
        """Start a stopped controller for a few hours, and return it once it accepts logins."""
        ledger = self._ledger(machine)
        deadline = time.time() + max(_FETCH_SECONDS, ledger.patience)
        with self._lock(ledger.job_id):
            is_stopped = self._await_rest(ledger, machine, observer)
            try:
                release = deadline + controller_lifetime.RELEASE_DELAY_SECONDS
                self._service.set_expiry(machine.region, [machine.id], release)
                with ledger.edit():
                    ledger.deadline = deadline
                    ledger.bill.open([machine.id], machine.price, time.time())
                if is_stopped:
                    self._service.start(machine.region, [machine.id])
                return self._give_deadline(ledger, machine, observer)
            except BaseException as error:
                if is_stopped:
                    power.stop(self._service, ledger, [machine])
                if isinstance(error, Refusal):
                    problem = f"could not start {machine.label}: {error}"
                    raise NoCapacity(problem, "Try again later.") from None
                raise

    def login_advice(self, machine: Machine) -> str:
        """Return what to try if a running controller does not answer, or ""."""
        template = self._ledger(machine).template
        if template and template.rental.ssh_range == Rental().ssh_range:
            return ""
        where = "" if template else ", on the computer that started the run"
        return (
            f"If this computer's address is outside --ssh-range{where}: "
            f"gpulaunch allow {machine.job} ADDRESS"
        )

    def stop(self, machine: Machine) -> None:
        """Stop it, so that only its disk bills."""
        ledger = self._ledger(machine)
        with self._lock(ledger.job_id):
            power.stop(self._service, ledger, [machine])
            self._charge(ledger)

    def release(self, machine: Machine) -> None:
        """Terminate it, with its disk, and see it go. Releasing what is gone succeeds."""
        self.close(machine.job, machine.job_id)

    def close(self, job: str, controller_id: str | None = None) -> None:
        """Release one of a job's controllers, or all, even those that are still on their way."""
        for known in ControllerLedger.of_job(self.cloud, job):
            if controller_id in (None, known.job_id):
                with self._lock(known.job_id):
                    if ledger := known.stored():
                        self._close(ledger, _NOBODY)

    def tag_login(self, machine: Machine) -> None:
        """Put the host key of one of the job's machines in a tag, for `tagged_logins`."""
        _, _, pin = access.current(self.cloud, machine)
        login = controller_tags.of_login(machine.facts.user, pin)
        self._service.tag(machine.region, machine.id, login)

    @contextmanager
    def tagged_logins(self, job: str) -> Iterator[None]:
        """Within the block, the machines that a lost controller has rented can be logged in to.

        Of their facts only the folders are known, so those pins are not kept.
        """
        ledger, guessed = Ledger.load(self.cloud, job), []
        try:
            for instance in listing.refresh(self._service, ledger) if ledger else ():
                assert ledger
                keys = Keys(ledger.folder)
                if not keys.pin(instance.id) and (pin := controller_tags.pin_from(instance)):
                    guessed.append((keys, instance.id))
                    keys.set_pin(instance.id, pin)
            yield
        finally:
            for keys, key in guessed:
                keys.drop_pin(key)

    # On the controller. Anywhere else, these do nothing.

    def keep_alive(self, warn: Callable[[str], None] = _NOBODY.say) -> None:
        """Renew the controller's deadline, in a thread, while a job here has machines."""
        if own := ControllerLedger.own():
            lifetime = controller_lifetime.Lifetime(self._service, own, warn)
            threading.Thread(target=lifetime.keep_alive, daemon=True).start()

    def retire(self, keep_disk: bool, warn: Callable[[str], None] = _NOBODY.say) -> None:
        """Terminate the controller, or with `keep_disk` stop it. This process ends with it.

        Where machines that stay need its limit enforcer, it first waits until they bill no more.
        """
        if own := ControllerLedger.own():
            controller_lifetime.Lifetime(self._service, own, warn).retire(keep_disk)

    def _rental(self, of_job: Rental, region: str, role: str, patience: float) -> Rental:
        if of_job.nat_gateway:  # It stays in the public subnet, where it needs a public address.
            of_job = replace(of_job, private_ip=False, jump_host="", proxy_command="")
        return Rental(
            **{name: getattr(of_job, name) for name in _INHERITED},
            region=(region,),
            instance_type=of_job.controller_type or tuple(self._service.controller_types),
            image=_IMAGE,
            disk_size=of_job.controller_disk_size,
            role=role,
            efa=False,
            max_time=patience + controller_grace_seconds(),
            idle_timeout=None,
        )

    def _region(self, job: str, rental: Rental) -> str:
        """Return where the job is, or else where it is likeliest to be."""
        if (ledger := Ledger.load(self.cloud, job)) and ledger.seen:
            return ledger.regions[-1]
        regions = offers.real_regions(self._service, rental)
        if len(regions) == 1:
            return regions[0]
        return requirements.candidates(self._service, rental, 1).offers[0].region

    def _dry_run(self, job: str, rental: Rental, patience: float) -> Preview:
        service = self._service
        named = offers.named_regions(service, rental)
        region = named[0] if len(named) == 1 and offers.ALL_REGIONS not in named else "<region>"
        own = self._rental(rental, region, "<role>", patience)
        entry = offers.image_entry(service, _IMAGE)
        image = Image(f"<id of {entry.source(region) or _IMAGE}>", user=entry.user or "<user>")
        kind = InstanceType(own.instance_type[0])
        template = MachineTemplate(own, image, _IMAGE, "", kind, fabric=False, is_cluster=False)
        owner = rental.owner or "<owner>"
        ledger = ControllerLedger(self.cloud, job, "<controller id>", owner, Bill("", "", ""))
        ledger.supervises = "<job id>"
        offer = Offer(region, "<zone>", kind, spot=False)
        deadline = round(time.time() + (own.max_time or 0))
        order = requirements.order(service, ledger, template, offer, [0], deadline, None)
        requests = [{"region": region, **request} for request in service.preview_requests(order)]
        types = ", ".join(own.instance_type)
        return Preview([], requests, [f"A controller: the cheapest of {types}.", *self._fate(own)])

    def _fate(self, own: Rental) -> list[str]:
        """Return how a controller ends, and the longest that it can bill after the machines."""
        stuck = f"it stops {duration_text(own.max_time or 0)} after the last machine"
        if not self._service.power_off_ends_billing:
            later = duration_text(controller_lifetime.RELEASE_DELAY_SECONDS)
            stuck += f", or else {self._service.title} releases it {later} later"
        return [
            "It ends with the run. If the results are nowhere else then, it is stopped, and its "
            f"{own.disk_size} GB disk bills until `gpulaunch attach` or `gpulaunch down`.",
            f"If it is stuck, {stuck}.",
        ]

    def _resumed(self, job: str, controller_id: str, observer: Observer) -> ControllerLedger | None:
        """Return the ledger of a controller that an earlier try has rented, if that exists."""
        if not (ledger := ControllerLedger.read(self.cloud, job, controller_id)):
            return None
        if ledger.template:
            Renting(self._service, ledger, observer).resume([0], ledger.template.rental)
        listing.refresh(self._service, ledger)
        if ledger.seen:
            return ledger
        self._close(ledger, observer)
        return None

    def _rent(
        self, job: str, job_id: str, controller_id: str, own: Rental, observer: Observer
    ) -> ControllerLedger:
        def choose() -> requirements.Candidates:
            return requirements.candidates(self._service, own, 1)

        found = choose()
        bill = Bill(job, controller_id, self.cloud)
        ledger = ControllerLedger(self.cloud, job, controller_id, found.owner, bill, found.account)
        ledger.supervises, ledger.patience = job_id, own.max_time or 0
        if supervised := Ledger.load(self.cloud, job):  # The client's address may be among them.
            ledger.allowed_ranges = supervised.allowed_ranges
        ledger.save()
        try:
            Renting(self._service, ledger, observer).rent([0], own, found, choose)
        except BaseException:
            if not ledger.pending:  # Else the clean-up has just failed, and the error says so.
                with suppress(GpulaunchError):  # What is left costs nothing, and `gc` finds it.
                    self._close(ledger, observer)
            raise
        return ledger

    def _refresh(self, ledger: ControllerLedger) -> None:
        """Ask the cloud about a controller. If it has gone, remove what it has left."""
        for instance in listing.refresh(self._service, ledger):
            controller_tags.pin_login(ledger, instance)
        self._charge(ledger)
        if not (ledger.seen or ledger.pending or state_dir.is_locked(_lock_name(ledger.job_id))):
            self.close(ledger.job, ledger.job_id)

    def _close(self, ledger: ControllerLedger, observer: Observer) -> None:
        cleanup.close(self._service, ledger, observer.say)
        self._charge(ledger)
        with suppress(OSError):
            ledger.folder.parent.rmdir()

    def _charge(self, ledger: ControllerLedger) -> None:
        # A job whose own record is damaged or cannot be written must not keep its controller on.
        with suppress(GpulaunchError, OSError):
            controller_links.charge(ledger)

    def _await_rest(self, ledger: ControllerLedger, machine: Machine, observer: Observer) -> bool:
        """Wait for a controller that is stopping. Return whether it is stopped."""
        for _ in timing.tries(boot_seconds()):
            observer.check()
            if self._state(ledger, machine) != STOPPING:
                break
        return ledger.seen[machine.id].state in (STOPPED, STOPPING)

    def _give_deadline(
        self, ledger: ControllerLedger, machine: Machine, observer: Observer
    ) -> Machine:
        """Log in as soon as it runs, and tell its watchdog."""
        problem = "it does not run"
        for _ in timing.tries(boot_seconds()):
            observer.check()
            if self._state(ledger, machine) == RUNNING:
                machine = listing.machine(ledger, ledger.seen[machine.id])
                try:
                    limits.tell(ledger, machine)
                    return machine
                except Unreachable as error:
                    problem = str(error)
        late = f"{machine.label} did not accept a login within {duration_text(boot_seconds())}"
        raise MachineError(late, problem, self.login_advice(machine))

    def _state(self, ledger: ControllerLedger, machine: Machine) -> str:
        listing.refresh(self._service, ledger)
        if machine.id not in ledger.seen:
            raise MachineError(f"{machine.label} is gone")
        return ledger.seen[machine.id].state

    def _ledger(self, machine: Machine) -> ControllerLedger:
        if not (ledger := ControllerLedger.read(self.cloud, machine.job, machine.job_id)):
            raise MachineError(f"{machine.label} is gone")
        return ledger

    def _lock(self, controller_id: str) -> AbstractContextManager[None]:
        return state_dir.lock(_lock_name(controller_id))


def _lock_name(controller_id: str) -> str:
    return f"job-controller-{controller_id}"
