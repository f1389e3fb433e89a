"""The agent's operations: one typed method for each.

To add one, write its handler in a module of `agent/`, and declare it here under the same name, with
the same parameters after the first. Describe it here only. A method has no body: its decorator
sends the call. A test holds the two sides to each other.

A handler's first parameter is the agent's folder, and it must be safe to repeat. If it returns a
dict, declare a TypedDict in `common/protocol/`. Work that must outlive a dropped connection, such
as a transfer, is a `@_long_operation`. The launcher sends its own agent, so an operation can change
from one release to the next.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, cast

from ..common.file_tree import Entry
from ..errors import GpulaunchError, UsageError

if TYPE_CHECKING:
    from ..common.protocol.checkpoints import (
        BlobInventory,
        Manifest,
        ManifestRow,
        StoredGeneration,
        UploadPlan,
    )
    from ..common.protocol.commands import (
        Command,
        CommandProgress,
        CommandStatus,
        LatestCommand,
        LogUpdate,
        OperationProgress,
        Outcome,
        Script,
    )
    from ..common.protocol.containers import ContainerConfig, PullConfig, PulledImage
    from ..common.protocol.files import Edit, Extent, Mirrored, Piece, Spans
    from ..common.protocol.host import Address, CudaStatus, Health, Postmortem, RankStack, SmiOutput
    from ..common.protocol.mirror import Export, ExportRequest
    from ..common.protocol.run import (
        AttemptConfig,
        AttemptResult,
        DaemonAddress,
        DaemonStatus,
        Heartbeat,
        RunConfig,
        SaveActivity,
    )
    from ..common.protocol.standby import StandbyConfig
    from ..common.protocol.storage import BucketConfig, StagedData
    from ..common.protocol.working_folder import Leftovers, SetAside, WorkingFolder

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

HANDLERS: dict[str, str] = {}  # For each method, its handler as "module.function" below `agent/`.

_signature = cache(inspect.signature)


class Transport(Protocol):
    """What carries a client's requests: a `Channel`, or a `Connection`, which retries."""

    index: int

    @property
    def agent_if_connected(self) -> AgentClient | None: ...

    def request(self, operation: str, arguments: dict[str, Any], data: bytes) -> Any: ...


def _operation(
    module: str, decode: Callable[[Any], Any] | None = None
) -> Callable[[Method], Method]:
    """Make a method call the function of its name in `module`. `decode` converts the result."""

    def call(transport: Transport, handler: str, arguments: dict[str, Any]) -> Any:
        data = arguments.pop("data", b"")
        result = transport.request(handler, arguments, data)
        return decode(result) if decode else result

    return _declare(module, call)


def _long_operation(module: str) -> Callable[[Method], Method]:
    """Make a method return a `LongOperation` for the function of its name in `module`."""
    return _declare(module, LongOperation)


def _declare(
    module: str, call: Callable[[Transport, str, dict[str, Any]], Any]
) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        handler = HANDLERS[method.__name__] = f"{module}.{method.__name__}"

        @wraps(method)
        def send(*positional: Any, **named: Any) -> Any:
            arguments = _signature(method).bind(*positional, **named).arguments
            return call(arguments.pop("self")._transport, handler, arguments)

        return cast(Method, send)

    return decorate


def _entries(rows: list[list[Any]]) -> list[Entry]:
    return list(map(Entry.of, rows))


def value_of(outcome: Outcome) -> Any:
    """Return an operation's value, or raise its problem."""
    if "problem" in outcome:
        kind = UsageError if outcome.get("is_input") else GpulaunchError
        raise kind(*outcome["problem"].split("\n"))
    return outcome["value"]


