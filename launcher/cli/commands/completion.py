"""gpulaunch completion"""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print what makes a shell complete commands, options and job names.

    For bash and zsh, put this in the start-up file: `eval "$(gpulaunch completion bash)"`
    """
    completer = get_completion_class(shell)
    assert completer
    print(completer(context.find_root().command, {}, "gpulaunch", "_GPULAUNCH_COMPLETE").source())
