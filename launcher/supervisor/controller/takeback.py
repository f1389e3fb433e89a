"""Going on, on the client, with a run whose controller is lost or was given up."""

import time
from contextlib import suppress

from ...cluster.connection import new_name
from ...errors import CloudError, GpulaunchError
from ...runs import cancelling
from ...runs.controller import access, login_key
from ...runs.controller.location import RELEASED, RISK, Controller
from ...runs.journal import Journal
from ...runs.record import RunRecord
from . import replication


def take_back(record: RunRecord) -> RunRecord | None:
    """Shut the controller out, learn what it did, and plan another.

    Returns the record to go on from, or None if the cloud cannot be asked for the machines.
    """
    lost = Controller.load(record.files)
    if not (lost and lost.stage == RELEASED):
        return record
    warn = Journal(record).warn
    if lost.authorized:
        lost = lost.save(record.files, authorized=login_key.revoke(lost, lost.authorized, warn))
        time.sleep(login_key.LOGIN_END_SECONDS)
    has_failed = RISK in record.risks  # It never took over, and another would fail alike.
    if has_failed or (record.policy_state and record.policy_state.is_over):
        return record
    try:
        record = replication.catch_up(record)
    except CloudError as error:
        record.files.load().note_out_of_touch(str(error))
        return None
    if not cancelling.asked_at(record):
        with suppress(GpulaunchError, OSError):  # What keeps it there also stops the next one.
            access.release(lost, record.files, lambda text: None)
        Controller(lost.job, lost.cloud, new_name(), lost.host).save(record.files)
    return record
