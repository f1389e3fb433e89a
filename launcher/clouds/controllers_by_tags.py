"""Ending a job's controllers from outside, for a `down` that could not ask them to end the run.

To a controller that lives, released machines look like preempted ones. So it goes first. Its last
request may still bring machines after that, so the job's are then listed again.

The name may be that of a sweep. Its jobs have other names, so they are released here.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ..common.file_tree import remove_tree
from ..errors import CloudError, GpulaunchError
from ..spec.rental import Rental
from ..spec.run import is_name
from ..timeouts import settle_seconds
from .account import Account, Search
from .base import STOPPED, Machine
from .billing import Bill
from .by_tags import Unsaved, UnsavedLedger
from .controllers import Controllers
from .rented import cleanup, controller_tags, listing, release_marker, tags
from .rented.ledger import ControllerLedger
from .rented.service import GONE, Service


class _UnsavedControllerLedger(Unsaved, ControllerLedger):
    pass


class ControllersByTags:
    """The controllers of one job's name at one cloud. Like `JobByTags`, it needs no files."""

    def __init__(self, service: Service, job: str, regions: Sequence[str]) -> None:
        """`regions` are those to search. With none, all are."""
        self._service, self._job, self._regions = service, job, regions
        self._ledgers: dict[str, ControllerLedger] = {}
        self._is_searched = False  # In every region.
        self._found: Search | None = None  # Unless the name is known to be a job's.
        for known in ControllerLedger.of_job(service.name, job):
            self._add(known)

    def search(self, rental: Rental) -> None:
        """Add those that this computer does not know."""
        found = self._found = Account(self._service).search(rental, self._regions)
        self._is_searched = not (found.failures or self._regions)
        for instance in found.controllers:
            new = controller_tags.ledger_from(
                self._service.name, found.account, found.owner, instance
            )
            if new and new.job == self._job:
                self._add(new)

    def spare_namesakes(self, job_id: str) -> None:
        """Leave out any whose job has machines, and is not the one with this id; and sweeps."""
        self._found = None
        for key, ledger in list(self._ledgers.items()):
            if ledger.supervises != job_id and self._has_machines(ledger):
                del self._ledgers[key]

    def machines(self) -> list[Machine]:
        for ledger in self._ledgers.values():
            listing.refresh(self._service, ledger)
        return [m for each in self._ledgers.values() for m in listing.machines(each, False)]

    @property
    def is_sweep(self) -> bool:
        """Whether the search found jobs of a sweep that has the name."""
        return bool(self._found and self._found.of_sweep(self._job))

    def have_no_workers(self) -> bool:
        """Return whether their jobs have no machines, as after the end of a run."""
        return not any(map(self._has_machines, self._ledgers.values()))

    @contextmanager
    def ended(self, say: Callable[[str], None]) -> Iterator[None]:
        """Terminate them before the block, which releases the job, and clean up after it."""
        failure, was_acting = None, False
        for ledger in self._ledgers.values():
            try:
                was_acting |= self._terminate(ledger, say)
            except GpulaunchError as error:  # The machines cost far more, so they must still go.
                failure = error
        listed_by = time.monotonic() + settle_seconds()
        if self._found:
            try:
                self._release_sweep(self._found, None, say)
            except GpulaunchError as error:
                failure = error
        yield
        if was_acting and (left := listed_by - time.monotonic()) > 0:
            if left > 5:
                say(f"Looking again in {left:.0f} s, for what the controller may have rented last.")
            time.sleep(left)
        for ledger in self._ledgers.values():
            self._release_job(ledger, say)
        if failure:
            raise failure
        for ledger in self._ledgers.values():
            cleanup.close(self._service, ledger, say)
            with suppress(OSError):  # Its keys open nothing now, and the next `ls` removes them.
                Controllers(self._service).close(self._job, ledger.job_id)
        for folder in ControllerLedger.damage(self._service.name, self._job):
            if self._is_searched:
                with suppress(OSError):
                    remove_tree(str(folder))

    def _add(self, ledger: ControllerLedger) -> None:
        own = ControllerLedger.own()
        if not own or own.job_id != ledger.job_id:  # It would end itself, and leave all else.
            self._ledgers.setdefault(ledger.job_id, _UnsavedControllerLedger.like(ledger))

    def _terminate(self, ledger: ControllerLedger, say: Callable[[str], None]) -> bool:
        """Return whether it was running."""
        listing.refresh(self._service, ledger)
        is_running = any(each.state != STOPPED for each in ledger.seen.values())
        if is_running and is_name(ledger.supervises):
            release_marker.leave(self._service, self._its_job(ledger, ledger.regions[-1]), say)
        cleanup.undo(self._service, ledger, say)
        cleanup.release(self._service, ledger, list(ledger.seen), say)
        return is_running

    def _release_job(self, ledger: ControllerLedger, say: Callable[[str], None]) -> None:
        """Release all that has the id of the controller's job, in whichever region."""
        if not is_name(ledger.supervises):
            return
        found = Account(self._service).search(Rental(owner=ledger.owner), self._regions)
        regions = {
            region
            for region, instances in found.instances.items()
            if any(each.tags.get(tags.JOB_ID) == ledger.supervises for each in instances)
        }
        for region in sorted({*regions, *ledger.regions[-1:]}):
            cleanup.close(self._service, self._its_job(ledger, region), say)
        for region, error in sorted(found.failures.items()):
            say(f"warning: {region} was not searched again: {str(error).splitlines()[0]}")
        self._release_sweep(found, ledger.supervises, say)

    def _release_sweep(self, found: Search, token: str | None, say: Callable[[str], None]) -> None:
        """Release the jobs of the sweep with this token, or of any sweep that has the name."""
        places = {
            (each.tags[tags.JOB], each.tags[tags.JOB_ID], each.region)
            for each in found.of_sweep(self._job)
            if token is None or tags.sweep_of(each.tags) == (self._job, token)
        }
        cloud, problems = self._service.name, []
        for job, job_id, region in sorted(places):
            bill = Bill(job, job_id, cloud)
            ledger = UnsavedLedger(cloud, job, job_id, found.owner, bill, found.account, [region])
            say(f"Releasing {job}, a job of the sweep {self._job}.")
            try:
                release_marker.leave(self._service, ledger, say)
                cleanup.close(self._service, ledger, say)
            except GpulaunchError as error:  # The others must still go.
                problems.append(f"{job}: {error}")
        if problems:
            raise CloudError(*problems)

    def _has_machines(self, ledger: ControllerLedger) -> bool:
        wanted, sweep = tags.of_owner(ledger.owner), (self._job, ledger.supervises)
        listed = [i for r in ledger.regions[-1:] for i in self._service.instances(r, wanted)]
        return any(
            each.tags.get(tags.JOB_ID) == ledger.supervises or tags.sweep_of(each.tags) == sweep
            for each in listed
            if each.state != GONE
        )

    def _its_job(self, ledger: ControllerLedger, region: str) -> UnsavedLedger:
        cloud, job, job_id = ledger.cloud, ledger.job, ledger.supervises
        bill = Bill(job, job_id, cloud)
        return UnsavedLedger(cloud, job, job_id, ledger.owner, bill, ledger.account, [region])
