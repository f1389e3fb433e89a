"""Finding or making the machines that a script asks for."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...clouds import registry
from ...clouds.base import Cloud, Observer, Request
from ...clouds.base import Machine as CloudMachine
from ...cluster import machines
from ...cluster.connection import Connection
from ...cluster.machines import reusable
from ...errors import UsageError
from ...parallel import alone
from ...plan.shell import variable
from ...spec.limits import MOST_MACHINES
from ...spec.rental import Rental
from ...spec.run import name_from
from ...spec.settings import Settings
from .._listing import ListedJob, ListedTask
from .._session import Refused, session
from . import _choices, ncluster_globals
from ._machine import DryRunMachine, Machine, RealMachine, conns

NO_SANDBOX = (
    "The machines are local: folders and processes on this computer. That is no sandbox: "
    "the script's sudo, killall and absolute paths act on this computer."
)

_SNAPSHOT_VARIABLES = ("NCLUSTER_ALIYUN_SNAPSHOT_ID", "NCLUSTER_ALIYUN_SNAPSHOT_NAME")

_WATCHING = Observer(say=session.say)

_deciding = threading.Lock()
_hosts_in_use: dict[str, Sequence[str]] = {}
_is_task: dict[str, bool] = {}  # By name: whether a lone task or a job was the first to have it.


@dataclass(frozen=True)
class JobRequest:
    """What a script has asked for in one call of make_job or make_task."""

    name: str
    task_names: Sequence[str]
    settings: Settings
    install_script: str
    keywords: Mapping[str, Any]

    @property
    def is_lone_task(self) -> bool:
        return self.task_names == [self.name]


@dataclass(frozen=True)
class ProvidedJob:
    """The machines that were found or made for a request."""

    job: str
    cloud: str
    machines: Sequence[Machine]
    reused: Collection[int]  # Their indexes.


def provide(wanted: JobRequest, each: Callable[[Connection, bool], None]) -> ProvidedJob:
    """Find or make the machines. `each` gets one as soon as it is up, and whether it is reused."""
    cloud, name = registry.get(wanted.settings["cloud"]), _name_for(wanted)
    _check(cloud, wanted)
    if session.listing is not None:
        return _list_for_dry_run(cloud, name, wanted)
    if member := _member_of_job(cloud, wanted):
        each(conns(member.machines)[0], True)
        return member
    with _deciding:  # One question at a time, and each host to one job.
        machines.cloud_of(name, cloud.name)
        request = _request(name, wanted, cloud.machines(name))
        reused = _reusable(cloud, name, request)
        session.approve(cloud, name, request)
        session.jobs.append((cloud, name))
    with alone():
        made = machines.bring_up(
            cloud,
            name,
            request,
            observer=_WATCHING,
            each=lambda conn: each(conn, conn.index in reused),
            awaits_cuda=not wanted.settings.get("allow_missing_gpus"),
        )
    return ProvidedJob(name, cloud.name, [RealMachine(conn) for conn in made], reused)


def _name_for(wanted: JobRequest) -> str:
    """In ncluster the task `x` and the job `x`, whose first task is `0.x`, share no machine."""
    is_task = wanted.is_lone_task
    if _is_task.setdefault(wanted.name, is_task) == is_task:
        return _job_name(wanted.name)
    return _job_name(f"{wanted.name}-{'task' if is_task else 'job'}")


def _job_name(name: str) -> str:
    """ncluster's names may hold characters that a job's may not."""
    if name_from(name) == name:
        return name
    return f"{name_from(name)[:90]}-{hashlib.sha256(name.encode()).hexdigest()[:5]}"


def _check(cloud: Cloud, wanted: JobRequest) -> None:
    if len(wanted.task_names) > MOST_MACHINES:
        raise Refused(f"a job can have at most {MOST_MACHINES:,} machines")
    if cloud.name == "local":
        session.note(NO_SANDBOX)
    for name in filter(os.environ.get, _SNAPSHOT_VARIABLES):
        problem = f"{name} is set, and gpulaunch cannot make a data disk from a snapshot"
        if cloud.capabilities.provisions:
            raise Refused(problem, "Put the data in an image, or download it with --setup.")
        session.warn(problem)


def _member_of_job(cloud: Cloud, wanted: JobRequest) -> ProvidedJob | None:
    """A task that is named like one of a job's is that machine."""
    match = re.fullmatch(r"(?:task)?([0-9]+)\.(.+)", wanted.name)
    if not match or not wanted.is_lone_task:
        return None
    index, job = int(match[1]), _job_name(match[2])
    if not (found := [Connection(cloud, m) for m in cloud.machines(job) if m.index == index]):
        return None
    session.approve(cloud, job, Request(index + 1))
    machines.start(found, _WATCHING)
    session.jobs.append((cloud, job))
    started = [RealMachine(Connection(cloud, m)) for m in cloud.machines(job) if m.index == index]
    return ProvidedJob(job, cloud.name, started, [index])


