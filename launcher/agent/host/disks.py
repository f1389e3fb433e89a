"""A rented machine's disks and mounts: local NVMe, a data disk, a shared file system.

Each operation is safe to repeat. A restart loses the mounts, so every run asks.
"""

from __future__ import annotations

import json
import os
import time
from typing import Any, Iterator

from ...common.errors import OperationError
from ...common.polling import polls
from ...common.protocol.storage import DATA_MOUNT, SHARED_MOUNT
from ...common.state_files import locked
from ..exec import system
from ..exec.long_operations import OperationContext
from ..files import filesystem
from ..paths import AgentPaths

_SCRATCH, _LABEL, _ARRAY = "/mnt/gpulaunch-scratch", "gpulaunch-tmp", "/dev/md/gpulaunch"
_NETWORK_DISK = "Elastic Block Sto"  # In the model of both clouds' disks that only look local.
# AWS's Deep Learning images format and mount the disks themselves, some time after the boot.
_IMAGE_SCRIPT, _IMAGE_SECONDS = "/opt/aws/dlami/bin/nvme_ephemeral_drives.sh", 90
_IMAGE_SERVICE, _IMAGE_SERVICE_SECONDS = "dlami-nvme.service", 900  # While it waits or works.
_NOTHING_FOUND = 2  # blkid's status.


def has_local_disks(agent_dir: AgentPaths) -> bool:
    try:
        return bool(_local_disks()) or os.path.islink(agent_dir.data)
    except OperationError:
        return False


def scratch(context: OperationContext) -> str | None:
    agent_dir = context.agent_dir
    with locked(os.path.join(agent_dir.root, "disks.lock")):
        try:
            if point := _mount_local():
                home = f"{point}/gpulaunch-{agent_dir.mark()[:-1]}"
                system.sudo("install", "-d", "-m700", f"-o{os.getuid()}", f"-g{os.getgid()}", home)
                for name in ("scratch", "data"):
                    _move(agent_dir, name, home)
        finally:
            for path in (os.path.join(agent_dir.root, "scratch"), agent_dir.data):
                if os.path.islink(path) and not os.path.exists(path):
                    os.remove(path)  # The disks are gone, so the root disk has to do.
    return point


def are_mounted(agent_dir: AgentPaths, points: list[str]) -> list[bool]:
    with open("/proc/self/mounts") as table:  # A stat would hang if an NFS server were away.
        mounted = {line.split()[1] for line in table}
    return [point in mounted for point in points]


def mount_data(context: OperationContext, serial: str, device: str, seconds: float) -> None:
    for _ in polls(seconds, longest=1, pause=0.1):
        disks = _disks()
        found = [disk for disk in disks if _plain(disk["serial"]) == _plain(serial)]
        # Names change from boot to boot, so only a disk with no serial is found by its name.
        found = found or [d for d in disks if not d["serial"] and d["name"] == device]
        if parts := [part for disk in found for part in _with_parts(disk) if _holds_files(part)]:
            break
    if not parts:
        why = "holds no file system" if found else "did not appear on the machine"
        raise OperationError(f"the data disk with the serial {serial} {why}")
    _mount(context.agent_dir, DATA_MOUNT, max(parts, key=lambda part: int(part["size"]))["name"])


def mount_shared(context: OperationContext, source: str, options: str, seconds: float) -> None:
    _install_nfs_client()
    for _ in polls(seconds, longest=10, pause=0.25):
        try:
            # mount.nfs would go on trying for minutes by itself.
            _mount(context.agent_dir, SHARED_MOUNT, "-t", "nfs", "-o", f"{options},retry=0", source)
            break
        except OperationError as error:
            problem = error
    else:
        advice = "The machines' security group must let its members reach TCP port 2049."
        raise OperationError(f"cannot mount {source} after {seconds:g} s", str(problem), advice)
    # It belongs to root, and images differ in their user.
    system.sudo("chmod", "1777", SHARED_MOUNT)


