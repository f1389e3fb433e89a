"""A rented GPU is used, or the run stops: the checks of CUDA, and of the run's torch."""

from collections.abc import Sequence

from ...cluster import commands, cuda
from ...cluster.connection import Connection
from ...diagnosis.checks import FAILED, Finding
from ...errors import MachineError, UsageError
from ...parallel import on_all
from ...plan import build, gpus, needs, shell, uv
from ..context import RunContext

CUDA = "CUDA start"
ADVICE = (
    "Try another --image or type, or a longer GPULAUNCH_CUDA_TIMEOUT if the image installs its "
    "driver at boot. To train all the same, pass --allow-missing-gpus."
)


def faults(ctx: RunContext, conns: Sequence[Connection]) -> list[Finding]:
    """Wait for CUDA, and return the faults of machines whose billed GPUs do not all work."""
    billed = [conn for conn in conns if gpus.required(ctx.spec, conn.facts)]
    said: list[str] = []

    def say_once(text: str) -> None:
        said.append(text)
        if said[0] is text:
            ctx.journal.say(text)

    problems = on_all(billed, lambda conn: cuda.wait(conn, say_once, ctx.raise_if_ending))
    indexes: dict[str, list[int]] = {}
    for conn, problem in zip(billed, problems, strict=True):
        indexes.setdefault(problem, []).append(conn.index)
    return [Finding(CUDA, FAILED, text, tuple(who)) for text, who in indexes.items() if text]


def is_image_at_fault(ctx: RunContext, conns: Sequence[Connection]) -> bool:
    """Return whether new machines would fail too, given that all of these have a fault."""
    if ctx.record.attempts:
        return False
    # One machine on which CUDA starts says nothing against the image, but a second one does.
    return len(conns) > 1 or bool(ctx.record.incidents or cuda.status(conns[0])["error"])


def require_driver(ctx: RunContext, conns: Sequence[Connection]) -> None:
    """Raise if no GPU works on any of these machines, before their set-up costs more."""
    may_install_one = ctx.spec.setup and ctx.spec.rental.image  # The default images have one.
    if not may_install_one and not any(conn.facts.gpus for conn in conns):
        found = faults(ctx, conns)
        if sum(len(finding.machines) for finding in found) == len(conns):
            raise MachineError(str(found[0]), ADVICE)


def require_usable_torch(ctx: RunContext, conn: Connection) -> None:
    """Raise if the run's torch would fall back to the CPU, though CUDA works."""
    spec, facts = ctx.spec, conn.facts
    if not gpus.required(spec, facts) or "torch" not in needs.modules(spec):
        return
    version = cuda.status(conn)["version"]
    lines = [
        *build.activation(spec, facts),
        *shell.exports(shell.user_variables(spec.env)),
        *uv.for_probe(spec, facts),
        gpus.torch_check(version),
    ]
    output = commands.run_script(
        conn, build.contained(spec, facts, "\n".join(lines)), ctx.record.window
    )[1]
    if problem := gpus.unusable_torch(output.decode(errors="replace")):
        served = f"CUDA {version // 1000}.{version % 1000 // 10}"
        raise UsageError(
            f"torch cannot use the GPUs that are rented: {problem}",
            f"Install a torch for the driver's {served} with --setup, or choose another "
            f"{'--container' if spec.container else '--image'}.",
            "If the script trains with another framework, pass --launcher none.",
            "To train all the same, pass --allow-missing-gpus.",
        )
