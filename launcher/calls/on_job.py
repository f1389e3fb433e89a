"""A call as a supervised run on a job's machines."""

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ..cluster import machines
from ..cluster.connection import Connection
from ..errors import CommandError, GpulaunchError
from ..parallel import on_all
from ..plan import build
from ..runs.handle import Run
from ..runs.journal import WORKER, Output
from ..runs.snapshot import PAYLOADS
from ..spec import settings
from . import outcomes, payload
from .payload import Call

# Takes a worker's label, and lines that it has printed.
Listener = Callable[[str, Sequence[str]], None]


def call(
    conns: Sequence[Connection],
    wanted: Call,
    launch: Callable[[list[str], str, Mapping[str, Any]], Run],
    options: Mapping[str, Any],
    listener: Listener | None,
) -> list[Any]:
    """Call the function on every rank of these machines, and return the results in rank order.

    `launch` starts the run, given its command, the payload's folder and `options`.
    """
    chosen = settings.resolve(
        settings.arguments(**{k: options.get(k) for k in ("launcher", "nproc_per_node", "secret")})
    )
    launcher = chosen.get("launcher") or _plainest_launcher(conns, chosen.get("nproc_per_node"))
    with tempfile.TemporaryDirectory(prefix="gpulaunch-call-") as folder:
        payload.pack(wanted, Path(folder))
        command = ["python", "-m", payload.WORKER, f"{PAYLOADS}/{Path(folder).name}"]
        run = launch(command, folder, {**options, "launcher": launcher})
    try:
        _wait(run, listener)
    except CommandError as error:
        if cause := outcomes.cause(run.output / "outputs", _rank_in(error), chosen["secret"]):
            raise cause from None
        raise
    finally:
        _remove_payloads(run)
    return outcomes.results(run.output / "outputs")


def _plainest_launcher(conns: Sequence[Connection], nproc_per_node: int | None) -> str:
    """One worker a machine needs no torchrun, and so no torch."""
    workers = build.worker_counts("torchrun", nproc_per_node, [conn.facts for conn in conns])
    return "none" if set(workers) == {1} else "torchrun"


def _wait(run: Run, listener: Listener | None) -> None:
    try:
        for event in run._events(lambda source: bool(listener) and source.kind == WORKER):
            if listener and isinstance(event, Output):
                listener(event.source.label, event.lines)
    except KeyboardInterrupt:
        run.cancel(now=True)  # Nobody is left to take the results.
        raise
    run.wait()


def _remove_payloads(run: Run) -> None:
    """What a closure holds may be large, or secret. The next run would remove it too."""

    def remove(conn: Connection) -> None:
        with closing(conn):
            conn.agent.remove([f"{conn.facts.library}/gpulaunch_training/{PAYLOADS}"])

    if run._files.load().is_over:
        with suppress(GpulaunchError):
            on_all(machines.find(run.name, online=False), remove)


def _rank_in(error: CommandError) -> int | None:
    """The run names the rank that failed first; the others may only have lost their peer."""
    found = re.search(r"\brank (\d+)", str(error).partition("\n")[0])
    return int(found[1]) if found else None
