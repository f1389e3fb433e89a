"""gpulaunch's own files, kept in memory by a process that must outlast an upgrade or a removal.

After `keep`, late imports and `read` give what was installed at that moment. Other packages, such
as the clouds' SDKs, are not kept.

Code that such a process runs must read a file of ours with `read`, and never by `__file__`.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from typing import Any, NamedTuple

from .errors import GpulaunchError

LAUNCHER, TRAINING = "gpulaunch", "gpulaunch_training"
PACKAGES = (LAUNCHER, TRAINING)
SUFFIXES = (".py", ".bash", ".css")


class _File(NamedTuple):
    path: str
    data: bytes
    changed: float


_kept: dict[str, dict[str, _File]] = {}  # By package, and by path within it.


def keep() -> None:
    """Read all of our files now, and never again."""
    if not _kept:
        _kept.update({package: _read_folder(_root(package)) for package in PACKAGES})
        sys.meta_path.insert(0, _Finder())


def read(name: str, package: str = LAUNCHER) -> str:
    """Return the text of one of our files, such as "report/style.css"."""
    file = _kept[package][name] if _kept else _read_file(os.path.join(_root(package), name))
    return file.data.decode()


def read_folder(folder: str) -> dict[str, str]:
    """Return the launcher's source files below a folder, by their paths within the package."""
    files = _kept[LAUNCHER] if _kept else _read_folder(_root(LAUNCHER), folder)
    return {n: files[n].data.decode() for n in sorted(files) if n.startswith(f"{folder}/")}


def every_file() -> dict[str, bytes]:
    """Return the source files of both packages, by their paths on an import path."""
    found = _kept or {package: _read_folder(_root(package)) for package in PACKAGES}
    return {f"{top}/{n}": file.data for top, files in found.items() for n, file in files.items()}


@contextmanager
def passed_on(env: Mapping[str, str] | None, private: str) -> Iterator[Mapping[str, str] | None]:
    """Yield the environment for a new Python that is to run the same code as this process.

    That process must call `keep` before the block ends. A copy may be made in the folder `private`.
    Its path stays on the process's import path, so no other user may be able to make it again.
    """
    if all(_is_unchanged(file) for files in _kept.values() for file in files.values()):
        yield env
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="code-", dir=private) as root:
        for package, files in _kept.items():
            for name, file in files.items():
                path = os.path.join(root, package, name)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "wb") as copy:
                    copy.write(file.data)
        env = os.environ if env is None else env
        yield {**env, "PYTHONPATH": os.pathsep.join(filter(None, [root, env.get("PYTHONPATH")]))}


class _Finder:
    """Finds the launcher's modules among the kept files."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if package == LAUNCHER:
            for candidate in ("/".join([*parts, "__init__.py"]), f"{'/'.join(parts)}.py"):
                if file := _kept[LAUNCHER].get(candidate):
                    return spec_from_file_location(name, file.path, loader=_Loader(name, file))
        return None


class _Loader(SourceFileLoader):
    """Loads a kept file. As ever, its bytecode on the disk is used if it was made from that."""

    def __init__(self, name: str, file: _File) -> None:
        super().__init__(name, file.path)
        self._file = file

    def get_data(self, path: str) -> bytes:
        return self._file.data if path == self._file.path else super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        return {"mtime": self._file.changed, "size": len(self._file.data)}

    def set_data(self, path: str, data: Any, *, _mode: int = 0o666) -> None:
        if _is_unchanged(self._file):  # Or it would make a removed package's folders again.
            super().set_data(path, data, _mode=_mode)


def _root(package: str) -> str:
    found = find_spec(package)
    if not found or not found.origin:
        raise GpulaunchError(f"{package} is missing", "Install gpulaunch again.")
    return os.path.dirname(found.origin)


def _read_folder(root: str, folder: str = "") -> dict[str, _File]:
    found = {}
    for parent, folders, names in os.walk(os.path.join(root, folder)):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (os.path.join(parent, name) for name in names if name.endswith(SUFFIXES)):
            with suppress(FileNotFoundError):  # An editor's lock is a link that leads nowhere.
                found[path[len(root) + 1 :]] = _read_file(path)
    return found


def _read_file(path: str) -> _File:
    with open(path, "rb", buffering=0) as file:
        return _File(path, file.read(), os.fstat(file.fileno()).st_mtime)


def _is_unchanged(file: _File) -> bool:
    try:
        now = os.stat(file.path)
    except OSError:
        return False
    return (now.st_mtime, now.st_size) == (file.changed, len(file.data))
