"""A job's machines: finding them by name, reusing them, bringing them up, and releasing them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from .. import state_dir
from ..clouds import registry
from ..clouds.base import RUNNING, Cloud, Machine, Observer, Request
from ..errors import JobError, MachineError, NoSuchJob, RunCancelled, UsageError
from ..formatting import machines_text
from ..parallel import combine
from ..spec.rental import Rental
from ..spec.run import RunSpec, check_name
from . import cuda, mounts
from .connection import Connection, new_name
from .early_setup import EarlySetup

_NOBODY = Observer()


def find(name: str, cloud: str | None = None, *, online: bool = True) -> list[Connection]:
    """Return all machines of the job with this name; none if there is no such job.

    Unless `online`, no cloud is asked, and rented machines are as they were last seen.
    """
    check_name(name)
    for provider in [registry.get(cloud)] if cloud else registry.knowing(name):
        if machines := provider.machines(name, online=online):
            return [Connection(provider, machine) for machine in machines]
    return []


def every_job(*, online: bool = True) -> dict[str, list[Connection]]:
    """Return the machines of each job, by its name."""
    return by_job((cloud, cloud.machines(online=online)) for cloud in registry.every())


def by_job(listings: Iterable[tuple[Cloud, Sequence[Machine]]]) -> dict[str, list[Connection]]:
    """Return the machines that each cloud lists, by their job's name."""
    jobs: dict[str, list[Connection]] = {}
    for provider, machines in listings:
        taken = set(jobs)  # Another computer may have used a name on another cloud.
        for machine in machines:
            key = f"{machine.job} on {provider.name}" if machine.job in taken else machine.job
            jobs.setdefault(key, []).append(Connection(provider, machine))
    return jobs


def require(name: str, cloud: str | None = None) -> list[Connection]:
    """Return a job's machines. Raises NoSuchJob if there are none."""
    conns = find(name, cloud)
    if not conns:
        raise no_such_job(name)
    return conns


def no_such_job(name: str) -> NoSuchJob:
    return NoSuchJob(f"there is no job called {name}", "See what there is: gpulaunch ls", name=name)


def cloud_of(name: str, chosen: str | None, *, online: bool = True) -> str:
    """Return the cloud for a job: its own if it exists, else the chosen one, else local."""
    conns = find(name, online=online)
    if conns and chosen not in (None, conns[0].cloud.name):
        raise _refusal(name, f"exists on the {conns[0].cloud.name} cloud, not on {chosen}")
    return conns[0].cloud.name if conns else chosen or registry.DEFAULT


def request_for(spec: RunSpec) -> Request:
    return Request(
        spec.machines,
        spec.hosts,
        spec.rental,
        on_demand_only=not spec.rental.spot,
        has_controller=spec.controller in ("cloud", "auto"),  # Only a dry run leaves it "auto".
    )


def reusable(
    cloud: Cloud, name: str, request: Request, online: bool = True
) -> tuple[list[Machine], list[int]]:
    """Return the job's machines that meet a request, and the indexes that it still lacks.

    Both are empty if there is no such job. Raises UsageError if the job is of another kind.
    """
    machines = cloud.machines(check_name(name), online=online)
    if not machines:
        return [], []
    count = request.count or len(request.hosts) or machines[-1].index + 1
    used = [machine for machine in machines if machine.index < count]
    missing = sorted(set(range(count)) - {machine.index for machine in used})
    if problem := cloud.why_unsuitable(machines, request) or _other_host(used, request.hosts):
        raise _refusal(name, problem)
    if missing and (reason := cloud.why_cannot_add(machines[0], replace(request, count=count))):
        raise _refusal(name, f"lacks {machines_text(missing)}, and {reason}")
    return used, missing


def bring_up(
    cloud: Cloud,
    name: str,
    request: Request,
    job_id: str | None = None,
    observer: Observer = _NOBODY,
    each: Callable[[Connection], None] = lambda conn: None,
    awaits_cuda: bool = True,
) -> list[Connection]:
    """Return running machines for a request: the job's own, and new ones.

    A new job carries `job_id`. `each` is done on every machine, and on a new one once it is up.
    A run passes `awaits_cuda=False`, since it waits for that after its set-up.
    """
    running: set[str] = set()

    def first_work(conn: Connection) -> None:
        mounts.attach(conn, request.rental, observer)
        is_due = awaits_cuda and conn.facts.gpus and conn.machine.id not in running
        if is_due and (problem := cuda.wait(conn, observer.say, observer.check)):
            observer.say(f"warning: {conn.machine.label}: {problem}")
        each(conn)

    early_setup = EarlySetup(cloud, first_work)
    observer = replace(_giving_way(name, observer), ready=early_setup.begin)
    with state_dir.lock(f"job-{check_name(name)}"):
        for earlier in registry.begun(name):
            earlier.resume(name, request, observer)
        machines, missing = reusable(cloud, name, request)
        running.update(machine.id for machine in machines if machine.state == RUNNING)
        if missing:
            beside = (machines or cloud.machines(name))[0]
            machines = _started(cloud, machines, observer)
            machines += cloud.add(beside, missing, request, observer)
        elif machines:
            machines = _started(cloud, machines, observer)
        else:
            machines = cloud.create(name, job_id or new_name(), request, observer)
    return early_setup.finish(machines)


