"""Getting an image onto the machine."""

from __future__ import annotations

import base64
import fcntl
import json
import os
import platform
import pty
import re
import select
import shutil
import struct
import subprocess
import termios
import time
from contextlib import contextmanager, suppress
from typing import Any, Iterator

from ...common.containers import ARCHITECTURES, DOCKER, DOCKER_HUB, LOG_IN, ImageName, is_image_id
from ...common.errors import OperationError, bad_input, full_disk
from ...common.protocol.containers import PullConfig, PulledImage
from ...common.state_files import locked, write_private
from ..exec.long_operations import OperationContext
from ..paths import AgentPaths
from . import engine as engines
from . import logins
from .engine import Engine

_PAUSES = (2, 8, 20)  # Before each further try of a pull that may have failed by chance.
_ARCHITECTURE = ARCHITECTURES.get(platform.machine(), platform.machine())
_SIZE = r"([\d.]+) ?([kKMG]?i?)B"
_PROGRESS = re.compile(rf"([0-9a-f]{{12}})(?:: Downloading)? +\[[^\]]*\] +{_SIZE} ?/ ?{_SIZE}")
_LAYER_DONE = re.compile(r"([0-9a-f]{12})(?:: (?:Download|Pull) complete| done)")
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")
_UNITS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}

_REFUSED = "unauthorized|denied|no basic auth|authentication required|invalid username|forbidden"
_MISSING = "manifest unknown|name unknown|not found"
_OTHER_PLATFORM = "no matching manifest|no match for platform|no image found in"


def has_image(agent_dir: AgentPaths, image: str) -> bool:
    with suppress(OperationError):  # A pull then names the cause.
        found = engines.find(image, may_sudo=False)[1]
        return bool(found) and found["Architecture"] == _ARCHITECTURE
    return False


def pull_image(context: OperationContext, config: PullConfig) -> PulledImage:
    agent_dir, image = context.agent_dir, config["image"]
    warnings: list[str] = []
    os.makedirs(agent_dir.container(), exist_ok=True)
    with locked(agent_dir.container("pull.lock")):
        engine, found = engines.provide(image) if config["may_sudo"] else engines.find(image, False)
        if config["may_sudo"] and config["needs_gpus"]:
            engines.provide_gpu_runtime(engine)
        if found and (not found["RepoDigests"] or "sha256:" in image):  # Built here, or pinned.
            return _checked(image, found, False, warnings)
        if is_image_id(image):
            raise bad_input(
                "the image was built on another machine, and this one does not have the same",
                "Push it to a registry, and give its name there.",
            )
        scratch = os.path.join(agent_dir.root, "scratch")
        if config["may_sudo"] and os.path.islink(scratch):
            try:
                engines.store_on(engine, os.path.dirname(os.path.realpath(scratch)))
            except OperationError as error:
                warnings.append(f"the image goes on the root disk, which is slower: {error}")
        try:
            _pull(context, engine, config, may_repeat=not found)
        except OperationError as error:
            if not found:
                raise
            reason = str(error).split("\n")[0]
            warnings.append(f"using the machine's own copy, which may be out of date: {reason}")
        pulled = engine.inspect(image)
        return _checked(image, pulled, not found or found["Id"] != pulled["Id"], warnings)


def _checked(image: str, found: Any, is_new: bool, warnings: list[str]) -> PulledImage:
    if found["Architecture"] != _ARCHITECTURE:
        raise _other_platform(image, f"It is for {found['Architecture']}.")
    pinned = image
    if "sha256:" not in image:
        name = ImageName.parse(image)
        known = [ImageName.parse(each) for each in found["RepoDigests"] or ()]
        digests = [each.digest for each in known if each[:2] == name[:2]]
        pinned = name.at(digests[0]) if digests else f"sha256:{found['Id'].rpartition(':')[2]}"
    return {"pinned": pinned, "is_new": is_new, "warnings": warnings}


def _pull(context: OperationContext, engine: Engine, config: PullConfig, may_repeat: bool) -> None:
    name = ImageName.parse(config["image"])
    login = logins.find(name, config)
    pauses = list(_PAUSES if may_repeat else ())
    with _logged_in(context.agent_dir, engine, name, login) as pull:
        words = [*engine.words, *pull, str(name)]
        while said := _run_with_progress(words, context, config["stall_seconds"]):
            if error := _explain(said, engine, name, config, login):
                raise error
            if not pauses or re.search("x509|HTTP response to HTTPS", said):
                advice = f"Check that the machine can reach {name.registry}, and trusts it."
                raise OperationError(f"cannot pull {name}", said, advice)
            time.sleep(pauses.pop(0))


