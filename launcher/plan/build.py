"""From a spec and the machines' facts to what each machine will run.

A dry run and a real one both call `machine_plans`, so what is shown is what runs. Words stay lists
until `shell.py` quotes them. Scripts and secrets travel as data, never on a command line.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..common.containers import PASSWORD_VARIABLE
from ..common.protocol.containers import ContainerConfig
from ..errors import UsageError
from ..formatting import machines_text
from ..spec.run import RunSpec
from ..spec.storage import REMOTE, is_fetched
from . import container, frameworks, gpus, launchers, mpi, nccl, python, shell, uv
from .facts import Facts, RunPaths
from .launchers import Launch, WorkerGroup
from .shell import Placeholder

PORT = Placeholder("port", "29500", "a free port on machine 0")

_LONGEST_WORD = 131_071  # Linux's limit for one argument or variable.


@dataclass(frozen=True)
class MachinePlan:
    """What one machine runs in an attempt. A dry run prints it, and a real run executes it."""

    index: int
    address: str
    ranks: tuple[int, ...]
    directory: str
    env: dict[str, str]
    argv: tuple[str, ...]  # Empty where mpirun on machine 0 starts the workers.
    files: dict[str, str]  # Written before the script starts.
    script: str  # What runs: the directory, variables and command, as shell text.

    @property
    def variables(self) -> list[str]:
        """The variables that the script reads as whole words, such as placeholders."""
        return list(dict.fromkeys(re.findall(r'"\$(\w+)(?=")', self.script)))


def machine_plans(
    spec: RunSpec,
    machines: Sequence[Facts],
    directories: Sequence[str],
    number: int,
    port: str = PORT.word,
    attempt: int = 0,
) -> list[MachinePlan]:
    """Return each machine's plan for one attempt of the run with this number."""
    machines = [gpus.as_checked(spec, machine) for machine in machines]
    workers = worker_counts(spec.launcher, spec.nproc_per_node, machines)
    if spec.rental.shared_fs and spec.checkpoint_dir == ".":  # It has a copy of the synced files.
        directories = [RunPaths(machine, number).shared_checkpoints for machine in machines]
    groups = []
    for machine, first_rank in zip(machines, [0, *accumulate(workers)], strict=False):
        paths, index = RunPaths(machine, number, attempt), machine.index
        for pattern in spec.collect if spec.container else ():
            its = container_config(spec, machine, directories[index])
            container.check_collected(pattern, machine, directories[index], its)
        arguments = tuple(_fill(word, spec, machine, paths) for word in spec.command.arguments)
        program = spec.command.program
        if spec.payload and spec.command.module:  # The module of `job.call` is ours.
            program = tuple(python.module(spec.command.module))
        groups.append(
            WorkerGroup(
                machine, paths, directories[index], workers[index], first_rank, program, arguments
            )
        )
    return [
        _machine_plan(spec, group, workers, _launch(spec, groups, group, port)) for group in groups
    ]


def worker_counts(launcher: str, nproc: int | None, machines: Sequence[Facts]) -> list[int]:
    """Return how many workers each machine runs."""
    return [1 if launcher == "none" else nproc or m.slots or m.gpus or 1 for m in machines]


def data_folder(spec: RunSpec, machine: Facts) -> str | None:
    """Return where the machine finds the run's data."""
    if not spec.data:
        return None
    if spec.data.startswith(REMOTE):
        path = re.sub(r"^~(/|$)", "", spec.data.removeprefix(REMOTE))
        return path if path.startswith("/") else f"{machine.home}/{path}".rstrip("/")
    return spec.data if machine.is_local and not is_fetched(spec.data) else machine.data


def setup_environment(spec: RunSpec, machine: Facts) -> dict[str, str]:
    return _folders(spec, machine) | shell.user_variables(spec.env)


def activation(spec: RunSpec, machine: Facts) -> list[str]:
    """Return the shell text that enters the run's conda or virtual environment."""
    return [f"source {shell.quote(machine.activation)}"] if spec.conda_env or spec.venv else []


def contained(spec: RunSpec, machine: Facts, script: str, *options: str) -> str:
    """Return shell text that runs a script in the run's container, if it has one."""
    if not spec.container:
        return script
    secrets = [name for name in spec.secret if name != PASSWORD_VARIABLE]
    return container.inside(machine, script, [*options, *secrets])


