"""Keeping a job's records on the client like those on its controller. No key is among them.

Others can log in to a controller. So nothing that it sends chooses a path here, or says how this
computer logs in.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace

from .. import records, state_dir
from ..common.file_tree import remove_tree
from ..errors import UnreadableRecord
from ..spec import hosts
from ..spec.run import is_name
from .base import Machine
from .billing import Bill
from .capabilities import CAPABILITIES
from .inventory import Inventory

_PIN = re.compile(r"(i-[\w-]+)\.json", re.ASCII)


def patterns(cloud: str, job: str) -> list[str]:
    """Return the job's records, as patterns below $GPULAUNCH_HOME."""
    if CAPABILITIES[cloud].bills:
        return [f"{cloud}/{job}/job.json", f"{cloud}/{job}/i-*.json", f"bills/{job}/*.json"]
    return [f"{cloud}/{job}/*/machine.json"]


def store(cloud: str, job: str, job_id: str, texts: Mapping[str, bytes]) -> None:
    """Take in the records that match `patterns`, by their paths. A namesake's here are kept."""
    if CAPABILITIES[cloud].bills:
        _store_rented(cloud, job, job_id, texts)
    else:
        _store_hosts(cloud, job, job_id, texts)


def _store_rented(cloud: str, job: str, job_id: str, texts: Mapping[str, bytes]) -> None:
    from .rented.access import Keys, Pin
    from .rented.ledger import Ledger

    def own() -> Ledger | None:
        with suppress(UnreadableRecord):
            return Ledger.load(cloud, job)
        return None

    if text := texts.get(f"bills/{job}/{job_id}.json"):  # The job has been released.
        if (ledger := own()) and ledger.job_id == job_id:
            ledger.remove()
        bill = replace(_parse(text, Bill), job=job, job_id=job_id)
        records.write_if_changed(state_dir.folder("bills", job) / f"{job_id}.json", bill)
        return
    if not (text := texts.get(f"{cloud}/{job}/job.json")):
        return
    theirs = _parse(text, Ledger)
    _check_names(*theirs.regions, *theirs.seen, *(each.id for each in theirs.seen.values()))
    _check_names(*(each.region for each in theirs.seen.values()))
    with state_dir.lock(f"ledger-{cloud}-{job}"):
        known = own()
        if theirs.job_id != job_id or (known and known.job_id != job_id):
            return
        # A template says that the keys are here, and can name a proxy command.
        template = known.template if known else None
        if template and (rented := theirs.template):  # After a wait, it may be of another offer.
            image = replace(rented.image, user=template.image.user)
            template = replace(template, image=image, type=rented.type, fabric=rented.fabric)
        ledger = replace(theirs, cloud=cloud, job=job, template=template)
        ledger.bill = replace(ledger.bill, job=job, job_id=job_id)
        if ledger != known:
            ledger.save()
        keys = Keys(ledger.folder)
        for path, text in texts.items():
            if found := _PIN.fullmatch(path.removeprefix(f"{cloud}/{job}/")):
                pin, before = _parse(text, Pin), None
                with suppress(UnreadableRecord):
                    before = keys.pin(found[1])
                if pin != before:
                    keys.set_pin(found[1], pin)


def _store_hosts(cloud: str, job: str, job_id: str, texts: Mapping[str, bytes]) -> None:
    inventory = Inventory(cloud)
    theirs = {}
    for path, text in texts.items():
        name = path.removeprefix(f"{cloud}/{job}/").removesuffix("/machine.json")
        _check_names(name)
        if (machine := _parse(text, Machine)).job_id == job_id:
            theirs[inventory.root / job / name] = machine
    with state_dir.lock(f"records-{job}"):
        known = inventory.survey(job)
        if any(machine and machine.job_id != job_id for machine in known.values()):
            return
        for folder, machine in theirs.items():
            before = known.get(folder)
            is_known = before and before.host == machine.host
            ssh = before.access["ssh"] if before and is_known else _own_login(machine)
            folder.mkdir(parents=True, exist_ok=True)
            access = {"ssh": ssh, "folder": folder.name}
            records.write_if_changed(
                folder / "machine.json", replace(machine, job=job, access=access)
            )
        for folder in known.keys() - theirs.keys():
            remove_tree(str(folder))
        with suppress(OSError):
            (inventory.root / job).rmdir()


def _own_login(machine: Machine) -> dict[str, object]:
    """Return how this computer's own ssh config reaches a host."""
    from ..remote.openssh import OpenSsh

    try:
        host = hosts.parse(machine.host)
    except ValueError as error:
        raise UnreadableRecord(f"the controller names a bad host: {error}") from None
    return asdict(OpenSsh(host.host, host.user, host.port).configured())


def _parse(text: bytes, kind: type[records.T]) -> records.T:
    return records.parse_record(text, kind, "of the job, on its controller,")


def _check_names(*names: str) -> None:
    for name in names:
        if not (isinstance(name, str) and is_name(name)):
            raise UnreadableRecord(f"the job's records on its controller have the name {name!r}")
