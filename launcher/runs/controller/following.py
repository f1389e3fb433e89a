"""Following a run on its controller to its end, for a `Run`."""

import time

from ...cluster.progress import Show
from ...errors import MachineError, Unreachable
from ...timeouts import reconnect_seconds, stuck_seconds
from .. import cancelling
from . import loss, results
from .access import ControllerGone
from .mirror import Mirror, in_charge, lacks_keys

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 1
_START_SECONDS = 10  # Between two tries to start the supervisor there.


class Follower:
    """Keeps a mirror up to date through lost connections, and a controller's reboot."""

    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self.controller_id = mirror.controller.id
        self._due = self._next_start = 0.0
        self._failing_since: float | None = None

    def poll(self) -> bool:
        """Update the mirror if that is due. Return whether it is up to date.

        A run that is cancelled is taken back from a controller that goes on failing.
        """
        if time.monotonic() < self._due:
            return False
        began = time.monotonic()
        try:
            self.mirror.update(logs=True, may_start=True)
            self._ensure_supervisor()
        except ControllerGone as error:
            self.mirror.observer.say(f"warning: {error}")
            return False
        except MachineError as error:
            self._bear(error, began)
            self._due = time.monotonic() + _RETRY_SECONDS
            return False
        self._failing_since, self._due = None, time.monotonic() + _POLL_SECONDS
        return True

    def catch_up(self, show: Show | None) -> None:
        """Look once, and collect the results if the run is over. Failing to look only warns."""
        if not self.mirror.record.is_over:
            try:
                self.mirror.update(may_start=True)
            except MachineError as error:
                self.mirror.observer.say(f"warning: {error}")
                return
        if self.mirror.record.is_over:
            results.collect(self.mirror, show)

    def _ensure_supervisor(self) -> None:
        record = self.mirror.record
        if record.is_over or record.files.is_supervised or not in_charge(record.files):
            return
        if time.monotonic() > self._next_start:
            self._next_start = time.monotonic() + _START_SECONDS
            self.mirror.start_supervisor()

    def _bear(self, error: MachineError, began: float) -> None:
        record = self.mirror.record
        if self._failing_since is None:
            self._failing_since = began
            if isinstance(error, Unreachable):
                self.mirror.observer.say(f"warning: {str(error).splitlines()[0]}. Trying again.")
        is_cancelled = cancelling.asked_at(record) and not record.is_over
        patience = stuck_seconds() if is_cancelled else reconnect_seconds()
        if isinstance(error, Unreachable) and time.monotonic() < self._failing_since + patience:
            return
        self._failing_since = None
        if is_cancelled and not lacks_keys(record):
            warning = loss.give_up(record, self.mirror.controller, error)
            self.mirror.observer.say(f"warning: {warning}")
            return
        if loss.has_gone_silent(record, controller := self.mirror.controller):
            loss.take_back(record, controller)
            self.mirror.observer.say(
                f"warning: neither this computer nor the machines hear from {controller.label}, "
                f"so this computer takes the run back. {loss.left_on_host(controller)}"
            )
            return
        fate = "Its results are there" if record.is_over else "The run may well be going on"
        raise MachineError(
            str(error),
            f"{fate}. Try `gpulaunch attach {record.name}` later, or end it with "
            f"`gpulaunch down {record.name}`.",
        ) from None
