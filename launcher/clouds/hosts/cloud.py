"""The hosts cloud: the user's own machines, over the system's ssh.

They are other people's too. All that gpulaunch puts on one is in the job's folder, and it ends only
processes that it started.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from weakref import WeakValueDictionary

from ... import state_dir
from ...errors import MachineError, NoCapacity, Unreachable
from ...formatting import count_text
from ...plan.facts import Facts
from ...plan.shell import Placeholder, variable
from ...remote.channel import HEARTBEAT_SECONDS, Channel
from ...remote.openssh import OpenSsh
from ...spec.hosts import Host
from ..base import STOPPED, Machine, Needs, Observer, Preview, Request
from ..inventory import InventoryCloud
from . import survey
from .choice import Occupancy

_REMOVE_IF_UNUSED = """\
import contextlib, glob, os, shutil
def remove():
    if not glob.glob(glob.escape({state!r}) + "/keepers/*"):
        shutil.rmtree({folder!r}, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname({folder!r}))
    return not os.path.exists({folder!r})
"""

# The last channel that was opened to each machine, by the machine's id.
_channels: WeakValueDictionary[str, Channel] = WeakValueDictionary()


class HostsCloud(InventoryCloud):
    """Machines that are lines of a hosts file."""

    name = "hosts"

    def preview(self, job: str, request: Request, *, online: bool) -> Preview:
        occupancy = Occupancy(self._inventory, job)
        dead: dict[Host, str] = {}
        listed = occupancy.choose_answering(request, dead) if online else occupancy.choose(request)
        notes = occupancy.notes(listed, dead)
        if online:
            found = [machine.facts for machine in survey.describe(job, "", request, listed)]
            return Preview(found, notes=notes, variables=survey.as_variables(listed))
        placeholders = [
            Placeholder("interface", "eth0", "the interface that holds the machine's address"),
            Placeholder("network", "10.0.0.0/8", "the subnet of that address"),
        ]
        machines = []
        for index, host in enumerate(item.host for item in listed):
            meaning = f"the private address of {host}"
            placeholders.append(Placeholder(f"address_{index}", host.host, meaning))
            home = variable("HOME")
            facts = Facts(
                index=index,
                address=host.address or placeholders[-1].word,
                interface=placeholders[0].word,
                network=placeholders[1].word,
                home=home,
                folder=survey.job_folder(home, job, str(index)),
                user=host.user or "",
                gpus=len(host.gpus or ()),
                cpus=1,
                slots=host.slots,
                identity=survey.identity(host),
            )
            machines.append(facts)
        note = (
            "The hosts were not contacted. Each is shown with one core and, unless the file says "
            "otherwise, no GPU; a real run counts them."
        )
        return Preview(machines, notes=[*notes, note], placeholders=placeholders)

    def why_cannot_add(self, beside: Machine, request: Request) -> str:
        return "" if request.hosts else "there is no --hosts to take more from"

    def check(self, needs: Needs) -> None:
        """What a host has depends on its shell's start-up files, so it is asked after set-up."""

    def create(self, job: str, job_id: str, request: Request, observer: Observer) -> list[Machine]:
        """Take the least used hosts. If another job takes one meanwhile, choose again."""
        dead: dict[Host, str] = {}
        while True:
            # Asked outside the lock, so that a host that is slow to answer holds up no other job.
            listed = Occupancy(self._inventory, job).choose_answering(request, dead)
            machines = survey.describe(job, job_id, request, listed)
            with state_dir.lock("hosts"):
                occupancy = Occupancy(self._inventory, job)
                if listed == occupancy.choose(request, dead):
                    self._inventory.add(machines)
                    break
        if len(request.hosts) > len(listed):  # The plan may have been made before another job came.
            hosts = (each.host for each in listed)
            names = (f"{h.line} (shared)" if occupancy.is_busy(h) else h.line for h in hosts)
            observer.say(f"Took {', '.join(names)}.")
        return machines

    def add(
        self,
        beside: Machine,
        indexes: Sequence[int],
        request: Request,
        observer: Observer,
        *,
        leaving: Sequence[Machine] = (),
        elsewhere: bool = False,
    ) -> list[Machine]:
        """Take more of the hosts file's lines. Those that the job does not use are its spares."""
        found, free = self._inventory.taken(beside, indexes)
        used = {machine.host for machine in self.machines(beside.job)}
        spares = []
        if free and not elsewhere:
            spares = survey.answering(set(request.hosts) - used, request)
            spares.sort(key=Occupancy(self._inventory, beside.job).load)
        if len(spares) < len(free):
            raise NoCapacity(f"the hosts file has {count_text(len(spares), 'spare host')} up")
        listed = [survey.Listed(index, host) for index, host in zip(free, spares, strict=False)]
        new = survey.describe(beside.job, beside.job_id, request, listed, beside) if free else []
        self._inventory.extend(new)
        return [*found, *new]

    def connect(self, machine: Machine) -> Channel:
        self._inventory.require_running(machine)
        channel = _channels[machine.id] = self._connect(machine)
        return channel

    def ssh(self, machine: Machine) -> OpenSsh:
        return OpenSsh(**machine.access["ssh"])

    def _stop(self, machine: Machine) -> None:
        if self._inventory.state(machine):
            with closing(self._connect(machine)) as channel:
                channel.agent.halt()
            self._inventory.set_state(machine, STOPPED)

    def _release(self, machine: Machine) -> None:
        if self._inventory.state(machine):
            try:
                self._wipe(machine)
            except MachineError as error:
                if isinstance(error, Unreachable) or not self._remove_if_unused(machine):
                    raise
            self.forget(machine)

    def destroy(self, machine: Machine) -> None:
        raise MachineError(f"{machine.label} is not the job's to destroy")

    def forget(self, machine: Machine) -> None:
        self._inventory.remove(machine)
        self.ssh(machine).hang_up()

    def logdir_root(self, machine: Machine) -> str:
        homes = {other.facts.home for other in self.machines(machine.job)}
        # The path has to be the same on every host.
        return f"{homes.pop()}/gpulaunch-logs" if len(homes) == 1 else f"/var/tmp/{machine.job_id}"

    def _wipe(self, machine: Machine) -> None:
        """Use a channel that is in good order, since a new one takes three round trips."""
        known = _channels.get(machine.id)
        if known and known.is_open and known.silent_seconds < 1.5 * HEARTBEAT_SECONDS:
            with suppress(MachineError), closing(known):
                return known.agent.wipe()
        with closing(self._connect(machine)) as channel:
            channel.agent.wipe()

    def _remove_if_unused(self, machine: Machine) -> bool:
        """For a host on which the agent cannot be stored, and so never started anything."""
        program = _REMOVE_IF_UNUSED.format(folder=machine.facts.folder, state=machine.facts.state)
        return bool(survey.evaluate(self.ssh(machine), machine.label, program, "remove()"))

    def _connect(self, machine: Machine) -> Channel:
        ssh = self.ssh(machine)
        with survey.LOGINS[ssh.is_proxied]:
            return Channel(ssh.open(machine.label), machine.label, machine.facts)
