"""gpulaunch ssh, ssh-config and tensorboard"""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec

import click

from ...cluster import commands, machines
from ...cluster.connection import Connection, new_name
from ...errors import CommandError, MachineError, UsageError
from ...lines import last_lines
from ...plan import build, container, python, shell
from ...plan.facts import RunPaths
from ...runs.controller.mirror import Mirror
from ...runs.record import latest_run
from ...spec.run import check_name
from .. import console, mirrors, options

# What `ssh -G` says of a host that another ssh needs to reach it in the same way.
_ROUTE = (
    *("HostName", "User", "Port", "ProxyJump", "ProxyCommand", "HostKeyAlias"),
    *("IdentityFile", "CertificateFile", "IdentitiesOnly", "IdentityAgent"),
)
_TENSORBOARD = "tensorboard.main"
_PATHS = ("IdentityFile", "CertificateFile", "IdentityAgent")


@click.command()
@options.job
@options.machine
@click.option("-L", "forwards", multiple=True, metavar="PORT[:HOST:PORT]", help="Forward a port.")
def ssh(name: str, machine: int | None, forwards: tuple[str, ...]) -> None:
    """Open a shell on a machine, in the task's directory and environment."""
    forwards = tuple(f"{f}:localhost:{f}" if f.isdigit() else f for f in forwards)
    if mirror := mirrors.way_in(name):
        _through_controller(mirror, ["ssh", name, *mirrors.flags(machine=machine)], forwards)
    conn = options.pick(machines.require(name), machine)[0]
    start_up = conn.agent.login_file(
        container.log_in_if_any(conn.facts, build.last_activation(conn.facts))
    )
    conn.close()
    bash = ["bash", "--rcfile", start_up, "-i"]
    if target := conn.cloud.ssh(conn.machine):
        tunnels = [f"-L{forward}" for forward in forwards]
        terminal = "-t" if sys.stdin.isatty() else "-T"
        argv = target.argv(terminal, "-oExitOnForwardFailure=yes", *tunnels)
        os.execvp("ssh", [*argv, f"exec {shell.join(bash)}"])
    if forwards:
        console.say("This machine is local, so its ports need no forwarding.")
    os.execvpe("bash", bash, {**os.environ, **conn.facts.identity})


def _through_controller(mirror: Mirror, arguments: list[str], forwards: Sequence[str]) -> None:
    """Log in with the controller's key. Each forward takes two hops, through a free port there."""
    tunnels = []
    for forward in forwards:
        if not (parts := re.fullmatch(r"(.+):((?:\[.*\]|[^:]+):[0-9]+)", forward)):
            raise UsageError(f"-L: expected PORT or PORT:HOST:PORT, not {forward!r}")
        port = mirror.conn.agent.free_port()
        tunnels.append(f"-L{parts[1]}:127.0.0.1:{port}")
        arguments = [*arguments, f"-L127.0.0.1:{port}:{parts[2]}"]
    mirrors.log_in(mirror, arguments, tunnels)


@click.command("ssh-config")
@options.job
def ssh_config(name: str) -> None:
    """Print ssh settings that make NAME and NAME-I reach the machines, for editors and scp."""
    mirrors.refresh(name)
    for conn in machines.require(name):
        target = conn.cloud.ssh(conn.machine)
        if not target:
            raise UsageError(f"{name} is local: its machines are folders here, with no ssh")
        known = target.config()
        settings = [
            (key, f'"{value}"' if key in _PATHS and " " in value else value)
            for key in _ROUTE
            for found, value in known
            if found == key.lower()
            and (not key.endswith("File") or os.path.exists(os.path.expanduser(value)))
        ]
        print(f"Host {name}-0 {name}" if conn.index == 0 else f"Host {name}-{conn.index}")
        for key, value in [*settings, *target.options().items()]:
            print(f"  {key} {value}")


@click.command()
@options.job
@options.machine
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=6006,
    metavar="PORT",
    help="The port on this computer. [default: 6006]",
)
@click.option(
    "--logdir", metavar="PATH", help="The folder to show. [default: the last run's output folder]"
)
def tensorboard(name: str, machine: int | None, port: int, logdir: str | None) -> None:
    """Show a run's TensorBoard here, until Ctrl-C.

    It runs on the machine, behind a tunnel. When the machines are gone it reads the downloads.
    """
    mirrors.refresh(name)
    last = latest_run(check_name(name))
    conns = machines.find(name) if last else machines.require(name)
    if not last and not logdir:
        raise UsageError(f"{name} has had no runs", "Name a folder on it with --logdir.")
    if not _is_free(port):
        raise UsageError(f"port {port} is in use on this computer", "Choose another with --port.")
    if conns:
        conn = options.pick(conns, machine)[0]
        start = conn.agent.session_directory(0)
        default = RunPaths(conn.facts, last.number).outputs if last else ""
        _serve(conn, conn.path(logdir or default, start), port)
    elif last and find_spec("tensorboard"):
        folder = last.outputs.outputs / (logdir or "")
        arguments = _arguments(str(folder), port)
        os.execv(sys.executable, [sys.executable, "-P", "-m", _TENSORBOARD, *arguments])
    else:
        raise UsageError("the machines are gone, and there is no tensorboard on this computer")


def _serve(conn: Connection, folder: str, port: int) -> None:
    target = conn.cloud.ssh(conn.machine)
    name = new_name()
    far_port = conn.agent.free_port() if target else port
    command = [*python.module(_TENSORBOARD), *_arguments(folder, far_port)]
    text = build.in_last_environment(conn.facts, shell.join(command))
    with ExitStack() as stack:
        conn.agent.spawn(name, text, sweep=True, tied=True)
        stack.callback(conn.agent.stop, name)
        while not conn.agent.is_listening(far_port):
            _check_alive(conn, name)
        tunnel = None
        if target:
            forward = f"-L127.0.0.1:{port}:127.0.0.1:{far_port}"
            # The tunnel lasts while its input is open, so it ends with us however we end.
            argv = target.argv("-T", "-oExitOnForwardFailure=yes", "-oControlPath=none", forward)
            tunnel = subprocess.Popen([*argv, "cat"], stdin=subprocess.PIPE)
            stack.enter_context(tunnel)
            stack.callback(tunnel.terminate)
            while _is_free(port) and tunnel.poll() is None:
                time.sleep(0.05)
        if not (tunnel and tunnel.returncode):
            console.result(f"TensorBoard is at http://localhost:{port}/ until you press Ctrl-C.")
        while not tunnel or tunnel.poll() is None:
            _check_alive(conn, name)
        raise MachineError(f"the tunnel to {conn.machine.label} has closed")


def _check_alive(conn: Connection, name: str) -> None:
    time.sleep(0.3)
    if conn.agent.exit_status(name):
        output = last_lines(commands.output_so_far(conn, name))
        advice = "It needs the tensorboard package in the run's environment."
        raise CommandError(f"TensorBoard ended on {conn.machine.label}", output, advice)


def _arguments(folder: str, port: int) -> list[str]:
    address = ["--host", "127.0.0.1", "--port", str(port)]
    return ["--logdir", folder, *address]


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return False
    return True
