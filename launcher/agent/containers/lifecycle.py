"""Starting and removing the machine's container. It has at most one.

The container only waits. Scripts enter it through `enter.py`, as the login user, and it shares the
machine's process ids. So the agent finds, signals and watches them as it does any others.
"""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import sys
from contextlib import suppress
from shlex import quote
from typing import TypedDict

from ...common import containers
from ...common.containers import DOCKER, ENTER, LABEL, same_path
from ...common.errors import OperationError, bad_input
from ...common.polling import polls
from ...common.protocol.commands import Outcome
from ...common.protocol.containers import ContainerConfig, Mount, StartedContainer
from ...common.state_files import load_json, locked, save_json, write_private
from ..exec import shell
from ..paths import AgentPaths
from . import engine as engines
from .engine import Engine

_REMOVAL_SECONDS = 60
_FIND_PYTHON = """\
for python in python python3; do
    "$python" -I -S -B -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null &&
        exec "$python" -I -S -B -c "$@"
done
echo gpulaunch-found-no-python >&2; exit 1"""


class Container(TypedDict, total=False):
    """What the machine keeps about its container. With no `id`, there is none at present."""

    config: ContainerConfig
    run: str | None  # The token of the run with which it ends. None: it ends with the job.
    engine: tuple[str, list[str]]
    name: str
    mounts: list[Mount]  # Those of `config`, and what else the machine turned out to need.
    inodes: list[int]  # Of their sources. A folder that is made again is not the one mounted.
    id: str
    process: list[int]  # The id and start time of the container's own, to tell that it lives.
    python: str
    env: dict[str, str]


def start_container(agent_dir: AgentPaths, config: ContainerConfig, run: str | None) -> Outcome:
    os.makedirs(agent_dir.container(), exist_ok=True)
    with locked(agent_dir.container("lock")):
        old = load(agent_dir)
        is_jobs = bool(old) and old["run"] is None
        try:
            new = _ensure(agent_dir, config, None if is_jobs else run)
        except OperationError as error:
            return {"problem": str(error), "is_input": error.is_input}
        is_replaced = is_jobs and old.get("id") not in (None, new["id"])
        return {"value": StartedContainer(id=new["id"], replaces_jobs=is_replaced)}


def leave_container(agent_dir: AgentPaths) -> bool:
    old = load(agent_dir)
    if old and old["run"] is not None:
        remove(agent_dir, only_runs=True)
        shutil.rmtree(agent_dir.container())
    return bool(old)


def load(agent_dir: AgentPaths) -> Container:
    container: Container = load_json(agent_dir.container("state")) or Container()
    return container


def is_running(container: Container) -> bool:
    return "id" in container and container["process"] == _process(container["process"][0])


def revive(agent_dir: AgentPaths) -> Container:
    """Return the machine's container, which is started again if it has gone."""
    with locked(agent_dir.container("lock")):
        container = load(agent_dir)
        if is_running(container):
            return container
        return _ensure(agent_dir, container["config"], container["run"])


def remove(agent_dir: AgentPaths, only_runs: bool) -> None:
    """Remove the container and any login. With `only_runs`, one that is the job's stays."""
    with locked(agent_dir.container("lock")):
        with suppress(FileNotFoundError):
            shutil.rmtree(agent_dir.container("login"))
        container = load(agent_dir)
        if container and not (only_runs and container["run"] is None):
            try:
                _remove(agent_dir, container)
            except OperationError as error:
                raise OSError(f"the container could not be removed: {error}") from None


def inside(function: str) -> str:
    """Return the Python text that calls a function of `inside.py`."""
    return shell.python_text(f"{__package__}.inside", function)


def _ensure(agent_dir: AgentPaths, config: ContainerConfig, run: str | None) -> Container:
    old, mounts = load(agent_dir), _mounts(agent_dir, config)
    inodes = [os.stat(mount["source"]).st_ino for mount in mounts]
    wanted: Container = {"config": config, "run": run, "mounts": mounts, "inodes": inodes}
    if is_running(old) and all(
        value == old.get(key) for key, value in wanted.items() if key != "run"
    ):
        container: Container = {**old, "run": run}
        save_json(agent_dir.container("state"), container)
        return container
    if old:
        _remove(agent_dir, old)
    engine, found = engines.find(config["image"], config["may_sudo"])
    if not found:  # The engine would pull it, with no login, no progress and too little time.
        raise OperationError(
            f"the machine no longer has {config['image']}",
            "To pull it again, repeat `gpulaunch up` or `run` with its --container options.",
        )
    name = f"gpulaunch-{agent_dir.mark()[:-1]}"
    container = {**wanted, "engine": engine, "name": name}
    save_json(agent_dir.container("state"), container)  # First, so that it is sure to be removed.
    try:
        container = _start(agent_dir, engine, container)
    except OperationError:
        _remove(agent_dir, container)
        save_json(agent_dir.container("state"), old)
        raise
    save_json(agent_dir.container("state"), container)
    program = shell.python_text(f"{__package__}.enter", "main")
    words = " ".join(map(quote, [sys.executable, "-I", "-S", "-c", program, agent_dir.root]))
    write_private(os.path.join(agent_dir.root, ENTER), os.fsencode(f'exec {words} "$@"\n'))
    return container


