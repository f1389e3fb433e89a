"""Installing rclone, micromamba or uv on a machine that lacks it.

A machine that cannot download one leaves a request in a file. The supervisor answers it while it
prepares that machine (`supervisor/setup/programs.py`).
"""

from __future__ import annotations

import os
import platform
import subprocess
import tarfile
import time
import zipfile
from contextlib import suppress

from ...common import downloads, programs
from ...common.errors import OperationError
from ...common.polling import polls
from ...common.programs import Handover, WrongChecksum
from ...common.state_files import load_json, write_private

_FIRST_TRY_SHARE = 1 / 20  # Of the time limit, after which the client is asked.


def install(name: str, source: str, target: str, agent_dir: str) -> None:
    """Download a program. It appears at `target` only once it has been seen to run."""
    kind, handover = _platform(name), Handover(agent_dir)
    url = downloads.label(programs.address(source, kind))
    print(f"This machine has no {name}. Installing it from {url}", flush=True)
    for folder in (handover.folder, os.path.dirname(target)):
        os.makedirs(folder, exist_ok=True)
    partial = f"{target}.part"
    try:
        file = _obtain(name, source, kind, handover)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "wb") as program:
            program.write(_unpack(file, name))
        os.remove(file)
        if not _runs(partial):
            raise OperationError(f"what is there is not {name} for {kind}")
    except OperationError as error:
        raise OperationError(
            f"the machine has no {name}, and cannot install {url}: {error}",
            f"Set {name}_source to another address, or install {name} on the machine.",
        ) from None
    os.replace(partial, target)


def _obtain(name: str, source: str, kind: str, handover: Handover) -> str:
    """Return the path of the checked file, which comes from the source or else from the client."""
    path, offer = f"{handover.delivery(name)}.own", load_json(handover.offer)
    seconds = offer or programs.SECONDS
    until = time.monotonic() + seconds

    def download(seconds: float) -> str:
        if not programs.download(name, source, kind, path, seconds):
            print(f"warning: it is not checked. End {name}_source in #sha256=DIGEST.", flush=True)
            if offer:  # Nobody sees what is printed while rclone is installed.
                write_private(handover.unchecked(name), b"yes")
        return path

    if not offer or source.startswith("file:"):
        return download(seconds)
    try:
        return download(seconds * _FIRST_TRY_SHARE)
    except WrongChecksum:
        raise
    except OperationError as error:
        failure = error
    print(f"{failure}\nAsking the client for it.", flush=True)
    is_slow = isinstance(failure, downloads.TooSlow)  # Then it keeps half of the time for itself.
    client_until = (time.monotonic() + until) / 2 if is_slow else until
    if not (refusal := _ask_client(name, kind, handover, client_until)):
        return handover.delivery(name)
    if is_slow and time.monotonic() < until:
        print(f"The client cannot get it: {refusal}\nGoing on from here.", flush=True)
        return download(until - time.monotonic())
    raise OperationError(str(failure), f"Nor can the client get it: {refusal}")


def _ask_client(name: str, kind: str, handover: Handover, until: float) -> str:
    """Wait for the client to deliver the file. Returns why it has not, or ""."""
    with suppress(FileNotFoundError):
        os.remove(handover.answer(name))
    write_private(handover.request(name), kind.encode())
    for _ in polls(until - time.monotonic()):
        with suppress(FileNotFoundError), open(handover.answer(name)) as answer:
            return answer.read()
    return "it did not arrive in time. GPULAUNCH_DOWNLOAD_TIMEOUT sets the limit"


def _platform(name: str) -> str:
    """Return the publisher's word for this machine's system and processor."""
    is_mac, processor = platform.system() == "Darwin", platform.machine()
    system = "osx" if is_mac else "linux"
    if name == "uv":
        system = "apple-darwin" if is_mac else "unknown-linux-musl"
        return f"{processor.replace('arm64', 'aarch64')}-{system}"
    words = {"x86_64": "amd64", "aarch64": "arm64"} if name == "rclone" else {"x86_64": "64"}
    return f"{system}-{words.get(processor, processor)}"


def _unpack(path: str, name: str) -> bytes:
    """The file is a zip or tar archive with a program of this name, or the program itself."""
    with suppress(tarfile.TarError), tarfile.open(path) as tar:
        for member in tar:
            if os.path.basename(member.name) == name and (content := tar.extractfile(member)):
                return content.read()
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for inner in archive.namelist():
            if os.path.basename(inner) == name:
                return archive.read(inner)
    with open(path, "rb") as file:
        return file.read()


def _runs(path: str) -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        return not subprocess.run([path, "--version"], capture_output=True, timeout=60).returncode
    return False