class LongOperation(Generic[T]):
    """Work on a machine, such as a transfer, in a process that outlives a dropped connection."""

    def __init__(self, transport: Transport, work: str, arguments: dict[str, Any]) -> None:
        self.index = transport.index
        self.progress: list[int] | None = None  # Bytes done, and in all.
        self._transport = transport
        self._work = work
        self._arguments = arguments
        self._name = ""  # Of its script, once it has been started.
        self._outcome: Outcome | None = None

    def start(self, prefix: str = "", preamble: str = "", secrets: str | None = None) -> Self:
        """Start it, after the shell text `preamble` and with the variables in the file `secrets`.

        A run passes its token as the `prefix` of the process's name, so that it ends with the run.
        """
        self._name = prefix + os.urandom(8).hex()
        agent = AgentClient(self._transport)
        agent.start_operation(self._name, self._work, self._arguments, preamble, secrets)
        return self

    def poll(self, timeout: float = 0.5) -> bool:
        """Return whether it has ended, starting it if need be. Raises if it has failed."""
        if not self._name:
            self.start()
        if not self._outcome:
            reply = AgentClient(self._transport).poll_operation(self._name, timeout)
            self._outcome, self.progress = reply["outcome"], reply["progress"]
        if self._outcome:
            value_of(self._outcome)
        return bool(self._outcome)

    def result(self, check: Callable[[], None] = lambda: None) -> T:
        """Wait for its result, and call `check` meanwhile. If that raises, the work is stopped."""
        while not self.poll():
            try:
                check()
            except Exception:
                self.stop()
                raise
        assert self._outcome
        return cast(T, self._outcome["value"])

    def stop(self) -> None:
        """End it, if it runs and the machine can be reached without connecting again."""
        agent = self._transport.agent_if_connected
        if agent and self._name and not self._outcome:
            with suppress(GpulaunchError, OSError):
                agent.stop(self._name)


