"""The command that starts a machine's workers, for every launcher but mpirun.

Ranks are fixed at the launch, because torchrun's elastic mode dies with its rendezvous host. The
real launcher runs on each machine, with the shim (`training/worker.py`) as its worker. `uv run`
goes around it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..spec import command_options as options
from ..spec.command import Command
from . import python, shell
from .facts import Facts, RunPaths

# Stands between the launcher and each worker, to keep the worker's output and exit status.
WORKER = "gpulaunch_training.worker"

# accelerate and deepspeed would act on some of a script's arguments, so they are given only this.
_CALL_WORKER = ["--no_python", "bash", "-c", 'eval "$GPULAUNCH_WORKER"']

_ACCELERATE_CONFIG = (
    '"${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/accelerate/default_config.yaml"'
)
_ACCELERATE_MODES = ("--multi-gpu", "--use-fsdp", "--use-deepspeed", "--use-megatron-lm", "--tpu")
# Lines of its config, in YAML or JSON. The first is for any mode in which it starts all workers.
_HAS_MODE = r"^[^#]*distributed_type\W+(FSDP|DEEPSPEED|MEGATRON_LM|XLA|MULTI_[^C])"
_USES_CPU = r"^[^#]*use_cpu\W+[Tt]rue"


@dataclass(frozen=True)
class WorkerGroup:
    """One machine's workers: how many they are, and what they run."""

    machine: Facts
    paths: RunPaths
    directory: str
    workers: int
    first_rank: int
    program: tuple[str, ...]
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    """What a launcher such as torchrun needs on one machine to start its workers."""

    lines: Sequence[Sequence[str]]  # One command, grouped for reading.
    env: Mapping[str, str] = field(default_factory=dict)
    preamble: Sequence[str] = ()  # Shell text that goes before it.
    files: Mapping[str, str] = field(default_factory=dict)


def torchrun(
    groups: Sequence[WorkerGroup], index: int, port: str, command: Command, is_legacy: bool
) -> Launch:
    """Return machine `index`'s torchrun command. `is_legacy` picks torch.distributed.launch."""
    group = groups[index]

    def literal(words: Sequence[str]) -> list[str]:
        # torchrun reads its workers' arguments as templates, in which "$$" is one "$".
        return [word.replace("$", "$$") for word in words]

    # torch.distributed.launch would give --local-rank to the shim; it belongs to the script.
    local_rank = ["--local-rank=${local_rank}"] if is_legacy else []
    start = python.launcher("torch.distributed.run")
    if is_legacy:
        start = [*python.launcher("torch.distributed.launch"), "--use-env"]
    if command.launcher and command.launcher[0] not in ("torchrun", "python"):
        start = list(command.launcher)  # That of another environment.
        start += ["--use-env"] if command.launcher[-1].endswith(".launch") else []
    master, own = groups[0].machine.address, group.machine.address
    sizes = ["--nnodes", str(len(groups)), "--nproc-per-node", str(group.workers)]
    return Launch(
        [
            [*start, *command.launcher_options],
            [*sizes, "--node-rank", str(index)],
            ["--master-addr", master, "--master-port", port, "--local-addr", own],
            # Without the "--", torchrun refuses a script's option that abbreviates two of its own.
            ["--no-python", "--", *python.module(WORKER)],
            [*literal(group.program), *local_rank, *literal(group.arguments)],
        ]
    )


