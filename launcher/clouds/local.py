"""The local cloud: each machine is a home folder and some processes on this computer."""

import os
import re
import shlex
import shutil
import site
import sys
import sysconfig
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from .. import state_dir
from ..agent.exec import processes, runner
from ..agent.paths import AgentPaths
from ..common import probe
from ..common.file_tree import remove_tree
from ..errors import NoCapacity, UsageError
from ..formatting import size_text
from ..plan.facts import Facts
from ..plan.needs import missing_modules, missing_programs
from . import computer
from .base import RUNNING, STOPPED, Machine, Needs, Observer, Preview, Request
from .inventory import InventoryCloud, later_name

if TYPE_CHECKING:
    from ..remote.channel import Channel

# A rented machine would have none of the user's variables, and a local run should show that. These
# few describe the computer rather than the job.
_INHERITED = re.compile(
    r"PATH|LANG|LC_\w+|TZ|USER|LOGNAME|TMPDIR|(DY)?LD_LIBRARY_PATH|PYTHON(PATH|HOME)|VIRTUAL_ENV"
    r"|CUDA_(HOME|PATH|DEVICE_ORDER)|CONDA_EXE|MAMBA_(EXE|ROOT_PREFIX)|PYENV_(ROOT|VERSION)"
    r"|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|PIP_\w+|(?i:(https?|no)_proxy)"
)
_PYTHONS = ("python", "python3")


