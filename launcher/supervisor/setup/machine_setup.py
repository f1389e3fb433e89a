"""Preparing machines for a run: its run daemon, code, data and secrets, then set-up and checks."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from ...clouds.base import Observer
from ...cluster import commands, files, mounts
from ...cluster.broadcast import broadcast
from ...cluster.connection import Connection
from ...cluster.setup import Setup
from ...common import file_tree, state_files
from ...common.protocol.run import RunConfig
from ...common.protocol.storage import SHARED_MOUNT
from ...common.threads import in_background
from ...errors import GpulaunchError, UsageError
from ...formatting import count_text, machines_text, size_text
from ...parallel import at_once, on_all, on_live
from ...plan import build, needs
from ...plan.container import ROOT
from ...remote.client import LongOperation
from ...runs import limits, redaction
from ...runs.record import SET_UP
from ...runs.snapshot import Snapshot
from ...spec.run import RunSpec
from .. import transfers
from ..checkpoints.bucket import CheckpointStore
from ..context import RunContext
from ..logs import LogFollower, check_commands, follow_set_up
from ..machines.liveness import LivenessMonitor
from . import container, data, gpus, programs
from .scripts import ENVIRONMENT, SETUP, UV, SetupScripts


class MachineSetup:
    """Prepares a run's machines, and holds the secrets that they need."""

    def __init__(self, ctx: RunContext, liveness: LivenessMonitor) -> None:
        self._ctx = ctx
        self._liveness = liveness
        self._snapshot = Snapshot(ctx.record)
        self._secrets: dict[str, str] | None = None
        self._containers: dict[Connection, str] = {}  # Their ids.
        self._lock = threading.Lock()

    def prepare(self, conns: Sequence[Connection]) -> None:
        """Make these machines ready to train. Safe to repeat, and to call from several threads."""
        spec, pem, secrets = self._ctx.spec, self._peer_key(), self.secrets()
        with (
            self._ctx.record.span(SET_UP, machines=[conn.machine.id for conn in conns]),
            programs.on_request(self._ctx, self.unredacted_spec(), conns),
        ):
            on_all(conns, lambda conn: self._open_run(conn, pem, secrets))
            gpus.require_driver(self._ctx, conns)
            if spec.checkpoint_store:
                CheckpointStore(self._ctx, self._ctx.journal.progress).open(conns)
            elif spec.rental.shared_fs:
                self._link_shared_folders(conns)
            with container.starting(self._ctx, conns) as await_containers:
                at_once(
                    lambda: self._send_code(conns),
                    lambda: self._send_library(conns),
                    lambda: self._drop_unused_environments(conns),
                )
                source = self.unredacted_spec().data or ""
                with data.staging(self._ctx, source, conns) as await_data:
                    self._containers |= await_containers()
                    self._make_environment(conns, await_data)
            on_all(conns, self._check_environment)

    def secrets(self) -> dict[str, str]:
        """Return the run's secrets. No record has them: they come from a machine, or our shell.

        A controller was handed them.
        """
        with self._lock:
            if self._secrets is None:
                handed = state_files.load_json(str(self._ctx.record.files.secrets))
                known = handed or {**os.environ, **self._secrets_of_a_survivor()}
                if missing := [name for name in self._ctx.spec.secret if name not in known]:
                    raise UsageError(
                        f"the secret {missing[0]} is on no machine any more, and is not set here",
                        f"Export {missing[0]}, and launch again with --resume.",
                    )
                self._secrets = {name: known[name] for name in self._ctx.spec.secret}
            return self._secrets

    def unredacted_spec(self) -> RunSpec:
        """Return the run's settings with the secrets that the user typed into them."""
        return redaction.restored(self._ctx.spec, self.secrets())

    def _peer_key(self) -> str:
        """Return the key by which the run's machines know each other."""
        path = self._ctx.record.files.key
        with self._lock:
            if not path.exists():
                from ...remote.certificate import new_pem

                state_files.write_private(str(path), new_pem().encode())
            return path.read_text()

    def _secrets_of_a_survivor(self) -> dict[str, str]:
        found: dict[str, str] = {}

        def read(conn: Connection) -> None:
            with suppress(OSError, GpulaunchError):
                paths = self._ctx.paths(conn)
                if json.loads(conn.agent.read(paths.run_config))["token"] == self._ctx.record.token:
                    found.update(json.loads(conn.agent.read(paths.secrets)))

        conns = self._liveness.conns if self._ctx.spec.secret else []
        on_live(conns, read, unless=lambda: found or self._liveness.partition.is_suspected)
        return found

    @cached_property
    def _scripts(self) -> SetupScripts:
        return SetupScripts(self.unredacted_spec(), self._snapshot, self._containers)

    def _open_run(self, conn: Connection, pem: str, secrets: dict[str, str]) -> None:
        """Mount the machine's disks, start its run daemon, and give it the deadline and secrets."""
        ctx, facts, paths = self._ctx, conn.facts, self._ctx.paths(conn)
        mounts.attach(conn, ctx.spec.rental, Observer(ctx.journal.say, ctx.raise_if_ending))
        config = RunConfig(
            token=ctx.record.token, index=conn.index, address=facts.address, metadata=facts.metadata
        )
        self._liveness.note_daemon(conn, conn.agent.open_run(paths.root, pem, config))
        if ctx.spec.sweep:
            conn.agent.erase_earlier_runs(paths.root, facts.workdir)
        at_once(
            lambda: limits.send_deadline(ctx.record, conn),
            lambda: conn.agent.make_folders([facts.scratch, ctx.record.directory(conn.machine)]),
            lambda: conn.agent.write(paths.secrets, json.dumps(secrets).encode(), mode=0o600),
        )

    def _link_shared_folders(self, conns: Sequence[Connection]) -> None:
        """Make the run's folders on these machines links into the shared file system."""
        ctx, spec = self._ctx, self._ctx.spec
        mount = spec.shared_dir or SHARED_MOUNT
        if mount.startswith("~"):
            mount = conns[0].facts.home + mount[1:]
        shared = f"{mount}/gpulaunch/{ctx.record.name}/{ctx.record.lasting_name}"

        def start(conn: Connection) -> LongOperation[str]:
            root, own = ctx.paths(conn).root, f"machine-{conn.index}-{conn.machine.id}"
            linking = conn.agent.link_shared_folders(
                root, shared, own, resume=spec.resumes_remotely, has_secrets=bool(spec.secret)
            )
            return transfers.start_operation(ctx, conn, linking)

        links = on_all(conns, start)
        folder = transfers.follow(links, "", ctx.journal.progress, ctx.raise_if_ending)[0]
        if not ctx.record.attempts:
            ctx.journal.say(f"The run's files go in {shared}, and its checkpoints in {folder}.")

    def _send_library(self, conns: Sequence[Connection]) -> None:
        package = self._snapshot.library
        library = list(file_tree.scan(str(package)))
        broadcast(
            conns, package, library, lambda c: f"{c.facts.library}/gpulaunch_training", "mirror"
        )

    def _send_code(self, conns: Sequence[Connection]) -> None:
        if selection := self._snapshot.selection():
            ctx = self._ctx
            if ctx.record.attempts:
                on_all(
                    conns, lambda c: c.agent.note_rewrites(c.facts.workdir, ctx.paths(c).baseline)
                )
            files.sync(conns, selection, None, ctx.record.window, ctx.progress, ctx.journal.warn)
            sent = f"{count_text(len(selection.entries), 'file')} ({size_text(selection.size)})"
            frozen = ", as they were at the launch" if self._ctx.record.attempts else ""
            self._ctx.journal.say(f"Synced {sent} from {self._snapshot.origin}{frozen}.")

    def _make_environment(
        self, conns: Sequence[Connection], await_data: Callable[[], None]
    ) -> None:
        """Run the scripts that come before the workers."""
        spec = self._ctx.spec
        if spec.conda_env or spec.venv:
            label = "the environment's set-up"
            self._set_up(conns, ENVIRONMENT, label, self._scripts.environment)
        if spec.setup.strip() and not spec.skip_setup:
            await_data()
            self._set_up(conns, SETUP, "set-up", self._scripts.setup)
        if spec.command.uv:  # After the set-up, which may install uv, or a compiler.
            on_all(conns, self._drop_stale_uv)
            self._set_up(conns, UV, "uv's set-up", self._scripts.uv)

    def _drop_unused_environments(self, conns: Sequence[Connection]) -> None:
        """Forget the environments of earlier runs, of the kinds that this run does not have."""
        spec = self._ctx.spec
        had_one = not (spec.conda_env or spec.venv) and any(on_all(conns, self._drop_environment))
        if spec.command.uv:
            return
        on_all(conns, self._drop_stale_uv)
        if had_one:
            self._ctx.journal.say(
                "The last run on these machines had --venv or --conda-env. This one has "
                "neither, so it uses the machines' own Python."
            )

    def _drop_environment(self, conn: Connection) -> bool:
        """Forget the environment of the machine's last run. Return whether that had one."""
        had_one = conn.agent.file_kinds([conn.facts.activation]) != [None]
        Setup(conn, ENVIRONMENT, "", "").forget()
        if had_one:
            conn.agent.remove([conn.facts.activation])
        return had_one

    def _drop_stale_uv(self, conn: Connection) -> None:
        """Forget an earlier run's uv environment, if it has gone or this run does not use uv."""
        file, programs = conn.facts.uv_activation, f"{conn.facts.uv_environment}/bin"
        was_made, is_there = conn.agent.file_kinds([file, programs])
        if was_made and not (is_there and self._ctx.spec.command.uv):
            Setup(conn, UV, "", "").forget()
            conn.agent.remove([file])

    def _set_up(
        self,
        conns: Sequence[Connection],
        step: str,
        label: str,
        script: Callable[[Connection, str], Setup],
    ) -> None:
        """Run one set-up script on those machines on which it has not yet succeeded as it is."""
        ctx = self._ctx
        ctx.raise_if_ending()
        scripts = on_all(conns, lambda conn: script(conn, ctx.record.directory(conn.machine)))
        setups = dict(zip(conns, scripts, strict=True))
        done = dict(zip(conns, on_all(conns, lambda conn: setups[conn].is_done()), strict=True))
        followers = [LogFollower(ctx, conn, step) for conn in conns if not done[conn]]
        if not followers:
            ctx.journal.say(f"Skipping {label}, which is unchanged.")
            return
        ctx.journal.say(f"Starting {label} on {machines_text(f.index for f in followers)}.")
        options = [ROOT] if step == SETUP else []  # So that it can install packages.
        on_all(
            followers,
            lambda f: f.start(
                build.contained(ctx.spec, f.conn.facts, setups[f.conn].stage(), *options)
            ),
        )
        follow_set_up(ctx, followers)
        if ctx.spec.workdir:
            on_all(followers, lambda f: f.conn.agent.note_rewrites(f.conn.facts.workdir))
        succeeded = [f for f in followers if f.exit_status and not f.has_failed]
        edits = on_all(succeeded, lambda f: self._mark_done(f.conn, setups[f.conn]))
        if edited := next(filter(None, edits), None):
            ctx.journal.warn(
                f"{label} changed {edited}, which sync restores, so it runs every time"
            )
        check_commands(followers, label)

    def _mark_done(self, conn: Connection, setup: Setup) -> str | None:
        """Mark a script as done, unless it has changed a synced file. Returns that file."""
        if self._ctx.spec.workdir and (edited := conn.agent.modified_files(conn.facts.workdir)):
            return edited[0]
        setup.mark_done()
        return None

    def _check_environment(self, conn: Connection) -> None:
        """Look for what the command needs, and note what its folder holds before it starts."""
        record = self._ctx.record
        directory, baseline = record.directory(conn.machine), self._ctx.paths(conn).baseline
        probe = needs.probe(self.unredacted_spec(), conn.facts, directory, record.machines)
        if record.spec.sweep:
            conn.agent.note_given_files(self._ctx.paths(conn).root, conn.facts.workdir)
        saving = in_background(conn.agent.save_baseline, directory, baseline)
        status, report = commands.run_script(conn, probe, record.window)
        saving.result()
        warning = needs.check_report(report.decode(errors="replace"))
        if warning and record.machines > 1:
            self._ctx.journal.warn(f"{conn.machine.label}: {warning}")
        status.check("the check of the environment", report)
