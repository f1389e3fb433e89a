"""gpulaunch connect"""

from pathlib import Path
from typing import Any

import click

from ...clouds import registry
from ...clouds.base import Observer
from ...cluster import machines
from ...runs.controller import connecting
from ...runs.record import RunRecord
from ...spec import kinds, settings
from ...spec.run import check_name
from .. import accounts, console, options
from .status import job_json


@click.command()
@click.argument("name")
@click.option("--controller", "host", metavar="[USER@]HOST", help="The host that it is on.")
@click.option("--cloud", metavar="|".join(registry.ACCOUNTS), help="Find a rented one by its tags.")
@click.option("--owner", metavar="NAME", help="Whose run it is, with --cloud. [default: yours]")
@click.option("--region", metavar="NAME,...", help="Where to look. [default: all]")
@click.option("--checkpoint-store", metavar="URL", help="Where an ended one left its results.")
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where logs and results go. [default: gpulaunch-runs/NAME/N]",
)
@options.as_json
def connect(name: str, host: str | None, output: Path | None, as_json: bool, **flags: Any) -> None:
    """Make a run that is on a controller known on this computer.

    It may be somebody else's, or your own from another computer. `status`, `logs`, `attach` and
    the other commands then work on it. You log in with your own SSH key.
    """
    check_name(name)
    if bool(host) == bool(flags["cloud"]):
        raise click.UsageError("give either --controller HOST or --cloud")
    if host and (flags["owner"] or flags["region"] or flags["checkpoint_store"]):
        raise click.UsageError("--owner, --region and --checkpoint-store go with --cloud")
    observer = Observer(say=console.say)
    if host:
        line = kinds.CONTROLLER.parse(options.given({"controller": host})["controller"])
        record = connecting.adopt(connecting.on_host(name, line), output, observer).record
    else:
        record = _on_cloud(name, flags, output, observer)
    if as_json:
        console.as_json(job_json(name, machines.find(name, online=False)))
    else:
        then = "Download its results" if record.is_over else "Follow it"
        console.result(
            f"Connected to run {record.number} of {name}: {record.state}. "
            f"{then} with: gpulaunch attach {name}"
        )


def _on_cloud(
    name: str, flags: dict[str, Any], output: Path | None, observer: Observer
) -> RunRecord:
    cloud = options.given(flags)["cloud"].choice(registry.ACCOUNTS)
    rental, regions = accounts.rental(flags, cloud), accounts.named_regions(flags, cloud)
    store = settings.resolve(options.given(flags)).get("checkpoint_store")
    try:
        found = connecting.on_cloud(name, cloud, rental, regions, observer)
    except connecting.NoController:
        record = store and connecting.from_store(name, cloud, rental, store, output, observer)
        if not isinstance(record, RunRecord):
            raise
        return record
    return connecting.adopt(found, output, observer).record
