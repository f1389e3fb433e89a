"""The machine's container engine: Docker, or else Podman."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from contextlib import suppress
from typing import Any, NamedTuple

from ...common.containers import DOCKER, PODMAN
from ...common.errors import OperationError, bad_input
from ...common.polling import polls
from ..exec import system
from ..exec.processes import MARK

_SECONDS, _START_SECONDS = 120, 60
_NO_SUCH_IMAGE = ("no such image", "image not known", "no such object")


class Engine(NamedTuple):
    """An engine, and the words that call it."""

    kind: str
    words: list[str]

    def call(self, *arguments: str, seconds: float | None = _SECONDS) -> str:
        """Return what a command prints. Raises OperationError with the engine's own words."""
        # Podman leaves a process for each container, which must not look like work to a watchdog.
        env = {k: v for k, v in os.environ.items() if k not in (MARK, "SSH_CONNECTION")}
        try:
            done = subprocess.run(
                [*self.words, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=env,
                cwd="/",
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            raise OperationError(f"{self.kind} has not answered in {seconds} s") from None
        if done.returncode:
            said = (done.stderr + done.stdout.replace("[]\n", "", 1)).strip()[-1000:]
            raise OperationError(said or f"{self.kind} ended with status {done.returncode}")
        return done.stdout.strip()

    def inspect(self, image: str) -> Any:
        """Return what the engine knows of an image, or None if it lacks it."""
        try:
            return json.loads(self.call("image", "inspect", image))[0]
        except OperationError as error:
            if any(words in str(error).lower() for words in _NO_SUCH_IMAGE):
                return None
            raise

    def storage(self) -> str:
        """Return the folder in which it keeps images."""
        field = "{{.DockerRootDir}}" if self.kind == DOCKER else "{{.Store.GraphRoot}}"
        return self.call("info", "--format", field)


def find(image: str, may_sudo: bool) -> tuple[Engine, Any]:
    """Return the first engine that answers, and what it knows of the image."""
    problems = []
    for engine in _candidates(may_sudo):
        try:
            return engine, engine.inspect(image)
        except OperationError as error:
            problems.append(f"{engine.kind}: {error}")
    if not problems:
        raise bad_input(
            "--container needs Docker or Podman, and the machine has neither", "Install one there."
        )
    advice = "Start it there, for example with: sudo systemctl start docker"
    if "permission denied" in problems[0].lower():
        advice = "Let the user use it, with: sudo usermod -aG docker $USER. Then log in again."
    raise bad_input("the machine's container engine does not answer", *problems, advice)


def provide(image: str) -> tuple[Engine, Any]:
    """Act as `find` on a rented machine, on which Docker is installed and started if need be."""
    with suppress(OperationError):
        return find(image, may_sudo=True)
    try:
        if not _candidates(may_sudo=True):
            system.install("docker.io", "docker")
        if DOCKER in (engine.kind for engine in _candidates(may_sudo=True)):
            system.sudo("systemctl", "enable", "--now", "docker")
            _await(_candidates(may_sudo=True)[0])
    except OperationError as error:
        raise bad_input(
            "the machine has no container engine that works, and Docker cannot be set up",
            str(error),
            "Choose an --image that has Docker or Podman.",
        ) from None
    return find(image, may_sudo=True)


def provide_gpu_runtime(engine: Engine) -> None:
    """Give a rented machine NVIDIA's container toolkit, from a source that its image knows."""
    try:
        if not (system.has("nvidia-ctk") or system.has("nvidia-container-runtime-hook")):
            system.install("nvidia-container-toolkit", "nvidia-container-toolkit")
            if engine.kind == DOCKER:  # It looks for the toolkit only as it starts.
                system.sudo("systemctl", "restart", "docker")
                _await(engine)
        if engine.kind == PODMAN:
            system.sudo("nvidia-ctk", "cdi", "generate", "--output=/var/run/cdi/nvidia.yaml")
    except OperationError as error:
        raise no_gpu_runtime(engine, str(error)) from None


def no_gpu_runtime(engine: Engine, said: str) -> OperationError:
    step = "restart Docker" if engine.kind == DOCKER else "run `nvidia-ctk cdi generate`"
    return bad_input(
        f"{engine.kind} cannot give the machine's GPUs to a container",
        said,
        f"Install NVIDIA's container toolkit there and {step}, or choose an --image that has it.",
    )


def store_on(engine: Engine, folder: str) -> None:
    """Have a rented machine's engine keep its images in this folder, unless it has some already.

    Mounts do that, and not its settings, so that nothing is amiss once a stop has wiped the disk.
    """
    storage = engine.storage()
    if os.path.ismount(storage) or engine.call("images", "--quiet"):
        return
    folders, services = [storage], []
    if engine.kind == DOCKER:
        services = ["docker"]
        if not system.run(["systemctl", "is-active", "containerd"]).returncode:
            folders.append("/var/lib/containerd")  # Newer releases of Docker keep images there.
            services.append("containerd")
    try:
        if services:
            system.sudo("systemctl", "stop", *services)
        for source in folders:
            target = os.path.join(folder, os.path.basename(source))
            system.sudo("install", "-d", "-m711", target)
            system.sudo("mount", "--bind", target, source)
    finally:
        if services:
            system.sudo("systemctl", "start", *reversed(services))
            _await(engine)


def _await(engine: Engine) -> None:
    """Return once an engine that has just been started answers. Raises OperationError."""
    for _ in polls(_START_SECONDS, longest=0.5, pause=0.1):
        with suppress(OperationError):
            engine.call("version")
            return
    engine.call("version")


def _candidates(may_sudo: bool) -> list[Engine]:
    sudo = ["sudo", "-n"] if may_sudo and os.geteuid() else []
    found = []
    for kind in (DOCKER, PODMAN):
        path = shutil.which(kind)
        if path and not (kind == DOCKER and _is_podman(path)):
            found.append(Engine(kind, [*sudo, path]))
    return found


def _is_podman(path: str) -> bool:
    """Some systems have a link or a script called docker that calls Podman."""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(1024)
        if start.startswith(b"#!") and b"podman" in start:
            return True
    return os.path.basename(os.path.realpath(path)) == PODMAN