class LocalCloud(InventoryCloud):
    """Machines that are folders and processes on the client."""

    name = "local"

    def preview(self, job: str, request: Request, *, online: bool) -> Preview:
        if ":" in str(root := self._inventory.root):
            raise UsageError(
                f"local machines cannot live in {root}: a ':' would split their search paths",
                "Set GPULAUNCH_HOME to another folder.",
            )
        count = request.count or 1
        gpus = computer.gpus()
        notes = []
        if 0 < len(gpus) < count:
            notes.append(
                f"{count} machines take turns on this computer's {len(gpus)} GPU(s). "
                "To use the CPU instead, set CUDA_VISIBLE_DEVICES to empty text."
            )
        return Preview([self._facts(job, i, count, gpus) for i in range(count)], notes=notes)

    def why_cannot_add(self, beside: Machine, request: Request) -> str:
        share = self.preview(beside.job, request, online=False).machines[0].gpus
        return "its machines hold this computer's GPUs" if share < beside.facts.gpus else ""

    def check(self, needs: Needs) -> None:
        if missing := [name for name in needs.modules if not find_spec(name)]:
            raise missing_modules(sys.executable, missing)
        wanted = [name for name in needs.programs if name not in _PYTHONS]
        if missing := [name for name in wanted if not shutil.which(name, path=_search_path())]:
            raise missing_programs(missing)
        if needs.memory > (free := computer.free_memory()):
            raise UsageError(
                f"these local machines need about {size_text(needs.memory)} of memory, "
                f"and {size_text(free)} is free",
                "Use fewer machines or workers.",
            )

    def create(self, job: str, job_id: str, request: Request, observer: Observer) -> list[Machine]:
        machines = [
            Machine(
                job=job,
                job_id=job_id,
                state=RUNNING,
                created=time.time(),
                public_address=facts.address,
                zone=self.name,
                instance_type=",".join(request.rental.instance_type),
                image=request.rental.image,
                facts=facts,
                id=f"{job_id}-{facts.index}",
            )
            for facts in self.preview(job, request, online=True).machines
        ]
        self._inventory.add(machines, _prepare)
        return machines

    def add(
        self,
        beside: Machine,
        indexes: Sequence[int],
        request: Request,
        observer: Observer,
        *,
        leaving: Sequence[Machine] = (),
        elsewhere: bool = False,
    ) -> list[Machine]:
        if elsewhere:
            raise NoCapacity("local machines have no other zone")
        found, free = self._inventory.taken(beside, indexes)
        staying = [m for m in self.machines(beside.job) if m.id not in {o.id for o in leaving}]
        for index in free:
            name = later_name(index)
            machine = replace(
                beside,
                id=f"{beside.job_id}-{name}",
                state=RUNNING,
                created=time.time(),
                facts=self._later_facts(beside, index, name, request, [*staying, *found]),
                access={"folder": name},
            )
            self._inventory.extend([machine], _prepare)
            found.append(machine)
        return found

    def destroy(self, machine: Machine) -> None:
        self._inventory.set_state(machine, STOPPED)
        agent_dir = AgentPaths(machine.facts.state)
        with suppress(FileNotFoundError):
            runner.kill(agent_dir, os.listdir(agent_dir.runners))
        self._release(machine)

    def connect(self, machine: Machine) -> "Channel":
        from ..remote.channel import Channel  # Slow to import, and a dry run does not need them.
        from ..remote.login import explain_exit
        from ..remote.stream import STARTER, ProcessStream

        self._inventory.require_running(machine)
        env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        env |= {
            "PATH": f"{self._inventory.folder(machine) / 'bin'}:{_search_path()}",
            "PYTHONUSERBASE": site.getuserbase(),  # It would otherwise move with HOME.
            processes.MARK: AgentPaths(machine.facts.state).mark("agent"),
            **machine.facts.identity,
        }
        argv = [sys.executable, "-I", "-S", "-c", STARTER, machine.facts.state]
        explain = partial(explain_exit, machine.label)
        stream = ProcessStream(argv, explain, env, Path(machine.facts.home))
        return Channel(stream, machine.label, machine.facts)

    def ssh(self, machine: Machine) -> None:
        return None

    def _stop(self, machine: Machine) -> None:
        if self._inventory.state(machine):
            self._inventory.set_state(machine, STOPPED)
            _halt(AgentPaths(machine.facts.state))

    def _release(self, machine: Machine) -> None:
        # A supervisor may find the machine gone, and release it, while it is being destroyed.
        with state_dir.lock(f"release-{machine.id[-1:]}"):
            if self._inventory.state(machine):
                self._stop(machine)
                # The record goes last, so that a release that is cut short can be repeated.
                with suppress(FileNotFoundError):
                    remove_tree(machine.facts.home)
                self.forget(machine)

    def _discard(self, folder: Path, machine: Machine | None) -> None:
        """Its folder alone says where its processes are, and ending them need not write."""
        facts = self._facts(folder.parent.name, 0, 1, [], folder.name)
        agent_dir = AgentPaths(facts.state)
        try:
            _halt(agent_dir)
        except OSError:
            with suppress(FileNotFoundError):
                runner.kill(agent_dir, os.listdir(agent_dir.runners))

    def forget(self, machine: Machine) -> None:
        self._inventory.remove(machine)

    def logdir_root(self, machine: Machine) -> str:
        return str(state_dir.folder("logdirs"))

    def _later_facts(
        self, beside: Machine, index: int, name: str, request: Request, others: list[Machine]
    ) -> Facts:
        """It gets the share of the GPUs that the fewest of the others use."""
        count = request.count or len(others) + 1
        gpus = computer.gpus()
        used = [other.facts.identity.get("CUDA_VISIBLE_DEVICES") for other in others]
        choices = (self._facts(beside.job, share, count, gpus, name) for share in range(count))
        facts = min(choices, key=lambda facts: used.count(facts.identity["CUDA_VISIBLE_DEVICES"]))
        return replace(facts, index=index, cpus=beside.facts.cpus)

    def _facts(self, job: str, index: int, count: int, gpus: list[str], name: str = "") -> Facts:
        name = name or str(index)
        home = self._inventory.root / job / name / "home"
        each = len(gpus) // count
        share = gpus[index * each : (index + 1) * each]
        identity = {"HOME": str(home)}
        if gpus and not share:
            share = [gpus[index % len(gpus)]]
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            identity["NCCL_HOSTID"] = f"{job}-{name}"
        return Facts(
            index=index,
            address="127.0.0.1",
            interface="lo0" if sys.platform == "darwin" else "lo",
            network="127.0.0.0/8",
            home=str(home),
            folder=str(home),
            user=probe.user(),
            gpus=len(share),
            cpus=max(1, probe.cpus() // count),
            is_local=True,
            identity={**identity, "CUDA_VISIBLE_DEVICES": ",".join(share)},
        )


def _prepare(folder: Path) -> None:
    (folder / "home").mkdir(parents=True)
    (folder / "bin").mkdir()
    # Scripts, not links: through a link from elsewhere, Python loses its virtual environment.
    for name in _PYTHONS:
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        (folder / "bin" / name).chmod(0o755)


def _halt(agent_dir: AgentPaths) -> None:
    from ..agent.host.machine import halt  # Slow to import, and a dry run does not need it.

    halt(agent_dir)


def _search_path() -> str:
    """Return PATH, with the programs of the launcher's Python environment on it."""
    path = os.environ.get("PATH", os.defpath)
    scripts = sysconfig.get_path("scripts")
    return path if scripts in path.split(":") else f"{scripts}:{path}"
