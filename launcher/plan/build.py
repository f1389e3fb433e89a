"""From a spec and the machines' facts to what each machine will run."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..errors import UsageError
from ..spec.run import RunSpec
from . import launchers, nccl, shell
from .facts import Facts, RunPaths
from .launchers import Seat
from .shell import Placeholder

PORT = Placeholder("port", "29500", "a free port on machine 0")

_LONGEST_WORD = 131_071  # Linux's limit for one argument or variable.


@dataclass(frozen=True)
class MachinePlan:
    index: int
    address: str
    ranks: tuple[int, ...]
    directory: str
    env: dict[str, str]
    argv: tuple[str, ...]  # Empty where mpirun on machine 0 starts the workers.
    script: str  # All of the above as shell text: this is what runs.


def machine_plans(
    spec: RunSpec,
    machines: Sequence[Facts],
    directories: Sequence[str],
    number: int,
    port: str = PORT,
) -> list[MachinePlan]:
    workers = worker_counts(spec.launcher, spec.nproc_per_node, machines)
    first_ranks = [0, *accumulate(workers)]
    seats = []
    for machine, directory, first_rank in zip(machines, directories, first_ranks, strict=False):
        paths = RunPaths(machine, number)
        seats.append(
            Seat(
                machine,
                directory,
                workers[machine.index],
                first_rank,
                _environment(spec, machine, workers, paths),
                spec.command.program,
                tuple(_fill(word, spec, paths) for word in spec.command.arguments),
            )
        )
    return [_machine_plan(spec, seats, index, port) for index in range(len(seats))]


def worker_counts(launcher: str, nproc: int | None, machines: Sequence[Facts]) -> list[int]:
    return [1 if launcher == "none" else nproc or machine.gpus or 1 for machine in machines]


def setup_environment(spec: RunSpec, machine: Facts) -> dict[str, str]:
    data = {"GPULAUNCH_DATA_DIR": spec.data} if spec.data else {}
    return {"GPULAUNCH_SCRATCH_DIR": machine.scratch, **data, **spec.env}


def notes(spec: RunSpec, machines: Sequence[Facts]) -> Iterator[str]:
    yield from spec.notes
    if spec.nccl_preset in nccl.PRESET_NOTES:
        yield f"--nccl-preset {spec.nccl_preset}: {nccl.PRESET_NOTES[spec.nccl_preset]}"
    if any(0 < machine.gpus < (spec.nproc_per_node or 0) for machine in machines):
        yield "There are more workers than GPUs; NCCL refuses two workers on one GPU."


def _environment(
    spec: RunSpec, machine: Facts, workers: Sequence[int], paths: RunPaths
) -> dict[str, str]:
    # With GPUs the cores belong to the data loaders, and one thread a worker leaves them free.
    threads = 1 if machine.gpus else max(1, machine.cpus // workers[machine.index])
    ours = {
        "GPULAUNCH_CHECKPOINT_DIR": paths.checkpoints,
        "GPULAUNCH_OUTPUT_DIR": paths.outputs,
        "GPULAUNCH_SCRATCH_DIR": machine.scratch,
        **({"GPULAUNCH_DATA_DIR": spec.data} if spec.data else {}),
        "GPULAUNCH_LOG_DIR": paths.attempt_logs,
        "GPULAUNCH_STOP_FILE": paths.stop_file,
        "GPULAUNCH_ATTEMPT": "0",
        "GPULAUNCH_MACHINE": str(machine.index),
        "GPULAUNCH_MACHINES": str(len(workers)),
        "GPULAUNCH_CPUS": str(machine.cpus),
        "OMP_NUM_THREADS": str(threads),
        "PYTHONUNBUFFERED": "1",
        **nccl.environment(machine, workers, spec.nccl_preset),
    }
    env = shell.overlay(ours, spec.env)
    # Last, so that a PYTHONPATH of the user's own cannot hide the worker shim.
    env["PYTHONPATH"] = f"{machine.library}:{env.get('PYTHONPATH', '$PYTHONPATH')}"
    return {name: text for name, text in env.items() if name not in spec.secret}


def _fill(word: str, spec: RunSpec, paths: RunPaths) -> str:
    folders = {"checkpoint": paths.checkpoints, "output": paths.outputs, "data": spec.data or ""}
    return re.sub(r"\{(checkpoint|output|data)_dir\}", lambda match: folders[match[1]], word)


def _machine_plan(spec: RunSpec, seats: Sequence[Seat], index: int, port: str) -> MachinePlan:
    seat = seats[index]
    launch = launchers.launch(spec, seats, index, port)
    argv = tuple(word for line in launch.lines for word in line)
    for word in (*argv, *(f"{name}={text}" for name, text in launch.env.items())):
        if len(word.encode(errors="surrogateescape")) > _LONGEST_WORD:
            raise UsageError(
                f"{word[:40]!r}... is longer than the {_LONGEST_WORD:,} bytes that Linux allows",
                "Put it in a file in the synced folder.",
            )
    lines = [f"# mpirun on machine 0 starts the workers of machine {index}."]
    if argv:
        lines = [
            *([port.definition()] if isinstance(port, Placeholder) else []),
            f"cd {shell.quote(seat.directory)}",
            *shell.exports(launch.env),
            shell.continued(launch.lines),
        ]
    ranks = tuple(range(seat.first_rank, seat.first_rank + seat.workers))
    script = "\n".join(lines) + "\n"
    return MachinePlan(
        index, seat.machine.address, ranks, seat.directory, dict(launch.env), argv, script
    )