def accelerate(groups: Sequence[WorkerGroup], index: int, port: str, command: Command) -> Launch:
    """Return machine `index`'s `accelerate launch` command. Its flags outrank the config file."""
    group, found = groups[index], command.launcher_options
    file = options.value(found, "--config-file")
    config = _ACCELERATE_CONFIG if file is None else shell.quote(file)
    env = rank_variables(groups, index, port)
    kept = options.without(found, "--cpu")  # With it, accelerate would start only one worker.
    if len(kept) < len(found):
        env["ACCELERATE_USE_CPU"] = "true"
    preamble = [f"! grep -Eqs '{_USES_CPU}' -- {config} || export ACCELERATE_USE_CPU=true"]
    mode = []
    if env["WORLD_SIZE"] == "1":
        env |= {"RANK": "0", "LOCAL_RANK": "0"}
        kept = options.without(found, "--multi-gpu")
    elif options.value(found, *_ACCELERATE_MODES) is None:
        # With no mode it starts one worker. --multi_gpu also serves CPUs, but it would override a
        # mode in the config, which only the machine is sure to have. --same_network is a filler.
        preamble += [
            "GPULAUNCH_MODE=--multi_gpu",
            f"! grep -Eqs '{_HAS_MODE}' -- {config} || GPULAUNCH_MODE=--same_network",
        ]
        mode = [shell.variable("GPULAUNCH_MODE")]
    # It only divides this by the number of machines, so machines may differ in size.
    processes = group.workers * len(groups)
    lines = [
        [*(command.launcher or ("accelerate", "launch")), *kept, *mode],
        ["--num_machines", str(len(groups)), "--num_processes", str(processes)],
        ["--machine_rank", str(index), "--gpu_ids", "all"],
        ["--main_process_ip", groups[0].machine.address, "--main_process_port", port],
        # Any other than "standard" logs in to the machines, and writes the secrets to a file.
        [
            "--same_network",
            "--rdzv_backend",
            "static",
            "--deepspeed_multinode_launcher",
            "standard",
        ],
        _CALL_WORKER,
    ]
    return Launch(lines, env, [*preamble, *_worker_function(group)])


def deepspeed(groups: Sequence[WorkerGroup], index: int, port: str, command: Command) -> Launch:
    """Return machine `index`'s deepspeed command, which needs DeepSpeed 0.14.5 or later."""
    group = groups[index]
    kept = options.without(command.launcher_options, "--no-local-rank")
    is_rank_passed = len(kept) == len(command.launcher_options)
    local_rank = [f"--local_rank={shell.variable('LOCAL_RANK')}"] if is_rank_passed else []
    lines = [
        [*(command.launcher or ("deepspeed",)), *kept],
        ["--hostfile", group.paths.hostfile, "--no_ssh", "--node_rank", str(index)],
        ["--master_addr", groups[0].machine.address, "--master_port", port, "--no_local_rank"],
        _CALL_WORKER,
    ]
    preamble = [
        *_worker_function(group, local_rank),
        # deepspeed makes GPUs 0 to N-1 visible, though the run may have been given others.
        '[ -z "${CUDA_VISIBLE_DEVICES+set}" ] || '
        'GPULAUNCH_WORKER="$(declare -p CUDA_VISIBLE_DEVICES); $GPULAUNCH_WORKER"',
    ]
    slots = "".join(f"machine-{g.machine.index} slots={g.workers}\n" for g in groups)
    env = rank_variables(groups, index, port)
    return Launch(lines, env, preamble, {group.paths.hostfile: slots})


def once(groups: Sequence[WorkerGroup], index: int, port: str) -> Launch:
    """Return the command that runs the script once on machine `index`, with no launcher."""
    group = groups[index]
    env = {**rank_variables(groups, index, port), "RANK": str(index), "LOCAL_RANK": "0"}
    return Launch([python.module(WORKER), [*group.program, *group.arguments]], env)


def rank_variables(groups: Sequence[WorkerGroup], index: int, port: str) -> dict[str, str]:
    """Return those of torchrun's variables that all workers of a machine share."""
    return {
        "MASTER_ADDR": groups[0].machine.address,
        "MASTER_PORT": port,
        "WORLD_SIZE": str(sum(group.workers for group in groups)),
        "LOCAL_WORLD_SIZE": str(groups[index].workers),
        "GROUP_RANK": str(index),
    }


def _worker_function(group: WorkerGroup, first_arguments: Sequence[str] = ()) -> list[str]:
    """Return the shell text that defines what `_CALL_WORKER` runs."""
    words = [*python.module(WORKER), *group.program, *first_arguments, *group.arguments]
    return [
        f"worker() {{ exec {shell.join(words)}; }}",
        'export GPULAUNCH_WORKER="$(declare -f worker); worker"',
    ]
