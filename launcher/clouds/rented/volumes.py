"""Data disks and shared file systems. They outlive jobs, and bill until the user deletes them.

Their tags are not the owner tag of machines, so that no clean-up of a job takes them.

A set's disks are interchangeable copies, and the cloud's refusal to attach one twice is the only
lock.
"""

import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import CloudError, GpulaunchError, UsageError
from ...spec.rental import Rental
from ...timeouts import settle_seconds
from ..base import Machine, Observer
from . import tags
from .service import GONE, FileSystem, Recipe, Service, Volume
from .timing import tries

OWNER_TAG = "gpulaunch-keeper"
SET_TAG = "gpulaunch-volumes"

FREE, ATTACHED, BUSY = "free", "attached", "busy"
EACH_MACHINE = "for each machine that has no disk yet"

_LONGEST_NOTICE = 8  # In settling times: a machine that is replaced keeps its disk until it goes.
_OVERTAKEN = ("VolumeInUse", "IncorrectState", "IncorrectDiskStatus", "InvalidVolume.NotFound")
_sharing = threading.Lock()


class Volumes:
    """One owner's data disks and shared file systems in one region."""

    def __init__(self, service: Service, region: str, owner: str) -> None:
        self.cloud = service.name
        self.region = region
        self._owner = owner
        self._service = service
        self._storage = service.storage(region)

    def disks(self, name: str = "") -> list[Volume]:
        """Return the disks of the set with this name, or of all sets."""
        wanted = {OWNER_TAG: self._owner, SET_TAG: name} if name else {OWNER_TAG: self._owner}
        return sorted(self._storage.volumes(wanted), key=lambda d: (d.name, d.zone, d.id))

    def file_systems(self) -> list[FileSystem]:
        return self._storage.file_systems(self._owner)

    def jobs(self) -> dict[str, str]:
        """Return the job of each of the owner's living instances, by the instance's id."""
        found = self._service.instances(self.region, {tags.OWNER: self._owner})
        return {i.id: i.tags.get(tags.JOB, "") for i in found if i.state != GONE}

    def create(self, recipe: Recipe, count: int) -> list[Volume]:
        """Make `count` more disks. Returns them once they are listed and ready."""
        made: set[str] = set()
        see = f"See: {volumes_command(self.cloud, self.region)}"
        try:
            for _ in range(count):
                labels = {**recipe.tags, OWNER_TAG: self._owner, SET_TAG: recipe.name}
                made.add(self._storage.create_volume(recipe, labels, secrets.token_hex(16)))
        except CloudError as error:
            note = f"{len(made)} were made before that, and bill. {see}" if made else ""
            raise CloudError(str(error), note, code=error.code) from None
        for _ in tries(10 * settle_seconds()):
            ready = [disk for disk in self.disks() if disk.id in made and disk.state != BUSY]
            if len(ready) == count:
                return ready
        raise CloudError("the disks were made, and bill, but are not ready", see)

    def delete_disk(self, disk: Volume) -> None:
        self._storage.delete_volume(disk)

    def delete_file_system(self, system: FileSystem) -> None:
        self._storage.delete_file_system(system.id)

    def claim(self, name: str, machine: Machine, observer: Observer) -> Volume:
        """Return the set's disk that the machine has, or attach a free one: they are all copies."""
        problem = ""
        has_said = False
        for _ in tries(_LONGEST_NOTICE * settle_seconds()):
            observer.check()
            found = self.disks()
            if own := next((disk for disk in found if disk.holder == machine.id), None):
                if own.name != name:
                    raise UsageError(
                        f"{machine.label} has a disk of {own.name} at /data, not {name}"
                    )
                return own
            found = [disk for disk in found if (disk.name, disk.zone) == (name, machine.zone)]
            if not found:
                raise UsageError(f"{self._owner} has no disks called {name} in {machine.zone}")
            # Machines ask at the same time, so each starts at another disk.
            start = machine.index % len(found)
            if free := [disk for disk in found[start:] + found[:start] if disk.state == FREE]:
                try:
                    self._storage.attach(free[0], machine.id)
                except CloudError as error:
                    if not error.code.startswith(_OVERTAKEN):
                        raise
                    problem = str(error)
                    continue
                observer.say(f"Attached {free[0].id} to {machine.label}.")
                return free[0]
            if not has_said:
                has_said = True
                observer.say(f"Waiting for a disk of {name} to be free for {machine.label}.")
        raise GpulaunchError(
            f"no disk of {name} in {machine.zone} came free for {machine.label}",
            problem,
            f"See who has them: {volumes_command(self.cloud, self.region)}",
        )

    def share(
        self, machine: Machine, own_tags: Mapping[str, str], observer: Observer
    ) -> tuple[str, str]:
        """Find or make the shared file system. Returns what to mount, and with which options."""
        with _sharing:
            return self._storage.share(self._owner, machine.id, own_tags, observer)


def volumes_command(cloud: str, region: str, *words: str) -> str:
    """Return a command for a hint. It names the cloud and the region: the defaults may differ."""
    return " ".join(["gpulaunch volumes", *words, "--cloud", cloud, "--region", region])


def making(cloud: str, region: str) -> str:
    """Return what to say before a shared file system is made."""
    delete = volumes_command(cloud, region, "delete ID")
    return f"Making a shared file system. It bills until: {delete}"


def preview_requests(
    service: Service, region: str, owner: str, rental: Rental
) -> list[dict[str, Any]]:
    """Return what is asked for once the machines are up. It needs no credentials or network."""
    storage = service.storage(region)
    steps = storage.preview_attach(f"<a free disk of {rental.volumes}>") if rental.volumes else []
    steps += storage.preview_share(owner, rental.tags) if rental.shared_fs else []
    return [{"region": region, **step} for step in steps]


def until(what: str, look: Callable[[], Any], observer: Observer) -> Any:
    """Wait until `look` returns something, and return that."""
    for _ in tries(seconds := 10 * settle_seconds()):
        observer.check()
        if found := look():
            return found
    raise CloudError(f"waited {seconds:g} s in vain for {what}", "Try again.")
