"""The commands for mpirun.

mpirun runs on machine 0. Where it would log in to another machine and start Open MPI's daemon, it
hands the daemon's command to a script that waits there. The daemon and its ranks thus have that
machine's own folders, environment and secrets, and end with that script.

So there is no `-x` list, and the key between machines can be tied to one command. Local machines
use a named pipe in place of the login.
"""

from collections.abc import Sequence

from . import python, shell
from .launchers import WORKER, Launch, WorkerGroup, rank_variables

# File names in a run's MPI folder.
HOSTFILE = "hostfile"
REMOTE_SHELL = "gpulaunch-mpi-shell"  # What mpirun calls in place of ssh.
DAEMON_COMMAND = "daemon"  # On the others: a named pipe, through which that command comes.

# Each setting under its name in Open MPI 4 and in 5. As variables, each version takes its own.
SETTINGS = {
    "agent": ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"),
    "no_tree": ("OMPI_MCA_plm_rsh_no_tree_spawn", "PRTE_MCA_plm_ssh_no_tree_spawn"),
    "same_shell": ("OMPI_MCA_plm_rsh_assume_same_shell", "PRTE_MCA_plm_ssh_assume_same_shell"),
    "networks": ("OMPI_MCA_oob_tcp_if_include", "PRTE_MCA_prte_if_include"),
    "radix": ("OMPI_MCA_routed_radix", "PRTE_MCA_rml_base_radix"),
}


def mpirun(groups: Sequence[WorkerGroup], index: int, port: str) -> Launch:
    """Return the mpirun command for machine 0, or the waiting script for any other."""
    group = groups[index]
    env = rank_variables(groups, index, port)
    # The command is a function because mpirun would act on a ":" or "--mca" among its arguments.
    worker = [
        "worker() {",
        '  export RANK="$OMPI_COMM_WORLD_RANK"',
        f"  export LOCAL_RANK=$((RANK - {group.first_rank}))",
        f"  export OMPI_MCA_btl_tcp_if_include={shell.quote(group.machine.interface)}",
        f"  cd {shell.quote(group.directory)}",
        "  exec " + shell.join([*python.module(WORKER), *group.program, *group.arguments]),
        "}",
        'export GPULAUNCH_WORKER="$(declare -f worker); worker"',
    ]
    if len(groups) > 1:
        # A path with a space cannot be given as the remote shell, so it is found on PATH.
        worker.append(f'export PATH="$PATH":{shell.quote(group.paths.mpi)}')
    if index:
        command = shell.quote(f"{group.paths.mpi}/{DAEMON_COMMAND}")
        waiting = [f'bash -c "$(cat {command})" || exit', "while sleep 3600; do :; done"]
        return Launch([], env, [*worker, *waiting])

    lines = [
        ["mpirun", *(["--allow-run-as-root"] if group.machine.user == "root" else [])],
        ["-np", env["WORLD_SIZE"], "--map-by", "slot:OVERSUBSCRIBE", "--bind-to", "none"],
        ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self"],
        ["bash", "-c", 'eval "$GPULAUNCH_WORKER"'],
    ]
    if len(groups) == 1:
        return Launch(lines, env, worker)
    hostfile = f"{group.paths.mpi}/{HOSTFILE}"
    # A daemon that was not left attached would fail in silence.
    lines.insert(
        2, ["--hostfile", hostfile, "--noprefix", "--wdir", "/", "--leave-session-attached"]
    )
    slots = zip(host_names([s.machine.address for s in groups]), groups, strict=True)
    settings = {
        "agent": REMOTE_SHELL,
        "no_tree": "1",  # Only machine 0 holds the key.
        "same_shell": "0",  # The daemon's command is read by bash, whatever the login shell is.
        "networks": ",".join(dict.fromkeys(s.machine.network for s in groups)),
        # With no tree to start them, none can route for others.
        "radix": str(max(64, len(groups))),
    }
    env |= {name: value for key, value in settings.items() for name in SETTINGS[key]}
    files = {hostfile: "".join(f"{name} slots={s.workers}\n" for name, s in slots)}
    return Launch(lines, env, worker, files)


def host_names(addresses: Sequence[str]) -> list[str]:
    """Return mpirun's name for each machine: its address, or a stand-in if that is taken."""
    first = {address: index for index, address in reversed(list(enumerate(addresses)))}
    return [
        address if first[address] == index else f"127.1.{index // 256}.{index % 256}"
        for index, address in enumerate(addresses)
    ]
