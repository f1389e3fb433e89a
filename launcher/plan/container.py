"""A machine's container, and the shell text that runs a script in it."""

import posixpath
from collections.abc import Sequence

from ..common import containers
from ..common.containers import DOCKER, same_path
from ..common.protocol.containers import ContainerConfig
from ..common.protocol.storage import DATA_MOUNT, SHARED_MOUNT
from ..errors import UsageError
from ..spec import command
from ..spec.container import Container, mount
from . import shell
from .facts import Facts

ROOT, SWEEP = "--root", "--sweep"  # Options of the program that enters a container.

LEGEND = (
    "$container stands for the container's name, and $uid and $gid for the login user's ids. "
    "A machine adds its RDMA devices, NVIDIA's device files and the user's groups, if it has any."
)

# A container has only the machine's share of the GPUs, and numbers them from 0.
_GPU_SHARE = "CUDA_VISIBLE_DEVICES"


def config(
    wanted: Container, machine: Facts, may_sudo: bool, folders: Sequence[str] = ()
) -> ContainerConfig:
    """Return the machine's container. It also sees those of `folders` that exist."""
    # A rented machine's folder is its home, which would hide what the image has at that path.
    own = [machine.workdir, machine.state] if machine.folder == machine.home else [machine.folder]
    mounts = [*map(same_path, own), *(mount(text, machine.home) for text in wanted.mounts)]
    storage = [DATA_MOUNT, SHARED_MOUNT] if machine.metadata else []
    return {
        "image": wanted.full_name,
        "folder": machine.folder,
        "workdir": machine.workdir,
        "mounts": list({each["target"]: each for each in mounts}.values()),
        "if_present": [p for p in (*folders, *storage) if not containers.is_mounted(p, mounts)],
        "options": [word for option in wanted.options for word in command.split(option)],
        "gpus": machine.identity.get(_GPU_SHARE, "all") if machine.gpus else "",
        "variables": [name for name in machine.identity if name != _GPU_SHARE],
        "may_sudo": may_sudo,
    }


def check_collected(pattern: str, machine: Facts, directory: str, its: ContainerConfig) -> None:
    """Refuse a --collect path outside the mounts: what is written there goes with the container."""
    if pattern.startswith("/") and not machine.home.startswith("/"):
        return  # A dry run that has not asked the host for its home cannot tell.
    from_home = pattern == "~" or pattern.startswith("~/")
    path = posixpath.join(*((machine.home, pattern[2:]) if from_home else (directory, pattern)))
    path = posixpath.normpath(path)
    folders = [*(each["source"] for each in its["mounts"]), *its["if_present"]]
    if not any(containers.is_within(path, folder) for folder in folders):
        raise UsageError(
            f"--collect {pattern}: what the script writes there would go with its container",
            "Write in the working folder or $GPULAUNCH_OUTPUT_DIR, or add a --container-mount.",
        )


def commands(machine: Facts, its: ContainerConfig) -> list[str]:
    """Return, for a dry run, the lines that start the container and that enter it."""
    name, user = shell.variable("container"), f"{shell.variable('uid')}:{shell.variable('gid')}"
    start = containers.run_arguments(its, name, DOCKER, has_rdma=machine.efa)
    enter = shell.join([DOCKER, *containers.exec_arguments(name, user)])
    present = ", ".join(map(shell.readable, its["if_present"]))
    return [
        shell.join([DOCKER, "pull", its["image"]]),
        *shell.continued([[DOCKER, *start[0]], *start[1:]]).split("\n"),
        *([f"Also mounted, where they exist: {present}"] if present else []),
        f"`enter` gives its input to: {enter}",
    ]


def inside(machine: Facts, script: str, arguments: Sequence[str] = ()) -> str:
    """Return shell text that runs a script in the container.

    `arguments` are ROOT or SWEEP, and the names of the secrets that the script gets.
    """
    end = "GPULAUNCH_END"
    while end in script:
        end += "_"
    words = shell.join(["sh", machine.container_entry, *arguments])
    return f"{words} <<'{end}'\n{script.removesuffix(chr(10))}\n{end}\n"


def inside_if_any(machine: Facts, script: str) -> str:
    """Return shell text that runs a script in the job's container, if it has one."""
    entry, text = shell.quote(machine.container_entry), '"$__gpulaunch_text"'
    return (
        f"__gpulaunch_text={shell.quote(script)}\n"
        f"if [ -f {entry} ]; then sh {entry} <<<{text}; else eval -- {text}; fi"
    )


def log_in_if_any(machine: Facts, text: str) -> str:
    """Return start-up text that ends in `text`: in the job's container, if it has one."""
    entry = shell.quote(machine.container_entry)
    return f"[ ! -f {entry} ] || exec sh {entry} --login {shell.quote(text)}\n{text}"
