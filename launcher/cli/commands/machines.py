"""gpulaunch up, stop, start and down"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from ...clouds import registry
from ...clouds.base import Observer, Request
from ...cluster import containers, machines
from ...cluster.connection import Connection
from ...errors import CloudError, GpulaunchError, UnreadableRecord, UsageError, exit_status
from ...formatting import count_text
from ...plan import container as container_plan
from ...plan.shell import readable
from ...runs import container_image, handle, planning, tolerant
from ...runs.record import run_names
from ...spec import settings
from ...spec.container import Container
from ...spec.run import CLOUDS
from ...sweeps import lookup
from .. import accounts, console, listing, mirrors, options, still_billing
from ..launching import choose_cloud, describe
from ..releasing import Release, report_cancelled
from ..views.dry_run import request_text
from ..views.output import View
from .status import job_json


@click.command(cls=options.Sectioned)
@options.job
@options.where
@options.settings_flags("container", "container_mount", "container_option")
@options.rental
@options.dry_run
@options.as_json
@options.yes
def up(name: str, dry_run: bool, as_json: bool, yes: bool, **flags: Any) -> None:
    """Make machines, and keep them until `down`. A job that exists is reused."""
    given = options.given(flags)
    chosen = settings.resolve(given)
    opening = choose_cloud(name, chosen, not dry_run)
    cloud = chosen["cloud"]
    wanted = Request.of(chosen)
    seen, is_new = planning.preview(cloud, name, wanted, not dry_run)
    for note in opening:
        console.say(note)
    has_own_limits = registry.capabilities(cloud).bills and not is_new
    describe(name, seen, given if has_own_limits else ())
    container = Container.of(chosen)
    if not dry_run:
        if container:
            handle.refuse_if_live(name)
            may_have_role = bool(wanted.rental.role) or not is_new
            container = container_image.checked(container, cloud, seen, may_have_role)
        console.confirm_cost(cloud, seen.cost, yes)
        awaits_cuda = not chosen.get("allow_missing_gpus")
        conns = machines.bring_up(
            registry.get(cloud), name, wanted, observer=_watching(), awaits_cuda=awaits_cuda
        )
        if container:
            _start_containers(name, conns, container)
        _report(name, "is up", as_json)
    elif as_json:
        plan = {"name": name, "cloud": cloud, "new_job": is_new, "requests": list(seen.requests)}
        addresses = [{"index": m.index, "address": readable(m.address)} for m in seen.machines]
        console.as_json({**plan, "machines": addresses})
    else:
        what = f"{count_text(len(seen.machines), 'machine')} on the {cloud} cloud"
        console.result(f"Dry run of {name}: {'make' if is_new else 'use'} {what}.")
        for request in seen.requests:
            print(f"\n{request_text(request)}", end="")
        if container:
            first = seen.machines[0]
            lines = container_plan.commands(first, container_plan.config(container, first, False))
            console.result("\n".join(["", container_plan.LEGEND, "On machine 0:", *lines]))


def _start_containers(name: str, conns: list[Connection], container: Container) -> None:
    try:
        view = View(sys.stdout)
        containers.start_for_job(conns, container, Observer(view.message), view.transfer)
    except GpulaunchError:
        console.warn(f"{name} is up all the same. To release it: gpulaunch down {name}")
        raise


@click.command()
@options.job
@options.as_json
def stop(name: str, as_json: bool) -> None:
    """Stop a job's machines, and keep their files. A run that is going is cancelled."""
    conns = machines.require(name)
    # Before its run is cancelled for nothing.
    conns[0].cloud.check_stop([conn.machine for conn in conns])
    if conns := _after_cancelling(name):
        machines.stop(conns)
    _report(name, "is stopped" if conns else "was released by its run", as_json)
    if gateway := still_billing.nat_gateway(name):
        console.warn(f"{name} still has {gateway}, until: gpulaunch down {name}")


@click.command()
@options.job
@options.as_json
@options.yes
def start(name: str, as_json: bool, yes: bool) -> None:
    """Start a job's stopped machines."""
    conns = machines.require(name)
    cloud = conns[0].cloud
    console.confirm_cost(cloud.name, cloud.start_cost([conn.machine for conn in conns]), yes)
    machines.start(conns, _watching())
    _report(name, "is up", as_json)


