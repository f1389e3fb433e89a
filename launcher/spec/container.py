"""The settings of a container: its image, its further mounts, and the engine's options."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..common.containers import PASSWORD_VARIABLE, USER_VARIABLE, ImageName
from ..common.protocol.containers import Mount
from ..errors import UsageError
from . import command
from .document import Value

# What gpulaunch's own options decide. With another value, it could not watch or end the workers.
_TAKEN = (
    *("--name", "--entrypoint", "--rm", "--restart", "--detach", "-d", "--user", "-u", "--userns"),
    *("--network", "--net", "--pid", "--ipc", "--init", "--tty", "-t", "--interactive", "-i"),
)
_VARIABLES = ("--env", "-e", "--env-file")


@dataclass(frozen=True)
class Container:
    """The container that the user has asked for."""

    image: str  # As it was typed.
    mounts: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    user: str = ""  # At the registry. The password is a secret.
    pinned: str = ""  # The name, with a digest, of the image that the tag meant at the launch.

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Container | None":
        """Make one from resolved settings, with the login that this process has."""
        if not settings.get("container"):
            return None
        user, password = (os.environ.get(name, "") for name in (USER_VARIABLE, PASSWORD_VARIABLE))
        if bool(user) != bool(password):
            raise UsageError(f"set both {USER_VARIABLE} and {PASSWORD_VARIABLE}, or neither")
        mounts, options = (settings.get(f"container_{key}", ()) for key in ("mount", "option"))
        return cls(settings["container"], mounts, options, user)

    @property
    def full_name(self) -> str:
        return self.pinned or str(ImageName.parse(self.image))


def image(value: Value) -> str | None:
    """Parse `container`. `none` overrules a weaker layer's."""
    text = value.text().strip().removeprefix("docker://")
    if text.lower() == "none":
        return None
    if "://" in text or re.match(r"[^/@]*:[^/@]*@[^@]*/", text):  # It may hold a password.
        raise value.error("expected an image's name, with no https:// and no login before it")
    if re.fullmatch(r"(ami|m)-[0-9a-z]{17,20}|ami-[0-9a-f]{8}", text):
        raise value.error(f"{text} is a machine image", "Give it to --image.")
    value.parse(lambda _: ImageName.parse(text))
    return text


def machine_image(value: Value, text: str) -> str:
    """Return the text of `image`, unless it names a container image."""
    is_path = re.match(r"[\w-]+(\.[\w-]+)*(\.[a-z]{2,}|(\.\d+){3})(:\d+)?/|[\w.-]+:\d+/", text)
    # With no slash, NAME:TAG may be a machine image: Alibaba's own have such names.
    is_tagged = re.fullmatch(r"[a-z0-9._-]+/[a-z0-9._/-]+(:\w[\w.-]*|@sha256:\w+)+", text)
    if (is_path or is_tagged or text.startswith("docker:")) and not text.startswith("resolve:"):
        name = re.sub("^docker:(//)?", "", text)
        raise value.error(
            f"{name} is a container image, and this names what the machines boot",
            f"To run in it, pass: --container {name}",
        )
    return text


def mounts(value: Value) -> list[str]:
    for item in value.items():
        item.parse(lambda text: mount(text, "/home"))
    return [item.text() for item in value.items()]


def mount(text: str, home: str) -> Mount:
    """Parse SOURCE[:TARGET][:ro]. `~` is the same folder on the machine and in the container."""
    paths = text.split(":")
    mode = paths.pop() if len(paths) > 1 and paths[-1] in ("ro", "rw") else "rw"
    if len(paths) > 2 or not all(re.match("/|~(/|$)", p) and p.isprintable() for p in paths):
        raise ValueError("expected SOURCE[:TARGET][:ro], with paths that start with / or ~/")
    paths = [posixpath.normpath(home + path[1:] if path[0] == "~" else path) for path in paths]
    if not paths[-1].strip("/"):
        raise ValueError("expected a target other than /")
    return {"source": paths[0], "target": paths[-1], "is_read_only": mode == "ro"}


def options(value: Value) -> list[str]:
    """Parse options for `docker run`. An item stays whole, since its words may repeat another's."""
    for item in value.items():
        words = item.parse(command.split)
        if not words or not words[0].startswith("-"):
            raise item.error(
                "expected an option of `docker run`, together with its value",
                "For example: --container-option=--cap-add=SYS_PTRACE",
            )
        for word in words:
            option = word.partition("=")[0] if word.startswith("--") else word[:2]
            if option in _TAKEN:
                raise item.error(f"gpulaunch decides {option} itself")
            if option in _VARIABLES:
                raise item.error(f"`docker inspect` would show {option}", "Use --env or --secret.")
    return [item.text() for item in value.items()]
