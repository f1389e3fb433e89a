"""A group of tasks that are told the same thing at once."""

import os
from collections.abc import Sequence
from functools import cached_property

from ..clouds.base import Machine
from ..parallel import on_all
from . import files
from .connection import Connection
from .task import AnyPath, Task, logdir, sync


class TaskGroup:
    """Tasks that are told the same thing at once.

    Each method is the task's, and returns the tasks' results in order. It waits for all of them,
    and then raises JobError if any failed.
    """

    _task_type = Task

    def __init__(self, conns: Sequence[Connection], run_name: str = "") -> None:
        self.name = conns[0].machine.job
        self._conns = list(conns)
        self._last_index = conns[-1].index
        self._run_name = run_name or self.name
        self.tasks = [
            self._task_type(conn, f"{conn.index}.{self.name}", self._run_name) for conn in conns
        ]

    def __repr__(self) -> str:
        return f"<Job {self.name} with {len(self.tasks)} task(s)>"

    def run(
        self,
        cmd: str | Sequence[str],
        sudo: bool = False,
        non_blocking: bool = False,
        ignore_errors: bool = False,
        max_wait_sec: float | None = None,
        check_interval: float | None = None,
        stream_output: bool = False,
        sanitized: bool = False,
        return_output: bool = True,
    ) -> list[str]:
        return on_all(
            self.tasks,
            lambda task: task.run(
                cmd,
                sudo=sudo,
                non_blocking=non_blocking,
                ignore_errors=ignore_errors,
                max_wait_sec=max_wait_sec,
                stream_output=stream_output,
                sanitized=sanitized,
            ),
        )

    def run_with_output(
        self, cmd: str | Sequence[str], *, ignore_errors: bool = False
    ) -> list[tuple[str, str]]:
        return on_all(self.tasks, lambda t: t.run_with_output(cmd, ignore_errors=ignore_errors))

    def join(self, ignore_errors: bool = False, *, max_wait_sec: float | None = None) -> list[int]:
        return on_all(self.tasks, lambda task: task.join(ignore_errors, max_wait_sec=max_wait_sec))

    def switch_window(self, window_id: int) -> None:
        for task in self.tasks:
            task.switch_window(window_id)

    def propagate_env(self, names: Sequence[str], sanitized: bool = True) -> None:
        on_all(self.tasks, lambda task: task.propagate_env(names, sanitized))

    def upload(
        self, local_fn: AnyPath, remote_fn: AnyPath = "", dont_overwrite: bool = False
    ) -> None:
        files.upload(self._conns, os.fspath(local_fn), os.fspath(remote_fn), dont_overwrite)

    def rsync(self, local_fn: AnyPath, remote_fn: AnyPath = "", exclude_git: bool = False) -> None:
        files.rsync(self._conns, os.fspath(local_fn), os.fspath(remote_fn), exclude_git)

    def sync(self, local_dir: AnyPath = ".", remote_dir: AnyPath | None = None) -> None:
        sync(self._conns, local_dir, remote_dir, self.tasks[0]._window)

    def write(self, remote_fn: AnyPath, contents: str | bytes) -> None:
        on_all(self.tasks, lambda task: task.write(remote_fn, contents))

    def read(self, remote_fn: AnyPath) -> list[str]:
        return on_all(self.tasks, lambda task: task.read(remote_fn))

    @cached_property
    def logdir(self) -> str:
        """A new folder for this launch, with the same path on every task."""
        return logdir(self._conns, self._run_name)

    def _catch_up(self) -> None:
        """Follow the machines that a run has replaced, renumbered or done without."""
        first = self._conns[0]
        now = [
            machine
            for machine in first.cloud.machines(self.name, online=False)
            if machine.job_id == first.machine.job_id and machine.index <= self._last_index
        ]
        if not now or now == [conn.machine for conn in self._conns]:
            return
        # A task stays with its machine. One that has lost it takes the newcomer in its place.
        held = {_identity(task._conn.machine): task for task in self.tasks}
        kept = [held.pop(_identity(machine), None) for machine in now]
        lost = {task.index: task for task in held.values()}
        tasks = []
        for machine, task in zip(now, kept, strict=True):
            conn, name = Connection(first.cloud, machine), f"{machine.index}.{self.name}"
            task = task or lost.get(machine.index) or self._task_type(conn, name, self._run_name)
            if task._conn.machine != machine:
                task._bind(conn, name)
            tasks.append(task)
        self.tasks[:], self._conns[:] = tasks, [task._conn for task in tasks]
        vars(self).pop("logdir", None)


def _identity(machine: Machine) -> str | int:
    return machine.id or machine.index  # Older records have no id.
