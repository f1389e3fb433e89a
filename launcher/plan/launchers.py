"""The command that starts a machine's workers, for each launcher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..spec.run import RunSpec
from . import shell
from .facts import Facts

# Stands between the launcher and each worker, to keep the worker's output and exit status.
WORKER = "gpulaunch_training.worker"

# These differ from rank to rank, so under mpirun each rank works them out for itself.
_PER_RANK = ("GPULAUNCH_MACHINE",)


@dataclass(frozen=True)
class Seat:
    """One machine's part in a run."""

    machine: Facts
    directory: str
    workers: int
    first_rank: int
    env: Mapping[str, str]
    program: tuple[str, ...]
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    env: Mapping[str, str]
    lines: Sequence[Sequence[str]]  # One command, grouped for reading. Empty if none runs here.


def launch(spec: RunSpec, seats: Sequence[Seat], index: int, port: str) -> Launch:
    if spec.launcher == "mpirun":
        return _mpirun(spec, seats, port) if index == 0 else Launch({}, [])
    if spec.launcher == "none":
        return _once(seats, index, port)
    return _torchrun(spec.launcher == "launch", seats, index, port)


def _torchrun(is_legacy: bool, seats: Sequence[Seat], index: int, port: str) -> Launch:
    seat = seats[index]

    def literal(words: Sequence[str]) -> list[str]:
        # torchrun reads its workers' arguments as templates, in which "$$" is one "$".
        return [word.replace("$", "$$") for word in words]

    # torch.distributed.launch would give --local-rank to the shim; it belongs to the script.
    local_rank = ["--local-rank=${local_rank}"] if is_legacy else []
    module = ["torch.distributed.launch", "--use-env"] if is_legacy else ["torch.distributed.run"]
    lines = [
        ["python", "-m", *module],
        ["--nnodes", str(len(seats)), "--node-rank", str(index)],
        ["--master-addr", seats[0].machine.address, "--master-port", port],
        # Without the "--", torchrun refuses a script's option that abbreviates two of its own.
        ["--module", "--", WORKER],
        [*literal(seat.program), *local_rank, *literal(seat.arguments)],
    ]
    lines[1] += ["--nproc-per-node", str(seat.workers)]
    lines[2] += ["--local-addr", seat.machine.address]
    return Launch(seat.env, lines)


def _once(seats: Sequence[Seat], index: int, port: str) -> Launch:
    seat = seats[index]
    ranks = {"RANK": index, "GROUP_RANK": index, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    env = {**seat.env, **_rendezvous(seats, port), **{k: str(v) for k, v in ranks.items()}}
    return Launch(env, [["python", "-m", WORKER], [*seat.program, *seat.arguments]])


def _mpirun(spec: RunSpec, seats: Sequence[Seat], port: str) -> Launch:
    """One mpirun on machine 0, with a section for each stretch of machines that are alike.

    The command travels inside `bash -c`, because mpirun reads ":" and "--mca" wherever they stand.
    """
    head = seats[0]
    shared = {
        name: text
        for name, text in head.env.items()
        if name not in _PER_RANK and all(seat.env.get(name) == text for seat in seats)
    } | _rendezvous(seats, port)
    forwarded = dict.fromkeys(["PATH", *shared, *spec.secret])
    interfaces = ",".join(sorted({seat.machine.interface for seat in seats}))
    lines = [
        ["mpirun", *(["--allow-run-as-root"] if head.machine.user == "root" else [])],
        ["--bind-to", "none", "--map-by", "slot", "--oversubscribe"],
        ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self"],
        ["--mca", "btl_tcp_if_include", interfaces],
    ]
    stretches = groupby(seats, key=lambda seat: (seat.workers, _rank_lines(seat, shared)))
    for (workers, own_lines), stretch in stretches:
        members = list(stretch)
        first = members[0]
        place = f"(RANK - {first.first_rank})" if first.first_rank else "RANK"
        script = [
            'export RANK="$OMPI_COMM_WORLD_RANK"',
            f"export LOCAL_RANK=$(({place} % {workers})) LOCAL_WORLD_SIZE={workers}",
            f"export GROUP_RANK=$(({first.machine.index} + {place} / {workers}))",
            'export GPULAUNCH_MACHINE="$GROUP_RANK"',
            *own_lines,
        ]
        hosts = ",".join(f"{seat.machine.address}:{workers}" for seat in members)
        lines += [
            [
                *([] if first is head else [":"]),
                "-np",
                str(workers * len(members)),
                "--host",
                hosts,
            ],
            [word for name in forwarded for word in ("-x", name)],
            ["bash", "-c", "\n    ".join(script)],
        ]
    return Launch(shared, lines)


def _rank_lines(seat: Seat, shared: Mapping[str, str]) -> list[str]:
    own = {k: v for k, v in seat.env.items() if k not in shared and k not in _PER_RANK}
    return [
        *shell.exports({**seat.machine.identity, **own}),
        f"cd {shell.quote(seat.directory)} || exit",
        "exec " + shell.join(["python", "-m", WORKER, *seat.program, *seat.arguments]),
    ]


def _rendezvous(seats: Sequence[Seat], port: str) -> dict[str, str]:
    return {
        "MASTER_ADDR": seats[0].machine.address,
        "MASTER_PORT": port,
        "WORLD_SIZE": str(sum(seat.workers for seat in seats)),
    }
