"""Finds or makes a conda or virtual environment, and writes the shell text that activates it.

It runs as a program of its own, so that it sees the command's PATH and its output goes to the log:

    hook                              print what defines `conda` in a shell
    name|file|venv WHAT FOLDER SOURCE write FOLDER/activate
    uv "" FOLDER SOURCE               make FOLDER/uv, unless uv is on PATH
"""

from __future__ import annotations

import glob
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from shlex import quote
from typing import Iterator

_PARENTS = ("~", "~/.local", "~/opt", "~/.pyenv/versions", "/opt", "/usr/local", "/")
_FOLDERS = ("*conda*", ".*conda*", "*forge*", "*mamba*", ".*mamba*")
_UV_PLACES = ("~/.local/bin/uv", "~/.cargo/bin/uv")  # Where its installer puts it.
# Managers list here each environment that they make.
_REGISTRY = os.path.expanduser("~/.conda/environments.txt")


def main(kind: str, what: str = "", folder: str = "", source: str = "") -> None:
    if kind == "hook":
        print(_hook())
        return
    if kind == "uv":
        _provide_uv(os.path.join(folder, "uv"), source)
        return
    if kind == "venv":
        activation = _venv(os.path.abspath(os.path.expanduser(what)))
    elif kind == "name":
        activation = _activation(*_named(what, folder, source))
    else:
        activation = _activation(*_from_file(what, folder, source))
    with open(os.path.join(folder, "activate"), "wb") as file:
        file.write(os.fsencode(activation + "\n"))


def _hook() -> str:
    manager = next(_managers(), None)
    if not manager:
        sys.exit("conda: no conda, mamba or micromamba was found on this machine")
    if _is_conda(manager):
        return f'eval "$({quote(manager)} shell.bash hook)"'
    name = os.path.basename(manager)
    return f'eval "$({quote(manager)} shell hook -s bash)"; conda() {{ {name} "$@"; }}'


def _venv(path: str) -> str:
    activate = os.path.join(path, "bin", "activate")
    if not os.path.exists(activate):
        if os.path.lexists(path) and (not os.path.isdir(path) or os.listdir(path)):
            sys.exit(f"{path} exists, and is not a virtual environment")
        print(f"Making a virtual environment in {path}", flush=True)
        if subprocess.call(["python", "-I", "-m", "venv", path]):  # -I: not from the project.
            shutil.rmtree(path, ignore_errors=True)  # Or the next run would take it for whole.
            sys.exit("Python could not make it. Debian and Ubuntu need the package python3-venv.")
    # Older activate scripts misquote their own path, and would then leave another Python first.
    return (
        f'source {quote(activate)}\nexport VIRTUAL_ENV={quote(path)} PATH={quote(path)}/bin:"$PATH"'
    )


def _named(name: str, folder: str, source: str) -> tuple[str, str]:
    """Return the manager and the prefix of an environment that exists."""
    path = os.path.abspath(os.path.expanduser(name))
    seen = []
    for manager, prefix in [(None, path)] if os.sep in name else _environments():
        own_name = os.path.basename(prefix)
        if own_name != name and os.path.isdir(os.path.join(prefix, "condabin")):
            own_name = "base"
        if os.path.isdir(os.path.join(prefix, "conda-meta")):
            if prefix == path or own_name == name:
                return manager or _any_manager(folder, source), prefix
            seen.append(own_name)
    others = f"It has: {', '.join(sorted(set(seen)))}." if seen else "It has none."
    sys.exit(
        f"this machine has no conda environment called {name}. {others}\n"
        "Name another, give its path, or give an environment.yml to make it from."
    )