def _mounts(agent_dir: AgentPaths, config: ContainerConfig) -> list[Mount]:
    """Return all mounts. What is reached through a link is also needed where the link leads."""
    for mount in config["mounts"]:
        # A rented machine is new, and set-up comes too late to make a folder such as a cache.
        is_in_home = containers.is_within(mount["source"], os.path.expanduser("~"))
        if config["may_sudo"] and is_in_home and not mount["is_read_only"]:
            with suppress(OSError):  # It may be there, even as a file.
                os.makedirs(mount["source"])
        if not os.path.exists(mount["source"]):
            raise bad_input(f"--container-mount: the machine has no {mount['source']}")
    mounts = list(config["mounts"])
    ours = [m["source"] for m in mounts if m["source"] == m["target"] and not m["is_read_only"]]
    links = [os.path.join(agent_dir.root, "scratch"), agent_dir.data]
    present = [path for path in config["if_present"] if os.path.exists(path)]
    for path in [
        *present,
        *map(os.path.realpath, [*ours, *filter(os.path.islink, links), *present]),
    ]:
        is_taken = containers.is_mounted(path, mounts) or any(m["target"] == path for m in mounts)
        if os.path.exists(path) and not is_taken:
            mounts.append(same_path(path))
    return mounts


def _start(agent_dir: AgentPaths, engine: Engine, container: Container) -> Container:
    config, name = container["config"], container["name"]
    lines = containers.run_arguments(
        {**config, "mounts": container["mounts"]},
        name,
        engine.kind,
        os.path.isdir(containers.RDMA_DEVICES),
        _own_options(engine, config),
    )
    try:
        id_ = engine.call(*(word for line in lines for word in line)).split()[-1]
        user = {"uid": os.getuid(), "gid": os.getgid(), "home": os.path.expanduser("~")}
        facts = {**user, "name": _user_name(), "mounts": container["mounts"]}
        facts["compile_cache"] = agent_dir.compile_cache
        words = ["bash", "-c", _FIND_PYTHON, "bash", inside("adapt"), json.dumps(facts)]
        said = engine.call(*containers.exec_arguments(name, "0:0"), *words)
    except OperationError as error:
        raise _explain(engine, config["image"], str(error)) from None
    found = json.loads(said.splitlines()[-1])
    if found["namespaces"] != [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]:
        raise bad_input(
            f"{engine.kind}'s containers do not share this machine's network and processes",
            "Rootless Docker, Docker Desktop and a remote engine cannot. Use the system's engine.",
        )
    process = _process(int(engine.call("inspect", "--format", "{{.State.Pid}}", id_)))
    return {
        **container,
        "id": id_,
        "process": process,
        "python": found["python"],
        "env": found["env"],
    }


def _own_options(engine: Engine, config: ContainerConfig) -> list[str]:
    """Return the options that depend on the engine, the user and the machine's devices."""
    if engine.kind == DOCKER:
        options = ["--userns", "host"]
        options += [f"--group-add={group}" for group in os.getgroups() if group != os.getgid()]
        # Named devices stay usable when systemd reloads, and those of the toolkit's hook do not.
        nodes = sorted(glob.glob("/dev/nvidia*")) if config["gpus"] == "all" else []
        return options + [f"--device={node}" for node in nodes if not os.path.isdir(node)]
    is_rootless = os.geteuid() and not config["may_sudo"]
    return ["--security-opt=label=disable", *(["--userns=keep-id"] if is_rootless else [])]


def _explain(engine: Engine, image: str, said: str) -> OperationError:
    if "gpulaunch-found-no-python" in said:
        return bad_input(
            f"{image} has no Python 3.8 or later on its PATH",
            "Use an image with python or python3. Its ENTRYPOINT is not run, so set PATH with ENV.",
        )
    if re.search(r"bash\W.*(not found|no such file)", said, re.IGNORECASE):
        return bad_input(f"{image} has no bash", "Use an image with bash and Python.")
    if re.search(r"select device driver|CDI|nvidia\.com/gpu|nvidia-container|GPU vendor", said):
        return engines.no_gpu_runtime(engine, said)
    return OperationError(f"{engine.kind} cannot start a container of {image}", said)


def _remove(agent_dir: AgentPaths, container: Container) -> None:
    if "name" not in container:
        return
    engine, was_running = Engine(*container["engine"]), is_running(container)
    # An image made with `docker commit` passes its labels on, so the name has to match too.
    label, name = f"label={LABEL}={container['config']['folder']}", f"name=^{container['name']}$"
    try:
        if was_running and os.path.exists(agent_dir.container("root")):
            command = containers.exec_arguments(container["name"], "0:0")
            python = [container["python"], "-I", "-S", "-B", "-c", inside("end_root")]
            engine.call(*command, *python, agent_dir.root, seconds=None)
        problem = ""
        for _ in polls(_REMOVAL_SECONDS, pause=0.05):
            listing = engine.call("ps", "--all", "--quiet", "--filter", label, "--filter", name)
            if not listing:
                break
            try:
                wait = [] if engine.kind == DOCKER else ["--time=0"]
                engine.call("rm", "--force", "--volumes", *wait, *listing.split())
                break
            except OperationError as error:  # The engine may be removing it by itself.
                problem = str(error)
        else:
            raise OperationError(problem)
    except OperationError:
        if was_running:  # Otherwise an engine that is down removes it when it comes back.
            raise
    kept: Container = {"config": container["config"], "run": container["run"]}
    with suppress(OSError):  # The disk may be full.
        save_json(agent_dir.container("state"), kept)


def _process(pid: int) -> list[int]:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return [pid, int(file.read().rpartition(b")")[2].split()[19])]
    return []


def _user_name() -> str:
    import getpass

    with suppress(KeyError, OSError):
        return getpass.getuser()
    return "user"