def is_changing(name: str) -> bool:
    """Return whether a process on the client is making or releasing the job's machines."""
    return state_dir.is_locked(f"job-{name}")


@contextmanager
def going_down(name: str) -> Iterator[None]:
    """Have whoever is bringing the job up undo that, and start nothing new."""
    with state_dir.lock(f"down-{check_name(name)}"):
        yield


def start(conns: Sequence[Connection], observer: Observer = _NOBODY) -> None:
    """Start those that are stopped, and return when all accept commands."""
    cloud = conns[0].cloud
    with state_dir.lock(f"job-{conns[0].machine.job}"):
        observer = _giving_way(conns[0].machine.job, observer)
        machines = _started(cloud, [conn.machine for conn in conns], observer)
    mount = partial(mounts.attach, rental=Rental(), observer=observer)
    for conn in EarlySetup(cloud, mount).finish(machines):
        conn.close()


def stop(conns: Sequence[Connection]) -> None:
    with state_dir.lock(f"job-{conns[0].machine.job}"):
        conns[0].cloud.stop([conn.machine for conn in conns])
    for conn in conns:
        conn.close()


def release(conns: Sequence[Connection], forget: bool = False) -> list[Connection]:
    """Give machines up. With its last one the job ends, which `Cloud.release` alone never does.

    With `forget`, a machine that cannot be reached is dropped from the job all the same. Returns
    those.
    """
    cloud = conns[0].cloud
    first = conns[0].machine
    failures: dict[int, Exception] = {}
    with state_dir.lock(f"job-{first.job}"):
        try:
            cloud.release([conn.machine for conn in conns])
        except JobError as error:
            failures = error.failures
            if not all(isinstance(e, MachineError | OSError) for e in failures.values()):
                raise
        if failures and not forget:
            advice = f"To give up on it: gpulaunch down {first.job} --forget"
            raise combine({i: MachineError(str(error), advice) for i, error in failures.items()})
        forgotten = [conn for conn in conns if conn.index in failures]
        for conn in forgotten:
            cloud.forget(conn.machine)
        if not [left for left in cloud.machines(first.job) if left.job_id == first.job_id]:
            cloud.close(first.job, first.job_id)
    for conn in conns:
        conn.close()
    return forgotten


def close(cloud: Cloud, name: str, job_id: str | None = None) -> None:
    """End a job that has no machines to show, but may have some on their way."""
    with state_dir.lock(f"job-{name}"):
        cloud.close(name, job_id)


def _started(cloud: Cloud, machines: list[Machine], observer: Observer) -> list[Machine]:
    """Return the same machines, as they are once they run."""
    if waiting := [machine for machine in machines if machine.state != RUNNING]:
        cloud.start(waiting, observer)
        indexes = {machine.index for machine in machines}
        return [machine for machine in cloud.machines(machines[0].job) if machine.index in indexes]
    return machines


def _giving_way(name: str, observer: Observer) -> Observer:
    def check() -> None:
        observer.check()
        if state_dir.is_locked(f"down-{name}"):
            raise RunCancelled(f"{name} is being released by `gpulaunch down`")

    return replace(observer, check=check)


def _refusal(name: str, problem: str) -> UsageError:
    return UsageError(
        f"the job {name} {problem}",
        f"Choose another name, or release the job first: gpulaunch down {name}",
    )


def _other_host(machines: Sequence[Machine], lines: Sequence[str]) -> str:
    """One that joined later, or moved up when another was lost, may be on any line."""
    for machine in machines:
        if machine.index >= len(lines):
            continue
        line = lines[machine.index]
        has_first_index = machine.id == f"{machine.job_id}-{machine.index}"
        if machine.host != line and (has_first_index or machine.host not in lines):
            return f"exists, and the hosts file has {line} in place of {machine.host}"
    return ""