@contextmanager
def _logged_in(
    agent_dir: AgentPaths, engine: Engine, name: ImageName, login: str | None
) -> Iterator[list[str]]:
    """Yield the arguments that pull with this login. The user's own logins are left as they are."""
    if not login:
        yield ["pull"]
        return
    folder, file = agent_dir.container("login"), agent_dir.container("login/config.json")
    is_hub = name.registry == DOCKER_HUB and engine.kind == DOCKER
    key = "https://index.docker.io/v1/" if is_hub else name.registry
    auth = base64.b64encode(os.fsencode(login)).decode()
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        write_private(file, json.dumps({"auths": {key: {"auth": auth}}}).encode())
        yield (
            ["--config", folder, "pull"] if engine.kind == DOCKER else ["pull", "--authfile", file]
        )
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _run_with_progress(words: list[str], context: OperationContext, stall_seconds: float) -> str:
    """Return why a pull has failed, if it has. The engines count bytes only on a terminal.

    Raises if it stalls. Engines draw their lines again meanwhile, so only a new one is progress.
    """
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 200, 200, 0, 0))
    env = {**os.environ, "TERM": "xterm"}
    process = subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, env=env
    )
    os.close(theirs)
    layers: dict[str, tuple[int, int]] = {}
    seen: set[str] = set()
    text, deadline = "", time.monotonic() + stall_seconds
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # That is how it ends.
        while True:
            left = deadline - time.monotonic()
            if left <= 0 or not select.select([terminal], [], [], left)[0]:
                raise _give_up(process, words[-1], stall_seconds)
            if not (data := terminal.read(1 << 16)):
                break
            text = text[-2000:] + data.decode(errors="replace")
            whole = _CONTROL.sub("\n", text).split("\n")[1:-1]
            if new := {line.partition(" | ")[0] for line in whole} - seen:  # Less Podman's rate.
                seen |= new
                deadline = time.monotonic() + stall_seconds
            plain = _CONTROL.sub("", text)
            for layer, *sizes in _PROGRESS.findall(plain):
                layers[layer] = (_bytes(*sizes[:2]), _bytes(*sizes[2:]))
            for layer in layers.keys() & set(_LAYER_DONE.findall(plain)):
                layers[layer] = (layers[layer][1], layers[layer][1])
            if layers:
                context.report(*map(sum, zip(*layers.values())))
    if not process.wait():
        return ""
    lines = [line.strip() for line in _CONTROL.sub("\n", text).split("\n") if line.strip()]
    errors = [line for line in lines if line.startswith("Error")]
    return (errors or lines or [f"it ended with status {process.returncode}"])[-1][:1000]


def _give_up(process: subprocess.Popen[bytes], image: str, seconds: float) -> OperationError:
    """End a pull that has stalled, and return its error."""
    with suppress(PermissionError, subprocess.TimeoutExpired):  # It may run through sudo.
        process.terminate()
        process.wait(10)
    return OperationError(
        f"the pull of {image} has made no progress for {seconds:g} s",
        "Check the registry, and the machine's network and disk.",
        "GPULAUNCH_PULL_TIMEOUT sets the limit, in seconds.",
    )


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * _UNITS.get(unit, 1000))


def _explain(
    said: str, engine: Engine, name: ImageName, config: PullConfig, login: str | None
) -> OperationError | None:
    """Return the error for a failure that another try would meet again."""

    def has(pattern: str) -> bool:
        return bool(re.search(pattern, said.replace(name.path, ""), re.IGNORECASE))

    if has("no space left|quota exceeded"):
        return full_disk(f"there is no room for {name} in {engine.storage()}")
    if has(_OTHER_PLATFORM):
        return _other_platform(str(name), said)
    if has(_REFUSED):
        advice = LOG_IN
        if name.cloud_registry()[0] and not config["user"]:
            advice = "Give the machines a --role that may pull it."
        what = "refused the login for" if login else "needs a login for"
        return bad_input(f"the registry {what} {name}, or has no such image", said, advice)
    if has(_MISSING):
        return bad_input(f"the registry has no {name}", said, "Check its name and its tag.")
    return None


def _other_platform(image: str, said: str) -> OperationError:
    return bad_input(
        f"{image} is not built for the machine's architecture, {_ARCHITECTURE}",
        said,
        f"Build it with --platform linux/{_ARCHITECTURE}.",
    )
