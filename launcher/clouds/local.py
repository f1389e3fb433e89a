"""The local cloud: each machine is a home folder and some processes on this computer."""

import os
import pwd
import re
import shlex
import shutil
import site
import sys
import sysconfig
import time
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from .. import store
from ..agent import keepers, processes
from ..agent.folders import remove_tree
from ..agent.state import State
from ..errors import MachineError, UsageError
from ..plan.facts import Facts
from ..plan.needs import missing_modules
from ..remote.channel import AGENT_ARGUMENTS, STATE_FOLDER, ProcessStream, Stream
from ..spec.units import size_text
from . import computer
from .base import RUNNING, STOPPED, Machine, Needs, Preview, Request

# A rented machine would have none of the user's variables, and a rehearsal should show that. These
# few describe the computer rather than the job.
_INHERITED = re.compile(
    r"PATH|LANG|LC_\w+|TZ|USER|LOGNAME|TMPDIR|(DY)?LD_LIBRARY_PATH|PYTHON(PATH|HOME)|VIRTUAL_ENV"
    r"|CUDA_(HOME|PATH|DEVICE_ORDER)|CONDA_EXE|MAMBA_(EXE|ROOT_PREFIX)|PYENV_(ROOT|VERSION)"
    r"|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|PIP_\w+|(?i:(https?|no)_proxy)"
)
_RECORD = "machine.json"


class LocalCloud:
    name = "local"

    def __init__(self) -> None:
        self._root = store.home() / "local"

    def machines(self, job: str | None = None) -> list[Machine]:
        found = []
        for path in self._root.glob(f"{job or '[!.]*'}/*/{_RECORD}"):
            with suppress(FileNotFoundError):
                fields = store.read_record(path)
                found.append(Machine(**{**fields, "facts": Facts(**fields["facts"])}))
        return sorted(found, key=lambda machine: (machine.job, machine.facts.index))

    def preview(self, job: str, request: Request) -> Preview:
        if ":" in str(self._root):
            raise UsageError(
                f"local machines cannot live in {self._root}: a ':' would split their search paths",
                "Set GPULAUNCH_HOME to another folder.",
            )
        count, gpus = request.count or 1, computer.gpus()
        notes = []
        if 0 < len(gpus) < count:
            notes.append(
                f"{count} machines take turns on this computer's {len(gpus)} GPU(s). "
                "To use the CPU instead, set CUDA_VISIBLE_DEVICES to empty text."
            )
        return Preview([self._facts(job, i, count, gpus) for i in range(count)], notes=notes)

    def check(self, needs: Needs) -> None:
        if missing := [name for name in needs.modules if not find_spec(name)]:
            raise missing_modules(sys.executable, missing)
        for program in needs.programs:
            if program not in _PYTHONS and not shutil.which(program, path=_search_path()):
                raise UsageError(f"there is no program called {program} on this computer")
        if needs.memory > (free := computer.free_memory()):
            raise UsageError(
                f"these local machines need about {size_text(needs.memory)} of memory, "
                f"and {size_text(free)} is free",
                "Use fewer machines or workers.",
            )

    def create(self, job: str, job_id: str, request: Request) -> list[Machine]:
        machines = [
            Machine(
                job=job,
                job_id=job_id,
                state=RUNNING,
                created=time.time(),
                public_address=facts.address,
                zone=self.name,
                instance_type=request.instance_type,
                image=request.image,
                facts=facts,
            )
            for facts in self.preview(job, request).machines
        ]
        # Built aside and renamed, so that the job appears whole or not at all.
        draft = store.folder("local") / f".{job}"
        for leftover in (draft, self._root / job):
            if leftover.exists():
                remove_tree(str(leftover))
        for machine in machines:
            _furnish(draft / str(machine.facts.index), machine)
        draft.rename(self._root / job)
        return machines

    def connect(self, machine: Machine) -> Stream:
        current = self._current(machine)
        if not current:
            raise MachineError(f"{machine.label} is gone")
        if current.state == STOPPED:
            raise MachineError(f"{machine.label} is stopped", f"Run: gpulaunch start {machine.job}")
        env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        env |= {
            "PATH": f"{self._folder(machine) / 'bin'}:{_search_path()}",
            "PYTHONUSERBASE": site.getuserbase(),  # It would otherwise move with HOME.
            processes.MARK: State(machine.facts.state).mark("agent"),
            **machine.facts.identity,
        }
        return ProcessStream([sys.executable, *AGENT_ARGUMENTS], env, Path(machine.facts.home))

    def start(self, machine: Machine) -> None:
        self._set_state(machine, RUNNING)

    def stop(self, machine: Machine) -> None:
        if self._set_state(machine, STOPPED):
            keepers.stop_all(State(machine.facts.state))

    def release(self, machine: Machine) -> None:
        if not self._current(machine):
            return
        self.stop(machine)
        folder = self._folder(machine)
        # The record goes last, so that a release that is cut short can be repeated.
        for part in ("home", ""):
            with suppress(FileNotFoundError):
                remove_tree(str(folder / part))
        with suppress(OSError):
            folder.parent.rmdir()

    def logdir_root(self, machine: Machine) -> str:
        return str(store.folder("logdirs"))

    def _facts(self, job: str, index: int, count: int, gpus: list[str]) -> Facts:
        home = self._root / job / str(index) / "home"
        each = len(gpus) // count
        share = gpus[index * each : (index + 1) * each]
        identity = {"HOME": str(home)}
        if gpus and not share:
            share = [gpus[index % len(gpus)]]
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            identity["NCCL_HOSTID"] = f"{job}-{index}"
        return Facts(
            index=index,
            address="127.0.0.1",
            interface="lo0" if sys.platform == "darwin" else "lo",
            home=str(home),
            state=str(home / STATE_FOLDER),
            user=_user(),
            gpus=len(share),
            cpus=max(1, computer.cpus() // count),
            identity={**identity, "CUDA_VISIBLE_DEVICES": ",".join(share)},
        )

    def _folder(self, machine: Machine) -> Path:
        return self._root / machine.job / str(machine.facts.index)

    def _current(self, machine: Machine) -> Machine | None:
        with suppress(FileNotFoundError):
            fields = store.read_record(self._folder(machine) / _RECORD)
            if fields["job_id"] == machine.job_id:
                return replace(machine, state=fields["state"])
        return None

    def _set_state(self, machine: Machine, state: str) -> bool:
        if not self._current(machine):
            return False
        store.write_record(self._folder(machine) / _RECORD, asdict(replace(machine, state=state)))
        return True


_PYTHONS = ("python", "python3")


def _furnish(folder: Path, machine: Machine) -> None:
    (folder / "home").mkdir(parents=True)
    (folder / "bin").mkdir()
    # Scripts, not links: through a link from elsewhere, Python loses its virtual environment.
    for name in _PYTHONS:
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    store.write_record(folder / _RECORD, asdict(machine))


def _search_path() -> str:
    """PATH, with the programs of the launcher's Python environment on it."""
    path, scripts = os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")
    return path if scripts in path.split(":") else f"{scripts}:{path}"


def _user() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())
