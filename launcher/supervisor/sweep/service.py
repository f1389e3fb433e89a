"""A dispatcher's life, from the hand-over or the first trial to the controller's own end."""

import os
import sys
from contextlib import suppress
from dataclasses import replace

from ...clouds import registry
from ...common.state_files import load_json
from ...errors import GpulaunchError
from ...runs.controller import login_key
from ...runs.controller.location import HANDED_OVER, Controller
from ...runs.snapshot import Snapshot
from ...spec import storage
from ...sweeps.record import Entry, SweepJournal, SweepRecord
from ..controller.service import LINGER, LINGER_AT_BOOT, await_clients
from .dispatcher import Dispatcher
from .handover import hand_over
from .notifier import SweepNotifier


def serve(sweep: SweepRecord, is_boot: bool) -> None:
    """Take the sweep to its end, unless a controller takes it from here."""
    controller = Controller.load(sweep.files)
    if controller and controller.is_this_computer:
        if controller.is_in_charge or not is_boot:  # Only a client may put it in charge.
            _serve_on_controller(sweep, controller.save(sweep.files, stage=HANDED_OVER))
    elif not (controller and controller.is_in_charge):
        journal = SweepJournal(sweep)
        if not (controller and hand_over(journal, controller)):
            _dispatch(journal, None)


def prove(sweep: SweepRecord) -> None:
    """Exit with the reason, unless this controller may rent the sweep's machines."""
    spec = sweep.spec
    try:
        if registry.capabilities(spec.cloud).provisions:
            registry.roles(spec.cloud).prove(spec.rental, spec.machines or 1, "")
    except (GpulaunchError, OSError) as error:
        sys.exit(str(error))


def _serve_on_controller(sweep: SweepRecord, controller: Controller) -> None:
    files, data = sweep.files, sweep.spec.data
    if data and not storage.is_elsewhere(data):
        sweep = replace(sweep, spec=replace(sweep.spec, data=controller.paths.data))
    journal = SweepJournal(replace(sweep, output=controller.paths.output))
    linger = LINGER_AT_BOOT if journal.ending else LINGER

    def warn(text: str) -> None:
        with suppress(OSError):
            journal.warn(text)

    rented = None if controller.host else registry.controllers(controller.cloud)
    if rented:
        rented.keep_alive(warn)
    os.environ.update(load_json(str(files.secrets)) or {})
    journal.add(Entry(controller.announcement, key=HANDED_OVER))
    _dispatch(journal, controller)
    if controller.authorized:
        left = login_key.revoke(controller, controller.authorized, lambda text: None)
        controller.save(files, authorized=left)
    if rented:
        await_clients(files.visited, linger, lambda: True)
        rented.retire(keep_disk=True, warn=warn)


def _dispatch(journal: SweepJournal, controller: Controller | None) -> None:
    notifier = SweepNotifier(journal)
    notifier.start()
    if not journal.ending:
        Dispatcher(journal, controller).run()
    journal.sweep.files.secrets.unlink(missing_ok=True)
    Snapshot(journal.sweep).remove()
    notifier.finish()
