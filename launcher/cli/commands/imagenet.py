"""gpulaunch imagenet"""

import os
import subprocess
import sys
from functools import partial
from typing import Any

import click

from ...clouds import registry
from ...cluster import machines
from ...errors import UsageError
from ...plan.build import worker_counts
from ...runs import planning
from ...spec import recipes, settings
from ...spec.limits import LARGEST_NUMBER
from ...spec.run import RunSpec
from ...spec.schedule import SAMPLE
from ...spec.settings import Settings
from ...spec.storage import REMOTE, is_elsewhere
from .. import options
from ..launching import Switches, choose_cloud, launch

_DISK_SIZE = 500  # GiB, for the system, torch, the pictures and their resized copies.


@click.command(cls=options.WithTail, options_metavar="[OPTIONS] [-- TRAINER OPTIONS...]")
@click.option("--name", metavar="NAME", help="The job to make or reuse. [default: imagenet]")
@click.option(
    "--schedule",
    metavar="NAME|FILE",
    help="Sizes, batches and rates. [default: the one nearest to the number of workers]",
)
@click.option(
    "--epochs",
    type=click.IntRange(1, LARGEST_NUMBER),
    metavar="N",
    help="Stop after this many epochs.",
)
@click.option("--arch", metavar="NAME", help="resnet50, resnet18 or resnet8.")
@click.option("--synthetic-data", is_flag=True, help="Repeat one random batch, to measure speed.")
@options.launch
def imagenet(
    schedule: str | None,
    epochs: int | None,
    arch: str | None,
    synthetic_data: bool,
    tail: list[str],
    **flags: Any,
) -> None:
    """Train ResNet-50 with the schedule for the machines.

    With no --data it trains a small model on a small set of generated pictures. What follows --
    goes to the trainer; `gpulaunch imagenet -- --help` lists its options.
    """
    switches = Switches.take(flags)
    chosen = {"name": "imagenet", **settings.resolve(options.given(flags))}
    opening = choose_cloud(chosen["name"], chosen, not switches.dry_run)
    if registry.capabilities(chosen["cloud"]).provisions:
        has_purpose = synthetic_data or "data" in chosen or schedule == SAMPLE
        opening += _default_rental(chosen, has_purpose, switches.dry_run)
        if not has_purpose:
            synthetic_data = True
    recipe = partial(
        recipes.imagenet,
        chosen,
        schedule=schedule,
        epochs=epochs,
        arch=arch,
        synthetic_data=synthetic_data,
        extra=tail,
        keep=switches.keep,
    )
    has_own_input = tail or arch or schedule or "data" in chosen
    if has_own_input and (help_text := _ask_the_trainer(recipe(workers=1))):
        print(help_text, end="")
        return
    seen, _ = planning.preview_run(recipe(workers=1), online=not switches.dry_run)
    workers = worker_counts(chosen.get("launcher", ""), chosen.get("nproc_per_node"), seen.machines)
    launch(recipe(workers=sum(workers)), opening, switches)


def _default_rental(chosen: Settings, has_purpose: bool, dry_run: bool) -> list[str]:
    """Fill in what to rent and to install. Returns notes."""
    account = registry.account(chosen["cloud"])
    existing = machines.find(chosen["name"], online=False)
    if not existing and not chosen.keys() & {"gpus", "instance_type"}:
        chosen["instance_type"] = (account.imagenet_type,)
    needs_room = registry.capabilities(chosen["cloud"]).data_on_root_disk and not existing
    is_copied = "data" in chosen and not chosen["data"].startswith(REMOTE)
    # An image of the user's own may need a larger disk than this.
    if needs_room and is_copied and not chosen.keys() & {"image", "disk_size"}:
        chosen["disk_size"] = _DISK_SIZE
    image = existing[0].machine.image if existing else chosen.get("image", "")
    if not (chosen.keys() & {"conda_env", "venv"} or chosen.get("container")):
        torch = recipes.INSTALL_TORCH if account.image(image).lacks_torch else ""
        if torch or "image" not in chosen:  # An image that the user has chosen stays as it is.
            chosen["setup"] = torch + recipes.INSTALL_DECODER + chosen.get("setup", "")
    if has_purpose:
        return []
    need = "needs --data, --synthetic-data or --schedule sample"
    if not dry_run:
        raise UsageError(
            f"on a paid cloud, imagenet {need}",
            "With none of them it would pay for GPUs to train on a few generated pictures.",
        )
    return [f"A real run on {account.title} {need}. This shows --synthetic-data."]


def _ask_the_trainer(spec: RunSpec) -> str:
    """Have the trainer check its arguments, which needs no torch. Returns its help, if asked."""
    # Data that only the machines have cannot be looked at from here.
    data = "--sample-data" if is_elsewhere(spec.data) else spec.data or ""
    arguments = [data if word == "{data_dir}" else word for word in spec.command.arguments]
    package = planning.training_package()
    module = recipes.TRAINER.replace("gpulaunch_training", package.name)
    # Without site-packages Python starts in a third of the time, which a dry run notices.
    checked = subprocess.run(
        [sys.executable, "-S", "-P", "-m", module, "--check", *arguments],
        env={**os.environ, "PYTHONPATH": str(package.parent)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if checked.returncode:
        raise UsageError(checked.stderr.strip().removeprefix("error: "))
    return checked.stdout
