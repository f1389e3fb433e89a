"""The entry point: finds the command, and turns errors into messages and exit statuses."""

import gc
import io
import os
import sys
from importlib import import_module
from typing import Any

import click

from .. import __version__
from ..errors import GpulaunchError, NoSuchJob, exit_status

# Each command's module and summary. Only the module of the command that runs is imported.
_COMMANDS = {
    "imagenet": ("imagenet", "Train ResNet-50 with the schedule for the machines."),
    "run": ("run", "Run a training script on a set of machines."),
    "sweep": ("sweep", "Run a script with each combination of parameters."),
    "up": ("machines", "Make machines, and keep them until `down`."),
    "ls": ("status", "List the jobs."),
    "status": ("status", "Show a job's machines and its last run."),
    "runs": ("runs", "List past and present runs."),
    "cost": ("cost", "Show what jobs and runs have cost."),
    "extend": ("cost", "Move a job's limits on time, cost and idleness."),
    "logs": ("logs", "Show a run's output."),
    "attach": ("logs", "Follow a run to its end."),
    "connect": ("connect", "Make a run that is on a controller known here."),
    "cancel": ("logs", "End a job's run, and download its results."),
    "preempt": ("preempt", "Rehearse the loss of a machine."),
    "why": ("why", "Say why a run failed or is stuck."),
    "stacks": ("why", "Show where each rank's Python is."),
    "exec": ("execute", "Run a command on a job's machines."),
    "cp": ("copy", "Copy files to or from a job's machines."),
    "sync": ("copy", "Send a folder's changes to a job's machines."),
    "ssh": ("login", "Open a shell on a machine."),
    "ssh-config": ("login", "Print ssh settings for a job's machines."),
    "tensorboard": ("login", "Show a run's TensorBoard here."),
    "allow": ("allow", "Let another address reach a job's machines."),
    "stop": ("machines", "Stop a job's machines, and keep their files."),
    "start": ("machines", "Start a job's stopped machines."),
    "down": ("machines", "Release a job's machines for good."),
    "volumes": ("volumes", "List, make and delete data disks and shared file systems."),
    "python": ("python", "Run an ncluster, FastGPU or HorovodRunner script."),
    "gc": ("gc", "Find and delete what jobs have left in the clouds."),
    "offers": ("offers", "List the clouds' machines by price."),
    "images": ("offers", "List the images that have names."),
    "init": ("init", "Make the role that a controller needs."),
    "doctor": ("doctor", "Check credentials, permissions and quotas."),
    "schema": ("schema", "Print the JSON Schema of job files."),
    "completion": ("completion", "Print a shell's completion script."),
}
SUMMARIES = {name: summary for name, (_, summary) in _COMMANDS.items()}
_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f".commands.{_COMMANDS[cmd_name][0]}", __package__)
        commands = (item for item in vars(module).values() if isinstance(item, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            from . import hints

            if close := hints.command_like(args[0], _COMMANDS):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {close!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NoSuchJob as error:
            from . import hints

            raise hints.about_job(error) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(SUMMARIES.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="gpulaunch %(version)s")
def cli() -> None:
    """Launch distributed training on a cluster of GPU machines.

    \b
    gpulaunch run --machines 2 -- train.py            try it on this computer
    gpulaunch run --cloud aws --dry-run -- train.py   see what would be rented
    gpulaunch COMMAND --help                          list a command's options
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    if sys.argv[1:2] == ["python"]:  # A user's script may leave files for the collector to close.
        sys.exit(_run())
    gc.set_threshold(50_000)  # Imports make about as many objects, and no garbage.
    status = _run()
    gc.freeze()  # Python's last collection takes a quarter of a cloud command's time.
    sys.exit(status)


def _run() -> int:
    try:
        if shell := os.environ.get("_GPULAUNCH_COMPLETE"):
            from click.shell_completion import shell_complete

            return shell_complete(cli, {}, "gpulaunch", "_GPULAUNCH_COMPLETE", shell)
        with cli.make_context("gpulaunch", sys.argv[1:] or ["--help"]) as context:
            cli.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "gpulaunch"
        return _fail(f"{error.format_message()}\n  See: {command} --help", 2)
    except (KeyboardInterrupt, click.Abort):
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (GpulaunchError, OSError) as error:
        return _fail(str(error), exit_status(error))
    return 0


def _fail(message: str, status: int) -> int:
    from ..lines import printable

    message = printable(message)  # It may hold a name that a machine chose.
    print(message if status == _INTERRUPTED else f"error: {message}", file=sys.stderr)
    return status
