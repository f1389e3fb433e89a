"""The quick health check before each attempt."""

from collections.abc import Sequence

from ...cluster.connection import Connection
from ...diagnosis import cause as causes
from ...diagnosis import health_check
from ...diagnosis.cause import Cause
from ...diagnosis.checks import FAILED, GPU_COUNT, GPU_HEALTH, GPU_USERS, LOCKED, OK
from ...errors import MachineError
from ...plan import build
from ...plan.facts import Facts
from ..context import RunContext
from ..setup import gpus

_KINDS = {GPU_COUNT: "gpu_fault", GPU_HEALTH: "gpu_fault", "disk": "disk_full"}


class PreflightFailed(MachineError):
    """Machines cannot train. Other machines could take the place of those that are `faulty`."""

    def __init__(self, cause: Cause, faulty: dict[int, str]) -> None:
        super().__init__(cause.text())
        self.faulty = faulty


def check(ctx: RunContext, conns: Sequence[Connection], is_early: bool = False) -> None:
    """Warn of what may hurt, and raise for what is sure to.

    A check that `is_early` runs while the last attempt still trains.
    """
    record, spec = ctx.record, ctx.spec
    causes.drop(record, record.attempts)  # That of machines which have since been replaced.
    _check_rented_gpus(ctx, conns)
    if spec.skip_checks or (len(conns) == 1 and not conns[0].facts.gpus):
        return

    def enter(machine: Facts, script: str) -> str:
        return build.contained(spec, machine, "\n".join([*build.activation(spec, machine), script]))

    found = health_check.examine(conns, enter, is_quick=True, session=record.window)
    # The check of the environment has spoken of locked memory.
    faults = [finding for finding in found if finding.level != OK and finding.subject != LOCKED]
    if is_early:  # The run's own workers are using the GPUs, which a new local machine shares.
        training = {c.index for c in conns if c.machine.id in record.active_ids or c.facts.is_local}
        faults = [f for f in faults if f.subject != GPU_USERS or set(f.machines) - training]
    fatal = [finding for finding in faults if finding.level == FAILED]
    if spec.launcher == "none":  # The commands may never talk to each other.
        fatal = [finding for finding in fatal if finding.subject != "network"]
    for finding in faults:
        if finding not in fatal:
            ctx.journal.warn(str(finding))
    if fatal:
        cause = Cause(
            _KINDS.get(fatal[0].subject, "network"),
            str(fatal[0]),
            "`gpulaunch doctor {name}` checks them again, and --skip-checks starts all the same.",
            fatal[0].machines[0],
            notes=[*map(str, fatal[1:6]), "The workers were not started."],
        )
        broken = [finding for finding in fatal if _KINDS.get(finding.subject) == "gpu_fault"]
        faulty = {index: str(finding) for finding in broken for index in finding.machines}
        if len(faulty) == len(conns) > 1:  # More likely the image, which new machines would share.
            faulty = {}
        raise PreflightFailed(causes.keep(record, cause, record.attempts), faulty)


def _check_rented_gpus(ctx: RunContext, conns: Sequence[Connection]) -> None:
    record = ctx.record
    if found := gpus.faults(ctx, conns):
        notes = [*map(str, found[1:6]), "The workers were not started."]
        cause = Cause("gpu_fault", str(found[0]), gpus.ADVICE, found[0].machines[0], notes=notes)
        faulty = {index: str(finding) for finding in found for index in finding.machines}
        if len(faulty) == len(conns) and gpus.is_image_at_fault(ctx, conns):
            faulty = {}
        raise PreflightFailed(causes.keep(record, cause, record.attempts), faulty)
    if not record.attempts:
        gpus.require_usable_torch(ctx, conns[0])
