"""The hint for an uncaught exception. The script is blamed only when nothing else may be."""

import re
from dataclasses import replace

from ..runs.record import RunRecord
from .cause import Cause
from .signatures import LogEnd

SCRIPT_HINT = "This is an error of the script. Mend it and run again."

# The first pattern that the exception's line matches counts.
_HINTS = (
    (
        r"no NVIDIA driver|No CUDA GPUs|not compiled with CUDA|driver .*(too old|insufficient)"
        r"|no kernel image|only supported with GPUs|doesn't have NCCL|No supported gpu backend"
        r"|GLIBC(XX)?_[\d.]+' not found|undefined symbol|cannot open shared object",
        "The machine's GPUs, driver or libraries do not suit this environment. "
        "`gpulaunch doctor {name}` shows what it has.",
    ),
    (
        r"invalid device ordinal|Duplicate GPU detected",
        "Each worker needs a GPU of its own. Check --nproc-per-node, and that the script picks its "
        "device by LOCAL_RANK.",
    ),
    ("CUDA error", "CUDA reports errors late. --env CUDA_LAUNCH_BLOCKING=1 shows the true line."),
    (
        r"nccl(System|Internal|UnhandledCuda)Error|NCCL error",
        "NCCL failed, which is often the machine's set-up. --env NCCL_DEBUG=INFO shows why.",
    ),
    (
        r"Too many open files|received 0 items of ancdata",
        "Workers get the machine's hard limit on open files. Raise `ulimit -Hn` there, or call "
        'torch.multiprocessing.set_sharing_strategy("file_system").',
    ),
    (
        r"EADDRINUSE|[Aa]ddress already in use",
        "Another process has that port: perhaps another of this machine's workers.",
    ),
    (
        r"InvalidGitRepositoryError|[Nn]ot a git repository|Command '\W*git\b|directory: 'git'",
        "The repository is not synced. Workers have its commit in GPULAUNCH_GIT_COMMIT.",
    ),
    (
        r"NoCredentialsError|GatedRepoError|(?i:api[_ ]key)|\b40[13] (Client Error|Unauth|Forb)",
        "The machines have none of this computer's logins. Pass a key with --secret NAME.",
    ),
    (
        r"^KeyError: '[A-Z][A-Z0-9]*_[A-Z0-9_]+'$",
        "If that is a variable of your shell, it does not reach the machines. Pass it with --env "
        "or --secret.",
    ),
    (
        r"^[\w.]*(Connection\w*Error|(Connect|Read)Timeout\w*|URLError|HTTP\w*Error|gaierror"
        r"|SSL\w*Error|CommError)\b|Network is unreachable|No route to host",
        "A connection failed. Check that the machine can reach that address, and that it is up.",
    ),
    (
        r"^FileNotFoundError|No such file or directory",
        "The machine has no such file. It has the synced folder, --data and what set-up has made; "
        "a replacement has only the checkpoint besides.",
    ),
    (
        r"^(OS|Permission|BlockingIO)Error|\[Errno \d+\]",
        "The machine's system refused. Check the path, its permissions and its disk there.",
    ),
    (
        r"DataLoader worker.*(killed by signal|exited unexpectedly)",
        "A data loader's process died. Suspect a lack of memory, or a crash in native code.",
    ),
    ("^KeyboardInterrupt", "Something sent it SIGINT. gpulaunch did not."),
)
_FRAME = re.compile(r'\s*File "(.+)", line \d+')
_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|(?=gpulaunch_training/))/?(\w+)")


def hint(end: LogEnd) -> str:
    """Return what to do about the exception with which a log ends."""
    if known := next((text for pattern, text in _HINTS if re.search(pattern, end.error)), None):
        return known
    files = [found[1] for found in map(_FRAME.match, end.lines) if found]
    if files and (library := _LIBRARY.match(files[-1])):
        return (
            f"It was raised inside {library[1]}. Check what the script gives it, and that the "
            "machine has the version that the script was written for."
        )
    return SCRIPT_HINT


def after_loss(record: RunRecord, cause: Cause) -> Cause:
    """Return the cause, with another hint if the script ran until a machine was lost."""
    before = (each for each in record.incidents if each["attempt"] == record.attempts - 2)
    was_lost = any(each["kind"] in ("lost", "notice") for each in before)
    has_saved = record.newest_generation not in (None, record.restored_generation)
    if cause.hint != SCRIPT_HINT or not was_lost or has_saved:
        return cause
    hint = (
        "The script ran until a machine was lost, so this may come from the restart. Check how it "
        "resumes: only its checkpoint folder is restored."
    )
    return replace(cause, hint=hint)
