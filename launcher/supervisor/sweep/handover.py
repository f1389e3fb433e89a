"""Handing a sweep to its controller. That comes before the first trial, so no run has to move."""

import json
import os
from contextlib import closing, suppress
from pathlib import Path

from ... import records
from ...clouds.base import Observer
from ...cluster.connection import Connection
from ...errors import GpulaunchError, RunCancelled
from ...runs.controller import access, at_boot, login_key, preparation
from ...runs.controller.location import HANDED_OVER, PREPARING, RELEASED, Controller
from ...spec import settings, storage
from ...sweeps.record import SweepFiles, SweepJournal
from ..controller.state import send_tree


def hand_over(journal: SweepJournal, controller: Controller) -> bool:
    """Return whether the controller is in charge. If not, it is released, and the user told."""
    if controller.stage != PREPARING:
        return False
    files = journal.sweep.files
    try:
        controller = _prepare(journal, controller)
    except (GpulaunchError, OSError) as error:
        _give_up(journal, error)
        return False
    # From here on the client never dispatches. If the start fails, the next command repeats it.
    controller = controller.save(files, stage=HANDED_OVER)
    files.notify_urls.unlink(missing_ok=True)
    with suppress(GpulaunchError, OSError), closing(access.connect(controller)) as conn:
        access.run(conn, controller.paths.start, "accept")
    return True


def _prepare(journal: SweepJournal, controller: Controller) -> Controller:
    sweep, files = journal.sweep, journal.sweep.files

    def check(progress: str = "") -> None:
        if files.cancel_request() is not None:
            raise RunCancelled("the sweep was cancelled")

    check()
    journal.say(f"Preparing {controller.label}. Keep this computer on until it takes over.")
    observer = Observer(journal.say, check)
    machine = preparation.get_machine(controller, sweep.spec, sweep.token, observer)
    controller = controller.save(files, machine=machine)
    paths, arguments = controller.paths, [sweep.name, str(sweep.number)]
    theirs = SweepFiles(sweep.name, sweep.number, Path(paths.home))
    with closing(access.connect(controller)) as conn:
        preparation.install(controller, conn, sweep.spec, journal.say)
        check()
        if not at_boot.add_start_script(controller, conn, str(__package__), arguments):
            journal.warn(
                f"{controller.label} cannot start anything at boot, as with crontab\n  If it "
                f"restarts, no trial starts until: gpulaunch attach {sweep.name}"
            )
        controller = _let_in(journal, controller, conn)
        conn.agent.make_folders([str(theirs.folder), paths.output])
        conn.agent.write(f"{paths.home}/config.yaml", settings.images_config().encode())
        conn.agent.write(str(theirs.record), files.record.read_bytes())
        access.run(conn, paths.start, "prove")
        send_tree(conn, files.snapshot, str(theirs.snapshot), show=check)
        data = sweep.spec.data
        if data and not storage.is_elsewhere(data):
            journal.say(f"Sending the data in {data} to the controller.")
            send_tree(conn, Path(data), paths.data, follow=True, show=check)
        secrets = {name: os.environ[name] for name in sweep.spec.secret}
        conn.agent.write(str(theirs.secrets), json.dumps(secrets).encode(), 0o600)
        if files.notify_urls.exists():
            conn.agent.write(str(theirs.notify_urls), files.notify_urls.read_bytes(), 0o600)
        conn.agent.write(str(theirs.controller), records.text_of(controller).encode())
        conn.agent.write(str(theirs.journal), files.journal.read_bytes())
    return controller


def _let_in(journal: SweepJournal, controller: Controller, conn: Connection) -> Controller:
    """Let the controller log in to the user's hosts, if the sweep runs on those."""
    if lines := list(dict.fromkeys(journal.sweep.spec.hosts)):
        controller = controller.save(journal.sweep.files, authorized=lines)
        problems = login_key.authorize(controller, conn, lines)
        if len(problems) == len(lines):
            raise GpulaunchError(problems[lines[0]])
        for line, problem in problems.items():
            journal.warn(f"the controller cannot use {line}: {problem}")
    return controller


def _give_up(journal: SweepJournal, error: Exception) -> None:
    files = journal.sweep.files
    controller = Controller.load(files)
    assert controller
    if files.cancel_request() is None:
        remedy = "This computer starts the trials, and must stay on."
        journal.warn(f"{controller.label} cannot take over: {error}\n  {remedy}")
    try:
        access.release(controller, files, journal.warn)
    except (GpulaunchError, OSError) as problem:
        remedy = f"It bills until: gpulaunch down {controller.job}"
        if controller.host:
            remedy = f"It keeps the code and secrets until you delete {controller.paths.root}"
        journal.warn(f"{controller.label} could not be released: {problem}\n  {remedy}")
        controller.save(files, stage=RELEASED)
