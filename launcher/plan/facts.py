"""What a plan needs to know about a machine, and where a run's files lie on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

WORKDIR = "workdir"


@dataclass(frozen=True)
class Facts:
    index: int
    address: str  # Private: where the other machines reach it.
    interface: str  # The one that holds that address.
    home: str
    state: str  # The agent's folder.
    user: str
    gpus: int
    cpus: int
    efa: bool = False
    # Variables that tell this machine from others on the same computer.
    identity: Mapping[str, str] = field(default_factory=dict)

    @property
    def workdir(self) -> str:
        return f"{self.home}/{WORKDIR}"

    @property
    def library(self) -> str:
        """The folder on the workers' PYTHONPATH that holds gpulaunch_training."""
        return f"{self.state}/library"

    @property
    def scratch(self) -> str:
        return f"{self.state}/scratch"


class RunPaths:
    def __init__(self, machine: Facts, number: int, attempt: int = 0) -> None:
        self.root = f"{machine.state}/runs/{number}"
        self.checkpoints = f"{self.root}/checkpoints"
        self.outputs = f"{self.root}/outputs"
        self.secrets = f"{self.root}/secrets"
        self.baseline = f"{self.root}/baseline"
        self.logs = f"{self.root}/logs"
        self.setup_logs = f"{self.logs}/setup"
        self.attempt_logs = f"{self.logs}/attempt-{attempt}"
        self.stop_file = f"{self.root}/stop-{attempt}"
