"""gpulaunch run"""

from pathlib import Path
from typing import Any

import click

from ...spec import settings
from .. import options
from ..launching import Switches, choose_cloud, chosen_settings, launch


@click.command(cls=options.WithTail)
@click.argument("job_file", required=False, type=Path, metavar="[JOB.yaml] [-- SCRIPT ARGS...]")
@options.settings_flags("name", "workdir", "sync_limit")
@options.launch
def run(job_file: Path | None, tail: list[str], **flags: Any) -> None:
    """Run a training script on a set of machines.

    Makes the job or reuses it, syncs the code, sets up, starts the workers, shows their output and
    downloads the results. The command is SCRIPT.py, -m MODULE, python SCRIPT or any executable.
    It may start with `uv run`, torchrun, `accelerate launch` or deepspeed.
    In its arguments, {checkpoint_dir}, {output_dir} and {data_dir} are replaced.
    Words that cannot be a command, as in `-- --lr 1` or `-- optim.lr=1`, are added to JOB.yaml's.
    """
    switches = Switches.take(flags)
    chosen = chosen_settings(job_file, tail, flags)
    opening = choose_cloud(settings.run_spec(chosen).name, chosen, not switches.dry_run)
    launch(settings.run_spec(chosen, switches.keep), opening, switches)
