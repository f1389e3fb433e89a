"""Asking the user's hosts what they have. Nothing is stored on them."""

import hashlib
import json
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from ipaddress import IPv4Interface
from pathlib import Path
from typing import Any

from ... import kept_code, state_dir
from ...common import probe
from ...errors import GpulaunchError, MachineError, UsageError
from ...parallel import on_all
from ...plan.facts import Facts
from ...remote.openssh import OpenSsh
from ...remote.stream import WatchedStream
from ...spec import hosts as hosts_file
from ...spec.hosts import Host
from ...timeouts import silence_seconds
from ..base import RUNNING, Machine, Request
from ..inventory import later_name
from . import network

_JOBS_FOLDER = ".gpulaunch-jobs"
_REPORT = b"gpulaunch report "
# sshd starts to drop connections when ten are logging in, which a jump host would soon see.
LOGINS = {True: threading.Semaphore(8), False: threading.Semaphore(32)}


@dataclass(frozen=True)
class Listed:
    """A host, and the index that it gets in the job."""

    index: int
    host: Host
    is_moved_up: bool = False  # A new job has passed over hosts that come before it in the file.


def listed_hosts(request: Request) -> list[Listed]:
    """Return all hosts of the file."""
    if not request.hosts:
        raise UsageError("the hosts cloud needs a list of hosts", "Give one with --hosts FILE.")
    return [Listed(index, hosts_file.parse(line)) for index, line in enumerate(request.hosts)]


def answering(lines: set[str], request: Request) -> list[Host]:
    """Return the hosts of these lines that answer, in the file's order."""

    def is_up(item: Listed) -> bool:
        with suppress(GpulaunchError):
            return bool(ask_all([item]))
        return False

    if not lines:
        return []
    listed = [item for item in listed_hosts(request) if item.host.line in lines]
    return [item.host for item, up in zip(listed, on_all(listed, is_up), strict=True) if up]


def describe(
    job: str,
    job_id: str,
    request: Request,
    listed: Sequence[Listed],
    beside: Machine | None = None,
) -> list[Machine]:
    """Return the `listed` hosts as a new job's machines, or as more machines `beside` another."""
    answers = ask_all(listed)
    seen = [
        network.Seen(
            str(item.host),
            [(name, IPv4Interface(text)) for name, text in report["interfaces"]],
            report["ssh_address"],
            item.host.address,
        )
        for item, (_, report) in zip(listed, answers, strict=True)
    ]
    chosen = network.choose(seen, beside.facts.network if beside else None)
    machines = []
    for item, (ssh, report), (name, interface) in zip(listed, answers, chosen, strict=True):
        host = item.host
        folder = later_name(item.index) if beside else str(item.index)
        facts = Facts(
            index=item.index,
            address=str(interface.ip),
            interface=name,
            network=str(interface.network),
            home=report["home"],
            folder=job_folder(report["home"], job, folder),
            user=report["user"],
            gpus=len(host.gpus) if host.gpus else report["gpus"],
            cpus=report["cpus"],
            slots=host.slots,
            efa=report["efa"],
            identity=identity(host),
        )
        machine = Machine(
            job=job,
            job_id=job_id,
            state=RUNNING,
            created=time.time(),
            public_address=host.host,
            zone="",
            instance_type=",".join(request.rental.instance_type),
            image=request.rental.image,
            facts=facts,
            host=host.line,
            ssh_port=report["ssh_port"],
            access={"ssh": asdict(ssh), "folder": folder},
            # The id JOB_ID-INDEX ties a machine to that line of the file when its job is reused.
            id=f"{job_id}-{later_name(item.index) if item.is_moved_up else folder}",
        )
        machines.append(machine)
    return machines


_Answer = tuple[OpenSsh, dict[str, Any]]
_answers: dict[tuple[Host, Path], tuple[float, _Answer]] = {}
_FRESH_SECONDS = 5  # One command may plan twice and then create; it need ask only once.
_ANSWERS_VARIABLE = "GPULAUNCH_HOST_ANSWERS"
_MOST_VARIABLE_BYTES = 50_000  # Well within what systems allow a process's environment.


def ask_all(listed: Sequence[Listed]) -> list[_Answer]:
    """Answers age from when the last has come, or a long list would be asked all over again."""
    home = state_dir.home()
    began = time.monotonic()
    for line, until, ssh, report in json.loads(os.environ.get(_ANSWERS_VARIABLE, "[]")):
        _answers.setdefault((hosts_file.parse(line), home), (until, (OpenSsh(**ssh), report)))
    known = {
        item.host: kept[1]
        for item in listed
        if (kept := _answers.get((item.host, home))) and began < kept[0]
    }
    answers = on_all(listed, lambda item: known.get(item.host) or ask(item.host))
    for item, answer in zip(listed, answers, strict=True):
        if item.host not in known:
            _answers[item.host, home] = (time.monotonic() + _FRESH_SECONDS, answer)
    return answers


def as_variables(listed: Sequence[Listed]) -> dict[str, str]:
    """Return what passes these hosts' answers on to a new process, with the time that they last."""
    kept = {item.host.line: _answers[item.host, state_dir.home()] for item in listed}
    rows = [(line, until, asdict(ssh), report) for line, (until, (ssh, report)) in kept.items()]
    text = json.dumps(rows)
    return {_ANSWERS_VARIABLE: text} if len(text) <= _MOST_VARIABLE_BYTES else {}


def ask(host: Host) -> _Answer:
    ssh = OpenSsh(host.host, host.user, host.port).configured()
    source = kept_code.read("common/probe.py")
    report = evaluate(ssh, str(host), source, f"host({silence_seconds() * 0.75})")
    if not report["has_bash"]:
        raise MachineError(f"{host} has no bash", "Install it there.")
    if report["gpus"] is None:
        raise MachineError(f"nvidia-smi does not answer on {host}", "Its driver may need a reboot.")
    if host.gpus and max(host.gpus) >= report["gpus"]:
        raise UsageError(
            f"the hosts file names GPU {max(host.gpus)} of {host}, which has {report['gpus']}",
            "GPUs count from 0. For a number of workers, write slots=N.",
        )
    return replace(ssh, python=report["python"]), report


def evaluate(ssh: OpenSsh, label: str, program: str, expression: str) -> Any:
    """Run Python text on a host, with no agent, and return the value of an expression."""
    report = f"import json; print('\\n{_REPORT.decode()}' + json.dumps({expression}))"
    with (
        LOGINS[ssh.is_proxied],
        closing(WatchedStream(ssh.open(label), label, silence_seconds())) as stream,
    ):
        stream.start(f"{program}\n{report}")
        return json.loads(stream.read_until(_REPORT).removeprefix(_REPORT))


def job_folder(home: str, job: str, name: str) -> str:
    """Return one for each client and machine: people share accounts, and hosts share homes."""
    launcher = os.fsencode(f"{socket.gethostname()}:{probe.user()}:{state_dir.home()}")
    return f"{home}/{_JOBS_FOLDER}/{job}-{hashlib.sha256(launcher).hexdigest()[:8]}-{name}"


def identity(host: Host) -> dict[str, str]:
    """Return the variables that hold a machine to the GPUs that its line names."""
    if not host.gpus:
        return {}
    # In this order CUDA numbers the GPUs as nvidia-smi does.
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, host.gpus)),
    }
