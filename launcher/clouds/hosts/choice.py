"""Which lines of a hosts file a job takes: those that no other job of this client is on, first."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress

from ...errors import GpulaunchError, JobError, Unreachable
from ...spec import hosts as hosts_file
from ...spec.hosts import Host
from ..base import STOPPED, Machine, Request
from ..inventory import Inventory
from .survey import Listed, ask_all, listed_hosts


class Occupancy:
    """The machines that other jobs have on each host, at one moment."""

    def __init__(self, inventory: Inventory, job: str) -> None:
        self._machines: dict[tuple[str, int], list[tuple[Host, Machine]]] = {}
        for folder in inventory.root.glob("[!.]*"):
            # One job's damaged record must not keep all others from starting.
            with suppress(GpulaunchError):
                for machine in inventory.machines(folder.name) if folder.name != job else ():
                    host = hosts_file.parse(machine.host)
                    self._machines.setdefault(_address(host), []).append((host, machine))

    def choose(self, request: Request, dead: Container[Host] = ()) -> list[Listed]:
        """Return the least used of a request's hosts, in the file's order. The `dead` come last."""
        every = listed_hosts(request)
        ranked = sorted(every, key=lambda item: (item.host in dead, self.load(item.host)))
        least_used = ranked[: request.count]
        in_order = sorted(least_used, key=lambda item: item.index)
        return [
            Listed(index, item.host, index != item.index) for index, item in enumerate(in_order)
        ]

    def choose_answering(self, request: Request, dead: dict[Host, str]) -> list[Listed]:
        """As `choose`, but pass over hosts that cannot be reached, while the file has others.

        Each of those is added to `dead`, with the reason.
        """
        while True:
            listed = self.choose(request, dead)
            try:
                ask_all(listed)
            except JobError as error:
                for index, failure in error.failures.items():
                    if not isinstance(failure, Unreachable):
                        raise
                    dead[listed[index].host] = str(failure).split("\n")[0]
                if any(item.host in dead for item in self.choose(request, dead)):
                    raise
            else:
                return listed

    def load(self, host: Host) -> tuple[int, int]:
        """Return how many machines of other jobs run there, and how many are stopped there."""
        states = [machine.state for machine in self._sharing(host)]
        return len(states) - states.count(STOPPED), states.count(STOPPED)

    def is_busy(self, host: Host) -> bool:
        return self.load(host)[0] > 0

    def notes(self, chosen: Sequence[Listed], dead: Mapping[Host, str]) -> list[str]:
        """Say which hosts a job takes, if they are not the file's first, and which it shares."""
        notes = [f"Passing over {host.line}: {reason}" for host, reason in dead.items()]
        if any(item.is_moved_up for item in chosen) and not dead:
            names = ", ".join(item.host.line for item in chosen)
            notes.append(f"Other jobs are on earlier hosts of the file, so this one takes {names}.")
        if shared := [item.host for item in chosen if self.is_busy(item.host)]:
            jobs = sorted({m.job for h in shared for m in self._sharing(h) if m.state != STOPPED})
            names = ", ".join(host.line for host in shared)
            notes.append(f"Too few hosts are free, so it shares {names} with {', '.join(jobs)}.")
        return notes

    def _sharing(self, host: Host) -> list[Machine]:
        """Lines that name different GPUs of one host share nothing."""
        return [
            machine
            for other, machine in self._machines.get(_address(host), ())
            if not (host.gpus and other.gpus) or set(host.gpus) & set(other.gpus)
        ]


def _address(host: Host) -> tuple[str, int]:
    return host.host.lower(), host.port or 22
