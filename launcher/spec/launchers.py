"""A command that starts with torchrun, `accelerate launch`, deepspeed or horovodrun.

The launcher is split from the script. Its options about machines and ranks are checked against the
run and dropped, since each machine gets its own (`plan/launchers.py`). The others are kept.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError
from ..formatting import count_text
from . import command_options as options
from . import horovodrun
from .command import Command
from .run import RunSpec

# By program or module: the value of --launcher, and the verb that must follow.
_PROGRAMS = {
    "torchrun": ("torchrun", ""),
    "torch.distributed.run": ("torchrun", ""),
    "torch.distributed.launch": ("launch", ""),
    "accelerate": ("accelerate", "launch"),
    "accelerate-launch": ("accelerate", ""),
    "accelerate.commands.accelerate_cli": ("accelerate", "launch"),
    "accelerate.commands.launch": ("accelerate", ""),
    "deepspeed": ("deepspeed", ""),
    "deepspeed.launcher.runner": ("deepspeed", ""),
}

_MODULE = ("-m", "--module")
_SWITCHES = (
    *(*_MODULE, "--no-python", "-h", "--help", "-q", "--quiet"),
    # torchrun
    *("--standalone", "--run-path", "--use-env", "--virtual-local-rank"),
    # accelerate
    *("--cpu", "--multi-gpu", "--tpu", "--debug", "--same-network", "--enable-cpu-affinity"),
    *("--use-deepspeed", "--use-fsdp", "--use-megatron-lm", "--use-parallelism-config"),
    *("--dynamo-use-fullgraph", "--dynamo-use-dynamic", "--dynamo-use-regional-compilation"),
    *("--downcast-bf16", "--fp8-use-autocast-during-eval"),
    # deepspeed
    *("--no-local-rank", "--no-ssh", "--no-ssh-check", "--force-multi", "--save-pid"),
    "--bind-cores-to-rank",
)

_MACHINES = ("--nnodes", "--num-machines", "--num-nodes")
_WORKERS = ("--nproc-per-node", "--num-gpus", "--num-accelerators")
_MACHINE_RANK = ("--node-rank", "--machine-rank")
_GPUS = ("--gpu-ids", "--include", "-i")
# How the machines find each other.
_RENDEZVOUS = (
    *("--master-addr", "--master-port", "--main-process-ip", "--main-process-port", "--local-addr"),
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf", "--same-network"),
    *("--no-ssh", "--no-ssh-check", "--ssh-port", "--force-multi", "--launcher", "--launcher-args"),
    *("--deepspeed-multinode-launcher", "--mpirun-hostfile"),
)
_OWN_MACHINES = "gpulaunch chooses the machines and GPUs: see --machines and --hosts."
_REFUSED = {
    **dict.fromkeys(("--hostfile", "-H", "--exclude", "-e", "--deepspeed-hostfile"), _OWN_MACHINES),
    "--deepspeed-inclusion-filter": _OWN_MACHINES,
    "--deepspeed-exclusion-filter": _OWN_MACHINES,
    "--venv-script": "Choose the environment with --venv.",
    "--autotuning": "It starts runs of its own, so pass --launcher none.",
}
_READ_HERE = (
    *(*_MACHINES, *_WORKERS, *_MACHINE_RANK, *_GPUS, *_RENDEZVOUS),
    *("--num-processes", "--standalone", "--max-restarts"),
)


def split(command: Command, chosen: str) -> tuple[Command, str]:
    """Return the command with its launcher split off, and the --launcher that it stands for."""
    if horovodrun.starts(command.program) and chosen != "none":
        if chosen not in (RunSpec.launcher, "mpirun"):
            raise UsageError(f"the command starts with horovodrun, but --launcher is {chosen}")
        return horovodrun.split(command), chosen
    name = command.module or os.path.basename(command.program[0])
    launcher, verb = _PROGRAMS.get(name, ("", ""))
    verbs = (verb,) if verb else ()
    if chosen == "none" or not launcher or command.arguments[: len(verbs)] != verbs:
        return command, chosen
    if chosen not in (RunSpec.launcher, launcher):
        raise UsageError(f"the command starts with {name}, but --launcher is {chosen}")
    found, words = options.split(
        name, command.arguments[len(verbs) :], lambda word: _whole(word) not in _SWITCHES
    )
    found = [_spelled_out(option) for option in found]
    if options.value(found, "--use-env") is not None:
        launcher = "torchrun"
    if options.value(found, "--no-python") is None:
        is_module = options.value(found, *_MODULE) is not None
        words = [_python_of(command), *(["-m"] if is_module else []), *words]
    script = Command.parse(words)
    kept = options.without(found, *_MODULE, "--no-python", "--run-path", "--use-env")
    return replace(
        command,
        program=script.program,
        arguments=script.arguments,
        launcher=(*command.program, *verbs),
        launcher_options=tuple(kept),
    ), launcher


def fitted(spec: RunSpec, machines: int) -> RunSpec:
    """Return the spec with the launcher's options about machines and workers taken over.

    Raises UsageError for those that contradict a run on this many machines.
    """
    if horovodrun.starts(spec.command.launcher):
        return horovodrun.fitted(spec, machines)
    found = spec.command.launcher_options
    for option in found:
        if remedy := _REFUSED.get(options.name(option)):
            raise UsageError(f"the command cannot have {option.partition('=')[0]}", remedy)
    _check_machines(found, spec.min_machines or machines, machines)
    gpus = _chosen_gpus(found)
    workers = _workers(spec, machines) or spec.nproc_per_node or len(gpus) or None
    restarts = _option(found, "--max-restarts")
    return replace(
        spec,
        command=replace(spec.command, launcher_options=(*options.without(found, *_READ_HERE),)),
        nproc_per_node=workers,
        max_restarts=spec.max_restarts or (_number(restarts, least=0) if restarts else 0),
        env={**spec.env, "CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else spec.env,
        notes=(*spec.notes, *_notes(spec)),
    )


def _whole(option: str) -> str:
    """Return an option's name. The launchers let `--nproc` stand for `--nproc-per-node`."""
    name = options.name(option)
    known = {*_READ_HERE, *_REFUSED, *_SWITCHES}
    longer = [whole for whole in known if whole.startswith(name)]
    return longer[0] if len(longer) == 1 and name.startswith("--") else name