@click.command()
@click.argument("names", nargs=-1, metavar="NAME...", shell_complete=options.job_names)
@click.option(
    "--all", "everything", is_flag=True, help="All jobs, or those of --cloud or --region."
)
@options.as_json
@options.yes
@click.option("--forget", is_flag=True, help="Also drop machines that cannot be reached or found.")
@click.option("--cloud", metavar="|".join(CLOUDS), help="Also look for it there by its tags.")
@click.option("--region", metavar="NAME,...", help="Where to look. [default: all]")
def down(
    names: tuple[str, ...], everything: bool, as_json: bool, yes: bool, forget: bool, **flags: Any
) -> None:
    """Release a job's machines for good. A live run is cancelled first, and its results downloaded.

    With several jobs, one that fails does not keep the others from being released. --all asks
    first.
    """
    if everything == bool(names):
        raise click.UsageError("give the names of jobs, or else --all")
    cloud = options.given(flags)["cloud"].choice(CLOUDS) if flags["cloud"] else None

    begun: set[str] = set()

    def release(name: str) -> dict[str, Any]:
        if name in begun:  # A namesake, which can be known here only now that the first has gone.
            listing.search(cloud, flags)
        begun.add(name)
        if sweep := lookup.find(name):
            from .. import sweeps

            ended = sweeps.down(sweeps.opened(sweep), flags, yes, forget)
            if not as_json:
                with suppress(OSError):
                    console.result(f"The sweep {name} has been released.")
            return ended
        is_recorded = Release(name, cloud, flags, yes, forget).run()
        job = job_json(name, machines.find(name) if is_recorded else [])
        if not is_recorded:
            job["state"] = "released"  # Its last run's record may never say that it has ended.
        if not as_json:
            size = f", with {count_text(job['machines'], 'machine')}" if job["machines"] else ""
            with suppress(OSError):  # A closed pipe or a full disk must not spare the next job.
                console.result(f"{name} has been released{size}.")
        return job

    if len(names) == 1:
        job = release(names[0])
        if as_json:
            console.as_json(job)
    elif everything:
        chosen, unsearched = _all_jobs(cloud, flags, yes)
        _release_each(chosen, release, as_json)
        if unsearched:
            raise CloudError(f"jobs may be left in {', '.join(unsearched)}; see the warnings")
    else:
        _release_each(list(dict.fromkeys(names)), release, as_json)


def _all_jobs(cloud: str | None, flags: dict[str, Any], yes: bool) -> tuple[list[str], list[str]]:
    """Return the jobs for --all, once the user has agreed, and where others may be left.

    A name that several jobs have is there once for each.
    """
    found, unsearched = listing.search(cloud, flags)
    names = set(found)
    if flags["region"]:  # Only the jobs that are there, though `down` goes by names.
        for name in sorted(names):
            if _has_namesake_elsewhere(name, flags):
                console.warn(f"{name} is left out, as a job of that name is also somewhere else")
                names.remove(name)
                unsearched = list(dict.fromkeys([*unsearched, flags["region"]]))
    else:
        for each in [cloud] if cloud else CLOUDS:
            names.update(registry.job_names(each))
        names.update(name for each, name in registry.with_controllers() if cloud in (None, each))
        names.update(lookup.open_names(cloud))
        for last in filter(None, map(tolerant.last_run, run_names())):
            if (not last.is_over or mirrors.of(last.name)) and cloud in (None, last.spec.cloud):
                names.add(last.name)
    jobs = [name for name in sorted(names) for _ in range(found[name] or 1)]
    if names:
        bills = [line for name in sorted(names) for line in still_billing.lines(name)]
        problem = f"this releases {count_text(len(jobs), 'job')}: {', '.join(jobs)}"
        console.confirm(problem, bills, "Release them all?", yes)
    else:
        console.say("There are no jobs.")
    return jobs, unsearched


def _has_namesake_elsewhere(name: str, flags: dict[str, Any]) -> bool:
    """Return whether this computer knows a job of that name that is outside --region."""
    from ...clouds.account import ALL_REGIONS

    for cloud in registry.begun(name):
        regions = accounts.named_regions(flags, cloud.name)
        with suppress(UnreadableRecord, OSError):  # Then only --region is searched for it.
            job = registry.rented_job(cloud.name, name)
            if job and not {ALL_REGIONS, *job.regions[-1:]} & set(regions):
                return True
    return bool(registry.unrented(name))


def _release_each(
    names: list[str], release: Callable[[str], dict[str, Any]], as_json: bool
) -> None:
    released = []
    failures: dict[str, int] = {}
    for position, name in enumerate(names):
        try:
            released.append(release(name))
        except (KeyboardInterrupt, click.Abort) as stop:
            if KeyboardInterrupt not in (type(stop), type(stop.__context__)):
                failures[name] = UsageError.exit_status  # The answer was no, for this job.
                continue
            for later in names[position + 1 :]:
                console.say(
                    "\n  ".join([f"{later} was not released.", *still_billing.lines(later)])
                )
            raise
        except Exception as error:
            failures[name] = exit_status(error)
            is_expected = isinstance(error, GpulaunchError | OSError)
            lines = [str(error)] if is_expected else [repr(error), *still_billing.lines(name)]
            with suppress(OSError):
                console.say("\n  ".join([f"error: {name}: {lines[0]}", *lines[1:]]))
    if as_json:
        console.as_json(released)
    if failures:
        failure = GpulaunchError(f"not released: {', '.join(failures)}")
        failure.exit_status = max(failures.values())
        raise failure


def _watching() -> Observer:
    """Show progress. Being told to end, or losing the terminal, then undoes all as Ctrl-C does."""
    console.interrupt_on_end()

    def say(text: str) -> None:
        with suppress(OSError):
            console.say(text)

    return Observer(say=say)


def _after_cancelling(name: str) -> list[Connection]:
    if cancelled := handle.cancel_live(name):
        report_cancelled(cancelled)
    return machines.find(name)


def _report(name: str, what: str, as_json: bool) -> None:
    conns = machines.find(name)
    if as_json:
        console.as_json(job_json(name, conns))
    else:
        size = f", with {count_text(len(conns), 'machine')}" if conns else ""
        console.result(f"{name} {what}{size}.")
