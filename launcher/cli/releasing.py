"""How `down` releases one job: as its records say, or else by its tags."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import state_dir
from ..clouds import billing, registry
from ..clouds.base import STOPPED
from ..cluster import machines, mounts
from ..cluster.connection import Connection
from ..errors import CloudError, GpulaunchError, MachineError, SupervisorStuck, UnreadableRecord
from ..runs import handle, tolerant
from ..runs.controller import leftovers, loss, results
from ..runs.record import RunRecord, latest_run
from ..spec.run import check_name
from ..timeouts import stuck_seconds
from . import accounts, console, mirrors, still_billing

if TYPE_CHECKING:
    from ..clouds.registry import JobByTags

# What says that the client is at fault, and not the cloud or a machine.
_LOCAL_TROUBLE = (UnreadableRecord, SupervisorStuck, OSError)


@dataclass
class Release:
    """One job's way through `down`."""

    name: str
    cloud: str | None
    flags: Mapping[str, Any]  # --cloud and --region, as given.
    yes: bool
    forget: bool
    _has_tried_cancelling: bool = False
    _has_asked: bool = False
    _may_delete_controller: bool = False

    def run(self) -> bool:
        """Release the job. Returns whether its records could be used.

        If it raises, the error says what may still bill.
        """
        last = tolerant.last_run(check_name(self.name))
        unreleased = last.spec.cloud if last and not last.is_over else None
        with (
            still_billing.on_failure(self.name, self.cloud or unreleased),
            state_dir.impatient(stuck_seconds()),
        ):
            for note in tolerant.restore(self.name):
                _warn(note)
            self._end_on_controller()
            job_damage = registry.damage(self.name)
            run_damage = filter(None, map(tolerant.damage, tolerant.every_run(self.name)))
            trouble = [*job_damage, *run_damage]
            try:
                state_dir.check_writable()
                if not trouble:
                    self._by_records()
                    return True
            except _LOCAL_TROUBLE as error:
                trouble.append(str(error))
            _warn("\n  ".join([*trouble, f"{self.name} is being released all the same."]))
            self._without_records(bool(job_damage))
            with suppress(GpulaunchError, OSError):
                if (last := tolerant.last_run(self.name)) and last.files.connected.exists():
                    loss.end_if_released(last)
            return False

    def _end_on_controller(self) -> None:
        """Cancel a run that is on a controller, fetch its results, and release the controller."""
        if not mirrors.of(self.name):
            return
        problem = None
        try:
            self._cancel()
        except (GpulaunchError, OSError) as error:
            problem = str(error)
        if not (mirror := mirrors.of(self.name)):
            if problem:
                _warn(problem)
            return
        controller = mirror.controller
        if problem:
            doubt = f"{controller.label} may hold results that were not downloaded:"
            console.confirm(doubt, problem.splitlines(), "Delete them?", self.yes)
            self._may_delete_controller = True
        try:
            results.release(mirror)
        except (MachineError, OSError) as error:
            if controller.host:  # A rented one is ended by its tags, below.
                _warn(f"{error}\n  {loss.left_on_host(controller)}")
                with suppress(OSError):
                    loss.take_back(mirror.record, controller)

    def _by_records(self) -> None:
        name, cloud = self.name, self.cloud
        is_known = bool(machines.is_changing(name) or registry.begun(name) or machines.find(name))
        is_known |= bool(registry.with_controllers(name))
        with_sweep = []
        if cloud in registry.ACCOUNTS or not (cloud or is_known or _ended_cleanly(name)):
            with_sweep = self._search(is_known)
        is_known |= bool(with_sweep)
        if not (
            is_known or registry.begun(name) or latest_run(name) or registry.with_controllers(name)
        ):
            machines.require(name, cloud)
        with machines.going_down(name):
            self._cancel()
            with self._without_controllers(with_sweep):
                if conns := machines.find(name, cloud):
                    self._release(conns)
                for begun in registry.begun(name):  # With machines on their way, or leftovers.
                    if cloud in (None, begun.name):
                        begun.mark_released(name)
                        machines.close(begun, name)

    @contextmanager
    def _without_controllers(self, searched: Collection[str]) -> Iterator[bool]:
        """End the job's rented controllers before the block. Yields whether there were any.

        It searches the clouds in `searched`, and those on which the job is known to have had one:
        another computer may have made a new one in its place. A sweep that has the name, and no
        records here, is released whole.
        """
        name, is_found = self.name, False
        clouds = {*searched, *(cloud for cloud, _ in registry.with_controllers(name))}
        records = leftovers.of_runs(name)
        if records and not records[-1].host and records[-1].is_in_charge:
            clouds.add(records[-1].cloud)
        with ExitStack() as stack:
            for cloud in sorted(clouds):
                if self.cloud not in (None, cloud):
                    continue
                regions = accounts.named_regions(self.flags, cloud)
                found = registry.controllers_by_tags(cloud, name, regions)
                found.search(accounts.rental(self.flags, cloud))
                with suppress(UnreadableRecord, OSError):
                    if job := registry.rented_job(cloud, name):
                        found.spare_namesakes(job.job_id)
                there = found.machines()
                is_found |= bool(there) or found.is_sweep
                # As with a job's machines, only a run that has ended leaves results to ask about.
                if any(map(leftovers.may_hold_results, there)) and (
                    found.is_sweep  # Its first trials may have ended.
                    or any(machine.state == STOPPED for machine in there)
                    or found.have_no_workers()
                ):
                    self._ask_of_controller(cloud, found.is_sweep)
                stack.enter_context(found.ended(_say))
            yield is_found

    def _ask_of_controller(self, cloud: str, is_sweep: bool) -> None:
        if self._may_delete_controller:
            return
        fetch = f"gpulaunch connect {self.name} --cloud {cloud}; gpulaunch attach {self.name}"
        if is_sweep:
            fetch = f"gpulaunch down {self.name}, on the computer that started the sweep"
        problem = f"the controller of {self.name} may hold results that were not downloaded"
        console.confirm(problem, [f"To download them, run: {fetch}"], "Delete them?", self.yes)

    def _search(self, is_known: bool) -> list[str]:
        """Search by tags: the records may be lost, or the job may come from another client.

        Returns the clouds on which a sweep of that name has jobs.
        """
        last, with_sweep = latest_run(self.name), []
        unsearched = {last.spec.cloud: "it has no credentials here"} if last else {}
        for account, chosen in accounts.each(self.flags, must=False):
            try:
                found = accounts.search(account, chosen, self.flags, self.name)
                unsearched[account.name] = ", ".join(sorted(found.failures))
                if found.of_sweep(self.name):
                    with_sweep.append(account.name)
            except UnreadableRecord:
                raise
            except GpulaunchError as error:
                if self.cloud and not is_known:
                    raise
                unsearched[account.name] = str(error)
                advice = still_billing.lines(self.name, account.name)
                _warn("\n  ".join([f"{account.title} was not searched: {error}", *advice]))
        if not last or is_known or registry.begun(self.name) or _ended_cleanly(self.name):
            return with_sweep
        if not last.job_id or billing.is_archived(self.name, last.job_id):
            return with_sweep  # It never got machines, or they have been released since.
        cloud = last.spec.cloud
        if self.cloud in (None, cloud) and unsearched[cloud]:
            raise CloudError(
                f"{self.name} was not found, but not all of {cloud} was searched: "
                f"{unsearched[cloud]}",
                *([] if self.cloud or not last.is_over else still_billing.lines(self.name, cloud)),
            )
        return with_sweep

    def _cancel(self) -> None:
        self._has_tried_cancelling = True
        if run := tolerant.cancel_live(self.name):
            report_cancelled(run)

    def _release(self, conns: list[Connection]) -> None:
        left = handle.left_behind(self.name, conns[0].machine.job_id)
        self._ask("hold results that no run downloaded", left)
        kept = mounts.lasting(conns[0])
        forgotten = machines.release(conns, self.forget)
        if kept:
            _say(kept)
        for conn in forgotten:
            _warn(
                f"{conn.machine.label} was not cleaned. It may keep the job's processes, "
                f"its files and secrets in {conn.facts.folder}, and a key in authorized_keys."
            )

    def _ask(self, problem: str, results: list[str]) -> None:
        if results and not self._has_asked:
            problem = f"the machines of {self.name} {problem}:"
            console.confirm(problem, console.abridged(results), "Delete them?", self.yes)
            self._has_asked = True

    def _without_records(self, is_job_damaged: bool) -> None:
        name = self.name
        if not self._has_tried_cancelling:
            try:
                self._cancel()
            except (GpulaunchError, OSError) as error:
                _warn(f"its run could not be ended and its results downloaded: {error}")

        def ask(job_id: str | None) -> None:
            doubts = tolerant.uncollected(name, job_id, is_job_damaged)
            self._ask("may hold results that no run downloaded", doubts)

        own = [each for each in registry.unrented(name) if self.cloud in (None, each.name)]
        for cloud in own:
            ask(cloud.job_id(name))
            for warning in cloud.discard(name, self.forget):
                _warn(warning)
        clouds = [each.name for each in registry.begun(name) if self.cloud in (None, each.name)]
        if self.cloud in registry.ACCOUNTS:
            clouds = [self.cloud]
        elif not (self.cloud or clouds or own or _ended_cleanly(name)):
            clouds = [each for each in registry.ACCOUNTS if registry.account(each).is_configured()]
        found, unfound = [], []
        for job in (registry.by_tags(cloud, name) for cloud in clouds):
            regions = accounts.named_regions(self.flags, job.cloud)
            if job.find(partial(accounts.rental, self.flags, job.cloud), regions):
                found.append(job)
                if job.machines():
                    ask(job.job_id)
            elif job.folder.exists():
                unfound.append(job)
        # The computer that has a job's keys also knows its controller.
        foreign = [cloud for cloud in clouds if not registry.by_tags(cloud, name).has_keys]
        with self._without_controllers(foreign) as had_controller:
            for job in found:
                self._release_by_tags(job)
        for job in unfound:
            self._give_up_on(job)
        if not (own or found or unfound or had_controller or tolerant.every_run(name)):
            raise machines.no_such_job(name)

    def _release_by_tags(self, job: "JobByTags") -> None:
        kept = ""
        with suppress(UnreadableRecord, OSError):
            if found := job.machines():
                kept = mounts.lasting(Connection(registry.get(job.cloud), found[0]))
        job.release(tolerant.may_be_live(self.name) or machines.is_changing(self.name), _say)
        if kept:
            _say(kept)
        try:
            job.forget()
        except OSError as error:
            _warn(
                f"the machines of {self.name} are gone, but {job.folder} stays: {error}\n"
                f"  To remove it later, run again: gpulaunch down {self.name}"
            )

    def _give_up_on(self, job: "JobByTags") -> None:
        if job.has_keys and not self.forget:
            raise CloudError(
                f"no machines of {self.name} were found on {job.cloud}, and its records no longer "
                "say which account and owner it has",
                "If it was made with other credentials or another GPULAUNCH_OWNER, use those.",
                f"If not, it is gone: gpulaunch down {self.name} --forget, and then gpulaunch gc",
            )
        job.forget()


def report_cancelled(run: RunRecord) -> None:
    """Say how far the cancelling of a run got."""
    if text := handle.unreached_text(run):
        _warn(f"run {run.number} is no longer supervised, but {text}")
    else:
        _say(f"Run {run.number} {run.state}; results are in {run.output}.")


def _ended_cleanly(name: str) -> bool:
    last = tolerant.last_run(name)
    return bool(last and (last.released or not registry.capabilities(last.spec.cloud).bills))


def _say(text: str) -> None:
    with suppress(OSError):  # It may go to a file on the disk that is full.
        console.say(text)


def _warn(text: str) -> None:
    _say(f"warning: {text}")
