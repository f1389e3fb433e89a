"""The second half of the hand-over, in a process on the client that does nothing else.

Until the stage is STARTING, the controller cannot have begun, and the client may go on itself. From
then on it may do so only once the controller is known to be gone.
"""

import time
from contextlib import closing, suppress

from ... import state_dir
from ...common.threads import in_background
from ...errors import GpulaunchError
from ...runs.controller import access, loss
from ...runs.controller.location import HANDED_OVER, RISK, STARTING, Controller
from ...runs.journal import Journal
from ...runs.record import RunRecord
from ..context import show_awake
from . import state
from .preparing import give_up

_RETRY_SECONDS = 3
_FRESH_SECONDS = 300


def finish(record: RunRecord) -> bool:
    """Finish a hand-over that has begun. Return whether this computer is to supervise."""
    controller = Controller.load(record.files)
    if not controller:
        return True
    if controller.is_this_computer:
        return controller.is_in_charge
    if not controller.is_taking_over:
        return not controller.is_in_charge
    in_background(show_awake, record)
    try:
        may_have_begun = controller.stage == STARTING
        if not may_have_begun:
            controller = _copy(record, controller)
        _start(record, controller, may_have_begun)
        record.clear_risk(RISK)  # To `take_back`, it would say that none ever took over.
    except (GpulaunchError, OSError) as error:
        give_up(record, Journal(record), str(error))
        return True
    controller.save(record.files, stage=HANDED_OVER)
    return False


def _copy(record: RunRecord, controller: Controller) -> Controller:
    with closing(access.connect_again(controller)) as conn, state_dir.lock(f"job-{record.name}"):
        state.send_progress(record, controller, conn)
        return controller.save(record.files, stage=STARTING)


def _start(record: RunRecord, controller: Controller, may_have_begun: bool) -> None:
    """Start the supervisor there. Raises only if the controller is sure not to act."""
    while True:
        try:
            with closing(access.connect(controller)) as conn:
                if not access.is_claimed(controller, conn):
                    raise access.ControllerGone(f"{controller.label} has lost the run's files")
                may_have_begun = True
                access.run(conn, controller.paths.start, "accept")
            return
        except access.ControllerStopped:
            return  # If it has not accepted the run, the command that starts it asks again.
        except access.ControllerGone:
            if may_have_begun and not _can_go_on(record):
                return
            raise
        except (GpulaunchError, OSError) as error:
            # Not in the journal, which has to stay as the controller got it.
            with suppress(OSError):
                record.note_risk(
                    RISK,
                    f"{controller.label} has not confirmed that it has taken over: {error}",
                    "It is asked again. Keep this computer on.",
                )
        time.sleep(_RETRY_SECONDS)


def _can_go_on(record: RunRecord) -> bool:
    """Return whether a controller that is gone has left the run as this computer knows it.

    Otherwise it counts as lost after it took over: it may have taken the run to its end, and a
    supervisor here would rent machines and train it all again.
    """
    is_fresh = time.time() < record.files.controller.stat().st_mtime + _FRESH_SECONDS
    with suppress(GpulaunchError, OSError):  # The next command asks the cloud again.
        return is_fresh and loss.is_on_machines(record)
    return False
