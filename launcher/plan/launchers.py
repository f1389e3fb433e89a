"""The command that starts a machine's workers, for torchrun, `launch` and `none`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .facts import Facts, RunPaths

# Stands between the launcher and each worker, to keep the worker's output and exit status.
WORKER = "gpulaunch_training.worker"


@dataclass(frozen=True)
class Seat:
    """One machine's part in a run."""

    machine: Facts
    paths: RunPaths
    directory: str
    workers: int
    first_rank: int
    program: tuple[str, ...]
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    lines: Sequence[Sequence[str]]  # One command, grouped for reading.
    env: Mapping[str, str] = field(default_factory=dict)
    preamble: Sequence[str] = ()  # Shell text that goes before it.
    files: Mapping[str, str] = field(default_factory=dict)


def torchrun(seats: Sequence[Seat], index: int, port: str, is_legacy: bool) -> Launch:
    seat = seats[index]

    def literal(words: Sequence[str]) -> list[str]:
        # torchrun reads its workers' arguments as templates, in which "$$" is one "$".
        return [word.replace("$", "$$") for word in words]

    # torch.distributed.launch would give --local-rank to the shim; it belongs to the script.
    local_rank = ["--local-rank=${local_rank}"] if is_legacy else []
    module = ["torch.distributed.launch", "--use-env"] if is_legacy else ["torch.distributed.run"]
    master, own = seats[0].machine.address, seat.machine.address
    sizes = ["--nnodes", str(len(seats)), "--nproc-per-node", str(seat.workers)]
    return Launch(
        [
            ["python", "-m", *module],
            [*sizes, "--node-rank", str(index)],
            ["--master-addr", master, "--master-port", port, "--local-addr", own],
            # Without the "--", torchrun refuses a script's option that abbreviates two of its own.
            ["--module", "--", WORKER],
            [*literal(seat.program), *local_rank, *literal(seat.arguments)],
        ]
    )


def once(seats: Sequence[Seat], index: int, port: str) -> Launch:
    seat = seats[index]
    env = {**rank_variables(seats, index, port), "RANK": str(index), "LOCAL_RANK": "0"}
    return Launch([["python", "-m", WORKER], [*seat.program, *seat.arguments]], env)


def rank_variables(seats: Sequence[Seat], index: int, port: str) -> dict[str, str]:
    """Those of torchrun's variables that all workers of a machine share."""
    return {
        "MASTER_ADDR": seats[0].machine.address,
        "MASTER_PORT": port,
        "WORLD_SIZE": str(sum(seat.workers for seat in seats)),
        "LOCAL_WORLD_SIZE": str(seats[index].workers),
        "GROUP_RANK": str(index),
    }
