"""gpulaunch schema"""

from importlib.resources import files

import click


@click.command()
def schema() -> None:
    """Print the JSON Schema of job files.

    With it an editor completes and checks them: gpulaunch schema > job.schema.json
    """
    print((files("gpulaunch.spec") / "job.schema.json").read_text("utf-8"), end="")
