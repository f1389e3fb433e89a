"""A run as the user asked for it, with the rows of the settings that are not about renting."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..common.programs import SOURCES
from ..errors import UsageError
from ..records import stored_as
from . import kinds
from .command import Command
from .container import Container
from .document import Value
from .rental import PAID_CLOUDS, Rental
from .table import DATA, ENVIRONMENT, NO_FLAG, OWN, RECOVERY, REQUIRED, WHERE, WORKERS, setting

CLOUDS = ("local", "hosts", *PAID_CLOUDS)
LAUNCHERS = ("torchrun", "launch", "mpirun", "accelerate", "deepspeed", "none")
NCCL_PRESETS = ("default", "rings", "simple-rings", "efa-2019")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


def _parse_name(value: Value) -> str:
    try:
        return check_name(value.text())
    except UsageError as error:
        raise value.error(str(error)) from None


@dataclass(frozen=True)
class RunSpec:
    """All that is asked of one run. Times are seconds, and sizes are bytes."""

    # fmt: off
    name: str = setting(REQUIRED, kinds.Kind("name", _parse_name), OWN, "NAME",
        help="The job to make or reuse. [default: the script's stem]")
    command: Command = setting(REQUIRED, kinds.COMMAND, NO_FLAG,  # noqa: RUF009
        help="The script and its arguments: a list, or text that is split as a shell would.")
    workdir: str | None = setting(None, kinds.FOLDER, OWN,  # None: sync nothing.
        help="The folder to sync. [default: .]")
    sync_limit: int = setting(10**9, kinds.SIZE, OWN, help="The most to sync. [default: {default}]")

    cloud: str = setting("local", kinds.choice("cloud", CLOUDS), WHERE,
        help="Where the machines come from. [default: the job's own, or {default}]")
    hosts: tuple[str, ...] = setting((), kinds.HOSTS_FILE, WHERE,  # The file's lines.
        help="Your own machines, one a line. Implies --cloud hosts.")
    machines: int | None = setting(None, kinds.MACHINE_COUNT, WHERE,
        help="How many. A run also takes MIN:MAX, and goes on with as few as MIN. "
        "[default: all of the job's or the file's, or 1]")

    container: str | None = setting(None, kinds.CONTAINER_IMAGE, ENVIRONMENT,
        help="Run set-up and workers in this container image.")
    container_mount: tuple[str, ...] = setting((), kinds.MOUNTS, ENVIRONMENT,
        help="Let the container see this path of the machine. Repeatable.")
    container_option: tuple[str, ...] = setting((), kinds.ENGINE_OPTIONS, ENVIRONMENT,
        help="Add this option to `docker run`. Repeatable.")
    conda_env: str | None = setting(None, kinds.CONDA_ENV, ENVIRONMENT,
        help="A conda environment to enter, or a YAML file to make one from.")
    venv: str | None = setting(None, kinds.MACHINE_PATH, ENVIRONMENT,
        help="A virtual environment to enter, made if need be.")
    setup: str = setting("", kinds.SHELL_TEXT, ENVIRONMENT,
        help="Shell text to run first; skipped until its inputs change.")
    skip_setup: bool = setting(False, kinds.SWITCH, ENVIRONMENT, help="Do not run the set-up.")
    env: Mapping[str, str] = setting({}, kinds.VARIABLES, ENVIRONMENT,
        help="Set a variable. Repeatable.")
    secret: tuple[str, ...] = setting((), kinds.SECRETS, ENVIRONMENT,  # Names only, never values.
        help="Pass on a variable of this shell, masked. Repeatable.")
    micromamba_source: str = setting(SOURCES["micromamba"], kinds.DOWNLOAD, NO_FLAG,
        help="Where a machine without conda gets micromamba.")
    uv_source: str = setting(SOURCES["uv"], kinds.DOWNLOAD, NO_FLAG,
        help="Where a machine without uv gets it.")

    launcher: str = setting("torchrun", kinds.choice("launcher", LAUNCHERS), WORKERS,
        help="What starts the workers. [default: the command's own, or {default}]")
    nproc_per_node: int | None = setting(None, kinds.WORKER_COUNT, WORKERS,
        help="Workers on each machine. [default: its slots or GPUs, or 1]")
    nccl_preset: str = setting("default", kinds.choice("nccl_preset", NCCL_PRESETS), WORKERS,
        help="NCCL's settings, for old images.")
    horovod: bool = setting(False, kinds.SWITCH, WORKERS,
        help="Make `horovod.torch` and `horovod.keras` gpulaunch's own.")
    skip_checks: bool = setting(False, kinds.SWITCH, WORKERS,
        help="Do not check GPUs, disks and the network first.")
    allow_missing_gpus: bool = setting(False, kinds.SWITCH, WORKERS, earlier=True,
        help="Train even if rented GPUs do not work, on the CPU if need be.")

    data: str | None = setting(None, kinds.DATA_SOURCE, DATA,
        help="Put this at {data_dir}: a folder here, remote:PATH, an s3:// or oss:// folder or "
        "archive, or an https:// archive.")
    checkpoint_store: str | None = setting(None, kinds.STORE, DATA,
        help="An s3:// or oss:// folder for checkpoints and large results.")
    shared_dir: str | None = setting(None, kinds.SHARED_FOLDER, DATA,
        help="A folder that your hosts already share. They all use one checkpoint folder in it.")
    collect: tuple[str, ...] = setting((), kinds.MACHINE_PATHS, DATA,
        help="Also download this path or pattern. Repeatable.")
    collect_limit: int = setting(500 * 10**6, kinds.SIZE, DATA,
        help="The most to download from the working folder; with a store or --shared-fs, "
        "of all results. [default: {default}]")
    rclone_source: str = setting(SOURCES["rclone"], kinds.DOWNLOAD, NO_FLAG,
        help="Where a machine without rclone gets it.")
    s3_endpoint: str = setting("", kinds.ENDPOINT, NO_FLAG,
        help="The address of an S3 service other than AWS's.")
    oss_endpoint: str = setting("", kinds.ENDPOINT, NO_FLAG,
        help="The address at which the machines reach OSS.")

    controller: str = setting("auto", kinds.CONTROLLER, RECOVERY, earlier="local",
        help="Where the supervisor runs, so that this computer can be shut: on a small rented "
        "machine, or on your own host. [default: auto, which is cloud after `gpulaunch init`]")
    team_keys: tuple[str, ...] = setting((), kinds.PUBLIC_KEYS, RECOVERY,
        help="Let this SSH public key, or those in this file, log in to the controller. "
        "Repeatable.")
    auto_resume: bool = setting(True, kinds.SWITCH, RECOVERY, negatable=True, earlier=False,
        help="Save, stop and resume Trainer and Lightning scripts from outside. "
        "[default: {default}]")
    checkpoint_dir: str | None = setting(None, kinds.WORKING_SUBFOLDER, RECOVERY,
        help="The folder, within the working folder, in which the script already saves.")
    resume_args: tuple[str, ...] = setting((), kinds.ARGUMENTS, RECOVERY,
        help="Add these to the command whenever a checkpoint has been restored.")
    max_restarts: int = setting(0, kinds.COUNT, RECOVERY,
        help="Restarts of a script that fails. [default: {default}]")
    max_recoveries: int = setting(10, kinds.COUNT, RECOVERY,
        help="Losses of machines to recover from with no new checkpoint in between. "
        "[default: {default}]")
    recovery_timeout: float | None = setting(None, kinds.TIME, RECOVERY,
        help="The longest wait for a replacement. [default: 30m; on hosts, the reconnect time]")
    hang_timeout: float | None = setting(None, kinds.TIME_LIMIT, RECOVERY,
        help="Fail a script that makes no progress this long.")
    spares: int = setting(0, kinds.COUNT, RECOVERY,
        help="More machines to keep set up, ready to take over. They bill like the others.")
    save_time: float | None = setting(None, kinds.TIME, RECOVERY,
        help="How long a save takes, until one has been timed. The workers train through a "
        "notice only if that is known.")
    stop_signal: str = setting("", kinds.SIGNAL, RECOVERY,
        help="Send TERM, INT, HUP, USR1 or USR2 along with the stop file.")
    backup_limit: int = setting(10**9, kinds.SIZE, RECOVERY,
        help="Also copy checkpoints up to this size here. [default: {default}]")
    notify: tuple[str, ...] = setting((), kinds.NOTIFY_URLS, RECOVERY,  # Records have only labels.
        help="Tell this webhook, chat or mail URL what happens to the run. Repeatable.")
    # fmt: on

    rental: Rental = field(default_factory=Rental)
    max_time: float | None = None  # The rental's setting, which holds on every cloud.
    min_machines: int | None = None  # The MIN of `machines`. None: all.
    resumes_remotely: bool = False  # From its store, or its shared file system.
    buckets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # How to reach each.
    modules: tuple[str, ...] = ()  # What the command imports, to be checked before it starts.
    registry_user: str = ""  # These two are as in `Container`.
    pinned_image: str = ""
    notes: tuple[str, ...] = ()
    # The sweep of which the run is a trial. It then finds no files of earlier runs on its machines.
    sweep: str | None = None
    git_commit: str | None = None  # Of the synced folder.
    git_dirty: bool = False  # The synced files differ from that commit.
    # The folder on the client with the function that `job.call` sends.
    payload: str | None = field(default=None, metadata=stored_as("parcel"))

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.conda_env and self.venv:
            raise UsageError("--conda-env and --venv exclude each other")
        for name in self.secret:
            if name in self.env:
                raise UsageError(f"{name} is given both as a variable and as a secret")
        if self.launcher == "none" and (self.nproc_per_node or 1) > 1:
            raise UsageError(
                "--launcher none runs the command once a machine, so it takes no --nproc-per-node"
            )
        if self.launcher != "none" and self.command.is_launcher:
            raise UsageError(
                f"gpulaunch starts the workers itself, so leave {self.command.program[-1]} out",
                "Give only the script and its arguments, or pass --launcher none.",
            )
        if self.shared_dir and self.checkpoint_store:
            raise UsageError("--checkpoint-store and --shared-dir exclude each other")
        if self.spares and not self.max_recoveries:
            raise UsageError(
                "--spares would bill and never be used, with --max-recoveries 0",
                "Leave one of them out.",
            )
        if self.resume_args and self.command.ignores_more_arguments:
            raise UsageError(
                "--resume-args would go to the shell, and never reach the script",
                """Pass them on, as in: bash -c 'python train.py "$@"' bash""",
            )
        words = (*self.command.arguments, *self.resume_args)
        if self.data is None and any("{data_dir}" in word for word in words):
            raise UsageError("the command uses {data_dir}, but there is no --data")

    @property
    def takes_generations(self) -> bool:
        """Whether anything has a use for copies of the checkpoint."""
        return any(
            (self.max_recoveries, self.max_restarts, self.backup_limit, self.checkpoint_store)
        )

    @property
    def in_container(self) -> Container | None:
        """The container in which set-up and workers run, if any."""
        rest = (self.container_mount, self.container_option, self.registry_user, self.pinned_image)
        return Container(self.container, *rest) if self.container else None

    @property
    def may_install(self) -> bool:
        """Whether the run may bring software that new machines lack."""
        return bool(self.setup or self.conda_env or self.venv or self.command.uv or self.container)

    def resumed(self) -> "RunSpec":
        """Return the spec for an attempt that starts from a checkpoint."""
        arguments = (*self.command.arguments, *self.resume_args)
        return replace(self, command=replace(self.command, arguments=arguments))


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def check_name(name: str) -> str:
    """Return `name` if a job can have it, and raise UsageError if not."""
    if not is_name(name):
        raise UsageError(
            f"{name!r} cannot be a name",
            "Use up to 100 letters, digits, '.', '_' and '-', starting with a letter or a digit.",
        )
    return name


def name_from(text: str) -> str:
    """Return the valid name that is nearest to the text."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:100] or "job"
