"""Standby workers: the next attempt's, started while the last one trains, so that it starts warm.

They run the very script that a cold start would. A launch takes them only if its machines and its
scripts are still the same, so standby workers that are out of date do no harm.

What they may import early is learnt from the last attempt, by
`training/_hook/_gpulaunch_early_imports.py`.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ...cluster.connection import Connection, new_name
from ...common.protocol.standby import GONE, STARTING, WAITING, StandbyConfig
from ...common.threads import in_background
from ...errors import GpulaunchError
from ...parallel import on_all, on_live
from ...plan import build, shell
from ...plan.build import MachinePlan
from ...runs.record import RUN
from ...spec.run import RunSpec
from ..context import RunContext
from ..machines.liveness import LivenessMonitor
from . import compile_cache, preflight

# accelerate and deepspeed query the GPUs as they start, and mpirun needs the attempt's SSH key.
_LAUNCHERS = ("torchrun", "launch", "none")
_POLL_SECONDS = 1


def machine_plans(
    ctx: RunContext, conns: Sequence[Connection], spec: RunSpec, port: str, attempt: int
) -> list[MachinePlan]:
    """Return an attempt's plans. `conns` are by node rank, which need not be their indexes yet."""
    facts = [replace(conn.facts, index=rank) for rank, conn in enumerate(conns)]
    directories = [ctx.record.directory(conn.machine) for conn in conns]
    return build.machine_plans(spec, facts, directories, ctx.record.number, port, attempt)


def script_of(ctx: RunContext, plan: MachinePlan) -> str:
    """Return the text that a machine runs. The run's id is random, and so is in no plan."""
    return f"export GPULAUNCH_RUN_ID={shell.quote(ctx.record.id)}\n{plan.script}"


@dataclass(frozen=True)
class StandbyWorkers:
    """The standby workers of all machines of one attempt."""

    port: str
    plans: Sequence[MachinePlan]
    configs: dict[Connection, StandbyConfig]  # By node rank.


class Standby:
    """Checks the next attempt's machines, and starts its workers, ahead of its launch."""

    def __init__(self, ctx: RunContext, liveness: LivenessMonitor) -> None:
        self._ctx = ctx
        self._liveness = liveness
        self._lock = threading.Lock()
        self._turn = 0  # Each `prepare` and `take` has its own, and ends the one before it.
        self._launched = 0  # The last attempt whose launch has begun.
        self._workers: StandbyWorkers | None = None
        self._checked: tuple[int, list[Connection]] | None = None  # An attempt, and its machines.

    def prepare(self, conns: Sequence[Connection], spec: RunSpec) -> None:
        """Drop any standby workers, and start new ones on these machines, given by node rank.

        Returns when all wait, or when that has failed. A failure is not reported, since the launch
        then starts cold and meets it again.
        """
        with self._lock:
            self._drop(self._next_turn())
            turn, attempt = self._turn, self._ctx.record.attempts
            if not conns or attempt <= self._launched:
                return
        checking = in_background(self._check, conns, attempt, turn)
        if spec.launcher in _LAUNCHERS and not self._start(conns, spec, attempt, turn):
            with self._lock:
                if turn == self._turn:
                    self._drop(self._workers)
                    self._workers = None
        checking.result()

    def ready_machines(self, conns: Sequence[Connection], is_early: bool = False) -> None:
        """Check the next attempt's machines and give them the compile cache, once."""
        if self._checked != (self._ctx.record.attempts, list(conns)):
            sharing = in_background(compile_cache.share, self._ctx, self._liveness, conns)
            preflight.check(self._ctx, conns, is_early)
            sharing.result()

    def take(self, conns: Sequence[Connection], spec: RunSpec) -> StandbyWorkers | None:
        """Hand over the standby workers if they are right for this launch. Else drop them."""
        ctx = self._ctx
        with self._lock:
            workers, self._launched = self._next_turn(), ctx.record.attempts
        if workers and list(workers.configs) == list(conns):
            plans = machine_plans(ctx, conns, spec, workers.port, ctx.record.attempts)
            if plans == workers.plans and GONE not in self._states(workers, 0):
                return workers
        self._drop(workers)
        return None

    def _next_turn(self) -> StandbyWorkers | None:
        """End the last turn, and return its workers. The lock must be held."""
        self._turn += 1
        workers, self._workers, self._checked = self._workers, None, None
        return workers

    def _check(self, conns: Sequence[Connection], attempt: int, turn: int) -> None:
        with suppress(GpulaunchError, OSError):
            self.ready_machines(conns, is_early=True)
            with self._lock:
                if turn == self._turn:
                    self._checked = (attempt, list(conns))

    def _start(self, conns: Sequence[Connection], spec: RunSpec, attempt: int, turn: int) -> bool:
        """Start standby workers, and return whether all have come to wait within this turn."""
        ctx = self._ctx

        def start(conn: Connection) -> None:
            script, root = script_of(ctx, workers.plans[conns.index(conn)]), ctx.paths(conn).root
            conn.agent.start_standby(root, workers.configs[conn], script, ctx.record.window)

        with suppress(GpulaunchError, OSError):
            imports = self._early_imports(spec, attempt - 1)
            workers = self._plan(conns, spec, attempt, imports)
            with self._lock:  # So that no drop can overtake the start.
                if turn != self._turn:
                    return False
                self._workers = workers
                on_all(conns, start)
            states = {STARTING}
            while states - {WAITING} == {STARTING} and turn == self._turn and not ctx.is_ending():
                states = self._states(workers, _POLL_SECONDS)
            if states == {WAITING}:
                warm = ", with torch imported" if imports else ""
                ctx.journal.say(f"The workers of attempt {attempt} are waiting{warm}.")
                return True
        return False

    def _plan(
        self, conns: Sequence[Connection], spec: RunSpec, attempt: int, imports: list[str]
    ) -> StandbyWorkers:
        port, command = str(conns[0].agent.free_port()), self._ctx.record.command(RUN, attempt)
        # The workers that train will save as they stop, so these will have a checkpoint.
        plans, name = machine_plans(self._ctx, conns, spec.resumed(), port, attempt), new_name()
        configs = {
            conn: StandbyConfig(
                id=name, attempt=attempt, command=command, workers=len(plan.ranks), imports=imports
            )
            for conn, plan in zip(conns, plans, strict=True)
        }
        return StandbyWorkers(port, plans, configs)

    def _early_imports(self, spec: RunSpec, attempt: int) -> list[str]:
        """Return the modules that the attempt's workers show to be safe to import early."""
        ctx, span = self._ctx, self._ctx.record.last_attempt()
        if not (span and spec.command.is_python):  # Another program may start any Python, or many.
            return []
        counts = dict(zip(span["machines"], span["workers"], strict=True))

        def ask(conn: Connection) -> list[str]:
            return conn.agent.early_imports(ctx.paths(conn).root, attempt, counts[conn.machine.id])

        return min(on_live(self._liveness.answering(counts), ask).values(), key=len, default=[])

    def _states(self, workers: StandbyWorkers, timeout: float) -> set[str]:
        def ask(conn: Connection) -> str:
            root = self._ctx.paths(conn).root
            return conn.agent.standby_state(root, workers.configs[conn], timeout)

        return set(on_all(list(workers.configs), ask))

    def _drop(self, workers: StandbyWorkers | None) -> None:
        """Not waited for: a machine drops them itself before it starts others, or ends the run."""
        for conn, config in workers.configs.items() if workers else ():
            in_background(conn.agent.drop_standby, self._ctx.paths(conn).root, config)
