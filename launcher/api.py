"""The Python interface: jobs, tasks and runs."""

import hashlib
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, Unpack

from .calls import on_job
from .calls.on_job import Listener
from .calls.payload import Call
from .clouds import registry
from .clouds.base import Request
from .cluster import machines
from .cluster.connection import Connection
from .cluster.group import TaskGroup
from .cluster.setup import install
from .cluster.task import AnyPath, Task, echo, log
from .errors import UsageError
from .parallel import on_all
from .runs import handle, planning
from .runs.handle import Run
from .runs.record import latest_run
from .runs.submit import submit
from .spec import settings
from .spec.document import Value
from .spec.rental import Rental, RentalOptions
from .spec.run import check_name, name_from
from .spec.text import unix_lines

T = TypeVar("T")


class _JobTask(Task):
    def sync(self, local_dir: AnyPath = ".", remote_dir: AnyPath | None = None) -> None:
        _refuse_sync_under_run([self._conn], remote_dir)
        super().sync(local_dir, remote_dir)


class Job(TaskGroup):
    """A named, ordered set of tasks. It outlives the process that made it."""

    _task_type = _JobTask

    def sync(self, local_dir: AnyPath = ".", remote_dir: AnyPath | None = None) -> None:
        _refuse_sync_under_run(self._conns, remote_dir)
        super().sync(local_dir, remote_dir)

    def launch(
        self,
        command: str | Sequence[str],
        *,
        workdir: AnyPath | None = None,
        setup: str | None = None,
        container: str | None = None,
        container_mount: str | Sequence[str] | None = None,
        container_option: str | Sequence[str] | None = None,
        conda_env: AnyPath | None = None,
        venv: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        secret: Sequence[str] | None = None,
        data: AnyPath | None = None,
        checkpoint_store: str | None = None,
        shared_dir: str | None = None,
        collect: Sequence[str] | None = None,
        collect_limit: int | str | None = None,
        launcher: str | None = None,
        nproc_per_node: int | None = None,
        nccl_preset: str | None = None,
        horovod: bool | None = None,
        controller: str | None = None,
        team_keys: str | Sequence[str] | None = None,
        auto_resume: bool | None = None,
        checkpoint_dir: AnyPath | None = None,
        resume_args: str | Sequence[str] | None = None,
        max_restarts: int | None = None,
        max_recoveries: int | None = None,
        recovery_timeout: float | str | None = None,
        hang_timeout: float | str | None = None,
        spares: int | None = None,
        save_time: float | str | None = None,
        stop_signal: str | None = None,
        backup_limit: int | str | None = None,
        notify: str | Sequence[str] | None = None,
        max_time: float | str | None = None,
        max_cost: float | str | None = None,
        min_machines: int | None = None,
        skip_checks: bool | None = None,
        allow_missing_gpus: bool | None = None,
        output: AnyPath | None = None,
        resume: bool | None = None,
    ) -> Run:
        """Start a supervised run, as `gpulaunch run` does, and return at once.

        The workers start with the current window's variables, and in its directory, unless a
        `workdir` is given to sync. `resume=False` starts over after an unfinished run. Times are
        seconds or text such as "30m", and sizes are bytes or text such as "2GB".
        """
        return self._launch(locals())

    def call(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        stream_output: bool = False,
        **options: Any,
    ) -> list[T]:
        """Call a function on every rank, as a run, and return the results in rank order.

        The options are those of `launch`. What the function raises on a rank is raised here.
        """
        wanted = Call(fn, args, {} if kwargs is None else kwargs)
        return self._call(wanted, options, echo if stream_output else None)

    def stop(self) -> None:
        """Cancel the job's run, end all processes and keep the files, for `make_job` to reuse."""
        if self._all_conns():
            handle.cancel_live(self.name)
        if conns := self._all_conns():
            machines.stop(conns)

    def kill(self) -> None:
        """Cancel the job's run, and release all of its machines for good."""
        if self._all_conns():
            handle.cancel_live(self.name)
        if conns := self._all_conns():
            for line in handle.left_behind(self.name, conns[0].machine.job_id):
                log.warning("releasing a result that was not downloaded: %s", line)
            machines.release(conns)

    def _launch(self, options: Mapping[str, Any], **changes: Any) -> Run:
        """Start a run from the arguments of `launch`. `changes` set further fields of its spec."""
        count, fewest = len(self._conns), options.get("min_machines")
        given = settings.arguments(
            **settings.with_units(options),
            name=self.name,
            machines=None if fewest is None else f"{fewest}:{count}",
        )
        chosen = settings.resolve(given)
        own = {"cloud": self._conns[0].cloud.name, "hosts": (), "machines": count}
        budget = chosen["max_cost"] if "max_cost" in given else None
        as_it_is = Rental(spot=True, max_cost=budget)  # Either market will do.
        spec = replace(settings.run_spec(chosen | own), rental=as_it_is, **changes)
        handle.catch_up(self.name)
        if not self._all_conns():
            raise UsageError(f"the job {self.name} has been released")
        handle.refuse_if_live(self.name)
        window, directories = self.tasks[0]._window, []
        if "workdir" not in given:
            spec = replace(spec, workdir=None)
            directories = on_all(self._conns, lambda conn: conn.agent.session_directory(window))
        output = options.get("output")
        plan = planning.plan(spec, None if output is None else Path(output), directories)
        for warning in plan.warnings:
            log.warning("%s", warning)
        return submit(plan, resume=options.get("resume"), window=window, on_end=self._catch_up)

    def _call(
        self, wanted: Call, options: Mapping[str, Any], listener: Listener | None, **changes: Any
    ) -> list[Any]:
        def launch(command: list[str], payload: str, options: Mapping[str, Any]) -> Run:
            arguments = inspect.signature(self.launch).bind(command, **options).arguments
            arguments = {"controller": "local", **arguments}  # This process waits for the call.
            return self._launch(arguments, payload=payload, **changes)

        return on_job.call(self._conns, wanted, launch, options, listener)

    def _all_conns(self) -> list[Connection]:
        """Return all of the job's machines as they are now, even those this object does not use."""
        first = self._conns[0]
        found = machines.find(self.name, first.cloud.name)
        return [conn for conn in found if conn.machine.job_id == first.machine.job_id]


