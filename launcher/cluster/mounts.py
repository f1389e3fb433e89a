"""What a rented machine has mounted: its local disks, a data disk, a shared file system."""

from ..clouds import registry
from ..clouds.base import Observer
from ..common.protocol.storage import DATA_MOUNT, SHARED_MOUNT
from ..errors import GpulaunchError, MachineError
from ..spec.rental import Rental
from ..timeouts import settle_seconds
from .connection import Connection


def attach(conn: Connection, rental: Rental, observer: Observer) -> None:
    """Mount what `rental` asks for, and what the job was made with. Safe to repeat."""
    machine = conn.machine
    job = registry.rented_job(conn.cloud.name, machine.job)
    if not job or not job.rental:
        return
    volumes = registry.account_of(conn.cloud).volumes_in(machine.region, job.owner)
    disks = rental.volumes or job.rental.volumes
    is_shared = rental.shared_fs or job.rental.shared_fs
    has_data, has_shared = conn.agent.are_mounted([DATA_MOUNT, SHARED_MOUNT])
    seconds = 5 * settle_seconds()
    if disks and (not has_data or disks != job.rental.volumes):
        disk = volumes.claim(disks, machine, observer)
        conn.agent.mount_data(disk.serial, disk.device, seconds).result(observer.check)
    if is_shared and not has_shared:
        source, options = volumes.share(machine, job.rental.tags | rental.tags, observer)
        conn.agent.mount_shared(source, options, seconds).result(observer.check)
    if conn.agent.has_local_disks():
        _use_local_disks(conn, observer)


def lasting(conn: Connection) -> str:
    """Return what to say, when a job's machines go, of the storage that it was made with."""
    job = registry.rented_job(conn.cloud.name, conn.machine.job)
    rental = job.rental if job and job.rental else Rental()
    kept = []
    if rental.volumes:
        kept.append(f"the disks of {rental.volumes}")
    if rental.shared_fs:
        kept.append("the shared file system")
    if not kept:
        return ""
    from ..clouds.account import volumes_command

    see = volumes_command(conn.cloud.name, conn.machine.region)
    return f"Still billing: {' and '.join(kept)}. See: {see}"


def _use_local_disks(conn: Connection, observer: Observer) -> None:
    try:
        conn.agent.scratch().result()
    except MachineError:
        raise
    except GpulaunchError as error:
        observer.say(
            f"warning: the local disks of {conn.machine.label} are not used: {error}. "
            "Scratch files go on its root disk, which is slower."
        )