def _from_file(path: str, folder: str, source: str) -> tuple[str, str]:
    """Make or update the job's own environment, so that other users' are never changed."""
    manager, prefix = _any_manager(folder, source), os.path.join(folder, "conda")
    exists = os.path.isdir(os.path.join(prefix, "conda-meta"))
    if not exists:
        shutil.rmtree(prefix, ignore_errors=True)
    verb = ["update", "--prune"] if exists else ["create"]
    command = [manager, "env", *verb, "--prefix", prefix, "--file", path]
    env = dict(os.environ, CONDA_ALWAYS_YES="true", MAMBA_ALWAYS_YES="true")
    if manager.startswith(folder):
        root = os.path.join(folder, "micromamba")
        env.update(MAMBA_ROOT_PREFIX=root, CONDA_PKGS_DIRS=os.path.join(root, "pkgs"))
    print(f"{'Updating' if exists else 'Making'} the environment with {manager}", flush=True)
    had_registry = os.path.exists(_REGISTRY)
    status = subprocess.call(command, env=env)
    if not had_registry and _registered() in ([], [prefix]):
        with suppress(OSError):
            os.remove(_REGISTRY)
            os.rmdir(os.path.dirname(_REGISTRY))
    if status:
        sys.exit(f"{os.path.basename(manager)} could not make the environment of {path}")
    return manager, prefix


def _activation(manager: str, prefix: str) -> str:
    verb = "shell.bash activate" if _is_conda(manager) else "shell activate -s bash -p"
    # An exit here, so that a broken environment never means running in the wrong one.
    return (
        f"__gpulaunch_activate=$({quote(manager)} {verb} {quote(prefix)}) || exit\n"
        'eval "$__gpulaunch_activate"'
    )


def _environments() -> Iterator[tuple[str | None, str]]:
    """Each prefix that may be an environment, with its manager. The quick ways come first."""
    managers = list(_managers())
    for manager in managers:
        root = os.path.dirname(os.path.dirname(manager))
        for prefix in [*sorted(glob.glob(os.path.join(glob.escape(root), "envs", "*"))), root]:
            yield manager, prefix
    for prefix in _registered():
        yield None, prefix
    for manager in managers:
        with suppress(subprocess.SubprocessError, ValueError, KeyError):
            listing = subprocess.check_output([manager, "env", "list", "--json"], timeout=60)
            for prefix in json.loads(listing)["envs"]:
                yield manager, prefix


def _registered() -> list[str]:
    with suppress(OSError), open(_REGISTRY) as file:
        return [line.strip() for line in file if line.strip()]
    return []


def _managers() -> Iterator[str]:
    roots = [os.path.dirname(os.path.dirname(p)) if "/envs/" in p else p for p in _registered()]
    for parent in map(os.path.expanduser, _PARENTS):
        for pattern in _FOLDERS:
            roots += sorted(glob.glob(os.path.join(glob.escape(parent), pattern)))
    roots += map(os.path.expanduser, ("~/.local", "~"))
    names = ("conda", "micromamba", "mamba")
    candidates = [
        os.environ.get("CONDA_EXE"),
        os.environ.get("MAMBA_EXE"),
        *map(shutil.which, names),
        *(os.path.join(root, "bin", name) for name in names for root in roots),
    ]
    for path in dict.fromkeys(os.path.realpath(path) for path in candidates if path):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            yield path


def _any_manager(folder: str, source: str) -> str:
    own = os.path.join(folder, "micromamba", "bin", "micromamba")
    if os.path.exists(own):
        return own
    return next(_managers(), None) or _install(own, source, folder)


def _provide_uv(target: str, source: str) -> None:
    """Unless uv is on PATH, put the machine's own or a downloaded one at `target`."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if shutil.which("uv") or os.path.exists(target):
        return
    for path in map(os.path.expanduser, _UV_PLACES):
        if os.access(path, os.X_OK):
            with suppress(FileNotFoundError):  # A link to one that has gone.
                os.remove(target)
            os.symlink(path, target)
            return
    _install(target, source, os.path.dirname(os.path.dirname(target)))


def _install(target: str, source: str, agent_dir: str) -> str:
    from ...common.errors import OperationError
    from .programs import install  # Slow to import, and seldom needed.

    try:
        install(os.path.basename(target), source, target, agent_dir)
    except OperationError as error:
        sys.exit(str(error))
    return target


def _is_conda(manager: str) -> bool:
    return "mamba" not in os.path.basename(manager)
