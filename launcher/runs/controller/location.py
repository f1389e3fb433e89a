"""Where a run's controller is, how far the hand-over has come, and the controller's folders."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ... import records, state_dir
from ...clouds import registry
from ...clouds.base import Machine
from ..record import SupervisedFiles

# The stages, in their order. Only in the first and the last does a supervisor on the client act.
PREPARING = "preparing"  # The controller boots, installs, and proves that it can do the work.
COPYING = "copying"  # The client's supervisor has stopped, and sends the run's state.
STARTING = "starting"  # The controller has all of it, and its supervisor may have begun.
HANDED_OVER = "handed over"
RELEASED = "released"  # The controller is gone, and the run is the client's again.

RISK = "controller"  # The kind of risk that says why a controller has not taken over.
CONTROLLERS_FOLDER = ".gpulaunch-controllers"  # In the login's home. It has a folder for each job.


@dataclass(frozen=True)
class Controller:
    """A run's controller, as `controller.json` beside `run.json`, here and on the controller."""

    job: str
    cloud: str  # The job's.
    id: str  # Random. A controller that takes the place of a lost one has another.
    host: str = ""  # As the user named it. Empty for one that is rented.
    stage: str = PREPARING
    machine: Machine | None = None  # Known once it accepts logins.
    authorized: Sequence[str] = field(default_factory=list)  # The hosts that may have its key.
    is_fetched: bool = False  # The client got all results, so nothing is lost if it is gone.

    @classmethod
    def load(cls, files: SupervisedFiles) -> "Controller | None":
        with suppress(FileNotFoundError):
            return records.read_record(files.controller, cls)
        return None

    def save(self, files: SupervisedFiles, **changes: Any) -> "Controller":
        """Store it with these changes, and return it as stored."""
        changed = replace(self, **changes)
        records.write_record(files.controller, changed)
        is_away = changed.stage in (STARTING, HANDED_OVER) and not changed.is_this_computer
        registry.set_handed_over(self.cloud, self.job, is_away)
        return changed

    @property
    def is_in_charge(self) -> bool:
        """Whether the run's state is on the controller, and the client's is only a mirror."""
        return self.stage == HANDED_OVER

    @property
    def is_taking_over(self) -> bool:
        """Whether the run's state is on its way, so that a change to it here would be lost."""
        return self.stage in (COPYING, STARTING)

    @property
    def is_this_computer(self) -> bool:
        """Whether this process runs on the controller, with the run's own state."""
        return bool(self.machine) and state_dir.home() == Path(self.paths.home)

    @property
    def label(self) -> str:
        return f"the controller of {self.job}" + (f" ({self.host})" if self.host else "")

    @property
    def announcement(self) -> str:
        """What the user is told once it is in charge."""
        return f"{self.host or 'The controller'} has taken over. It is safe to shut the laptop."

    @property
    def paths(self) -> "ControllerPaths":
        assert self.machine
        return ControllerPaths(self.machine.facts.home, self.job)


class ControllerPaths:
    """A job's paths on its controller. They follow from the login's home and the job's name."""

    def __init__(self, login_home: str, job: str) -> None:
        self.root = f"{login_home}/{CONTROLLERS_FOLDER}/{job}"
        self.home = f"{self.root}/home"  # Its GPULAUNCH_HOME.
        self.output = f"{self.root}/output"
        self.data = f"{self.root}/data"  # The folder of --data.
        self.resume = f"{self.root}/resume"  # Like the output folder that --resume goes on from.
        self.library = f"{self.root}/library"  # The launcher, and the packages that it needs.
        self.interpreter = f"{self.root}/interpreter"  # The client's, if there is no other.
        self.bin = f"{self.root}/bin"  # First on the launcher's PATH.
        self.claim = f"{self.root}/id"  # Holds the id of the controller whose folder this is.
        self.login_key = f"{self.root}/key"  # To the user's hosts.
        # A Python with the launcher and its variables, as in: python -m gpulaunch cancel NAME
        self.python = f"{self.root}/python"
        self.start = f"{self.root}/start"  # Starts the supervisor, unless there is one.
        self._runs = f"{self.home}/runs/{job}"

    def run(self, number: int) -> str:
        """Return the folder that is `RunFiles.folder` there."""
        return f"{self._runs}/{number}"

    def visited(self, number: int) -> str:
        """Return the file that a client touches, to keep a finished controller from stopping."""
        return f"{self.run(number)}/visited"
