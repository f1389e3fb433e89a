"""A job's machines, from what the cloud lists and what the ledger knows."""

import time
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from ...errors import CloudError
from ...plan.facts import Facts
from ...timeouts import settle_seconds
from ..base import RUNNING, STARTING, STOPPED, Machine
from ..billing import NAT_GATEWAY
from . import tags
from .access import Keys
from .ledger import Ledger
from .service import GONE, STOPPING, Instance, Service

_accounts: WeakKeyDictionary[Service, str] = WeakKeyDictionary()


def refresh(service: Service, ledger: Ledger) -> list[Instance]:
    """Ask the cloud, and note the answer. Returns it, with those that are gone."""
    asked = time.time()
    listed = [i for region in ledger.regions for i in service.instances(region, ledger.tags)]
    if ledger.regions and not listed:
        _check_account(service, ledger)
    _note(ledger, listed, asked)
    if not ledger.seen:
        _check_gateway(service, ledger)
    return listed


def _check_gateway(service: Service, ledger: Ledger) -> None:
    """End the bill for a NAT gateway that another computer has deleted."""
    span, gateways = ledger.bill.nat_gateway, service.nat_gateways
    is_listed = span and span.start < time.time() - settle_seconds()
    if gateways and is_listed and not gateways.addresses(ledger.regions[-1], ledger.tags):
        with ledger.edit(must_save=False):
            ledger.bill.close([NAT_GATEWAY], time.time())


def _check_account(service: Service, ledger: Ledger) -> None:
    """To another account, a job that is alive looks just like one that is gone."""
    if service not in _accounts:
        _accounts[service] = service.identity(ledger.regions[-1]).account
    if ledger.account != _accounts[service]:
        raise CloudError(
            f"the job {ledger.job} is in the {service.title} account {ledger.account}, "
            f"and these credentials are for {_accounts[service]}",
            f"Switch to that account. If it no longer exists, delete {ledger.folder}",
        )


def _note(ledger: Ledger, listed: Iterable[Instance], asked: float) -> None:
    """Bring the ledger in line with a listing of all of the job's regions."""
    found = {instance.id: instance for instance in listed}
    # A full disk must not hold up a release or a lease, and the next listing says the same.
    with ledger.edit(must_save=False):
        # What began to bill just now may not be listed yet, or be listed as it was.
        spans = [span for span in ledger.bill.spans if span.end is None]
        young = {span.instance for span in spans if span.start > asked - settle_seconds()}
        if (pending := ledger.pending) and not pending.listed:
            is_shown = any(i.tags.get(tags.ORDER) == pending.token for i in found.values())
            pending.listed = time.time() if is_shown else None
            young |= set(pending.ids)
        unlisted = {key: old for key, old in ledger.seen.items() if key in young - found.keys()}
        ledger.seen = {
            key: instance
            for key, instance in (found | unlisted).items()
            if instance.state != GONE and key not in ledger.released
        }
        for span in spans:
            instance = found.get(span.instance)
            is_gone = instance and instance.state == GONE
            is_off = not instance or (instance.state in (STOPPED, STOPPING) and not instance.bills)
            if is_gone or (is_off and span.instance not in young):
                # If the cloud does not say when, this is the latest that it can have been.
                latest = min(asked, ledger.deadline or asked)
                told = instance.ended if instance else None
                ledger.bill.close([span.instance], told or latest)
        billing = {span.instance for span in spans}
        ended = {span.instance: span.end or asked for span in ledger.bill.spans}
        for key, instance in ledger.seen.items():  # Someone has started it by other means.
            is_back = key in ended.keys() - billing and ended[key] < asked - settle_seconds()
            if is_back and instance.state == RUNNING:
                ledger.bill.open([key], ledger.bill.price_of(key), asked)


def machines(ledger: Ledger, with_pins: bool = True) -> list[Machine]:
    """Return the machines as last listed; unless `with_pins`, without what logins have shown."""
    found = (machine(ledger, instance, with_pins) for instance in ledger.seen.values())
    return sorted(found, key=lambda machine: (machine.index, machine.created))


def machine(ledger: Ledger, instance: Instance, with_pins: bool = True) -> Machine:
    template = ledger.template
    index = ledger.index_of(instance)
    pin = Keys(ledger.folder).pin(instance.id) if with_pins else None
    known = pin.facts if pin else None
    if known:
        facts = replace(known, index=index)
    else:  # This client has not logged in to it.
        gpus = template.type.gpus if template else 0
        facts = Facts(index, instance.private_address, "", "", "~", "~", "", gpus, cpus=1)
    state = STOPPED if instance.state == STOPPING else instance.state
    return Machine(
        job=ledger.job,
        job_id=ledger.job_id,
        state=STARTING if state == RUNNING and template and with_pins and not known else state,
        created=instance.created,
        public_address=instance.public_address,
        zone=instance.zone,
        instance_type=instance.type,
        image=template.image_name if template else instance.image,
        facts=facts,
        id=instance.id,
        region=instance.region,
        spot=instance.spot,
        price=ledger.bill.price_of(instance.id),
        currency=ledger.bill.currency,
        note=instance.reason,
        is_stopping=instance.state == STOPPING,
        bills=instance.bills,
        is_controller=ledger.is_controller,
    )
