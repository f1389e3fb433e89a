"""The handle through which any process on the client follows or cancels a sweep."""

import time

from .. import state_dir
from ..clouds import registry
from ..clouds.base import Observer
from ..cluster.progress import Show
from ..common.state_files import is_held, write_private
from ..detached import spawn_detached
from ..errors import CloudError, MachineError, SupervisorStuck
from ..runs.controller.access import ControllerGone
from ..runs.controller.location import Controller
from ..runs.planning import check_secrets
from ..timeouts import reconnect_seconds
from .mirror import SweepMirror
from .record import NOW, Entry, SweepJournal, SweepRecord

_POLL_SECONDS = 0.1
_MOST_STARTS = 3


class Sweep:
    """A sweep that has been started. It goes on whether or not anything follows it."""

    def __init__(self, record: SweepRecord, observer: Observer) -> None:
        self.record = record
        self.name = record.name
        self.journal = SweepJournal(record)
        self._files = record.files
        self._observer = observer
        self._mirror: SweepMirror | None = None
        self._starts = 0

    @property
    def mirror(self) -> SweepMirror | None:
        """The way to the controller, while one is in charge."""
        controller = Controller.load(self._files)
        if not (controller and controller.is_in_charge) or controller.is_this_computer:
            return None
        self._mirror = self._mirror or SweepMirror(self.record, controller, self._observer)
        return self._mirror

    @property
    def is_dispatched(self) -> bool:
        """Whether a dispatcher is at work here, or should be on a controller."""
        return is_held(str(self._files.supervisor_lock)) or bool(self.mirror)

    def look(self) -> list[Entry]:
        """Bring the journal up to date, and return what is new."""
        if (mirror := self.mirror) and not self.journal.ending:
            mirror.update()
        return self.journal.read()

    def poll(self, patience: float | None = None) -> list[Entry]:
        """Wait a moment, and `look`. A dispatcher that was killed is started again.

        A controller that does not answer is tried for `patience` seconds, or the reconnect time.
        """
        time.sleep(_POLL_SECONDS)
        was_dispatched = self.is_dispatched  # Asked first, since one that ends writes its end.
        give_up = time.monotonic() + (reconnect_seconds() if patience is None else patience)
        while True:
            try:
                entries = self.look()
                break
            except (MachineError, CloudError) as error:
                if isinstance(error, ControllerGone) or time.monotonic() > give_up:
                    raise MachineError(
                        str(error),
                        f"To end the sweep, and release all: gpulaunch down {self.name}",
                    ) from None
                time.sleep(1)
        for job in self.record.jobs:
            registry.offer_keys(job)
        if not (was_dispatched or self.journal.ending or self.mirror):
            self._restart()
        return entries

    def ask_to_cancel(self, now: bool = False) -> None:
        """Leave the request. Saves may finish first, unless `now` or this is the second one."""
        is_now = now or self._files.cancel_request() is not None
        write_private(str(self._files.cancel), (NOW if is_now else "").encode())

    def collect(self, show: Show | None = None) -> None:
        """Once the sweep has ended, fetch its results from any controller, and release that."""
        with state_dir.lock(f"results-{self.name}"):
            if mirror := self.mirror:
                mirror.collect(self.journal, show)

    def _restart(self) -> None:
        if self._starts == _MOST_STARTS:
            problem = f"the dispatcher of {self.name} keeps failing"
            raise SupervisorStuck(problem, f"See {self._files.supervisor_log}")
        if self._files.cancel_request() is None:
            check_secrets(self.record.spec)
        self._starts += spawn_dispatcher(self.record)


def spawn_dispatcher(sweep: SweepRecord) -> bool:
    """Start a dispatcher, unless the sweep has one. It inherits the lock that proves it alive."""
    return spawn_detached(
        "gpulaunch.supervisor.sweep",
        [sweep.name, str(sweep.number)],
        lock=sweep.files.supervisor_lock,
        log=sweep.files.supervisor_log,
    )
