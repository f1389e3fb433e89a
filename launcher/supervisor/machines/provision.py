"""All that a run asks of its cloud. Every rental of machines passes through `Provisioner.rent`."""

import threading
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from ... import records
from ...clouds import registry
from ...clouds.base import Machine, Observer
from ...cluster import machines
from ...cluster.connection import Connection
from ...errors import (
    NO_ANSWER,
    CloudError,
    GpulaunchError,
    MachineError,
    NoCapacity,
    ReleasedElsewhere,
    RunCancelled,
)
from ...formatting import count_text, duration_text, machines_text
from ...runs import limits
from ...runs.policy_state import Failure
from ...runs.record import BILLING, BOOT
from ...timeouts import reconnect_seconds, silence_seconds
from ..context import AwakeClock, RunContext
from ..policy import events
from .contact import ADDRESS

_RELEASE_PAUSES = (1, 2, 4, 8)  # Between the tries of a release that the machine itself fails.
_LONGEST_PAUSE = 30
CLOUD_RISK = "cloud_"  # How the kind of risk begins for a request that is being repeated.


def ended_by(error: ReleasedElsewhere) -> events.Broke:
    """Return the event that ends a run, as cancelled, whose job was released elsewhere."""
    return events.Broke(Failure(RunCancelled.exit_status, f"the run was cancelled: {error}"))


