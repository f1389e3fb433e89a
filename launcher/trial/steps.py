"""The steps of a trial. Each returns what it saw, or raises with what went wrong."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence

from ..clouds import registry
from ..clouds.base import RUNNING, Observer, Request
from ..cluster import cuda, machines
from ..cluster.connection import Connection
from ..common.polling import polls
from ..diagnosis import checks
from ..diagnosis.health_check import examine, run_bounded
from ..diagnosis.network import measure
from ..errors import GpulaunchError
from ..formatting import count_text, duration_text
from ..parallel import on_all
from ..plan import build
from ..remote.channel import Channel
from ..runs import handle
from ..runs.preempt import preempt
from ..runs.record import STORE
from ..timeouts import settle_seconds
from . import cleanup
from .report import FAILED, OK, SKIPPED, WARNING, Result
from .runs import TrialRun
from .script import PAYLOAD
from .terms import MACHINES, Terms

_COMMAND_SECONDS = 120  # A new machine reads its disk slowly.
_SAVE_SECONDS = 300
_NOTICE_SECONDS = 120
_DEADLINE_SECONDS = 5
_ENFORCER_SECONDS = 60  # Between two of its looks.
_IMAGE = """\
sudo -n true && (. /etc/os-release && echo "$PRETTY_NAME") && python3 --version && echo usable
"""

Step = Callable[[], str]


class Skipped(Exception):
    """A step does not apply to these machines, or lacks what an earlier one should have made."""


class Doubtful(Exception):
    """A step found something that does not keep runs from working."""


class Steps:
    """What a trial does, from renting its machines to seeing that nothing is left."""

    def __init__(
        self, terms: Terms, cloud: "registry.TrialCloud", say: Callable[[str], None]
    ) -> None:
        self._terms = terms
        self._cloud = cloud
        self._say = say
        self._account = registry.account(terms.cloud)
        self._rented: list[Connection] = []
        self._findings: list[checks.Finding] | None = None
        self._run: TrialRun | None = None
        self.runs: list[TrialRun] = []

    def before_release(self) -> dict[str, Step]:
        """Return the steps before the release, by name and in order."""
        deadline = {"deadline": self.deadline}
        if not self._cloud.has_own_deadline:
            deadline = {"limit enforcer": self.limit_enforcer, "deadline": self.distant_deadline}
        return {
            "machines": self.rent,
            "login": self.login,
            "software": self.software,
            "watchdog": self.watchdog,
            **({} if self._cloud.has_own_deadline else {"release time": self.release_time}),
            "CUDA": self.cuda,
            "health": self.health,
            "traffic": self.traffic,
            self._account.fabric_name: self.fabric,
            "all-reduce": self.all_reduce,
            "bucket": self.bucket,
            "sync": self.sync,
            "checkpoint": self.checkpoint,
            "replacement": self.replacement,
            **deadline,
        }

    def ending(self) -> dict[str, Step]:
        """Return the steps that are taken however the others end."""
        return {"release": self.release, "nothing left": self.nothing_left}

    def rent(self) -> str:
        terms = self._terms
        request = Request(MACHINES, rental=terms.rental)
        provider = registry.get(terms.cloud)
        self._rented = machines.bring_up(provider, terms.name, request, None, Observer(self._say))
        first = self._rented[0].machine
        return f"{len(self._rented)} x {first.instance_type} booted in {first.zone}"

    def login(self) -> str:
        """Renting has logged in with paramiko. `gpulaunch ssh` uses the system's ssh."""
        for conn in self._conns:
            ssh, label = conn.cloud.ssh(conn.machine), conn.machine.label
            assert ssh
            try:
                Channel(ssh.open(label), label, conn.facts).close()
            finally:
                ssh.hang_up()
        return f"as {self._conns[0].facts.user}, with pinned host keys, and with your ssh too"

    def software(self) -> str:
        for said in on_all(self._conns, lambda conn: _ask(conn, _IMAGE)):
            if said[-1:] != ["usable"]:
                raise GpulaunchError("the image lacks python3, or sudo with no password", *said)
        found = ", ".join(said[-3:-1])
        if torch := self._examined("torch"):
            return f"{found}, torch {_judged(torch)}"
        if self._account.image(self._terms.rental.image).lacks_torch:
            return f"{found}, and no torch, as expected"
        raise Doubtful(f"{found}, but no torch. Runs have to install it.")

    def watchdog(self) -> str:
        question = f"systemctl is-active {self._cloud.watchdog_service}"
        for _ in polls(_service_timeout(), longest=5, pause=0.5):
            said = on_all(self._conns, lambda conn: _ask(conn, question)[-1:])
            if all(answer == ["active"] for answer in said):
                return "its service runs on every machine"
        states = ", ".join(" ".join(answer) for answer in said)
        raise GpulaunchError(f"its service does not run on every machine: {states}")

    def release_time(self) -> str:
        self._require_machines()
        times = self._cloud.release_times()
        good = [when for when, latest in times if when and when <= latest]
        if len(good) < MACHINES:
            raise GpulaunchError(
                f"the cloud lists a timely automatic release for {len(good)} of the machines",
                "With this computer off, the others would bill past the deadline.",
            )
        return f"the cloud is to release them by itself in {duration_text(max(good) - time.time())}"

    def cuda(self) -> str:
        if not (billed := self._conns[0].facts.billed_gpus):
            raise Skipped("this type has no GPUs")
        if problems := set(on_all(self._conns, lambda conn: cuda.wait(conn, self._say))) - {""}:
            raise GpulaunchError(*sorted(problems))
        return f"it starts, and finds {count_text(billed, 'GPU')} on each machine"

    def health(self) -> str:
        self._findings = None  # The GPUs' driver may have come up since.
        apart = ("network", "torch", "EFA")
        found = [finding for finding in self._examined() if finding.subject not in apart]
        _judged(found)
        return "; ".join(f"{finding.subject}: {finding.text}" for finding in found)

    def traffic(self) -> str:
        return _judged(self._examined("network"))

    def fabric(self) -> str:
        if not self._conns[0].facts.efa:
            if self._account.fabric_name != "EFA":
                raise Skipped("gpulaunch does not install or check its driver")
            raise Skipped("these machines have none; name a type that does with --instance-type")
        try:
            return _judged(self._examined("EFA"))
        except Doubtful as problem:
            raise GpulaunchError(str(problem)) from None

    def all_reduce(self) -> str:
        if not self._examined("torch"):
            raise Skipped("the image has no torch")
        return _judged(measure(self._conns, build.in_last_environment, self._say))

    def bucket(self) -> str:
        self._require_machines()
        if not self._terms.store:
            raise Skipped("name one with --checkpoint-store")
        first = self._start(with_store=True)
        first.wait_until("the workers started", lambda record: record.launched)
        first.wait_until("a save reached the bucket", lambda r: STORE in r.copies, _SAVE_SECONDS)
        first.run.cancel(now=True)
        self._start(with_store=True, resumes=first).check_resumed()
        return "the machines wrote a checkpoint to it, and a second run resumed from there"

    def sync(self) -> str:
        self._require_machines()
        run = self._start(with_store=False)
        record = run.wait_until("the workers started", lambda record: record.launched)
        for conn in self._conns:
            if conn.agent.read(f"{record.directory(conn.machine)}/{PAYLOAD}") != run.payload:
                raise GpulaunchError(f"a file arrived changed on {conn.machine.label}")
        self._run = run
        return "a run's files reached every machine unchanged"

    def checkpoint(self) -> str:
        run, self._run = self._run, None
        if not run:
            raise Skipped("no run started")
        run.wait_until("a save was copied", lambda r: r.newest_generation, _SAVE_SECONDS)
        self._run = run
        return "a save was copied between the machines"

    def replacement(self) -> str:
        if not (run := self._run):
            raise Skipped("no run has a checkpoint")
        first, record = self._conns[0], run.record
        if record.attempts == 1 and not record.incidents:  # Else the cloud has taken one itself.
            self._say("Taking machine 0 away with a notice, and waiting for its replacement.")
            preempt(record, first, _NOTICE_SECONDS)
        run.check_resumed()
        if not set(run.record.active_ids) - {conn.machine.id for conn in self._conns}:
            raise GpulaunchError("the run ended with no new machine")
        return "a new machine took a lost one's place, and the run resumed from its checkpoint"

    def deadline(self) -> str:
        late = self._end_by_deadline(_service_timeout())
        return f"with no launcher, a machine powered itself off within {late} of its deadline"

    def limit_enforcer(self) -> str:
        late = self._end_by_deadline(_service_timeout() + _ENFORCER_SECONDS)
        return f"a watchdog said that its machine was due, and this computer ended it in {late}"

    def distant_deadline(self) -> str:
        raise Skipped(
            "with no launcher only the release time holds, and that is at least half an hour "
            "away. The trial does not wait to see it kept."
        )

    def release(self) -> str:
        for conn in self._rented:
            conn.close()
        if not registry.begun(self._terms.name):
            raise Skipped("there is nothing to release")
        cleanup.release(self._terms.cloud, self._terms.name)
        return "the cloud took the machines back"

    def nothing_left(self) -> str:
        for _ in polls(settle_seconds(), longest=5, pause=0.5):
            left = self._cloud.remains()
            billing = [f"instance {instance.id}" for instance in left.instances]
            billing += [f"{thing.kind} {thing.id}" for thing in left.resources if thing.bills]
            if not billing:
                break
        cloud = f"--cloud {self._terms.cloud}"
        if billing:
            raise GpulaunchError(
                f"these still bill: {', '.join(billing)}",
                f"Run: gpulaunch down {self._terms.name} {cloud}; gpulaunch gc {cloud}",
            )
        if free := sorted({thing.kind for thing in left.resources}):
            return f"nothing bills; `gpulaunch gc` removes what is free: {', '.join(free)}"
        return "the cloud lists nothing with the trial's tags"

    @property
    def _conns(self) -> list[Connection]:
        """The first machines."""
        self._require_machines()
        return self._rented

    def _require_machines(self) -> None:
        if not self._rented:
            raise Skipped("there are no machines")

    def _examined(self, subject: str = "") -> list[checks.Finding]:
        if self._findings is None:
            self._findings = examine(self._conns, build.in_last_environment, is_quick=False)
        return [finding for finding in self._findings if subject in ("", finding.subject)]

    def _start(self, with_store: bool, resumes: TrialRun | None = None) -> TrialRun:
        handle.cancel_live(self._terms.name)  # That of a step that failed.
        self.runs.append(TrialRun(self._terms, with_store=with_store, resumes=resumes))
        return self.runs[-1]

    def _end_by_deadline(self, seconds: float) -> str:
        """Give one machine a near deadline, and only watch. Returns how long it billed past it."""
        for conn in self._conns:
            conn.close()
        handle.cancel_live(self._terms.name)
        found = [conn.machine for conn in machines.require(self._terms.name, self._terms.cloud)]
        if not (running := [machine for machine in found if machine.state == RUNNING]):
            raise GpulaunchError("no machine is left to try it on")
        machine, when = running[-1], time.time() + _DEADLINE_SECONDS
        self._cloud.set_deadline(machine, when)
        for _ in polls(_DEADLINE_SECONDS + seconds, longest=3, pause=0.5):
            if not self._cloud.bills(machine):
                if time.time() < when:
                    raise GpulaunchError("the machine ended ahead of its deadline")
                return duration_text(time.time() - when)
        raise GpulaunchError(
            f"a machine still bills {duration_text(seconds)} after its deadline",
            "Do not rely on --max-time, --max-cost or --idle-timeout with this image.",
        )


