"""Image names, and the engine's commands. The dry run and the machines both build them here."""

from __future__ import annotations

import csv
import io
import re
from typing import NamedTuple, Sequence

from .protocol.containers import ContainerConfig, Mount

USER_VARIABLE, PASSWORD_VARIABLE = "GPULAUNCH_REGISTRY_USER", "GPULAUNCH_REGISTRY_PASSWORD"
LOG_IN = f"Export {USER_VARIABLE} and {PASSWORD_VARIABLE} with a login that may pull it."
LABEL = "gpulaunch.folder"
DOCKER, PODMAN, DOCKER_HUB = "docker", "podman", "docker.io"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}  # Images have other names for these.
RDMA_DEVICES = "/dev/infiniband"
ENTER = "container/enter"  # In the agent's folder: the program that runs a script in the container.

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_NAME = re.compile(
    rf"(?P<path>{_PART}(?:/{_PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?"
    r"(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_REGISTRY = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?")
# The registries for which a role's keys give a login, by their cloud.
_OF_CLOUD = {
    "aws": r"\d{12}\.dkr\.ecr(-fips)?\.(?P<region>[a-z0-9-]+)\.(?P<domain>amazonaws\.com(\.cn)?)",
    "aliyun": r"(?P<name>[a-z0-9-]+?)-registry(-vpc)?\.(?P<region>[a-z0-9-]+)\.cr\.aliyuncs\.com",
}


class ImageName(NamedTuple):
    """The parts of `REGISTRY/PATH:TAG@DIGEST`."""

    registry: str
    path: str
    tag: str
    digest: str

    @classmethod
    def parse(cls, text: str) -> ImageName:
        """Read a name as Docker does. Raises ValueError."""
        registry, _, rest = text.partition("/")
        if not rest or not (registry == "localhost" or re.search("[.:]", registry)):
            registry, rest = DOCKER_HUB, text
        found = _NAME.fullmatch(rest)
        if not found or not _REGISTRY.fullmatch(registry):
            raise ValueError("expected [REGISTRY/]NAME[:TAG][@sha256:DIGEST], NAME in lower case")
        path, digest = found["path"], found["digest"] or ""
        if registry in (DOCKER_HUB, "index.docker.io"):
            registry, path = DOCKER_HUB, path if "/" in path else f"library/{path}"
        return cls(registry, path, found["tag"] or ("" if digest else "latest"), digest)

    def __str__(self) -> str:
        return self.at(self.digest) if self.digest else f"{self.registry}/{self.path}:{self.tag}"

    def at(self, digest: str) -> str:
        """Return the name of the image with this digest in the same repository."""
        return f"{self.registry}/{self.path}@{digest}"

    def cloud_registry(self) -> tuple[str, dict[str, str]]:
        """Return the cloud whose keys log in to the registry, if any, and the parts of its name."""
        for cloud, pattern in _OF_CLOUD.items():
            if found := re.fullmatch(pattern, self.registry):
                return cloud, found.groupdict()
        return "", {}


def is_image_id(image: str) -> bool:
    return bool(re.fullmatch("sha256:[0-9a-f]{64}", image))


def same_path(path: str) -> Mount:
    return {"source": path, "target": path, "is_read_only": False}


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def is_mounted(path: str, mounts: Sequence[Mount]) -> bool:
    """Return whether a container with these mounts sees this path of the machine as it is."""
    return any(m["source"] == m["target"] and is_within(path, m["source"]) for m in mounts)


def run_arguments(
    config: ContainerConfig, name: str, engine: str, has_rdma: bool, extra: Sequence[str] = ()
) -> list[list[str]]:
    """Return what follows the engine's name in the command that starts the container, by line."""
    lines = [
        ["run", "--detach", "--rm", "--interactive", "--no-healthcheck", "--user", "0:0"],
        ["--name", name, "--label", f"{LABEL}={config['folder']}"],
        # With the machine's process ids, the agent sees and signals workers as it does any others.
        ["--network", "host", "--ipc", "host", "--pid", "host"],
        _gpu_options(config["gpus"], engine),
        ["--device", RDMA_DEVICES, "--cap-add", "IPC_LOCK", "--ulimit", "memlock=-1:-1"]
        if has_rdma
        else [],
        *(["--mount", _mount_option(mount)] for mount in config["mounts"]),
        list(extra),
        config["options"],
        ["--entrypoint", "bash", config["image"], "--norc", "-s"],  # It only waits for input.
    ]
    return [line for line in lines if line]


def exec_arguments(name: str, user: str, *options: str) -> list[str]:
    """Return what follows the engine's name, and comes before a program to run in the container."""
    return ["exec", "--interactive", "--user", user, *options, name]


def _gpu_options(gpus: str, engine: str) -> list[str]:
    if not gpus:
        return []
    if engine == PODMAN:
        return [word for gpu in gpus.split(",") for word in ("--device", f"nvidia.com/gpu={gpu}")]
    return ["--gpus", gpus if gpus == "all" else _fields([f"device={gpus}"])]


def _mount_option(mount: Mount) -> str:
    fields = ["type=bind", f"source={mount['source']}", f"target={mount['target']}"]
    return _fields([*fields, "readonly"] if mount["is_read_only"] else fields)


def _fields(fields: Sequence[str]) -> str:
    """The engines read these options as a line of CSV."""
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return line.getvalue()[: -len("\r\n")]
