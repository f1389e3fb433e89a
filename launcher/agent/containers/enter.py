"""The program that runs the script on its input in the machine's container.

    enter [--root | --sweep] [VARIABLE...]
    enter --login TEXT

The named variables are passed in. With --sweep, nothing that the script starts outlives it.
--login opens a shell, which first runs TEXT.

The script and its variables go down the engine's input, so no command line and no record of the
engine's has a secret. That input then stays open, and its end tells `inside.py` to end the script.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from typing import NoReturn, Sequence

from ...common import containers
from ...common.containers import PASSWORD_VARIABLE, exec_arguments
from ...common.errors import OperationError
from ...common.state_files import save_json
from ..paths import AgentPaths
from . import lifecycle
from .inside import Request
from .lifecycle import Container

# The rest of the machine's variables are about its own software, which the container lacks.
_PASSED = re.compile(r"GPULAUNCH_\w+|AWS_EC2_METADATA_\w+|(?i:(https?|no|all)_proxy)")


def main(root: str, *arguments: str) -> None:
    agent_dir = AgentPaths(root)
    container = lifecycle.load(agent_dir)
    if not lifecycle.is_running(container):
        container = _revive(agent_dir)
    if arguments[:1] == ("--login",):
        # By SSH_CONNECTION, a watchdog knows what the login leaves running.
        _log_in(agent_dir, container, _request(container, arguments[1], ("TERM", "SSH_CONNECTION")))
    request = _request(container, os.fsdecode(sys.stdin.buffer.read()), arguments)
    request["sweep"] = "--sweep" in arguments
    is_root = "--root" in arguments
    words = _command(container, "0:0" if is_root else _user(), "run")
    # It would pass the secrets among our own variables to a process that Podman leaves running.
    plain = {k: v for k, v in os.environ.items() if k not in {*arguments, PASSWORD_VARIABLE}}
    engine = subprocess.Popen([*words, root], stdin=subprocess.PIPE, bufsize=0, env=plain)
    assert engine.stdin
    with suppress(BrokenPipeError), open(engine.stdin.fileno(), "wb", closefd=False) as pipe:
        pipe.write(json.dumps(request).encode() + b"\n")
    status = engine.wait()
    sys.exit(128 - status if status < 0 else status)


def _request(container: Container, text: str, names: Sequence[str]) -> Request:
    config, here = container["config"], os.getcwd()
    named = {*names, *config["variables"]}
    env = {k: v for k, v in os.environ.items() if k in named or _PASSED.fullmatch(k)}
    env.pop(PASSWORD_VARIABLE, None)
    is_seen = containers.is_mounted(here, container["mounts"])
    directory = here if is_seen else config["workdir"]
    return {
        "text": text,
        "env": {**container["env"], **env},
        "directory": directory,
        "sweep": False,
    }


def _revive(agent_dir: AgentPaths) -> Container:
    print("Starting a new container. What was installed in the last one is gone.", file=sys.stderr)
    try:
        return lifecycle.revive(agent_dir)
    except OperationError as error:
        sys.exit("\n".join(f"gpulaunch: {line}" for line in str(error).splitlines()))


def _log_in(agent_dir: AgentPaths, container: Container, request: Request) -> NoReturn:
    """The engine's input is the user's terminal here, so the request goes in a file."""
    path = agent_dir.container(f"request-{os.getpid()}")
    save_json(path, request)
    words = _command(container, _user(), "log_in", *(["--tty"] if os.isatty(0) else []))
    os.execvp(words[0], [*words, path])


def _command(container: Container, user: str, function: str, *options: str) -> list[str]:
    # Root must leave no compiled files in the agent's folder.
    python = [
        container["python"],
        "-ISB" if user == "0:0" else "-IS",
        "-c",
        lifecycle.inside(function),
    ]
    return [*container["engine"][1], *exec_arguments(container["name"], user, *options), *python]


def _user() -> str:
    return f"{os.getuid()}:{os.getgid()}"