def container_config(
    spec: RunSpec, machine: Facts, directory: str, may_sudo: bool = False
) -> ContainerConfig:
    """Return the machine's container, for a run that has one."""
    assert spec.in_container
    shared = re.sub("^~", lambda _: machine.home, spec.shared_dir or "")
    folders = [path for path in (directory, data_folder(spec, machine), shared) if path]
    return container.config(spec.in_container, gpus.as_checked(spec, machine), may_sudo, folders)


def in_last_environment(machine: Facts, script: str) -> str:
    """Return shell text that runs a script in the job's container and last environment."""
    return container.inside_if_any(machine, last_activation(machine) + script)


def last_activation(machine: Facts) -> str:
    """Return the lines that enter the environment of the machine's last run, if that had one."""
    files = map(shell.quote, (machine.activation, machine.uv_activation))
    return "".join(f"[ ! -f {file} ] || source {file}\n" for file in files)


def notes(spec: RunSpec, machines: Sequence[Facts]) -> Iterator[str]:
    """Yield what the user should know about the plan before it runs."""
    yield from spec.notes
    yield from dict.fromkeys(_likely_typos(spec.command.arguments))
    if spec.container and len(machines) > 1 and any(machine.efa for machine in machines):
        yield "NCCL uses EFA in a container only if the image has libfabric and aws-ofi-nccl."
    if spec.nccl_preset in nccl.PRESET_NOTES:
        yield f"--nccl-preset {spec.nccl_preset}: {nccl.PRESET_NOTES[spec.nccl_preset]}"
    workers = worker_counts(spec.launcher, spec.nproc_per_node, machines)
    counted = [machine for machine in machines if "CUDA_VISIBLE_DEVICES" not in machine.identity]
    most = max((machine.gpus for machine in counted), default=0)
    if fewer := [machine.index for machine in counted if machine.gpus < most]:
        yield (
            f"warning: nvidia-smi shows fewer GPUs on {machines_text(fewer)} than the {most} of "
            "another. If one has dropped out, reboot that machine; if not, list them as gpus=."
        )
    chosen = [m.index for m in machines if "CUDA_VISIBLE_DEVICES" in m.identity and not m.is_local]
    if spec.horovod and chosen:
        yield (
            f"On {machines_text(chosen)}, workers see only the GPUs that the hosts file names, "
            "numbered from 0. If the script picks GPUs by the host's own numbers, write slots=N."
        )
    idle = [m.index for m in machines if workers[m.index] < m.gpus]
    if idle and spec.command.launcher and "CUDA_VISIBLE_DEVICES" not in spec.env:
        yield f"warning: there are fewer workers than GPUs on {machines_text(idle)}."
    if any(0 < machine.gpus < workers[machine.index] for machine in machines):
        yield "There are more workers than GPUs; NCCL refuses two workers on one GPU."


def _likely_typos(arguments: Sequence[str]) -> Iterator[str]:
    """Warn of arguments that are passed on as typed, though something else was probably meant."""
    for word in arguments:
        if found := re.match(r"(--[A-Za-z][\w-]*) +\S", word):
            yield f"warning: {found[1]} and what follows it reach the script as one argument."
        for found in re.finditer(r"(?i)(?<!\$)\{(checkpoint|output|data)s?[-_]?dir\}", word):
            if found[0] != (meant := f"{{{found[1].lower()}_dir}}"):
                yield f"warning: {found[0]} is not replaced; {meant} would be."


def _launch(spec: RunSpec, groups: Sequence[WorkerGroup], group: WorkerGroup, port: str) -> Launch:
    if spec.launcher == "mpirun":
        return mpi.mpirun(groups, group.machine.index, port)
    if spec.launcher == "none":
        return launchers.once(groups, group.machine.index, port)
    if spec.launcher == "accelerate":
        return launchers.accelerate(groups, group.machine.index, port, spec.command)
    if spec.launcher == "deepspeed":
        return launchers.deepspeed(groups, group.machine.index, port, spec.command)
    is_legacy = spec.launcher == "launch"
    return launchers.torchrun(groups, group.machine.index, port, spec.command, is_legacy)


def _checkpoints(spec: RunSpec, machine: Facts, paths: RunPaths) -> str:
    if spec.rental.shared_fs:
        return paths.shared_checkpoints
    if spec.checkpoint_dir:  # By its own path, since the script may have yet to make it.
        return posixpath.normpath(f"{machine.workdir}/{spec.checkpoint_dir}")
    return paths.checkpoints


def _folders(spec: RunSpec, machine: Facts) -> dict[str, str]:
    folders = {"GPULAUNCH_SCRATCH_DIR": machine.scratch}
    if data := data_folder(spec, machine):
        folders["GPULAUNCH_DATA_DIR"] = data
    return folders


