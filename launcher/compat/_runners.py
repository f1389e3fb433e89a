"""What HorovodRunner and horovod.spark share: a number of processes, on a job or here."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil
from pathlib import Path
from typing import Any

from .. import state_dir
from ..api import Job, get_job
from ..calls.on_job import Listener
from ..calls.payload import Call
from ..errors import UsageError
from ..formatting import count_text
from ..plan import build
from . import _aliases, _local_call
from ._listing import ListedJob, ListedTask
from ._session import session


@dataclass(frozen=True)
class Elastic:
    """How a call on a job goes on when it loses machines. None leaves it to the config."""

    fewest: int | None = None  # Processes.
    resets: int | None = None
    seconds: float | None = None  # To wait for machines.


def call(
    wanted: Call,
    size: int | None,
    listener: Listener,
    env: Mapping[str, str],
    *,
    is_local: bool = False,
    elastic: Elastic | None = None,
) -> list[Any]:
    """Call a function on `size` processes, or with None on one for each GPU or slot."""
    _aliases.install()  # For what comes back, too.
    wanted = replace(wanted, prepare=_aliases.install)
    name = "" if is_local else os.environ.get("GPULAUNCH_JOB", "")
    if session.listing is not None:
        function = getattr(wanted.function, "__qualname__", repr(wanted.function))
        step = {"action": "call", "function": function, "processes": size}
        task = ListedTask(name or "this computer", [step])
        session.listing.append(ListedJob(name, "", tasks=[task]))
        return [None] * (size or 1)
    if name:
        return _on_job(get_job(name), replace(wanted, size=size), listener, env, elastic)
    logs = Path(tempfile.mkdtemp(prefix="call-", dir=state_dir.folder("logdirs")))
    size = size or _local_call.default_size()
    session.say(f"Starting {count_text(size, 'worker')} on this computer. The logs are in {logs}")
    return _local_call.call(wanted, size, {**env, "HOROVOD_SIZE": str(size)}, listener, logs)


def _on_job(
    job: Job, wanted: Call, listener: Listener, env: Mapping[str, str], elastic: Elastic | None
) -> list[Any]:
    count, each = _machines_for(job, wanted.size) if wanted.size else (len(job.tasks), None)
    job = Job(job._conns[:count])
    options = {"horovod": True, "resume": False, "env": env, "nproc_per_node": each}
    changes: dict[str, Any] = {}
    if elastic:
        workers = build.worker_counts("torchrun", each, [conn.facts for conn in job._conns])
        fewest = ceil((elastic.fewest or sum(workers)) / min(workers))
        changes = {
            "min_machines": fewest if fewest < count else None,
            "max_recoveries": elastic.resets,
            "recovery_timeout": elastic.seconds,
        }
    return job._call(
        wanted, options, listener, **{k: v for k, v in changes.items() if v is not None}
    )


def _machines_for(job: Job, size: int) -> tuple[int, int | None]:
    """Return how many machines `size` processes take, and how many each gets if that is unusual."""
    machines = [conn.facts for conn in job._conns]
    usual = accumulate(build.worker_counts("torchrun", None, machines))
    for count, total in enumerate(usual, 1):
        if total >= size:
            return count, size if count == 1 else None
    # A machine with no GPU has a slot for each core.
    slots = [machine.slots or machine.gpus or machine.cpus for machine in machines]
    each = ceil(size / len(machines))
    if each <= min(slots):
        return ceil(size / each), each
    most = max(min(slots) * len(slots), sum(build.worker_counts("torchrun", None, machines)))
    raise UsageError(
        f"{size} processes are wanted, and the job {job.name} has {most} slot(s)",
        "A slot is a GPU, or a core where there is none. A hosts file can set slots=N.",
    )
