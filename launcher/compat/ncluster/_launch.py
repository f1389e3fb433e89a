"""make_task, make_job and make_run."""

import re
from collections.abc import Sequence
from functools import partial
from operator import call
from typing import Any

from ...parallel import together
from .._session import Refused, session
from . import _choices, _logdirs, _provision, _setup, ncluster_globals
from ._job import Job
from ._provision import JobRequest
from ._task import Task
from .util import random_id

_RUN_NAME = re.compile(r"[a-z0-9_-]{1,30}")
_ALIYUN_RUN_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
_TAG = re.compile(r"[\w +=.:/@-]{1,127}")


def make_task(
    name: str = "",
    run_name: str = "",
    install_script: str = "",
    instance_type: str = "",
    image_name: str = "",
    disk_size: int | None = None,
    create_resources: bool = True,
    spot: bool | None = None,
    is_chief: bool = True,
    **kwargs: Any,
) -> Task:
    """Make a machine, or reuse the one with this name. Unknown keywords are ignored."""
    name = ncluster_globals.auto_assign_task_name_if_needed(name, instance_type, image_name)
    keywords = {**kwargs, "disk_size": disk_size, "spot": spot}
    chosen = _choices.for_job(instance_type, image_name, keywords)
    wanted = JobRequest(name, [name], chosen, install_script or "", keywords)
    return _make(wanted, run_name or "")[0]


def make_job(
    name: str = "",
    run_name: str = "",
    num_tasks: int = 1,
    install_script: str = "",
    instance_type: str = "",
    image_name: str = "",
    create_resources: bool = True,
    skip_setup: bool = False,
    is_chief: bool = True,
    **kwargs: Any,
) -> Job:
    """Make a job's machines, or reuse those with its name. Unknown keywords are ignored."""
    if not isinstance(num_tasks, int) or num_tasks < 1:
        raise Refused(f"num_tasks must be a whole number from 1, not {num_tasks!r}")
    name = ncluster_globals.auto_assign_job_name_if_needed(name)
    if name.count(".") > 1:
        raise Refused(f"the job name {name!r} has more than one dot")
    run_name = ncluster_globals.auto_assign_run_name_if_needed(run_name)
    ncluster_globals.set_should_skip_setup(skip_setup)
    chosen = _choices.for_job(instance_type, image_name, kwargs, is_job=True)
    prefix = "task" if _choices.dialect() == "aliyun" else ""
    names = [f"{prefix}{index}.{name}" for index in range(num_tasks)]
    tasks = _make(JobRequest(name, names, chosen, install_script or "", kwargs), run_name)
    job = Job(name, tasks, run_name, kwargs)
    ncluster_globals.get_run_object(run_name).jobs.append(job)
    return job


def make_run(name: str = "", **kwargs: Any) -> "Run":
    return Run(name, **kwargs)


class Run:
    """Jobs that share a log folder. Each method is the job's, on one job after another."""

    def __init__(self, name: str = "", **kwargs: Any) -> None:
        if not name:
            raise Refused("a run needs a name")
        if ncluster_globals._runs.setdefault(_checked_run_name(name), self) is not self:
            raise Refused(f"there already is a run called {name}")
        self.name = name
        self.kwargs = kwargs
        self.jobs: list[Job] = []
        self.placement_group = f"{name}-{random_id()}"

    @property
    def logdir(self) -> str:
        ncluster_globals.get_chief(self.name)
        return _logdirs.logdir(self.name)

    def make_job(self, name: str = "", *args: Any, **kwargs: Any) -> Job:
        name = ncluster_globals.auto_assign_job_name_if_needed(name)
        kwargs.pop("run_name", None)
        return make_job(f"{name}.{self.name}", self.name, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> None:
        for job in self.jobs:
            job.run(*args, **kwargs)

    def run_with_output(self, *args: Any, **kwargs: Any) -> None:
        for job in self.jobs:
            job.run_with_output(*args, **kwargs)

    def upload(self, *args: Any, **kwargs: Any) -> None:
        for job in self.jobs:
            job.upload(*args, **kwargs)

    def stop(self) -> None:
        """All of the run's machines, lone tasks too. One that fails does not spare the rest."""
        members = {task for job in self.jobs for task in job.tasks}
        lone = [t for t in ncluster_globals._tasks.get(self.name, ()) if t not in members]
        together([*(job.stop for job in self.jobs), *(task.stop for task in lone)], call)

    def _run_raw(self, *args: Any, **kwargs: Any) -> None:
        for job in self.jobs:
            job._run_raw(*args, **kwargs)


def _make(wanted: JobRequest, run_name: str) -> list[Task]:
    if not all(map(_TAG.fullmatch, wanted.task_names)):
        raise Refused(
            f"{wanted.name!r} cannot be a name",
            "Use up to 127 letters, digits, spaces and + - = . _ : / @",
        )
    if run_name:
        _checked_run_name(run_name)
    ncluster_globals.task_launched = True
    made = _provision.provide(wanted, partial(_setup.set_up_machine, wanted))
    tasks = [
        Task(machine, name, made.job, run_name, machine.facts.index in made.reused)
        for machine, name in zip(made.machines, wanted.task_names, strict=True)
    ]
    _setup.set_up_job(wanted, made)
    if _choices.dialect() == "local" and session.setup is None:
        # That backend typed the script into the task's own shell, on every launch.
        together(tasks, lambda task: task.run(wanted.install_script.splitlines()))
    _register(tasks, run_name)
    if session.listing is None:
        session.say(tasks[0].connect_instructions)
    return tasks


def _register(tasks: Sequence[Task], run_name: str) -> None:
    if not run_name:
        return
    with _logdirs.choosing:
        if not ncluster_globals.get_run_object(run_name):
            Run(run_name)
        ncluster_globals._tasks.setdefault(run_name, []).extend(tasks)
    if ncluster_globals.get_logdir(run_name):
        _logdirs.logdir(run_name)  # The newcomers need it too.


def _checked_run_name(name: str) -> str:
    if not (_ALIYUN_RUN_NAME if _choices.dialect() == "aliyun" else _RUN_NAME).fullmatch(name):
        raise Refused(
            f"{name!r} cannot be a run's name", "Use up to 30 lower-case letters, digits, - and _."
        )
    return name