def _environment(
    spec: RunSpec, group: WorkerGroup, workers: Sequence[int], launch: Launch
) -> dict[str, str]:
    machine, paths = group.machine, group.paths
    # With GPUs the cores belong to the data loaders, and one thread a worker leaves them free.
    threads = 1 if machine.gpus else max(1, machine.cpus // group.workers)
    git = {
        "GPULAUNCH_GIT_COMMIT": spec.git_commit or "",
        "GPULAUNCH_GIT_DIRTY": str(int(spec.git_dirty)),
    }
    ours = {
        "GPULAUNCH_CHECKPOINT_DIR": _checkpoints(spec, machine, paths),
        "GPULAUNCH_OUTPUT_DIR": paths.outputs,
        **_folders(spec, machine),
        "GPULAUNCH_LOG_DIR": paths.attempt_logs,
        "GPULAUNCH_STOP_FILE": paths.stop_file,
        **({"GPULAUNCH_STOP_SIGNAL": spec.stop_signal} if spec.stop_signal else {}),
        **({} if spec.auto_resume else {"GPULAUNCH_AUTO_RESUME": "0"}),
        **({"GPULAUNCH_RESUME_ARGS": "1"} if spec.resume_args else {}),
        **({"GPULAUNCH_RESIZABLE": "1"} if spec.min_machines else {}),
        "GPULAUNCH_COMPLETE_FILE": paths.complete_file,
        "GPULAUNCH_JOB_NAME": spec.name,
        **(git if spec.git_commit else {}),
        "GPULAUNCH_ATTEMPT": str(paths.attempt),
        "GPULAUNCH_MACHINE": str(machine.index),
        "GPULAUNCH_MACHINES": str(len(workers)),
        "GPULAUNCH_CPUS": str(machine.cpus),
        **gpus.environment(spec, machine),
        "OMP_NUM_THREADS": str(threads),
        "PYTHONUNBUFFERED": "1",
        **nccl.environment(machine, workers, spec.nccl_preset),
        **frameworks.environment(spec, machine, workers),
        **({"HOROVOD_SIZE": str(sum(workers))} if spec.horovod else {}),
        **launch.env,
    }
    env = shell.overlay(ours, shell.user_variables(spec.env))
    env = {name: word for name, word in env.items() if name not in spec.secret}
    library = machine.library
    if spec.horovod:
        library += f":{machine.library}/gpulaunch_training/aliases"
    # Last, so that a PYTHONPATH of the user's own cannot hide the worker shim.
    return shell.overlay(env, {"PYTHONPATH": f"{library}:{shell.variable('PYTHONPATH')}"})


def _fill(word: str, spec: RunSpec, machine: Facts, paths: RunPaths) -> str:
    data = data_folder(spec, machine) or ""
    checkpoints = _checkpoints(spec, machine, paths)
    folders = {"checkpoint": checkpoints, "output": paths.outputs, "data": data}
    return re.sub(r"\{(checkpoint|output|data)_dir\}", lambda match: folders[match[1]], word)


def _machine_plan(
    spec: RunSpec, group: WorkerGroup, workers: Sequence[int], launch: Launch
) -> MachinePlan:
    env = _environment(spec, group, workers, launch)
    command = [uv.words(spec), *launch.lines] if spec.command.uv else launch.lines
    argv = tuple(word for line in command for word in line)
    for word in (*argv, "\n".join(launch.preamble), *(f"{k}={v}" for k, v in env.items())):
        if len(word.encode(errors="surrogateescape")) > _LONGEST_WORD:
            raise UsageError(
                f"{word[:40]!r}... is longer than the {_LONGEST_WORD:,} bytes that Linux allows",
                "Put it in a file in the synced folder.",
            )
    lines = [
        f"cd {shell.quote(group.directory)}",
        *activation(spec, group.machine),
        *shell.exports(env),
        *frameworks.preamble(spec, group.machine, workers),
        *uv.preamble(spec, group.machine),
        *gpus.preamble(spec, group.machine),
        *launch.preamble,
        *([shell.continued(command)] if argv else []),
    ]
    return MachinePlan(
        index=group.machine.index,
        address=shell.readable(group.machine.address),
        ranks=tuple(range(group.first_rank, group.first_rank + group.workers)),
        directory=shell.readable(group.directory),
        env={name: shell.readable(word) for name, word in env.items()},
        argv=tuple(map(shell.readable, argv)),
        files={shell.readable(path): shell.readable(text) for path, text in launch.files.items()},
        script=contained(spec, group.machine, "\n".join(lines) + "\n", container.SWEEP),
    )
