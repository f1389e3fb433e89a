"""The caller's own modules: those that no package manager has installed."""

import ast
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..common.file_tree import FOLDER, scan
from ..remote.selection import select

# Sent although they are installed: the machines need not have them. Both are pure Python.
_LIBRARIES = ("cloudpickle", "gpulaunch")
_NEVER = ("__main__", "__mp_main__", "gpulaunch_training", "sitecustomize", "usercustomize")
_MOST_DATA_BYTES = 20 * 10**6


def copy(imports: Iterable[str], target: Path) -> None:
    """Copy the own modules among `imports` and those loaded now, and all that they import."""
    loaded = {_top(name) for name in list(sys.modules)} - set(_LIBRARIES)
    todo, seen = {"cloudpickle", *map(_top, imports), *loaded}, set(_NEVER)
    while todo := todo - seen:
        seen.add(name := todo.pop())
        for path, relative in _files(name):
            (target / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target / relative)
            if path.suffix == ".py" and name not in _LIBRARIES:
                todo.update(map(_top, _imports(path)))


def _files(name: str) -> Iterator[tuple[Path, Path]]:
    """Each file of a top-level module or package, with its path below sys.path."""
    try:
        found = find_spec(name) if name.isidentifier() else None
    except (ImportError, ValueError):  # Made by hand, with no file behind it.
        return
    # Under another name it is an alias, such as `horovod`, which must not hide the real one there.
    if not found or found.name != name or (found.origin and not found.has_location):
        return
    if found.submodule_search_locations is None:
        if (path := Path(found.origin or "")).suffix == ".py" and _is_own(path):
            yield path, Path(f"{name}.py")
        return
    for folder in map(Path, found.submodule_search_locations):
        if folder.is_dir() and (name in _LIBRARIES or _is_own(folder)):
            with_data = bool(found.origin) and name not in _LIBRARIES
            yield from ((folder / path, Path(name, path)) for path in _contents(folder, with_data))


def _contents(folder: Path, with_data: bool) -> list[str]:
    """A package's code, and its other files if sync would send them and they are small."""

    def is_hidden(path: str) -> bool:
        return any(part.startswith((".", "__pycache__")) for part in Path(path).parts)

    paths = [entry.path for entry in scan(str(folder), skip=is_hidden) if entry.kind != FOLDER]
    # Compiled for this computer: the machines must have their own build of the whole package.
    if any(path.endswith((".so", ".pyd")) for path in paths):
        return []
    code = [path for path in paths if path.endswith(".py")]
    listed = select(folder, sys.maxsize).entries if with_data and len(code) < len(paths) else ()
    data = [e for e in listed if not (e.path.endswith(".py") or is_hidden(e.path))]
    if sum(entry.size for entry in data) <= _MOST_DATA_BYTES:
        code += [entry.path for entry in data]
    return [path for path in code if (folder / path).is_file()]


def _imports(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module


def _is_own(path: Path) -> bool:
    path = path.resolve()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not is_installed and not any(map(path.is_relative_to, _library_folders()))


@cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages()]
    return [Path(folder).resolve() for folder in folders]


def _top(name: str) -> str:
    return name.partition(".")[0]