def _mount_local() -> str | None:
    image_mounts = os.path.exists(_IMAGE_SCRIPT)
    began = time.monotonic()
    for _ in polls(_IMAGE_SERVICE_SECONDS if image_mounts else 0, longest=1, pause=0.2):
        is_last = time.monotonic() > began + _IMAGE_SECONDS and not _is_image_service_at_work()
        disks = _local_disks()
        parts = [part for disk in disks for part in _with_parts(disk)]
        points = [p["mountpoint"] for p in parts if (p["mountpoint"] or "").startswith("/")]
        if points or not disks:
            return str(points[0]) if points else None
        if is_last:
            break
    device = next((part["name"] for part in parts if part["label"] == _LABEL), None)
    if not device:
        blank = [disk["name"] for disk in disks if not image_mounts and _is_blank(disk)]
        if not blank:
            raise OperationError("they hold something already, and are not mounted")
        device = _stripe(blank)
        quick = "nodiscard,lazy_itable_init=1,lazy_journal_init=1"
        system.sudo("mkfs.ext4", "-q", "-m0", "-L", _LABEL, "-E", quick, device)
    system.sudo("mkdir", "-p", _SCRATCH)
    system.sudo("mount", "-o", "noatime", device, _SCRATCH)
    return _SCRATCH


def _is_image_service_at_work() -> bool:
    return _IMAGE_SERVICE in system.run(["systemctl", "list-jobs", "--no-legend"]).stdout


def _stripe(devices: list[str]) -> str:
    if len(devices) == 1 or not system.has("mdadm"):
        return devices[0]
    system.sudo(
        "mdadm", "--create", _ARRAY, "--level=0", f"--raid-devices={len(devices)}", *devices
    )
    return _ARRAY


def _is_blank(disk: Any) -> bool:
    """lsblk reports what udev saw once, so the disk itself is read too."""
    if disk["fstype"] or disk["mountpoint"] or disk.get("children"):
        return False
    # blkid has the same status if it cannot read the disk. So its errors count, and sudo's do not.
    done = system.run(["sh", "-c", 'blkid -p "$1" 2>&1', "sh", disk["name"]], as_root=True)
    return done.returncode == _NOTHING_FOUND and not done.stdout.strip()


def _move(agent_dir: AgentPaths, name: str, home: str) -> None:
    """Make a folder a symbolic link into `home`, unless it has something in it."""
    link = os.path.join(agent_dir.root, name)
    target = f"{home}/{name}"
    os.makedirs(target, exist_ok=True)
    if os.path.islink(link) or not os.path.isdir(link) or not os.listdir(link):
        filesystem.remove(agent_dir, [link])
        os.symlink(target, link)


def _mount(agent_dir: AgentPaths, point: str, *what: str) -> None:
    with locked(os.path.join(agent_dir.root, f"mount-{point[1:]}.lock")):
        if not are_mounted(agent_dir, [point])[0]:
            system.sudo("mkdir", "-p", point)
            system.sudo("timeout", "60", "mount", *what, point)


def _install_nfs_client() -> None:
    if system.has("mount.nfs"):
        return
    try:
        system.install("nfs-common", "nfs-utils")
    except OperationError as error:
        problem = "the image has no NFS client, and it cannot be installed"
        raise OperationError(problem, str(error)) from None


def _local_disks() -> list[Any]:
    return [
        disk
        for disk in _disks()
        if disk["tran"] == "nvme" and disk["model"] and _NETWORK_DISK not in disk["model"]
        if not any(part["mountpoint"] in ("/", DATA_MOUNT) for part in _with_parts(disk))
    ]


def _disks() -> list[Any]:
    columns = "NAME,TRAN,SIZE,MODEL,SERIAL,FSTYPE,LABEL,MOUNTPOINT"
    done = system.run(["lsblk", "--json", "--bytes", "--paths", "--output", columns])
    try:
        return [d for d in json.loads(done.stdout)["blockdevices"] if os.path.exists(d["name"])]
    except ValueError:
        raise OperationError(f"lsblk failed: {system.said(done)}") from None


def _with_parts(disk: Any) -> Iterator[Any]:
    yield disk
    for child in disk.get("children", ()):
        yield from _with_parts(child)


def _holds_files(part: Any) -> bool:
    return part["fstype"] not in (None, "swap") and not part.get("children")


def _plain(serial: str | None) -> str:
    return (serial or "").strip().replace("-", "")