def make_job(
    name: str = "",
    run_name: str = "",
    num_tasks: int | None = None,
    install_script: str = "",
    instance_type: str = "",
    image_name: str = "",
    *,
    skip_setup: bool = False,
    disk_size: int | None = None,
    spot: bool | None = None,
    cloud: str | None = None,
    hosts: AnyPath | None = None,
    **rental: Unpack[RentalOptions],
) -> Job:
    """Make a job, or reuse the one with this name. Returns when all tasks accept commands.

    A job that is reused keeps its files and gets new shells; what ran in the old ones is ended.
    `skip_setup` keeps the shells as they are and skips the install script. With no `num_tasks`
    there is one task, or one for each line of `hosts`. On a paid cloud it rents without asking.
    """
    wanted = Value.of(1 if num_tasks is None else num_tasks, "num_tasks")
    name = check_name(name or _unnamed("job"))
    check_name(run_name or name)
    if unknown := rental.keys() - RentalOptions.__annotations__.keys():
        raise TypeError(f"make_job() got an unexpected keyword argument {min(unknown)!r}")
    given = settings.arguments(cloud=cloud, hosts=hosts, **rental) | {"machines": wanted}
    handle.catch_up(name)
    provider = registry.get(machines.cloud_of(name, settings.resolve(given).get("cloud")))
    asked = {"instance_type": instance_type, "image": image_name, "disk_size": disk_size}
    if provider.capabilities.provisions:
        asked = {key: value for key, value in asked.items() if value}
        chosen = settings.resolve(
            given | settings.arguments(**asked, spot=spot, cloud=provider.name)
        )
    else:  # Any text will do: it is only kept.
        chosen = settings.resolve(given)
        chosen |= {"instance_type": (instance_type,) if instance_type else (), "image": image_name}
    listed = chosen.get("hosts", ())
    count = len(listed) if listed and num_tasks is None else chosen["machines"]

    def set_up(conn: Connection) -> None:
        if not skip_setup:
            conn.agent.close_sessions()
            install(conn, unix_lines(install_script))

    request = Request.of({**chosen, "machines": count})
    awaits_cuda = not chosen.get("allow_missing_gpus")
    conns = machines.bring_up(provider, name, request, each=set_up, awaits_cuda=awaits_cuda)
    return Job(conns, run_name)


def make_task(
    name: str = "",
    run_name: str = "",
    install_script: str = "",
    instance_type: str = "",
    image_name: str = "",
    disk_size: int | None = None,
    *,
    spot: bool | None = None,
    skip_setup: bool = False,
    cloud: str | None = None,
    hosts: AnyPath | None = None,
    **rental: Unpack[RentalOptions],
) -> Task:
    """Make a job of one machine with this name, or reuse it, and return its task."""
    job = make_job(
        name or _unnamed("task"),
        run_name,
        1,
        install_script,
        instance_type,
        image_name,
        skip_setup=skip_setup,
        disk_size=disk_size,
        spot=spot,
        cloud=cloud,
        hosts=hosts,
        **rental,
    )
    job.tasks[0].name = job.name
    return job.tasks[0]


def get_job(name: str, *, cloud: str | None = None) -> Job:
    """Find a job again, with its shells and their commands as they are."""
    handle.catch_up(check_name(name))
    return Job(machines.require(name, cloud))


def get_run(name: str) -> Run:
    """Find the name's last run: one that this computer has started, or has connected to."""
    if record := latest_run(check_name(name)):
        return Run(record)
    raise UsageError(
        f"no run of {name} is known on this computer",
        f"For one that is on a controller, first use: gpulaunch connect {name}",
    )


def _refuse_sync_under_run(conns: Sequence[Connection], remote_dir: AnyPath | None) -> None:
    targets = None if remote_dir is None else [conn.path(remote_dir) for conn in conns]
    handle.refuse_sync(conns[0].machine.job, targets)


_unnamed_counts = {"job": itertools.count(), "task": itertools.count()}


def _unnamed(kind: str) -> str:
    """Make up a name that is the same each time a script runs, so it finds its machines again."""
    script = os.path.abspath(sys.argv[0])
    digest = hashlib.sha256(os.fsencode(script)).hexdigest()[:5]
    return f"{name_from(Path(script).stem)[:60]}-{kind}-{next(_unnamed_counts[kind])}-{digest}"