def _spelled_out(option: str) -> str:
    if _whole(option) == options.name(option):
        return option
    name = "--" + _whole(option)[2:].replace("-", "_")  # The spelling that all of them take.
    return "".join([name, *option.partition("=")[1:]])


def _python_of(command: Command) -> str:
    """Return the Python with which the launcher would start the script."""
    start = command.program[0]
    return start if command.is_python else os.path.join(os.path.dirname(start), "python")


def _option(found: Sequence[str], *names: str) -> str:
    """Return the last option with one of these names, as it was typed, or ""."""
    return next((option for option in reversed(found) if options.name(option) in names), "")


def _number(option: str, least: int = 1) -> int:
    text = option.partition("=")[2]
    if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) < least:
        raise UsageError(f"the command's {option} is not a whole number of at least {least}")
    return int(text)


def _check_machines(found: Sequence[str], fewest: int, most: int) -> None:
    has = count_text(most, "machine") if fewest == most else f"{fewest} to {most} machines"
    if option := _option(found, *_MACHINES):
        name, _, wanted = option.partition("=")
        limits = [_number(f"{name}={text}") for text in wanted.split(":", 1)]
        if fewest < limits[0] or most > limits[-1]:
            raise UsageError(
                f"the command has {option}, but the run has {has}",
                f"Leave {name} out, or pass --machines {wanted}.",
            )
    if most > 1 and (option := _option(found, "--standalone")):
        raise UsageError(f"the command has {option}, but the run has {has}", "Leave it out.")
    if (option := _option(found, *_MACHINE_RANK)) and _number(option, least=0):
        raise UsageError(
            f"the command has {option}, but it starts all of the run's machines",
            "Leave it out: each machine is given its own rank.",
        )


def _workers(spec: RunSpec, machines: int) -> int | None:
    """Return the workers on each machine that the launcher's options ask for, if they do."""
    found = spec.command.launcher_options
    if option := _option(found, "--num-processes"):
        workers, rest = divmod(_number(option), machines)
        if rest or spec.min_machines:
            size = "a changing number of" if spec.min_machines else machines
            raise UsageError(
                f"the command's {option} cannot be divided evenly among {size} machines",
                "It counts the workers of all machines. Leave it out to get one for each GPU.",
            )
    elif options.value(found, *_WORKERS) in (None, "auto", "gpu", "-1"):
        return None
    else:
        workers = _number(option := _option(found, *_WORKERS))
    if spec.nproc_per_node not in (None, workers):
        raise UsageError(
            f"the command's {option} means {count_text(workers, 'worker')} a machine, "
            f"but --nproc-per-node is {spec.nproc_per_node}",
            "Leave one of them out.",
        )
    return workers


def _chosen_gpus(found: Sequence[str]) -> list[str]:
    """Return the GPUs of each machine that `--gpu_ids 0,1` or `--include localhost:0,1` names."""
    text = options.value(found, *_GPUS)
    if text in (None, "all", "localhost"):
        return []
    if not (ids := re.fullmatch(r"(?:localhost:)?([0-9]+(?:,[0-9]+)*)", str(text))):
        raise UsageError(f"the command cannot have {_option(found, *_GPUS)}", _OWN_MACHINES)
    return ids[1].split(",")


def _notes(spec: RunSpec) -> list[str]:
    found, notes = spec.command.launcher_options, []
    if replaced := [word.partition("=")[0] for word in found if options.name(word) in _RENDEZVOUS]:
        notes.append(f"gpulaunch connects the machines, so it leaves out {', '.join(replaced)}.")
    if spec.launcher == "accelerate":
        if config := options.value(found, "--config-file"):
            notes.append(f"The run's machines, workers and GPUs replace those in {config}.")
        elif os.path.isfile(default := _default_accelerate_config()):
            notes.append(
                f"warning: {default} is not sent to the machines. To use it, copy it into "
                "the synced folder and pass it to accelerate launch as --config_file."
            )
    if (
        spec.launcher == "deepspeed"
        and spec.workdir
        and Path(spec.workdir, ".deepspeed_env").exists()
    ):
        notes.append("warning: .deepspeed_env is not read. Pass its variables with --env.")
    return notes


def _default_accelerate_config() -> str:
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return os.path.expanduser(f"{os.environ.get('HF_HOME', cache)}/accelerate/default_config.yaml")
