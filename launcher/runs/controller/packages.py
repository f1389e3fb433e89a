"""Packing what the launcher needs on a controller, which so needs no package index.

The packages are the client's own, file for file. Only one that was compiled for another kind of
computer or Python is downloaded, on the client and in the same version.
"""

import hashlib
import importlib.metadata
import importlib.util
import io
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ... import kept_code, state_dir
from ...clouds import registry
from ...common.state_files import locked
from ...errors import GpulaunchError
from ...lines import last_lines
from ...timeouts import download_seconds
from . import probe

_OLDEST_GLIBC = 17  # That of manylinux2014.
_NOT_OF_THE_INTERPRETER = {"__pycache__", "site-packages", "dist-packages", "test", "idlelib"}


@dataclass(frozen=True)
class Python:
    """An interpreter, on the client or on a controller."""

    path: str
    version: str
    system: str
    machine: str
    glibc: str
    digest: str  # Of the launcher that it has installed.

    @classmethod
    def own(cls) -> "Python":
        return cls(**probe.describe())

    @property
    def minor(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))

    def has_platform_of(self, other: "Python") -> bool:
        return (self.system, self.machine) == (other.system, other.machine)


def launcher() -> bytes:
    """Return an archive of the code that this process runs."""
    files = kept_code.every_file()
    if schedules := importlib.util.find_spec("gpulaunch.schedules"):
        folder = Path(schedules.origin or "").parent
        files |= {f"gpulaunch/schedules/{p.name}": p.read_bytes() for p in folder.glob("*.*")}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def dependencies(clouds: Collection[str], target: Python, *, copy_compiled: bool) -> Path:
    """Return an archive of the packages that the `target` needs, with the SDKs of these clouds."""
    installed, wanted = [], []
    for requirement, found in _needed(clouds, target):
        if found and found.files and (copy_compiled or _is_pure(found)):
            installed.append(found)
        else:
            wanted.append(f"{requirement.name}=={found.version}" if found else _bare(requirement))

    def fill(archive: tarfile.TarFile) -> None:
        for found in installed:
            for file in found.files or ():
                path = Path(str(found.locate_file(file)))
                if file.parts[0] != ".." and file.suffix != ".pyc" and path.is_file():
                    archive.add(path, str(file))
        if wanted:
            with tempfile.TemporaryDirectory() as folder:
                _download(wanted, target, folder)
                archive.add(folder, ".")

    contents = [f"{each.name}=={each.version}" for each in installed], wanted, sys.prefix
    return _cached((contents, target.minor, target.system, target.machine, target.glibc), fill)


def interpreter() -> Path:
    """Return an archive of the client's own Python, which has it as bin/python3."""
    prefix, standard = Path(sys.base_prefix), Path(sysconfig.get_path("stdlib"))

    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        name = member.name.rpartition("/")[2]
        return None if name in _NOT_OF_THE_INTERPRETER or name.startswith("config-") else member

    def fill(archive: tarfile.TarFile) -> None:
        archive.add(Path(sys.executable).resolve(), "bin/python3")
        archive.add(standard, str(standard.relative_to(prefix)), filter=wanted)
        for library in standard.parent.glob(f"lib{standard.name}*.so*"):
            archive.add(library, f"lib/{library.name}")

    return _cached((sys.base_prefix, sys.version), fill)


def _needed(
    clouds: Collection[str], target: Python
) -> Iterator[tuple[Requirement, importlib.metadata.Distribution | None]]:
    """Yield the launcher's requirements and theirs, each with what the client has installed."""
    environment = {
        "extra": "",
        "python_version": ".".join(map(str, target.minor)),
        "python_full_version": target.version,
        "platform_system": target.system,
        "platform_machine": target.machine,
        "sys_platform": target.system.lower(),
    }
    others = (cloud for cloud in registry.ACCOUNTS if cloud not in clouds)
    unused = tuple(registry.capabilities(cloud).sdk_prefix for cloud in others)
    todo = [
        text
        for text in importlib.metadata.requires("gpulaunch") or ()
        if not text.startswith(unused)
    ]
    seen = set()
    while todo:
        requirement = Requirement(todo.pop(0))
        name = canonicalize_name(requirement.name)
        if name not in seen and _applies(requirement, environment):
            seen.add(name)
            found = next(iter(importlib.metadata.distributions(name=requirement.name)), None)
            todo += (found and found.requires) or ()
            yield requirement, found


def _applies(requirement: Requirement, environment: Mapping[str, str]) -> bool:
    return not requirement.marker or requirement.marker.evaluate(dict(environment))


def _bare(requirement: Requirement) -> str:
    return f"{requirement.name}{requirement.specifier}"


def _is_pure(found: importlib.metadata.Distribution) -> bool:
    return "-none-any" in (found.read_text("WHEEL") or "")


def _download(requirements: list[str], target: Python, folder: str) -> None:
    """Unpack the target's wheels in `folder`, from the index that the user's pip is set to."""
    if target.system != "Linux" or not target.glibc:
        raise GpulaunchError("compiled packages can be downloaded only for Linux with glibc")
    newest = int(target.glibc.split(".")[1])
    tags = ["manylinux2014", *(f"manylinux_2_{n}" for n in range(_OLDEST_GLIBC, newest + 1))]
    options = [f"--platform={tag}_{target.machine}" for tag in reversed(tags)]
    options += [f"--python-version={target.version}", "--only-binary=:all:", "--no-deps"]
    options += ["--no-compile", "--no-user", "--no-input", "--quiet", "--disable-pip-version-check"]
    command = [sys.executable, *_pip(), "install", *options, "--target", folder, *requirements]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=download_seconds()
        )
    except subprocess.TimeoutExpired:
        raise GpulaunchError("pip took too long to download the controller's packages") from None
    if done.returncode:
        raise GpulaunchError("pip could not download its packages", last_lines(done.stderr))


def _pip() -> list[str]:
    """An environment from uv or pipx has no pip, but its Python comes with one as a wheel."""
    if not importlib.util.find_spec("pip"):
        bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
        for wheel in Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled).glob("pip-*.whl"):
            return [str(wheel / "pip")]
    return ["-m", "pip"]


def _cached(key: object, fill: Callable[[tarfile.TarFile], None]) -> Path:
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    path = state_dir.folder("downloads") / f"controller-{digest}.tar.gz"
    with locked(f"{path}.lock"):
        if not path.exists():
            draft = path.with_suffix(".part")
            with tarfile.open(draft, "w:gz", compresslevel=1, dereference=True) as archive:
                fill(archive)
            draft.rename(path)
    return path
