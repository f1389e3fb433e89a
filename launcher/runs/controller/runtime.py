"""Making `ControllerPaths.python`, a Python that runs exactly the client's launcher."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ... import kept_code
from ...clouds import registry
from ...cluster import commands, files
from ...cluster.connection import Connection
from ...errors import GpulaunchError, MachineError
from ...spec.run import RunSpec
from . import access, packages, probe
from .location import ControllerPaths
from .packages import Python

_OLDEST = (3, 11)
_TIMEOUTS = re.compile(r"GPULAUNCH_[A-Z_]+_(TIMEOUT|PAUSE|WARNING|GRACE)")
# The Python of a `gpulaunch` on PATH is named in its first line, or else lies beside it.
_CANDIDATES = """\
command=$(type -P gpulaunch) && command=$(readlink -f "$command")
candidates=("$(head -n 1 "$command" 2>/dev/null | cut -c 3-)" "${command%/*}/python")
candidates+=($(type -P python3 python python3.{11..19}) /usr/bin/python3)
"""
_CHECK = """\
import ssl, paramiko, yaml, gpulaunch.cli.main, gpulaunch.supervisor.loop
from gpulaunch.remote.certificate import new_pem
new_pem()
"""


def install(
    conn: Connection, paths: ControllerPaths, spec: RunSpec, variables: Mapping[str, str]
) -> bool:
    """Make `paths.python`, which sets these variables. Return whether anything was installed."""
    return _Installer(conn, paths, spec, variables).install()


class _Installer:
    def __init__(
        self, conn: Connection, paths: ControllerPaths, spec: RunSpec, variables: Mapping[str, str]
    ) -> None:
        self._conn = conn
        self._paths = paths
        self._spec = spec
        self._own = Python.own()
        self._variables = {name: v for name, v in os.environ.items() if _TIMEOUTS.fullmatch(name)}
        self._variables |= {
            **variables,
            "GPULAUNCH_HOME": paths.home,
            # A process that starts at boot gets hardly any.
            "PATH": f"{paths.bin}:{access.run(conn, 'printenv', 'PATH').strip()}",
        }

    def install(self) -> bool:
        found = self._pythons(_CANDIDATES)
        wanted = probe.digest(kept_code.every_file())
        problems = []
        for what, way in self._ways(found, wanted):
            try:
                way()
                access.run(self._conn, self._paths.python, "-c", _CHECK)
                return not what.startswith("its own gpulaunch")
            except MachineError:
                raise
            except GpulaunchError as error:
                problems.append(f"With {what}: {str(error).splitlines()[-1].strip()}")
        raise GpulaunchError(
            "gpulaunch cannot be installed on the controller",
            *problems,
            "Install this version of gpulaunch there, on the PATH of a login.",
        )

    def _ways(self, found: list[Python], digest: str) -> Iterator[tuple[str, Callable[[], None]]]:
        """Yield the ways to a working launcher, the cheapest first."""
        own = self._own
        usable = [python for python in found if python.minor >= _OLDEST]
        usable.sort(key=lambda python: python.minor != own.minor)
        if python := next((each for each in usable if each.digest == digest), None):
            yield (
                f"its own gpulaunch of {python.path}",
                partial(self._write_script, python.path, {}),
            )
        for python in usable[:1]:
            if python.minor == own.minor and python.has_platform_of(own):
                yield "this computer's packages", partial(self._use_python, python, True)
            yield "downloaded packages", partial(self._use_python, python, False)
        if all(python.has_platform_of(own) for python in found):
            yield "this computer's Python", self._send_interpreter
        yield "a Python from conda-forge", self._make_conda_python

    def _pythons(self, candidates: str) -> list[Python]:
        """Describe those that work of the shell array `candidates`, which this text sets."""
        arguments = [" ".join(kept_code.PACKAGES), " ".join(kept_code.SUFFIXES)]
        program = shlex.join(["-E", "-c", kept_code.read("runs/controller/probe.py"), *arguments])
        script = f'{candidates}\nfor each in "${{candidates[@]}}"; do "$each" {program}; done'
        lines = commands.run_script(self._conn, script)[1].decode(errors="replace").splitlines()
        reports = (
            line.removeprefix(probe.REPORT) for line in lines if line.startswith(probe.REPORT)
        )
        return [Python(**json.loads(report)) for report in reports]

    def _use_python(self, python: Python, copy_compiled: bool) -> None:
        """Run it in an empty virtual environment, so that its own packages cannot interfere."""
        folder = f"{self._paths.root}/venv"
        access.run(self._conn, python.path, "-I", "-m", "venv", "--clear", "--without-pip", folder)
        self._send_packages(replace(python, path=f"{folder}/bin/python"), copy_compiled)

    def _send_packages(self, python: Python, copy_compiled: bool, **variables: str) -> None:
        library = self._paths.library
        clouds = [self._spec.cloud]
        if self._spec.checkpoint_store and registry.capabilities(self._spec.cloud).bills:
            clouds.append("aws")  # Its SDK writes to any store.
        archive = packages.dependencies(clouds, python, copy_compiled=copy_compiled)
        self._conn.agent.remove([library])
        self._unpack(archive, library)
        self._unpack(packages.launcher(), library)
        variables |= {"PYTHONPATH": library, "PYTHONNOUSERSITE": "1"}
        self._write_script(python.path, variables)

    def _send_interpreter(self) -> None:
        prefix = self._paths.interpreter
        self._unpack(packages.interpreter(), prefix)
        moved = replace(self._own, path=f"{prefix}/bin/python3")
        self._send_packages(moved, True, PYTHONHOME=prefix, LD_LIBRARY_PATH=f"{prefix}/lib")

    def _make_conda_python(self) -> None:
        conn, folder = self._conn, f"{self._paths.root}/environment"
        version = ".".join(map(str, self._own.minor))
        file = {"channels": ["conda-forge", "nodefaults"], "dependencies": [f"python={version}"]}
        conn.agent.make_folders([folder])
        conn.agent.write(f"{folder}/environment.yml", json.dumps(file).encode())
        source = self._spec.micromamba_source
        access.run(
            conn, "__gpulaunch_environment", "file", f"{folder}/environment.yml", folder, source
        )
        made = self._pythons(f"candidates=({shlex.quote(folder)}/conda/bin/python)")
        if not made:
            raise GpulaunchError("it does not run")
        self._send_packages(made[0], made[0].has_platform_of(self._own))

    def _unpack(self, archive: Path | bytes, folder: str) -> None:
        conn, sent = self._conn, f"{self._paths.root}/archive.tar.gz"
        conn.agent.make_folders([folder])
        if isinstance(archive, bytes):
            conn.agent.write(sent, archive)
        else:
            files.upload([conn], str(archive), sent)
        access.run(conn, "tar", "-xzof", sent, "-C", folder)
        conn.agent.remove([sent])

    def _write_script(self, python: str, variables: Mapping[str, str]) -> None:
        exported = {**self._variables, **variables}
        lines = [f"export {name}={shlex.quote(value)}" for name, value in exported.items()]
        text = "\n".join(["#!/bin/sh", *lines, f'exec {shlex.quote(python)} -P "$@"', ""])
        self._conn.agent.write(self._paths.python, text.encode(), mode=0o700)
