"""From a plan to a supervised run: the one path for every way of starting one."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from .. import state_dir
from ..cluster.connection import new_name
from ..common.state_files import save_json
from ..errors import UsageError
from ..remote.selection import NO_SYNC_MARK
from ..timeouts import hang_warning_seconds
from . import limits, provenance
from .controller.location import Controller
from .handle import Run, refuse_if_live, spawn_supervisor
from .planning import Plan, check_ready
from .record import RunRecord
from .resume import choose_checkpoint
from .snapshot import Snapshot


def submit(
    plan: Plan,
    *,
    resume: bool | None = None,
    ask_to_resume: Callable[[str], bool] | None = None,
    approve: Callable[[Plan], None] | None = None,
    keep: bool = False,
    window: int = 0,
    on_end: Callable[[], None] = lambda: None,
    code: Snapshot | None = None,
    token: str = "",
) -> Run:
    """Choose what the run resumes from, check it, and hand it to a new supervisor.

    `approve` sees the final plan before anything is written or rented, and raises to refuse it.
    The workers get the variables of the shell session `window`. `on_end` is the `Run`'s.
    With `code`, the run takes no snapshot of its own. A job that it makes has `token` as its id.
    """
    spec, resume_from = choose_checkpoint(plan.spec, resume, ask_to_resume)
    plan = replace(plan, spec=spec, resume_from=resume_from)
    check_ready(plan)
    if keep and plan.is_new_job and spec.rental.jumps_through_controller:
        raise UsageError(
            "--keep: behind a NAT gateway the machines are reached through the controller, "
            "which ends with the run",
            "Leave out --keep, or pass --nat-gateway with --jump-host or --private-ip.",
        )
    if approve:
        approve(plan)
    hang_warning_seconds()  # A bad value is refused before any machine is rented.
    record = RunRecord(
        name=spec.name,
        number=plan.number,
        spec=plan.shown,
        output=str(plan.output),
        directories=[machine.directory for machine in plan.machines],
        workers=sum(len(machine.ranks) for machine in plan.machines),
        token=token or new_name(),
        keep=keep,
        started=time.time(),
        window=window,
        resume_from=str(resume_from) if resume_from else None,
    )
    with state_dir.lock(f"run-{spec.name}"):
        last = refuse_if_live(spec.name)
        if last and last.number >= plan.number:
            raise UsageError(f"another run of {spec.name} was started at the same time")
        plan.output.mkdir(parents=True, exist_ok=True)
        (plan.output / NO_SYNC_MARK).touch()
        record.files.folder.mkdir(parents=True, exist_ok=True)
        record.files.journal.touch()
        for path in (record.files.controller, record.files.notify_urls):
            path.unlink(missing_ok=True)  # Of a start that was killed.
        if spec.notify:
            save_json(str(record.files.notify_urls), spec.notify)
        if code:
            Snapshot(record).share(code)
        else:
            Snapshot(record).take(plan.selection)
        if plan.checkout and plan.checkout.is_dirty:
            secrets = [*(os.environ[name] for name in spec.secret), *spec.notify]
            provenance.write_patch(plan.checkout, secrets, record.outputs.patch)
        if plan.controller.has_controller:
            Controller(spec.name, spec.cloud, new_name(), plan.controller.host).save(record.files)
        limits.begin(record, plan.is_new_job)
        spawn_supervisor(record, is_first=True, env={**os.environ, **plan.preview.variables})
    return Run(record, on_end)
