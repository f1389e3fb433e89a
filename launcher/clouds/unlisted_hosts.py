"""Hosts outside any job, such as a controller or a spare. They have no record in the inventory."""

import time
from dataclasses import asdict

from ..plan.facts import Facts
from ..remote.channel import Channel
from ..spec import hosts as hosts_file
from .base import RUNNING, Machine
from .hosts import survey
from .hosts.cloud import HostsCloud


class UnlistedHosts(HostsCloud):
    """Connects to hosts that are not in the inventory."""

    def connect(self, machine: Machine) -> Channel:
        return self._connect(machine)

    def has_file(self, machine: Machine, path: str) -> bool:
        """Ask with no agent, so that nothing is stored on the host."""
        exists = f"os.path.exists({path!r})"
        return bool(survey.evaluate(self.ssh(machine), machine.host, "import os", exists))


def describe(job: str, line: str, folder: str) -> Machine:
    """Log in to a host, and return it as a machine whose agent is in `folder`, below its home."""
    host = hosts_file.parse(line)
    ssh, report = survey.ask(host)
    facts = Facts(
        index=0,
        address=report["ssh_address"] or "",
        interface="",
        network="",
        home=report["home"],
        folder=f"{report['home']}/{folder}",
        user=report["user"],
        gpus=0,
        cpus=report["cpus"],
    )
    return Machine(
        job=job,
        job_id="",
        state=RUNNING,
        created=time.time(),
        public_address=host.host,
        zone="",
        instance_type="",
        image="",
        facts=facts,
        host=host.line,
        ssh_port=report["ssh_port"],
        access={"ssh": asdict(ssh)},
    )