def take(steps: dict[str, Step]) -> Iterator[Result]:
    """Take the steps in turn. One that fails spares none of the others."""
    for name, step in steps.items():
        began = time.monotonic()
        try:
            level, text = OK, step()
        except Skipped as reason:
            level, text = SKIPPED, str(reason)
        except Doubtful as problem:
            level, text = WARNING, str(problem)
        except (GpulaunchError, OSError) as error:
            level, text = FAILED, str(error)
        except Exception:  # A real cloud has surprised our code, which is what a trial looks for.
            level, text = FAILED, traceback.format_exc().strip()
        yield Result(name, level, text, round(time.monotonic() - began, 1))


def _judged(found: Sequence[checks.Finding]) -> str:
    """Return the findings as text, and raise if there are none or any is not OK."""
    if not found:
        raise GpulaunchError("not all machines could be asked")
    bad = [f"{f.subject}: {f}" for f in found if f.level != checks.OK]
    if any(finding.level == checks.FAILED for finding in found):
        raise GpulaunchError(*bad)
    if bad:
        raise Doubtful("\n".join(bad))
    return "; ".join(finding.text for finding in found)


def _service_timeout() -> float:
    """Return how long to wait for a machine's boot services, or for its shutdown."""
    return 10 * settle_seconds()


def _ask(conn: Connection, script: str) -> list[str]:
    return run_bounded(conn, script, _COMMAND_SECONDS).strip().splitlines()
