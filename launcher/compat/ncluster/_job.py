"""ncluster's Job."""

import os
from collections.abc import Mapping
from typing import Any

from ...cluster.task import AnyPath
from ...parallel import together
from . import _files
from ._machine import Machine
from ._task import Task, end_job


class Job:
    """ncluster's Job: each method is the task's, done on all tasks at once, and returns None."""

    def __init__(
        self, name: str, tasks: list[Task], run_name: str, kwargs: Mapping[str, Any]
    ) -> None:
        self.name = name
        self.tasks = tasks
        self.run_name = run_name
        self.kwargs = dict(kwargs)

    def __repr__(self) -> str:
        return f"<Job {self.name} with {len(self.tasks)} task(s)>"

    @property
    def logdir(self) -> str:
        return self.tasks[0].logdir

    @property
    def ip(self) -> str:
        return self.tasks[0].ip

    @property
    def public_ip(self) -> str:
        return self.tasks[0].public_ip

    @property
    def connect_instructions(self) -> str:
        return self.tasks[0].connect_instructions

    def run(self, *args: Any, **kwargs: Any) -> None:
        together(self.tasks, lambda task: task.run(*args, **kwargs))

    def run_async(self, *args: Any, **kwargs: Any) -> None:
        together(self.tasks, lambda task: task.run_async(*args, **kwargs))

    def run_with_output(self, *args: Any, **kwargs: Any) -> None:
        together(self.tasks, lambda task: task.run_with_output(*args, **kwargs))

    def join(self, ignore_errors: bool = False) -> None:
        together(self.tasks, lambda task: task.join(ignore_errors))

    def propagate_env(self, *args: Any, **kwargs: Any) -> None:
        together(self.tasks, lambda task: task.propagate_env(*args, **kwargs))

    def write(self, *args: Any, **kwargs: Any) -> None:
        together(self.tasks, lambda task: task.write(*args, **kwargs))

    file_write = write

    def upload(
        self, local_fn: AnyPath, remote_fn: AnyPath = "", dont_overwrite: bool = False
    ) -> None:
        _files.upload(self._machines, os.fspath(local_fn), os.fspath(remote_fn), dont_overwrite)

    def rsync(self, local_fn: AnyPath, remote_fn: AnyPath = "", exclude_git: bool = False) -> None:
        _files.rsync(self._machines, os.fspath(local_fn), os.fspath(remote_fn), exclude_git)

    def stop(self) -> None:
        end_job(self.tasks, "stop")

    def kill(self) -> None:
        end_job(self.tasks, "kill")

    def _run_raw(self, *args: Any, **kwargs: Any) -> None:
        together(self.tasks, lambda task: task._run_raw(*args, **kwargs))

    @property
    def _machines(self) -> list[Machine]:
        return [task._machine for task in self.tasks]
