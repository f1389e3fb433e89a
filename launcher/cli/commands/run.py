"""gpulaunch run"""

import shlex
from pathlib import Path
from typing import Any

import click

from ...errors import UsageError
from ...spec import command, settings
from ...spec.document import Value
from .. import options
from ..launching import Switches, choose_cloud, launch


@click.command(cls=options.WithTail)
@click.argument("job_file", required=False, type=Path, metavar="[JOB.yaml] [-- SCRIPT ARGS...]")
@options.settings_flags("name", "workdir", "sync_limit")
@options.launch
def run(job_file: Path | None, tail: list[str], **flags: Any) -> None:
    """Run a training script on a set of machines.

    Makes the job or reuses it, syncs the code, sets up, starts the workers, shows their output and
    collects the results. The command is SCRIPT.py, -m MODULE, python SCRIPT or any executable.
    It may start with `uv run`, torchrun, `accelerate launch` or deepspeed.
    In its arguments, {checkpoint_dir}, {output_dir} and {data_dir} are replaced.
    Words that cannot be a command, as in `-- --lr 1` or `-- optim.lr=1`, are added to JOB.yaml's.
    """
    switches = Switches.take(flags)
    if job_file and job_file.suffix in (".py", ".sh"):
        raise UsageError(
            f"{job_file} is not a job file",
            f"A script goes after a --: gpulaunch run -- {shlex.quote(str(job_file))}",
        )
    given = options.given(flags) | ({"command": Value.of(tail, "the command")} if tail else {})
    chosen = {"workdir": str(Path.cwd()), **settings.resolve(given, job_file)}
    if command.are_arguments(tail, chosen["workdir"]):
        chosen["command"] = [*_command_of(job_file, flags, tail[0]), *tail]
    opening = choose_cloud(settings.run_spec(chosen).name, chosen, not switches.dry_run)
    launch(settings.run_spec(chosen, switches.keep), opening, switches)


def _command_of(job_file: Path | None, flags: dict[str, Any], word: str) -> list[str]:
    """Return the job file's command, to which the words from `word` on are to be added."""
    if words := settings.resolve(options.given(flags), job_file).get("command"):
        return list(words)
    command.Command.parse([word])  # It has its own advice for an option or a variable.
    raise UsageError(
        f"the command cannot start with {word}",
        "Put the script first, or name it under `command` in a job file.",
    )
