"""The supervisor: takes a run from no machines to collected results.

It is a detached process, so a run does not depend on a terminal. Each step is recorded before the
next begins, and a new supervisor can carry on from the record of one that was killed.
"""

import json
import os
import time
import traceback
from contextlib import suppress
from pathlib import Path

from ..agent import files as agent_files
from ..clouds import registry
from ..clouds.base import Request
from ..cluster import commands, files, machines
from ..cluster.link import Link
from ..cluster.parallel import combine, on_all
from ..cluster.setup import Setup
from ..errors import (
    GpulaunchError,
    JobError,
    RunCancelled,
    exit_status,
    machines_text,
)
from ..plan import build, needs
from ..plan.facts import RunPaths
from ..remote import transfer
from ..spec.units import count_text, size_text
from . import collect, failure, planning, watch
from .journal import SETUP, Journal
from .record import CANCELLED, FAILED, FINISHING, RUNNING, STARTING, SUCCEEDED, Record
from .watch import Watch

_RUN = "run"
# After one machine fails the others get this long, so that one report can cover them all.
_SETUP_LINGER_SECONDS = 10
_RUN_LINGER_SECONDS = 0.5


class Supervisor:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.spec = record.spec
        self.journal = Journal(record)

    def supervise(self, is_first: bool) -> None:
        record = self.record
        if record.state in (STARTING, RUNNING):
            try:
                self._run(is_first)
                record.exit_status = 0
            except Exception as error:
                self._note_failure(error)
            self._enter(FINISHING)
        try:
            self._finish()
        except Exception as error:
            self._note_failure(error)
        record.ended = time.time()
        endings = {0: SUCCEEDED, RunCancelled.exit_status: CANCELLED}
        self._enter(endings.get(record.exit_status or 0, FAILED))

    def _run(self, is_first: bool) -> None:
        if self.record.state == RUNNING:
            links = self._surviving_links()
            if len(links) < self.record.machines:
                raise GpulaunchError("the run's machines are gone")
            self._follow([self._watch(link) for link in links])
            return
        self._check_not_cancelled()
        if not is_first:
            raise GpulaunchError("the run's supervisor was killed before the workers started")
        links = self._bring_up()
        self._stage(links)
        self._set_up(links)
        on_all(links, self._prepare)
        self._check_not_cancelled()
        self._follow(self._launch(links))

    def _bring_up(self) -> list[Link]:
        record, cloud = self.record, registry.get(self.spec.cloud)
        links = machines.bring_up(cloud, record.name, Request(record.machines), record.token)
        record.job_id = links[0].machine.job_id
        record.save()
        verb = "Made" if record.job_id == record.token else "Using"
        self.journal.say(f"{verb} {count_text(len(links), f'{cloud.name} machine')}.")
        return links

    def _stage(self, links: list[Link]) -> None:
        record, package = self.record, planning.training_package()
        library = list(agent_files.scan(str(package), True, lambda path: "__pycache__" in path))
        selection = planning.selection_for(self.spec, Path(record.output))
        secrets = json.dumps({name: os.environ[name] for name in self.spec.secret}).encode()

        def stage(link: Link) -> None:
            paths = RunPaths(link.facts, record.number)
            folders = [paths.checkpoints, paths.outputs, link.facts.scratch]
            link.call("make_folders", paths=[*folders, record.directories[link.index]])
            link.write(paths.secrets, secrets, private=True)
            target = f"{link.facts.library}/gpulaunch_training"
            transfer.update(link.channel, package, library, target, prune=True)
            if record.resume_from:
                for tree in collect.checkpoint_entries(Path(record.resume_from), link.index):
                    transfer.send(link.channel, *tree, paths.checkpoints)
            if selection:
                files.sync(link, selection, window=record.window)

        on_all(links, stage)
        if selection:
            sent = f"{count_text(len(selection.entries), 'file')} ({size_text(selection.size)})"
            self.journal.say(f"Synced {sent} from {selection.root}.")
        if record.resume_from:
            self.journal.say(f"Resuming from the checkpoints in {record.resume_from}.")

    def _set_up(self, links: list[Link]) -> None:
        spec, record = self.spec, self.record
        if not spec.setup.strip() or spec.skip_setup:
            return
        setups = [
            Setup(link, SETUP, spec.setup, directory, build.setup_environment(spec, link.facts))
            for link, directory in zip(links, record.directories, strict=True)
        ]
        done = on_all(links, lambda link: setups[link.index].is_done())
        watches = [
            Watch(link, record, self.journal, SETUP) for link in links if not done[link.index]
        ]
        if not watches:
            self.journal.say("Set-up is unchanged, and skipped.")
            return
        self.journal.say(f"Setting up {machines_text(w.index for w in watches)}.")
        on_all(watches, lambda w: w.start(setups[w.index].stage(), record.window, sweep=False))
        cancelled = watch.follow(watches, record, _SETUP_LINGER_SECONDS)
        succeeded = [w for w in watches if w.ending and not w.has_failed]
        on_all(succeeded, lambda w: setups[w.index].mark_done())
        if cancelled:
            raise _cancelled()
        self._raise_machine_errors(watches)
        self._raise_command_errors(watches, "set-up")

    def _prepare(self, link: Link) -> None:
        """Check for what the command needs, and note what its folder holds before it starts."""
        record, directory = self.record, self.record.directories[link.index]
        baseline = RunPaths(link.facts, record.number).baseline
        link.call("remember", root=directory, record=baseline)
        probe = needs.probe(self.spec, directory)
        report = commands.run_aside(link, probe, record.window)[1]
        needs.check_report(report.decode(errors="replace"))

    def _launch(self, links: list[Link]) -> list[Watch]:
        record = self.record
        port = str(links[0].call("free_port"))
        facts = [link.facts for link in links]
        plans = build.machine_plans(self.spec, facts, record.directories, record.number, port)
        for plan in plans:
            record.outputs.command(plan.index).write_text(plan.script, "utf-8", "surrogateescape")
        how = "" if self.spec.launcher == "none" else f" with {self.spec.launcher}"
        self.journal.say(f"Starting {count_text(record.workers, 'worker')}{how}.")
        watches = [self._watch(link) for link in links]
        record.launched = True
        record.save()
        starters = [w for w in watches if w.command]
        on_all(starters, lambda w: w.start(plans[w.index].script, record.window, sweep=True))
        self._enter(RUNNING)
        return watches

    def _follow(self, watches: list[Watch]) -> None:
        if watch.follow(watches, self.record, _RUN_LINGER_SECONDS):
            raise _cancelled()
        self._raise_machine_errors(watches)
        exits = [end for w in watches for end in w.exits.values()]
        if error := failure.worker_error(exits, self.record.outputs.logs):
            raise error
        self._raise_command_errors(watches, self.spec.launcher.replace("none", "the command"))

    def _finish(self) -> None:
        record, links = self.record, self._surviving_links()
        if not links:
            return
        # However the run ended, nothing of it may be left running while results are read.
        with suppress(JobError):
            on_all(links, lambda link: link.call("stop", name=record.command(_RUN)))
        if not record.collected:
            if record.launched:
                self._collect(links)
            record.collected = True
            record.save()
        if links[0].machine.job_id == record.token and not (record.keep or record.left_behind):
            machines.release(links)
            record.released = True
        else:
            with suppress(JobError):
                on_all(links, self._tidy)

    def _collect(self, links: list[Link]) -> None:
        harvest = collect.collect(self.record, links)
        for warning in harvest.warnings if self.record.exit_status == 0 else ():
            self.journal.warn(warning)
        self.record.left_behind = harvest.left_behind
        if harvest.failed and self.record.exit_status == 0:
            self._note_failure(GpulaunchError("the run ended well, but not all results came back"))

    def _tidy(self, link: Link) -> None:
        """The machine's own logs go with the secrets, because they are not masked."""
        paths = RunPaths(link.facts, self.record.number)
        logs = [paths.logs] if self.spec.secret else []
        link.call("remove", paths=[paths.secrets, paths.baseline, *logs])

    def _surviving_links(self) -> list[Link]:
        record = self.record
        links = machines.find(record.name, self.spec.cloud)
        ours = [link for link in links if link.machine.job_id in (record.job_id, record.token)]
        return [link for link in ours if link.index < record.machines]

    def _watch(self, link: Link) -> Watch:
        has_command = self.spec.launcher != "mpirun" or link.index == 0
        return Watch(link, self.record, self.journal, _RUN, has_command)

    def _raise_machine_errors(self, watches: list[Watch]) -> None:
        if errors := {w.index: w.error for w in watches if w.error}:
            raise combine(errors)

    def _raise_command_errors(self, watches: list[Watch], label: str) -> None:
        errors: dict[int, Exception] = {}
        for w in watches:
            try:
                if w.ending:
                    w.ending.check(label, failure.tail(w.source, self.record.outputs.logs))
            except GpulaunchError as error:
                errors[w.index] = error
        if errors:
            raise combine(errors)

    def _check_not_cancelled(self) -> None:
        if self.record.files.cancel.exists():
            raise _cancelled()

    def _note_failure(self, error: Exception) -> None:
        record, message = self.record, str(error)
        if not isinstance(error, GpulaunchError | OSError):
            traceback.print_exception(error)
            message = f"gpulaunch failed: {error!r}\n  See {record.files.supervisor_log}"
        record.error = f"{record.error}\n{message}" if record.error else message
        record.exit_status = record.exit_status or exit_status(error)

    def _enter(self, state: str) -> None:
        self.record.state = state
        self.record.save()


def _cancelled() -> RunCancelled:
    return RunCancelled("the run was cancelled")
