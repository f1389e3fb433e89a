"""What a plan needs to know about a machine, and where a job's files lie on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..common.containers import ENTER
from ..common.run_folder import RunFolder


@dataclass(frozen=True)
class Facts:
    """A machine's addresses, folders and hardware: all that a plan depends on."""

    index: int
    address: str  # Private: where the other machines reach it.
    interface: str  # The one that holds that address.
    network: str  # That interface's subnet, as in 10.0.0.0/24.
    home: str
    folder: str  # All that gpulaunch puts on the machine is below this.
    user: str
    gpus: int
    cpus: int
    slots: int | None = None  # The number of workers, where the user has set it for this machine.
    efa: bool = False
    is_local: bool = False  # It sees the client's files.
    # Variables that give the machine its share of a computer.
    identity: Mapping[str, str] = field(default_factory=dict)
    metadata: str = ""  # Whose metadata service tells of its end: "aws", "aliyun" or none.
    activate: str = ""  # Shell text with which each new shell enters the image's environment.
    billed_gpus: int = 0  # The NVIDIA GPUs that a rented machine's type has.

    @property
    def workdir(self) -> str:
        return f"{self.folder}/workdir"

    @property
    def state(self) -> str:
        """The agent's folder."""
        return f"{self.folder}/.gpulaunch-agent"

    @property
    def library(self) -> str:
        """The folder on the workers' PYTHONPATH that holds gpulaunch_training."""
        return f"{self.state}/library"

    @property
    def scratch(self) -> str:
        return f"{self.state}/scratch"

    @property
    def data(self) -> str:
        """Where a data folder from the client is put."""
        return f"{self.state}/data"

    @property
    def activation(self) -> str:
        """The shell file that activates the last run's conda or virtual environment."""
        return f"{self.state}/activate"

    @property
    def container_entry(self) -> str:
        """The program that enters the job's container. It exists only if the job has one."""
        return f"{self.state}/{ENTER}"

    @property
    def uv(self) -> str:
        """The folder with uv in it, on a machine that has none on its PATH."""
        return f"{self.state}/uv"

    @property
    def uv_environment(self) -> str:
        """A link to the environment that uv has made."""
        return f"{self.state}/uv-environment"

    @property
    def uv_activation(self) -> str:
        """The shell file that puts the last run's uv environment on PATH."""
        return f"{self.state}/activate-uv"


class RunPaths(RunFolder):
    """The folder of the run with this number on a machine."""

    def __init__(self, machine: Facts, number: int, attempt: int = 0) -> None:
        super().__init__(f"{machine.state}/runs/{number}", attempt)
