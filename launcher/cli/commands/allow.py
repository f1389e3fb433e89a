"""gpulaunch allow"""

import click

from ...clouds import registry
from ...cluster import machines
from ...errors import UsageError
from ...spec import kinds
from ...spec.document import Value
from ...spec.run import check_name
from .. import console, mirrors, options


@click.command()
@options.job
@click.argument("ranges", metavar="CIDR,...")
@options.as_json
def allow(name: str, ranges: str, as_json: bool) -> None:
    """Add to a rented job's --ssh-range, as when this computer's address has changed.

    It holds for the job's machines, their replacements and its controller, and for no other job.
    """
    wanted = kinds.IP_RANGES.parse(Value.of(ranges, "the range"))
    # A job may have no machines: it waits for some, or only its controller is left.
    known = [each.name for each in registry.begun(check_name(name))]
    known += dict(registry.with_controllers(name))
    cloud = known[0] if known else machines.require(name)[0].cloud.name
    if not registry.capabilities(cloud).provisions:
        raise UsageError(f"{name} is on the {cloud} cloud, which has no --ssh-range")
    admitted = registry.account(cloud).allow_ssh(name, wanted)
    mirror = mirrors.refresh(name, may_start=False)
    if mirror and registry.begun(name):  # It rents the replacements.
        mirror.command("allow", name, ",".join(wanted))
    text = f"{name} lets SSH in from {', '.join(admitted)}."
    console.report(as_json, {"name": name, "ssh_range": admitted}, text)
