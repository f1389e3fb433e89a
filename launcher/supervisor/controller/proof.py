"""A controller's proof that it can do the work: python -m gpulaunch.supervisor.controller.proof

It takes NAME and NUMBER, changes nothing, and fails with the reason.
"""

import sys

from ...clouds import registry
from ...clouds.base import Machine
from ...errors import GpulaunchError
from ...parallel import on_all
from ...remote.channel import Channel
from ...runs.controller.choice import rental_of
from ...runs.record import RunFiles, RunRecord


def prove(record: RunRecord) -> None:
    cloud = registry.get(record.spec.cloud)
    members = record.policy_state.members if record.policy_state else {}
    listed = cloud.machines(record.name, online=False)
    machines = [m for m in listed if m.id in members and members[m.id].is_staying]

    def log_in(machine: Machine) -> None:
        # Not with `cloud.connect`, which may start a limit enforcer while the client has one.
        ssh = cloud.ssh(machine)
        assert ssh
        Channel(ssh.open(machine.label), machine.label, machine.facts).close()

    on_all(machines, log_in)
    if cloud.capabilities.provisions:
        instance = machines[0].id if machines else ""
        registry.roles(cloud.name).prove(rental_of(record.spec), record.machines, instance)


if __name__ == "__main__":
    try:
        prove(RunFiles(sys.argv[1], int(sys.argv[2])).load())
    except (GpulaunchError, OSError) as error:
        sys.exit(str(error))