def _request(name: str, wanted: JobRequest, existing: Sequence[CloudMachine]) -> Request:
    count, listed = len(wanted.task_names), wanted.settings.get("hosts", ())
    if listed:
        listed = _hosts_in_use[name] = _hosts(name, count, listed, existing)
    return Request(count, listed, Rental.of(wanted.settings))


def _hosts(
    name: str, count: int, listed: Sequence[str], existing: Sequence[CloudMachine]
) -> Sequence[str]:
    """A script's jobs share out the file's hosts, in the order in which they are made."""
    if existing and all(machine.host in listed for machine in existing):
        return [machine.host for machine in existing][:count]
    taken = {line for job, lines in _hosts_in_use.items() if job != name for line in lines}
    free = [line for line in listed if line not in taken]
    if len(free) < count:
        raise Refused(
            f"the job {name} wants {count} machine(s), and the hosts file has {len(free)} left",
            f"The script's other jobs have {len(taken)}." if taken else "",
        )
    return free[:count]


def _reusable(cloud: Cloud, name: str, request: Request) -> list[int]:
    try:
        existing, missing = reusable(cloud, name, request)
    except UsageError as error:
        raise Refused(str(error)) from None
    if missing and not os.environ.get("NCLUSTER_AWS_PLACEMENT_GROUP"):
        raise Refused(
            f"the job {name} has only {len(existing)} of the {request.count} machines",
            "Set NCLUSTER_AWS_PLACEMENT_GROUP to have it grow.",
            f"Or release it first: gpulaunch down {name}",
        )
    is_whole = existing and not missing
    if ncluster_globals.should_skip_setup() and not (is_whole or request.rental.spot):
        raise Refused(f"skip_setup is for machines that exist, and those of {name} do not")
    return [machine.index for machine in existing]


def _list_for_dry_run(cloud: Cloud, name: str, wanted: JobRequest) -> ProvidedJob:
    with _deciding:
        request = _request(name, wanted, [])
    preview = cloud.preview(name, request, online=False)
    job = ListedJob(name, cloud.name, preview.requests, preview.notes)
    kind, zone = next(iter(request.rental.instance_type), ""), _choices.get_zone() or ""
    listed = []
    for facts, task_name in zip(preview.machines, wanted.task_names, strict=True):
        job.tasks.append(ListedTask(task_name))
        if facts.home == variable("HOME") or "<" in facts.home:  # Not known yet.
            facts = replace(facts, home="~")
        facts = replace(facts, gpus=facts.gpus or _choices.gpus_in_2019(kind))
        listed.append(DryRunMachine(facts, job.tasks[-1], kind, zone))
    assert session.listing is not None
    session.listing.append(job)
    kept = [facts.index for facts in preview.machines if ncluster_globals.should_skip_setup()]
    return ProvidedJob(name, cloud.name, listed, kept)
