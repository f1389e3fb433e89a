"""Listing and releasing a rented job by its tags, when its files on the client cannot be used.

Nothing here waits for a lock or needs to write: the work is done on a ledger that is in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from .. import records, state_dir
from ..common.file_tree import remove_tree
from ..errors import CloudError, UnreadableRecord, UsageError
from ..formatting import count_text
from ..spec.rental import Rental
from ..spec.run import is_name
from .account import Account
from .base import Machine
from .billing import Bill
from .rented import cleanup, listing, release_marker, tags
from .rented.access import Keys, Pin, Secrets
from .rented.ledger import Ledger
from .rented.service import Service


class Unsaved:
    """Keeps a ledger in memory."""

    @classmethod
    def like(cls, ledger: Ledger) -> Self:
        copy = cls.__new__(cls)
        vars(copy).update(vars(ledger))
        return copy

    def save(self) -> None:
        pass

    @contextmanager
    def edit(self, must_save: bool = True) -> Iterator[None]:
        yield

    def remove(self) -> None:
        pass


class UnsavedLedger(Unsaved, Ledger):
    pass


class JobByTags:
    """One job on one cloud that rents machines. `find` comes before `machines` and `release`."""

    def __init__(self, service: Service, job: str) -> None:
        self.cloud, self.job = service.name, job
        self.folder = state_dir.home() / self.cloud / job
        self._record = self.folder / "job.json"
        self._service = service
        self._ledger: Ledger | None = None

    @property
    def has_keys(self) -> bool:
        """Whether this computer made the job."""
        return Keys(self.folder).login.exists()

    @property
    def job_id(self) -> str | None:
        return self._ledger.job_id if self._ledger else None

    def damage(self) -> list[str]:
        """Return what is wrong with each of the job's records that cannot be read."""
        kinds: dict[Path, type] = dict.fromkeys(self._pins(), Pin)
        kinds |= {self._record: Ledger, self.folder / "secrets.json": Secrets}
        found = [records.why_unreadable(path, kind) for path, kind in kinds.items()]
        if self.has_keys and not self._record.exists():
            found.append(f"the record {self._record} is missing")
        return list(filter(None, found))

    def find(self, rental: Callable[[], Rental], regions: Sequence[str] = ()) -> bool:
        """Work out which of the cloud's jobs it is. Returns False if none can be told to be it.

        `rental` is asked for the owner only if the ledger no longer says.
        """
        if known := self._stored():
            self._ledger = UnsavedLedger.like(known)
        else:
            self._ledger = self._search(rental, regions)
        return bool(self._ledger)

    def machines(self) -> list[Machine]:
        assert self._ledger
        listing.refresh(self._service, self._ledger)
        return listing.machines(self._ledger, with_pins=False)

    def release(self, may_be_renting: bool, say: Callable[[str], None]) -> None:
        """Remove all that it has in the cloud. A process here that `may_be_renting` then stops."""
        assert self._ledger
        if may_be_renting or not self.has_keys:
            release_marker.leave(self._service, self._ledger, say)
        cleanup.close(self._service, self._ledger, say)

    def forget(self) -> None:
        """Delete the job's keys and keep its bill. Raises OSError if its folder has to stay."""
        if not self.folder.exists():
            return
        stored = self._stored()
        if stored and self.job_id not in (None, stored.job_id):
            return  # A new job has taken the name.
        locks = (f"job-{self.job}", f"ledger-{self.cloud}-{self.job}")
        # It would need the ledger to give back what its request has rented.
        if any(map(state_dir.is_locked, locks)) or (stored and stored.pending):
            raise BlockingIOError("another process may still be working on it")
        if stored and self._ledger and self._ledger.bill.spans:
            self._ledger.bill.archive()
        elif not stored and self._record.exists():
            name = f"{self.job_id or self.cloud}.unreadable"
            self._record.replace(state_dir.folder("bills", self.job) / name)
        remove_tree(str(self.folder))

    def _stored(self) -> Ledger | None:
        with suppress(UnreadableRecord, OSError):
            return Ledger.load(self.cloud, self.job)
        return None

    def _pins(self) -> list[Path]:
        return sorted(self.folder.glob("i-*.json"))

    def _search(self, rental: Callable[[], Rental], regions: Sequence[str]) -> Ledger | None:
        job_id, owner, account = (
            records.salvage(self._record, key) for key in ("job_id", "owner", "account")
        )
        chosen = replace(Rental(), owner=owner) if owner else rental()
        found = Account(self._service).search(chosen, regions)
        logged_in = {path.stem for path in self._pins()}
        places: dict[str, str] = {}  # The region of each job that it may be.
        for each in found.holdings:
            its_id = each.tags.get(tags.JOB_ID, "")
            is_known = its_id == job_id if job_id else each.id in logged_in
            is_named = each.tags.get(tags.JOB) == self.job and is_name(its_id)
            if is_named and (is_known or not (job_id or logged_in)):
                places[its_id] = each.region
        if len(places) > 1:
            raise UsageError(
                f"you have {count_text(len(places), 'job')} called {self.job}, "
                f"in {', '.join(sorted(places.values()))}",
                f"Choose one: gpulaunch down {self.job} --cloud {self.cloud} --region REGION",
            )
        if places:
            job_id, region = places.popitem()
            where = [region]
        elif found.failures:
            region, error = min(found.failures.items())
            raise CloudError(f"{self.job} was not found, and {region} was not searched: {error}")
        elif job_id and owner and account == found.account and not regions:
            where = list(found.instances)  # Its machines are gone, but may have left something.
        else:
            return None
        bill = Bill(self.job, job_id, self.cloud)
        return UnsavedLedger(self.cloud, self.job, job_id, found.owner, bill, found.account, where)
