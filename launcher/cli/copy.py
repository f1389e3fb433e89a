"""gpulaunch cp"""

import re

import click

from ..cluster import files, machines
from ..cluster.link import Link
from ..cluster.parallel import on_all
from ..errors import UsageError
from . import options

_REMOTE = re.compile(r"([A-Za-z0-9][\w.-]*)(?:/([0-9]+))?:(.*)", re.DOTALL)


@click.command()
@click.argument("source")
@click.argument("target")
def cp(source: str, target: str) -> None:
    """Copy a file, or a folder's contents, to or from a job's machines.

    A remote path is NAME:PATH or NAME/I:PATH, and starts at the machine's home. Without /I, files
    go to every machine and come from the first. Write ./a:b for a local name with a colon.
    """
    remote_source, remote_target = _remote(source), _remote(target)
    if remote_target and not remote_source:
        links, path = remote_target
        on_all(links, lambda link: files.upload(link, source, path))
    elif remote_source and not remote_target:
        links, path = remote_source
        if not links[0].call("kinds", paths=[links[0].path(path)])[0]:
            raise UsageError(f"there is no {links[0].path(path)} on {links[0].machine.label}")
        files.download(links[0], path, target)
    else:
        raise UsageError("exactly one of the two paths must be remote, as in NAME:PATH")


def _remote(text: str) -> tuple[list[Link], str] | None:
    found = _REMOTE.fullmatch(text)
    if not found:
        return None
    return options.pick(machines.require(found[1]), int(found[2]) if found[2] else None), found[3]
