"""gpulaunch imagenet"""

import subprocess
import sys
from typing import Any

import click

from ..errors import UsageError
from ..plan.build import worker_counts
from ..runs import planning
from ..spec import recipes, settings
from ..spec.run import RunSpec
from . import options
from .launching import Switches, launch


@click.command(cls=options.WithTail, options_metavar="[OPTIONS] [-- TRAINER OPTIONS...]")
@click.option("--schedule", metavar="NAME|FILE", help="[default: the nearest to the workers]")
@click.option("--epochs", type=click.IntRange(1), metavar="N", help="Stop after this many epochs.")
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
    seen, _ = planning.preview(chosen.get("cloud", "local"), chosen["name"], chosen.get("machines"))
    workers = worker_counts(chosen.get("launcher", ""), chosen.get("nproc_per_node"), seen.machines)
    spec = recipes.imagenet(
        chosen,
        sum(workers),
        schedule=schedule,
        epochs=epochs,
        arch=arch,
        synthetic_data=synthetic_data,
        extra=tail,
    )
    if help_text := _ask_the_trainer(spec):
        print(help_text, end="")
    else:
        launch(spec, chosen, switches)


def _ask_the_trainer(spec: RunSpec) -> str:
    """Have the trainer check its arguments, which needs no torch. Returns its help, if asked."""
    arguments = [word.replace("{data_dir}", spec.data or "") for word in spec.command.arguments]
    checked = subprocess.run(
        [sys.executable, "-P", "-m", recipes.TRAINER, "--check", *arguments],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if checked.returncode:
        raise UsageError(checked.stderr.strip().removeprefix("error: "))
    return checked.stdout
