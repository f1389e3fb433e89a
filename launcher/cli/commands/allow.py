"""gpulaunch allow"""

import click

from ...clouds import registry
from ...cluster import machines
from ...errors import UsageError
from ...spec import kinds
from ...spec.document import Value
from .. import console, mirrors, options


@click.command()
@options.job
@click.argument("ranges", metavar="CIDR,...")
@options.as_json
def allow(name: str, ranges: str, as_json: bool) -> None:
    """Add to a rented job's --ssh-range, as when this computer's address has changed.

    It holds for the job's machines and their replacements, and for no other job.
    """
    wanted = kinds.IP_RANGES.parse(Value.of(ranges, "the range"))
    cloud = machines.require(name)[0].cloud
    if not cloud.capabilities.provisions:
        raise UsageError(f"{name} is on the {cloud.name} cloud, which has no --ssh-range")
    admitted = registry.account(cloud.name).allow_ssh(name, wanted)
    if mirror := mirrors.refresh(name):  # It rents the replacements.
        mirror.command("allow", name, ",".join(wanted))
    text = f"{name} lets SSH in from {', '.join(admitted)}."
    console.report(as_json, {"name": name, "ssh_range": admitted}, text)
