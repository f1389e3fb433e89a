"""Going on, on the client, with a run whose controller is lost or was given up."""

import hashlib
import time
from contextlib import suppress

from ...clouds import registry
from ...clouds.base import Observer
from ...common.threads import in_background
from ...errors import CloudError, GpulaunchError
from ...runs import cancelling
from ...runs.controller import access, login_key, preparation
from ...runs.controller.choice import rental_of
from ...runs.controller.location import RELEASED, RISK, Controller
from ...runs.journal import Journal
from ...runs.record import RunRecord
from ..context import show_awake
from . import replication


def take_back(record: RunRecord) -> RunRecord | None:
    """Shut the controller out, learn what it did, and plan another.

    Returns the record to go on from, or None if the machines cannot be listed or reached.
    """
    lost = Controller.load(record.files)
    if not (lost and lost.stage == RELEASED):
        return record
    warn = Journal(record).warn
    if lost.authorized:
        lost = lost.save(record.files, authorized=login_key.revoke(lost, lost.authorized, warn))
        time.sleep(login_key.LOGIN_END_SECONDS)
    has_failed = RISK in record.risks  # It never took over, and another would fail alike.
    is_over = bool(record.policy_state and record.policy_state.is_over)
    successor = Controller(lost.job, lost.cloud, _id_after(lost), lost.host)
    try:
        is_jump_host = _needs_jump_host(record, is_ending=is_over or _is_cancelled(record))
        if is_jump_host and not _rent_jump_host(record, successor):
            return None
        if not (has_failed or is_over):
            record = replication.catch_up(record)
    except CloudError as error:
        record.files.load().note_out_of_touch(str(error))
        return None
    if not (has_failed or is_over or _is_cancelled(record)):
        with suppress(GpulaunchError, OSError):  # What keeps it there also stops the next one.
            access.release(lost, record.files, lambda text: None)
        successor.save(record.files)
    elif is_jump_host:  # So that the run's end releases it.
        successor.save(record.files)
    return record


def _id_after(lost: Controller) -> str:
    """Return the same id each time, so that a second try finds what the first has rented."""
    return hashlib.sha256(lost.id.encode()).hexdigest()[: len(lost.id)]


def _needs_jump_host(record: RunRecord, is_ending: bool) -> bool:
    if record.collected or not rental_of(record.spec).jumps_through_controller:
        return False
    return not is_ending or bool(registry.get(record.spec.cloud).machines(record.name))


def _rent_jump_host(record: RunRecord, controller: Controller) -> bool:
    """Rent the next controller before anything else, as the only way to the machines.

    Returns whether to go on. A run that is cancelled does so without one, to end the billing.
    """
    journal = Journal(record)
    journal.say("Renting another controller, which is the only way in to the machines.")
    in_background(show_awake, record)
    try:
        job_id = record.job_id or record.token
        preparation.get_machine(controller, record.spec, job_id, Observer(journal.say))
    except GpulaunchError as error:
        if not _is_cancelled(record):
            record.files.load().note_out_of_touch(str(error))
            return False
        journal.warn(f"the machines cannot be reached: {error}")
    return True


def _is_cancelled(record: RunRecord) -> bool:
    return bool(cancelling.asked_at(record))
