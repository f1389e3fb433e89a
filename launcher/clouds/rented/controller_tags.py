"""Making a controller that another computer rented known here, from its tags alone."""

import re
from contextlib import suppress

from ... import state_dir
from ...errors import UnreadableRecord
from ...plan.facts import Facts
from ...spec.run import is_name
from ..billing import Bill
from . import tags
from .access import Keys, Pin
from .ledger import ControllerLedger
from .service import Instance

_LOGIN = re.compile(r"(?P<user>[a-z_][\w.-]*) (?P<host_key>ssh-ed25519 [A-Za-z0-9+/]+=*)", re.ASCII)


def of_login(user: str, pin: Pin) -> dict[str, str]:
    """Return the tag from which another computer learns the controller's user and host key."""
    return {tags.LOGIN: f"{user} {pin.host_keys[0]}"}


def ledger_from(
    cloud: str, account: str, owner: str, instance: Instance
) -> ControllerLedger | None:
    """Return a ledger without keys for a controller. None if its tags are damaged."""
    job, controller_id = instance.tags[tags.CONTROLLER], instance.tags.get(tags.CONTROLLER_ID, "")
    # Whoever can edit tags chooses these, and they become the names of files here.
    if not (is_name(job) and is_name(controller_id)):
        return None
    bill = Bill(job, controller_id, cloud)
    ledger = ControllerLedger(cloud, job, controller_id, owner, bill, account, [instance.region])
    ledger.seen, ledger.supervises = {instance.id: instance}, instance.tags.get(tags.SUPERVISES, "")
    return ledger


def adopt(cloud: str, account: str, owner: str, instance: Instance) -> str:
    """Give a controller a ledger without keys, unless it has one. Returns a warning, or ""."""
    what = f"the controller {instance.id} in {instance.region}"
    if not (ledger := ledger_from(cloud, account, owner, instance)):
        return f"your owner tag is on {what}, whose other tags are damaged"
    try:
        with state_dir.lock(f"ledger-{cloud}-{ledger.job}"):
            known = None
            with suppress(UnreadableRecord):
                known = ledger.stored()
            if not known:
                ledger.save()
            pin_login(known or ledger, instance)
    except OSError as error:
        return f"{what} cannot be recorded here, and may bill: {error}"
    return ""


def pin_login(ledger: ControllerLedger, instance: Instance) -> None:
    """Pin the host key that a controller's tag names, unless one is pinned already."""
    keys = Keys(ledger.folder)
    if not ledger.template and not keys.pin(instance.id) and (pin := pin_from(instance)):
        keys.set_pin(instance.id, pin)


def pin_from(instance: Instance) -> Pin | None:
    """Return the host key and the folders that an instance's tag names."""
    if not (login := _LOGIN.fullmatch(instance.tags.get(tags.LOGIN, ""))):
        return None
    user = login["user"]
    home = "/root" if user == "root" else f"/home/{user}"
    facts = Facts(0, instance.private_address, "", "", home, home, user, gpus=0, cpus=1)
    return Pin([login["host_key"]], facts)
