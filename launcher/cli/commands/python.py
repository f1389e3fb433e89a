"""gpulaunch python"""

import os
import runpy
import sys
import threading
import traceback
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import click

from ... import api
from ...clouds.base import RUNNING, Cloud, Request
from ...compat import _aliases
from ...compat._session import is_consent_waived, session
from ...errors import GpulaunchError, UsageError
from ...runs import planning
from ...spec import settings
from ...spec.run import CLOUDS
from .. import console, options
from ..launching import describe
from ..views.ncluster_dry_run import listing_text

_OURS = str(Path(__file__).parents[2]) + os.sep


class _LikePython(options.Sectioned):
    """All that follows the script, or `-m MODULE`, is the script's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {n for p in self.params if not getattr(p, "is_flag", True) for n in p.opts}
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] not in ("-m", "--"):
            at += 2 if args[at] in valued else 1
        rest = super().parse_args(ctx, args[:at])
        ctx.params["words"] = args[at + 1 :] if args[at : at + 1] == ["--"] else args[at:]
        return rest


@click.command(cls=_LikePython, options_metavar="[OPTIONS] SCRIPT.py|-m MODULE [ARGS...]")
@click.option(
    "--cloud",
    metavar="|".join(CLOUDS),
    help="Where the machines come from. [default: the script's backend]",
)
@click.option("--hosts", metavar="FILE", help="Your own machines, one a line.")
@options.rental
@click.option("--setup", metavar="COMMANDS", help="In place of the script's install_script.")
@click.option("--dry-run", is_flag=True, help="List each task's uploads and commands; run none.")
@options.as_json
@options.yes
def python(
    words: list[str], setup: str | None, dry_run: bool, as_json: bool, yes: bool, **flags: Any
) -> None:
    """Run a script that was written for ncluster, FastGPU, HorovodRunner or horovod.spark.

    These options beat the script's own choices. Its machines are kept until `gpulaunch down`.
    """
    if not words or words == ["-m"]:
        raise UsageError("there is no script to run", "For example: gpulaunch python launch.py")
    if as_json and not dry_run:
        raise UsageError("--json goes with --dry-run")
    if flags["hosts"]:  # It is read again later, and the script may change its directory.
        flags["hosts"] = os.path.abspath(os.path.expanduser(flags["hosts"]))
    session.options = options.given(flags)
    session.setup = setup
    settings.resolve(session.options)  # A mistake in them shows before the script starts.
    session.listing = [] if dry_run else None
    session.approve = lambda cloud, name, request: _approve(cloud, name, request, yes)
    _aliases.install()
    _enter(words)
    with ExitStack() as ending:
        ending.callback(_report, as_json)
        if dry_run:  # Then stdout holds the listing alone.
            ending.enter_context(redirect_stdout(sys.stderr))
            vars(api).update(make_job=_refuse, get_job=_refuse)
        _run(words)


def _approve(cloud: Cloud, name: str, request: Request, yes: bool) -> None:
    if not cloud.capabilities.bills:
        return
    seen, is_new = planning.preview(cloud.name, name, request, online=True)
    describe(name, seen, () if is_new else session.options)
    console.confirm_cost(cloud.name, seen.cost, yes or is_consent_waived(cloud))


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UsageError("a dry run cannot list what a script does with gpulaunch's own jobs")


def _enter(words: list[str]) -> None:
    """Give this process the search path and the arguments that Python would."""
    is_module = words[0] == "-m"
    if not (is_module or os.path.exists(words[0])):
        raise UsageError(f"there is no script {words[0]}")
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder]
    sys.argv = words[1:] if is_module else words[:]
    if is_module and not find_spec(words[1].partition(".")[0] or "?"):
        raise UsageError(f"there is no module {words[1]}")


def _run(words: list[str]) -> None:
    try:
        if words[0] == "-m":
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except click.Abort:
        raise
    except Exception as error:
        _show_failure(error)
        status = error.exit_status if isinstance(error, GpulaunchError) else 1
        raise click.exceptions.Exit(status) from None
    except SystemExit:
        _wait_for_threads()
        raise
    _wait_for_threads()


def _wait_for_threads() -> None:
    """Wait as Python would, but before the report. Idle pool threads end only at exit."""
    for thread in threading.enumerate():
        is_pooled = thread.name.startswith("ThreadPoolExecutor")
        if not (thread.daemon or is_pooled or thread is threading.current_thread()):
            thread.join()


def _show_failure(error: Exception) -> None:
    """Show an error, with only the script's frames in its traceback."""
    report = traceback.TracebackException.from_exception(error)
    theirs = [f for f in report.stack if not f.filename.startswith((_OURS, "<frozen runpy"))]
    if isinstance(error, GpulaunchError):
        where = [f"  At {frame.filename}, line {frame.lineno}." for frame in theirs[-1:]]
        session.say("\n".join([f"error: {error}", *getattr(error, "__notes__", ()), *where]))
    else:
        report.stack[:] = theirs
        session.say("".join(report.format()).rstrip())
    if session.listing:
        session.say("The listing ends there. In a dry run, commands return no output.")


def _report(as_json: bool) -> None:
    if session.listing is not None and as_json:
        console.as_json({"jobs": [asdict(job) for job in session.listing]})
    elif session.listing is not None:
        console.result(listing_text(session.listing))
    for action in session.at_end:
        action()
    for name, cloud in {name: cloud for cloud, name in session.jobs}.items():
        with suppress(GpulaunchError):
            if states := {machine.state for machine in cloud.machines(name, online=False)}:
                console.say(_still_there(name, RUNNING in states, cloud.capabilities.bills))


def _still_there(name: str, is_running: bool, bills: bool) -> str:
    state = "still running" if is_running else "stopped"
    if bills:
        state += ", and billing" if is_running else "; their disks are billed"
    return f"The machines of {name} are {state}. Release them with: gpulaunch down {name}"
