"""gpulaunch cp and sync"""

import re
import sys
from pathlib import Path

import click

from ...cluster import files, machines
from ...cluster.connection import Connection
from ...errors import UsageError
from ...formatting import count_text, size_text
from ...parallel import on_all
from ...remote.selection import select
from ...runs.handle import refuse_sync
from ...spec import settings
from .. import console, mirrors, options
from ..views.output import View

_REMOTE = re.compile(r"([A-Za-z0-9][\w.-]*)(?:/([0-9]+))?:(.*)", re.DOTALL)


@click.command()
@click.argument("source")
@click.argument("target")
def cp(source: str, target: str) -> None:
    """Copy a file, or a folder's contents, to or from a job's machines.

    A remote path is NAME:PATH or NAME/I:PATH. It starts where `exec` does: in the synced folder if
    there is one, else at home. Without /I, files go to every machine and come from the first.
    Write ./a:b for a local name with a colon.
    """
    remote_source, remote_target = _remote(source), _remote(target)
    if remote_target and not remote_source:
        conns, path = remote_target
        files.upload(conns, source, path or ".", show=View(sys.stdout).transfer)
    elif remote_source and not remote_target:
        conns, path = remote_source
        if not conns[0].agent.file_kinds([conns[0].path(path)])[0]:
            raise UsageError(f"there is no {conns[0].path(path)} on {conns[0].machine.label}")
        files.download(conns[0], path, target, View(sys.stdout).transfer)
    else:
        raise UsageError("exactly one of the two paths must be remote, as in NAME:PATH")


@click.command()
@options.job
@click.argument("folder", required=False, type=click.Path(path_type=Path), metavar="[DIR]")
@options.settings_flags("sync_limit")
@options.as_json
def sync(name: str, folder: Path | None, sync_limit: str | None, as_json: bool) -> None:
    """Send a folder's changes to a job's machines. The default folder is the current one."""
    mirrors.refresh(name)
    conns = machines.require(name)
    last = refuse_sync(name)
    limit = settings.sync_limit(options.given({"sync_limit": sync_limit}))
    data = [Path(last.spec.data)] if last and last.spec.data else []
    selection = select(folder or Path(), limit, data)
    for warning in selection.warnings:
        console.warn(warning)
    files.sync(conns, selection, show=View(sys.stdout).transfer, warn=console.warn)
    count = len(selection.entries)
    what = f"{count_text(count, 'file')} ({size_text(selection.size)})"
    text = f"Synced {what} to {count_text(len(conns), 'machine')}."
    console.report(as_json, {"name": name, "files": count, "bytes": selection.size}, text)


def _remote(text: str) -> tuple[list[Connection], str] | None:
    found = _REMOTE.fullmatch(text)
    if not found:
        return None
    mirrors.refresh(found[1])
    conns = options.pick(machines.require(found[1]), int(found[2]) if found[2] else None)
    directories = on_all(conns, lambda conn: conn.agent.session_directory(0))
    for conn, directory in zip(conns, directories, strict=True):
        conn.start = directory
    return conns, found[3]