class AgentClient:
    """Calls the operations of one machine's agent. Get one as `conn.agent` or `channel.agent`.

    A file error on the machine is an OSError here. `conn.agent` repeats a request whose reply was
    lost, so operations are safe to repeat unless they say otherwise. A `timeout` is how long the
    agent waits for news before it answers without any. `secrets` is the path of a run's secrets.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    # Commands. The launcher names each, and starting a name that is known does nothing.

    @_operation("exec.commands")
    def submit(self, name: str, command: Command) -> None:
        """Queue a command in a shell session."""

    @_operation("exec.commands")
    def spawn(
        self,
        name: str,
        text: str,
        session: int = 0,
        output: str | None = None,
        secrets: str | None = None,
        sweep: bool = False,
        tied: bool = False,
    ) -> None:
        """Start a script in a copy of a shell session's state.

        With `sweep`, nothing that it starts outlives it. With `tied`, it ends with this agent.
        """

    @_operation("exec.commands")
    def wait(
        self,
        name: str,
        offset: int,
        timeout: float,
        command: Command | None = None,
        script: Script | None = None,
    ) -> tuple[CommandProgress, bytes]:
        """Wait for the end, or for output past `offset`.

        A `command` is first submitted, and a `script` spawned. A script's output waits for its end.
        """

    @_operation("exec.commands")
    def exit_status(self, name: str) -> CommandStatus | None:
        """Return how a command ended, or None while it runs."""

    @_operation("exec.commands")
    def read_stderr(self, name: str) -> bytes:
        """Return the stderr of a command that was submitted with `split`."""

    @_operation("exec.commands")
    def latest_command(self) -> LatestCommand | None:
        """Return the last command that was submitted with a `latest` label."""

    @_operation("exec.commands")
    def stop(self, name: str) -> None:
        """End a script that `spawn` started, with all of its processes."""

    @_operation("exec.commands")
    def expire(self, name: str, session: int) -> None:
        """End a submitted command as if its time were up. It must have a time limit."""

    @_operation("exec.commands")
    def is_connected(self, name: str) -> bool:
        """Return whether any process of a script has a TCP connection."""

    @_operation("exec.commands")
    def enter_directory(self, name: str, text: str, session: int) -> None:
        """Queue `text` if the session stands in home, and wait for it unless the task is busy."""

    @_operation("exec.commands")
    def session_directory(self, session: int) -> str:
        """Return a shell session's current directory."""

    @_operation("exec.commands")
    def close_sessions(self) -> None:
        """End every shell session and whatever runs in it, and forget their state."""

    @_operation("exec.commands")
    def login_file(self, last_words: str) -> str:
        """Write a start-up file for a shell that stands where session 0 does. Returns its path."""

    @_operation("exec.logs")
    def read_logs(
        self,
        folder: str,
        offsets: dict[str, int],
        known_exits: list[str],
        command: str | None,
        secrets: str | None,
        timeout: float,
        final: bool = False,
    ) -> tuple[LogUpdate, bytes]:
        """Wait for log bytes past `offsets`, a worker's exit, or the command's end.

        Secrets are masked. With `final`, the writers have gone, and nothing is held back.
        """

    @_operation("exec.long_operations")
    def start_operation(
        self, name: str, work: str, arguments: dict[str, Any], preamble: str, secrets: str | None
    ) -> None:
        """Start the handler `work`, as "module.function", in a script. See `LongOperation`."""

    @_operation("exec.long_operations")
    def poll_operation(self, name: str, timeout: float) -> OperationProgress:
        """Wait for a long operation's end."""

    # Files.

    @_operation("files.filesystem")
    def file_kinds(self, paths: list[str]) -> list[str | None]:
        """Return what each path leads to: FOLDER, FILE (anything else), or None."""

    @_operation("files.filesystem", _entries)
    def scan(self, root: str, follow: bool = False) -> list[Entry]:
        """List `root` and all below it, parents first."""

    @_operation("files.filesystem")
    def match_paths(self, start: str, pattern: str) -> list[str]:
        """Return the path itself if it exists, or else those that it matches as a shell pattern."""

    @_operation("files.filesystem")
    def read(self, path: str) -> bytes:
        """Return a whole file, of up to 1 GiB."""

    @_operation("files.filesystem")
    def write(self, path: str, data: bytes = b"", mode: int | None = None) -> None:
        """Replace a file whole. By default it keeps its mode, and a link keeps leading to it."""

    @_operation("files.filesystem")
    def read_pieces(self, root: str, pieces: list[Extent]) -> bytes:
        """Return the bytes of one batch of a download, joined."""

    @_operation("files.filesystem")
    def write_pieces(
        self,
        root: str,
        pieces: Sequence[Piece],
        token: str,
        data: bytes = b"",
        confine: bool = False,
    ) -> None:
        """Store one batch of the transfer `token`. It appends, so it is not safe to repeat."""

    @_operation("files.filesystem")
    def abandon_transfer(self, token: str) -> None:
        """Remove the half file of a transfer that broke off."""

    @_operation("files.filesystem")
    def digests(self, paths: list[str]) -> list[str]:
        """Return each file's SHA-256."""

    @_operation("files.filesystem")
    def make_folders(self, paths: list[str]) -> None:
        """Make folders, with their parents."""

    @_operation("files.filesystem")
    def make_pipe(self, path: str) -> None:
        """Make a named pipe."""

    @_operation("files.filesystem")
    def claim_folder(self, path: str) -> str:
        """Make and return a new folder: the first of `path`, `path.01`, ... that is free."""

    @_operation("files.filesystem")
    def remove(self, paths: list[str]) -> None:
        """Delete files and whole folders. Those that are missing are no error."""

    @_operation("files.mirror")
    def differences(self, root: str, data: bytes) -> Spans:
        """Return which of the entries packed in `data` are missing from `root`, or differ."""

    @_operation("files.mirror")
    def mirror(self, root: str, version: str, data: bytes = b"") -> Mirrored | None:
        """Find the `differences`, remember the list as `version`, and delete what it has dropped.

        With no `data` the answer is for the remembered list, or None if that is another version.
        A dropped file stays if it was changed on the machine. What lies behind a link that was made
        on the machine is somebody's own, and is left alone.
        """

    @_operation("files.mirror")
    def modified_files(self, root: str) -> list[str]:
        """Return the mirrored files that have been changed or deleted on the machine."""

    @_operation("files.mirror")
    def edited_files(self, root: str, outdated: Spans) -> list[Edit]:
        """Return the machine's own work among the entries that `mirror` returned or dropped."""

    @_operation("files.mirror")
    def note_rewrites(self, root: str, since: str | None = None) -> None:
        """Put the changes to mirrored files down to a run: all, or those after the file `since`."""

    @_operation("files.results")
    def save_baseline(self, root: str, record: str) -> None:
        """Note what a folder holds in the file `record`, unless that exists."""

    @_operation("files.results", _entries)
    def changed_since_baseline(self, root: str, record: str) -> list[Entry]:
        """List the results that are new or different since `save_baseline`."""

    @_operation("files.results", _entries)
    def list_results(self, root: str, missing_ok: bool = False) -> list[Entry]:
        """List the files and links of a tree, in a form that is whole once the machine is gone."""

    @_operation("files.export")
    def export_run(self, request: ExportRequest) -> Export:
        """On a controller: return a run's changed records, and the sizes of its logs."""

    # The relay, by which machines pass a transfer on. It ends with its agent, so never retry these.

    @_operation("files.relay")
    def relay_open(
        self, name: str, root: str, pem: str, address: str, silence: float, confine: bool = False
    ) -> int:
        """Get ready to store a stream in `root`. Returns the port for a parent."""

    @_operation("files.relay")
    def relay_connect(self, name: str, children: list[Address]) -> list[bool]:
        """Connect to each (address, port), and return whether it could be reached."""

    @_operation("files.relay")
    def relay_feed(self, name: str, pieces: Sequence[Piece] | None, data: bytes = b"") -> None:
        """Take the next batch from the launcher, or None after the last."""

    @_operation("files.relay")
    def relay_close(self, name: str) -> bool:
        """Wait while the stream still moves. Returns whether all of it was stored."""

    # The machine.

    @_operation("host.machine")
    def clock(self) -> float:
        """Return the machine's time. As the cheapest operation, it also shows that it answers."""

    @_operation("host.machine")
    def free_port(self) -> int:
        """Return a TCP port that nothing uses."""

    @_operation("host.machine")
    def is_listening(self, port: int) -> bool:
        """Return whether something on the machine accepts connections on a port."""

    @_operation("host.machine")
    def halt(self) -> None:
        """End all that gpulaunch started on the machine, and nothing else."""

    @_operation("host.machine")
    def wipe(self) -> None:
        """Halt, and delete the job's folder."""

    @_operation("host.ssh_keys")
    def make_key(self, path: str) -> str:
        """Make an SSH key pair at `path`, unless there is one. Returns the public half."""

    @_operation("host.ssh_keys")
    def host_keys(self, address: str, port: int) -> list[str]:
        """Return the keys of the machine's sshd, each as "type key"."""

    @_operation("host.ssh_keys")
    def authorize(self, key: str, origin: str, command: str) -> None:
        """Let a key log in from the address `origin`, for a short time, to run `command`."""

    @_operation("host.ssh_keys")
    def add_managed_lines(self, path: str, lines: list[str]) -> None:
        """Put `lines` first in a user's file, in place of those that were added before."""

    @_operation("host.health")
    def health(self, has_gpus: bool, seconds: float, may_sudo: bool) -> Health:
        """Return the state of the disks, network devices and GPUs. nvidia-smi gets `seconds`."""

    @_operation("host.cuda")
    def cuda_status(self, seconds: float) -> CudaStatus:
        """Start CUDA in a new process, which gets `seconds`. A success is remembered."""

    @_operation("host.health")
    def postmortem(self, folder: str, secrets: str, age: float, may_sudo: bool) -> Postmortem:
        """Return what the logs do not show about an attempt that began `age` seconds ago."""

    @_operation("host.health")
    def gpu_use(self, seconds: float) -> SmiOutput:
        """Return each GPU's index, UUID, percentage of time in use, and MiB in use and in all."""

    @_operation("host.health")
    def listen_for_probes(self, address: str) -> int:
        """Accept connections for a short while, and only close them. Returns the port."""

    @_operation("host.health")
    def probe_ports(self, addresses: list[Address], seconds: float) -> list[str]:
        """Return, for each address and port, why it cannot be reached, or empty text."""

    @_operation("host.stacks")
    def stacks(self, folder: str, secrets: str) -> list[RankStack]:
        """Return the stack of each rank that has started. `folder` holds the attempt's logs."""

    @_operation("host.stacks")
    def newest_change(self, folders: list[str]) -> float:
        """Return when a file in one of the folders was last written, by the machine's clock."""

    # Disks and data.

    @_operation("host.disks")
    def has_local_disks(self) -> bool:
        """Return whether `scratch` has work. Most machines have none, and need not start it."""

    @_operation("host.disks")
    def are_mounted(self, points: list[str]) -> list[bool]:
        """Return whether something is mounted at each point."""

    @_long_operation("host.disks")
    def scratch(self) -> LongOperation[str | None]:
        """Move the scratch and data folders to the local disks. Returns where those are mounted."""

    @_long_operation("host.disks")
    def mount_data(self, serial: str, device: str, seconds: float) -> LongOperation[None]:
        """Mount the data disk's largest file system, waiting up to `seconds` for it to appear."""

    @_long_operation("host.disks")
    def mount_shared(self, source: str, options: str, seconds: float) -> LongOperation[None]:
        """Mount the shared file system. A new one takes minutes to resolve and to answer."""

    @_long_operation("storage.staging")
    def stage(self, config: BucketConfig, checksum: str) -> LongOperation[StagedData]:
        """Fetch a data set, unless the machine has this version of it."""

    @_operation("storage.staging")
    def clear_staged(self, size: int) -> list[int]:
        """Make way for a folder that the launcher sends. Returns the bytes to come, and free."""

    # Runs. `root` is the run's folder on the machine.

    @_operation("run.lifecycle")
    def open_run(self, root: str, pem: str, config: RunConfig) -> int:
        """Make the machine part of a run, and start its run daemon. Returns the daemon's port."""

    @_operation("run.lifecycle")
    def daemon_status(
        self, root: str, known: DaemonStatus | None, timeout: float
    ) -> Heartbeat | None:
        """Wait for a status other than `known`. Returns None if the run's state is gone."""

    @_operation("run.lifecycle")
    def can_reach(self, root: str, address: DaemonAddress, seconds: float) -> bool:
        """Return whether another machine's run daemon answers this one."""

    @_operation("run.lifecycle")
    def set_deadline(self, root: str, ask: float | None, end: float | None) -> None:
        """Set in how many seconds the stop file appears, and the processes end. None is never."""

    @_operation("run.lifecycle")
    def give_notice(self, root: str, seconds: float, returns: bool = False) -> None:
        """Say that the machine goes in `seconds`. One that `returns` only loses the run's state."""

    @_operation("run.lifecycle")
    def begin_attempt(
        self, root: str, config: AttemptConfig, now: float, workers: StandbyConfig | None = None
    ) -> None:
        """Tell the run daemon of an attempt, whose checkpoint folder is ready for the workers.

        Standby workers are dropped, unless they are these `workers`.
        """

    @_operation("run.lifecycle")
    def flush_checkpoint(self, root: str, attempt: int) -> None:
        """Wait, on machine 0, until the attempt's last save has been taken and copied."""

    @_operation("run.saving")
    def save_activity(self, root: str, attempt: int) -> SaveActivity:
        """Return the signs that an attempt's workers are saving, or are going to."""

    @_operation("run.lifecycle")
    def close_attempt(self, root: str, attempt: int, command: str) -> AttemptResult:
        """End an attempt's processes. No generation is taken of what they then leave."""

    @_operation("run.lifecycle")
    def keep_unconfirmed(self, root: str, attempt: int, paths: list[str]) -> None:
        """Keep these checkpoint files among the outputs, since a generation will replace them."""

    @_operation("run.lifecycle")
    def end_work(self, root: str, token: str) -> None:
        """End the run's attempt and its unfinished set-up. The run daemon stays."""

    @_operation("run.lifecycle")
    def close_run(self, root: str, token: str, is_collected: bool) -> None:
        """End all of the run. Its results stay, and so do its generations unless `is_collected`."""

    @_operation("run.lifecycle")
    def wipe_run(self, root: str, token: str) -> None:
        """Delete the run's state, to rehearse the loss of a machine that is not ours to destroy."""

    # A warm start.

    @_operation("run.standby")
    def early_imports(self, root: str, attempt: int, workers: int) -> list[str]:
        """Return the modules that all of an attempt's workers here could have imported early."""

    @_operation("run.standby")
    def start_standby(self, root: str, config: StandbyConfig, script: str, session: int) -> None:
        """Start an attempt's command, with workers that wait, in place of any that wait already.

        Does nothing if that attempt has begun, or if the machine is short of memory.
        """

    @_operation("run.standby")
    def standby_state(self, root: str, config: StandbyConfig, timeout: float) -> str:
        """Wait for these standby workers to leave the state STARTING, and return their state."""

    @_operation("run.standby")
    def release_standby(self, root: str, config: StandbyConfig) -> bool:
        """Let these standby workers go on. Returns False if they have been dropped."""

    @_operation("run.standby")
    def drop_standby(self, root: str, only: StandbyConfig | None = None) -> None:
        """End the run's standby workers, or `only` these, and leave no trace of them."""

    @_operation("run.compile_cache")
    def fetch_compile_cache(self, root: str, source: DaemonAddress) -> int:
        """Copy what torch.compile's cache lacks here from another machine. Returns the bytes."""

    # The container.

    @_operation("containers.images")
    def has_image(self, image: str) -> bool:
        """Return whether the login user's engine has this image, for the machine's architecture."""

    @_long_operation("containers.images")
    def pull_image(self, config: PullConfig) -> LongOperation[PulledImage]:
        """Get an image, unless the machine has it. A rented machine also gets an engine."""

    @_operation("containers.lifecycle")
    def start_container(self, config: ContainerConfig, run: str | None) -> Outcome:
        """Start the container, unless it runs. It ends with the `run` of this token, or the job.

        The outcome's value is a `StartedContainer`.
        """

    @_operation("containers.lifecycle")
    def leave_container(self) -> bool:
        """Forget an earlier run's container. Return whether that or the job had one."""

    # Checkpoints.

    @_operation("checkpoints.restore")
    def list_generations(self, root: str) -> BlobInventory:
        """Return the generations and blobs that the machine has."""

    @_operation("checkpoints.restore")
    def read_manifest(self, root: str, name: str) -> Manifest | None:
        """Return a generation's manifest."""

    @_operation("checkpoints.restore")
    def pin_blobs(self, root: str, blobs: list[str]) -> None:
        """Keep these blobs from being pruned, in place of those pinned before."""

    @_operation("checkpoints.restore")
    def gather_blobs(
        self, root: str, manifest: Manifest, sources: dict[str, list[DaemonAddress]]
    ) -> list[str]:
        """Fetch all of a generation, given where each blob is. Returns those still missing."""

    @_operation("checkpoints.restore")
    def prefetch_blobs(
        self, root: str, manifest: Manifest, sources: dict[str, list[DaemonAddress]]
    ) -> None:
        """Fetch what it can of a generation, until a gathering or a restore needs the machine."""

    @_operation("checkpoints.restore")
    def restore_generation(
        self, root: str, name: str | None, wanted: Sequence[ManifestRow], aside: str | None
    ) -> bool:
        """Make the checkpoint folder hold exactly these files of a generation.

        With `aside`, what it held is moved there. Returns whether that happened.
        """

    @_operation("run.erasing")
    def note_given_files(self, root: str, directory: str) -> None:
        """Note what the working folder holds after set-up, for `erase_earlier_runs`."""

    @_operation("run.erasing")
    def erase_earlier_runs(self, root: str, directory: str) -> None:
        """Delete all other runs' folders, and what those runs wrote in the working folder.

        If one has changed a file that set-up made, set-up counts as not done.
        """

    @_operation("run.working_folder")
    def find_leftovers(self, root: str, working: WorkingFolder) -> Leftovers:
        """List the checkpoints that the script has written outside the checkpoint folder.

        A run's first call notes what the working folder holds, so it comes before any attempt.
        """

    @_operation("run.working_folder", _entries)
    def closed_files(self, folder: str, paths: list[str]) -> list[Entry]:
        """Describe those of a folder's files that exist and are not open for writing."""

    @_operation("run.working_folder")
    def set_aside_leftovers(self, root: str, working: WorkingFolder, attempt: int) -> SetAside:
        """Move what `find_leftovers` lists out of the way of this attempt."""

    @_operation("run.working_folder")
    def check_checkpoint_dir(self, root: str, working: WorkingFolder) -> str | None:
        """Undo a link that an attempt has left. Returns why the folder cannot be used, if so."""

    @_operation("run.working_folder")
    def clear_checkpoint_dir(self, root: str, working: WorkingFolder) -> SetAside:
        """Move earlier runs' files out of the folder of --checkpoint-dir."""

    @_operation("run.working_folder")
    def link_checkpoint_dir(
        self, root: str, working: WorkingFolder, is_first_machine: bool
    ) -> None:
        """Make the folder of --checkpoint-dir the checkpoint folder, until the attempt's close."""

    @_long_operation("checkpoints.shared_fs")
    def link_shared_folders(
        self, root: str, shared: str, own: str, resume: bool, has_secrets: bool
    ) -> LongOperation[str]:
        """Put the run's folders on the shared file system. Returns where the checkpoints are."""

    @_long_operation("checkpoints.bucket")
    def open_checkpoint_store(
        self, root: str, config: BucketConfig, left_out: list[str]
    ) -> LongOperation[None]:
        """Prove that the machine can write to the store, and tell its run daemon how."""

    @_long_operation("checkpoints.uploader")
    def plan_checkpoint_upload(
        self, config: BucketConfig, manifest: Manifest
    ) -> LongOperation[UploadPlan]:
        """Return the manifest as it is or will be stored, and the blobs still to be sent."""

    @_long_operation("checkpoints.uploader")
    def upload_to_store(
        self, root: str, config: BucketConfig, sources: dict[str, str]
    ) -> LongOperation[None]:
        """Upload files, by their keys."""

    @_long_operation("checkpoints.uploader")
    def commit_checkpoint_upload(
        self, config: BucketConfig, manifest: Manifest
    ) -> LongOperation[None]:
        """Store a manifest whose blobs are all there."""

    @_long_operation("checkpoints.bucket")
    def mark_run_finished(self, config: BucketConfig) -> LongOperation[None]:
        """Mark the run as finished in the store."""

    @_long_operation("checkpoints.bucket")
    def find_stored_generation(
        self, config: BucketConfig, earlier: bool
    ) -> LongOperation[StoredGeneration | None]:
        """Return this run's newest generation, or the last other run's, and its address."""

    @_long_operation("checkpoints.bucket")
    def download_stored_generation(
        self, root: str, config: BucketConfig, manifest: Manifest
    ) -> LongOperation[None]:
        """Put a stored generation among the machine's."""