class Provisioner:
    """Rents, starts, numbers and releases a run's machines."""

    def __init__(self, ctx: RunContext) -> None:
        self._ctx = ctx
        self._cloud = ctx.cloud
        self._observer = Observer(
            ctx.journal.say, ctx.raise_if_ending, before_renting=partial(limits.tighten, ctx.record)
        )
        self._numbering = threading.Lock()
        self._logins_until: float | None = None

    def job_machines(self) -> list[Machine]:
        """Ask the cloud for the job's machines, those that the run does not use included."""
        record = self._ctx.record
        listed = self._cloud.machines(record.name)
        return [machine for machine in listed if machine.job_id in (record.job_id, record.token)]

    def rent(
        self, indexes: Sequence[int], elsewhere: bool, leaving: Sequence[Machine]
    ) -> list[Connection]:
        """Rent machines with these indexes, or with no indexes the run's first. Safe to repeat."""
        record = self._ctx.record
        self._ctx.raise_if_ending()
        self._ctx.await_recorded()
        with record.span(BOOT) as span:
            try:
                conns = self._add(indexes, elsewhere, leaving) if indexes else self._bring_up()
            except NoCapacity:
                record.drop_span(span)  # Or a long wait would fill the record.
                raise
            record.note_span_machines(span, [conn.machine.id for conn in conns])
        if not indexes:
            limits.tighten(record)
        records.write_record(record.files.model, conns[0].machine)
        return conns

    def end_if_released(self) -> None:
        """End the run if its machines are gone because of a `down` elsewhere."""
        try:
            self._cloud.check_not_released(self._ctx.record.name)
        except ReleasedElsewhere as error:
            self._ctx.post(ended_by(error))
        except (GpulaunchError, OSError):
            pass  # The cloud is asked again before anything is rented.

    def start_stopped(self, conn: Connection) -> None:
        """Start a machine that has stopped itself. Its disk holds the run's results."""
        self._check_not_shut_out()
        self._ctx.journal.say(f"Starting {conn.machine.label}, which had stopped.")
        observer = Observer(self._ctx.journal.say, self._check_not_shut_out)
        self._cloud.start([self._refreshed(conn.machine)], observer)
        conn.rebind(self._refreshed(conn.machine))

    def retry_cloud(self, request: Callable[[], None], should_stop: Callable[[], bool]) -> None:
        """Repeat a request while the cloud fails, for up to --recovery-timeout.

        Trouble on the client uses up none of that time. Meanwhile, the failure is a risk.
        """
        kind = (
            f"{CLOUD_RISK}{threading.get_native_id()}"  # Several requests may be failing at once.
        )
        try:
            self._retry(request, should_stop, kind)
        finally:
            self._ctx.record.clear_risk(kind)

    def _retry(
        self, request: Callable[[], None], should_stop: Callable[[], bool], kind: str
    ) -> None:
        seconds = self._ctx.policy.rules.recovery_timeout
        clock = AwakeClock()  # Read only here, so a request that hangs uses up little of the time.
        end, pause = clock.now() + seconds, 1
        while True:
            try:
                return request()
            except (GpulaunchError, OSError) as error:
                how_long = f"for {duration_text(seconds)}"
                if self.is_client_trouble(error):
                    end, how_long = clock.now() + seconds, "until it works"
                elif not isinstance(error, CloudError):
                    raise
                if pause == 1 and not should_stop():
                    self._ctx.warn_of_risk(kind, str(error), f"Trying again {how_long}.")
                if should_stop() or clock.now() >= end:
                    raise
            again = min(clock.now() + pause, end)
            while clock.now() < again and not should_stop():
                time.sleep(0.1)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def is_client_trouble(self, error: Exception) -> bool:
        """Return whether a request failed for the client's disk, network or keys."""
        if isinstance(error, CloudError):
            return error.code == NO_ANSWER or bool(registry.key_refusal(self._cloud.name))
        return self._ctx.disk.is_failing(self._ctx.disk.home)

    def release(self, going: Sequence[Machine]) -> None:
        """Release machines. Their own errors are retried here, and the cloud's by `retry_cloud`."""
        try:
            self._release_with_retries(going)
        except CloudError:
            raise  # It says what is left, and what that costs.
        except (GpulaunchError, OSError) as error:
            raise GpulaunchError(
                f"cannot release {machines_text(machine.index for machine in going)}: {error}",
                f"So no more are rented. Try again with: gpulaunch down {going[0].job}",
            ) from None

    def set_aside(self, machine: Machine) -> None:
        """Stop a silent machine that is not the run's to destroy, if the cloud can."""
        if self._cloud.capabilities.has_api:
            try:
                self._cloud.stop([machine])
                bills = "It has been stopped, and its disk bills"
            except GpulaunchError as error:
                reason = str(error).split("\n")[0]
                bills = f"It may bill in full, since it could not be stopped: {reason}"
            self._ctx.warn_of_risk(
                f"{BILLING}_{machine.id}",
                f"{machine.label} stays in the job for the sake of its disk. {bills}",
                f"To end that, and the whole job, run: gpulaunch down {machine.job}",
            )

    def renumber(
        self,
        conns: Sequence[Connection],
        wanted: Callable[[], dict[str, int]],
        going: Container[Connection] = (),
    ) -> None:
        """Give these machines the indexes that are `wanted` for their ids.

        Those that are `going` only make room, and may be gone already.
        """
        with self._numbering:
            indexes = wanted()
            moves = {conn: indexes[conn.machine.id] for conn in conns if conn.machine.id in indexes}
            # Those that make room go up, and so go first.
            for conn, index in sorted(moves.items(), key=lambda move: -move[1]):
                try:
                    if index != conn.index:
                        conn.rebind(self._cloud.renumber(conn.machine, index))
                except (GpulaunchError, OSError):
                    if conn not in going:
                        raise

    def close_gaps(self, ours: Sequence[str]) -> None:
        """Leave a job that stays with its machines numbered from 0."""
        listed = self.job_machines()
        free = sorted(set(range(len(listed))) - {machine.index for machine in listed})
        beyond = [m for m in listed if m.index >= len(listed) and m.id in ours]
        for machine, index in zip(beyond, free, strict=False):
            self._cloud.renumber(machine, index)

    def _check_not_shut_out(self) -> None:
        """Wait only a short while for a login, if --ssh-range seemed to keep the client out."""
        if risk := self._ctx.record.risks.get(ADDRESS):
            seconds = reconnect_seconds() + 6 * silence_seconds()
            self._logins_until = self._logins_until or time.monotonic() + seconds
            if time.monotonic() > self._logins_until:
                raise MachineError(risk["text"])
        else:
            self._logins_until = None

    def _bring_up(self) -> list[Connection]:
        record, journal = self._ctx.record, self._ctx.journal

        def bring_up(count: int, has_fallback: bool) -> list[Connection]:
            request = replace(
                machines.request_for(record.spec), count=count, has_fallback=has_fallback
            )
            return machines.bring_up(
                self._cloud, record.name, request, record.token, self._observer, awaits_cuda=False
            )

        for wanted, fewer in pairwise([*self._first_counts(), 0]):
            try:
                conns = bring_up(wanted, has_fallback=bool(fewer))
                break
            except NoCapacity as error:
                if not fewer:
                    raise
                journal.warn(f"{error}\n  Asking for {count_text(fewer, 'machine')} instead.")
        training = [conn.machine for conn in conns if conn.index < record.machines]
        record.note_job(conns[0].machine.job_id, training)
        count = count_text(len(conns), "machine")
        journal.say(f"{count} of {record.name} {'is' if len(conns) == 1 else 'are'} up.")
        return conns

    def _first_counts(self) -> list[int]:
        """Return how many machines to start with, and what else will do, in turn."""
        record, rules = self._ctx.record, self._ctx.policy.rules
        most = rules.machines_to_hold
        listed = self._cloud.machines(record.name, online=False) if rules.spares else []
        if listed and listed[0].job_id != record.token:
            # The job's first machines stay in it. Spares that the policy adds later do not.
            most = min(most, max(rules.max_machines, listed[-1].index + 1))
        return list(dict.fromkeys([most, rules.max_machines, rules.min_machines]))

    def _add(
        self, indexes: Sequence[int], elsewhere: bool, leaving: Sequence[Machine]
    ) -> list[Connection]:
        record = self._ctx.record
        beside = records.read_record(record.files.model, Machine)
        request = machines.request_for(record.spec)
        # The policy does the waiting, so that it can try fewer machines or another zone meanwhile.
        rental = replace(request.rental, wait_for_capacity=0)
        count = (request.count or record.machines) + record.spec.spares
        request = replace(request, count=count, rental=rental)
        new = self._cloud.add(
            beside, indexes, request, self._observer, leaving=leaving, elsewhere=elsewhere
        )
        named = machines_text(indexes).capitalize()
        policy = self._ctx.policy
        is_spare = record.spec.spares and policy.expected >= policy.rules.max_machines
        role = "to be kept ready" if is_spare else "and will be renumbered when the workers restart"
        self._ctx.journal.say(f"{named} joined, {role}.")
        return [Connection(self._cloud, machine) for machine in new]

    def _refreshed(self, machine: Machine) -> Machine:
        return next((other for other in self.job_machines() if other.id == machine.id), machine)

    def _release_with_retries(self, going: Sequence[Machine]) -> None:
        for pause in _RELEASE_PAUSES:
            try:
                return self._cloud.release(going)
            except CloudError:
                raise
            except (GpulaunchError, OSError):
                time.sleep(pause)
        self._cloud.release(going)
