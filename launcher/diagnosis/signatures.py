"""What known failures look like in a rank's log."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from ..lines import LineSplitter, printable

PEER, TIMEOUT, JOIN_TIMEOUT = "peer", "timeout", "join_timeout"  # What another rank's fault causes.

_MOST_LINES = 12


@dataclass(frozen=True)
class Signature:
    """A known kind of failure, and the pattern of the line that shows it."""

    kind: str
    pattern: str
    hint: str = ""


# The first that matches counts.
_SIGNATURES = (
    Signature(
        "gpu_fault",
        r"uncorrectable (ECC|NVLink) error|cudaErrorECCUncorrectable|fallen off the bus"
        r"|GPU is lost|GPU requires reset",
        "The GPU is faulty, not the script. Reboot or replace that machine.",
    ),
    Signature(
        "cuda_out_of_memory",
        r"(CUDA|HIP)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED"
        r"|Cuda failure (2 )?'out of memory'",
        "Lower the batch size, or use activation checkpointing. `gpulaunch doctor {name}` lists "
        "other processes that hold GPU memory.",
    ),
    Signature(
        "cuda_unavailable",
        r"system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY|cudaErrorSystemNotReady"
        r"|NVIDIA driver on your system is too old|rented with GPUs, and torch sees none",
        "Check that torch is built for a CUDA that the driver serves, that CUDA_VISIBLE_DEVICES "
        "hides no GPU, and that Fabric Manager runs on a machine with NVSwitch.",
    ),
    Signature(
        "cuda_libraries",
        r"CUDNN_STATUS_SUBLIBRARY_(LOADING_FAILED|VERSION_MISMATCH)|cuDNN version incompatibility"
        r"|CUBLAS_STATUS_INVALID_VALUE",
        "Another cuDNN or cuBLAS may be hiding torch's own. Try with --env LD_LIBRARY_PATH=",
    ),
    Signature(
        "shared_memory",
        r"(insufficient|out of) shared memory|unable to (write to file|allocate shared memory)"
        r".*(</torch_|\(shm\))|shared memory segment /dev/shm",
        "/dev/shm is full. Enlarge it, or use fewer data loader workers or smaller batches.",
    ),
    Signature(
        "disk_full",
        r"No space left on device|Disk quota exceeded",
        "Free some space there, keep fewer checkpoints, or ask for a larger --disk-size.",
    ),
    Signature(
        "out_of_memory",
        r"^MemoryError|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
        r"|(?<!\[Errno 12\] )Cannot allocate memory|_ArrayMemoryError",
        "Use fewer data loader workers or smaller batches, or a machine with more memory.",
    ),
    Signature(
        "out_of_memory",
        r"\[Errno 12\] Cannot allocate memory",
        "With EFA, a data loader cannot fork once the huge pages are used up: pass "
        "--env FI_EFA_USE_HUGE_PAGE=0. Otherwise use fewer data loader workers, or a machine with "
        "more memory.",
    ),
    Signature(
        "checkpoint_mismatch",
        r"auto-resume cannot go on: ",
        "It would repeat or skip data. Run it as it was with --resume, start over with --fresh, "
        "or leave resuming to the script with --no-auto-resume.",
    ),
    Signature(
        "import_error",
        r"^ModuleNotFoundError: gpulaunch does not provide horovod\.",
        "Only a real Horovod has that, and it needs --launcher mpirun.",
    ),
    Signature(
        "import_error",
        r"^ModuleNotFoundError: No module named 'horovod'",
        "Pass --horovod, and gpulaunch's own is used. There is nothing to install.",
    ),
    Signature(
        "import_error",
        r"^(ModuleNotFoundError|ImportError)\b|: No module named ",
        "Install it with --setup, or choose the environment with --conda-env or --venv.",
    ),
    Signature(
        JOIN_TIMEOUT,
        r"DistStoreError|waiting for clients|client socket has timed out|wait timeout after"
        r"|store->get\('.*'\) got error|Timed out initializing process group",
    ),
    Signature(
        TIMEOUT,
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (send|recv)"
        r"|failed to pass monitoredBarrier|watchdog got stuck|Application timeout caused pair",
    ),
    Signature(
        PEER,
        r"remote process exited|ncclRemoteError|DistNetworkError|gloo/transport|Gloo connectFull"
        r"|NCCL communicator was aborted|HorovodInternalError|Horovod has been shut down"
        # A bare reset may be the script's own download.
        r"|(RuntimeError|Dist\w+Error|NCCL WARN).*(Connection (closed|reset) by|Broken pipe)"
        r"|dump signal|[Ff]ailed to recv, got 0 bytes",
    ),
)

_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(: .*|:)?$")
_NOISE = re.compile(r"^\s*(frame #\d+:|[\^~]+$|Extension modules:|Exception raised from|$)")
_NATIVE_END = re.compile(r"^Fatal Python error|terminate called|Watchdog caught|what\(\):")
_HEADING = "Traceback (most recent call last):"
_GROUP_HEADING = f"+ Exception Group {_HEADING}"
_GUTTER = re.compile(r" +([|+]) ?")
_GROUP_ERROR = re.compile(r"\(\d+ sub-exceptions?\)$")
_CHAINED = "During handling of the above", "The above exception was the direct cause"


@dataclass(frozen=True)
class LogEnd:
    """What the end of one log shows."""

    lines: list[str]  # What to show.
    error: str = ""  # The line that says most.
    signature: Signature | None = None
    has_raised: bool = False  # The log ends with an uncaught exception.
    goes_on: bool = False  # More was printed after it, so it may have been caught.

    @property
    def kind(self) -> str:
        return self.signature.kind if self.signature else ""


def read(log: bytes) -> LogEnd:
    """Find what ended a process. An error that it survived long ago does not count."""
    splitter = LineSplitter()
    every = (_RANK_PREFIX.sub("", line) for line in [*splitter.feed(log), *splitter.finish()])
    lines = [line[:1000] for line in _ungrouped(every) if not _NOISE.match(line)]
    start, end = _last_traceback(lines)
    native = next((n for n in range(end + 1, len(lines)) if _NATIVE_END.search(lines[n])), None)
    # Libraries may print a few warnings as the process goes down.
    after = lines[end + 1 : native]
    if start >= 0 and len(after) <= 25 and not any(map(_is_work, after)):
        signature, line = _match([*lines[end:][:8], *_earlier_errors(lines, start)])
        shown = _shorten(lines[start : end + 1 + min(2, len(after))])
        return LogEnd(shown, line or lines[end], signature, has_raised=True, goes_on=bool(after))
    if native is not None:
        signature, line = _match(lines[max(0, native - 3) :])
        return LogEnd([line] if signature else _crash(lines[native:]), line, signature)
    signature, line = _match(lines[-3:])
    return LogEnd(lines[-8:], line, signature)


def efa_trouble(log: bytes) -> list[str]:
    """Return what NCCL said of its network plug-in before it fell back to sockets."""
    pattern = rb"^.*?NCCL ((?:WARN NET/OFI|INFO NET/Plugin|INFO Using network Socket).{0,200})"
    said = (line.decode(errors="replace") for line in re.findall(pattern, log, re.MULTILINE))
    return [f"NCCL {printable(line)}" for line in dict.fromkeys(said)][-5:]


def hint_for(kind: str) -> str:
    return next(signature.hint for signature in _SIGNATURES if signature.kind == kind)


def _ungrouped(lines: Iterable[str]) -> Iterator[str]:
    """Turn each exception group into a plain traceback, ending in the member that says most."""
    rest = iter(lines)
    for line in rest:
        while line.endswith(_GROUP_HEADING):
            parts: list[list[str]] = [[]]
            for line in chain(rest, [""]):
                if not (found := _GUTTER.match(line)):
                    break
                if found[1] == "+":
                    parts.append([])
                else:
                    parts[-1].append(line[found.end() :])
            yield from _flattened(parts[0], parts[1:])
        yield line


def _flattened(group: list[str], members: list[list[str]]) -> Iterator[str]:
    def error(member: list[str]) -> int:
        return max(_last_traceback(member)[1], 0)

    def priority(member: list[str]) -> int:
        kind = (_match(member[error(member) :][:1])[0] or Signature("", "")).kind
        return 2 if kind in (PEER, TIMEOUT, JOIN_TIMEOUT) else 0 if kind else 1

    leaves = [m for m in members if m and _EXCEPTION.match(m[error(m)])]
    leaves = [m for m in leaves if not _GROUP_ERROR.search(m[error(m)])]
    yield _HEADING
    if not leaves:
        yield from group
        return
    leaf = min(leaves, key=priority)
    yield from (line if line.startswith(" ") else f"  {line}" for line in group)
    yield from leaf[_last_traceback(leaf)[0] + 1 :]


def _match(lines: Sequence[str]) -> tuple[Signature | None, str]:
    pairs = ((s, line) for s in _SIGNATURES for line in lines if re.search(s.pattern, line))
    return next(pairs, (None, ""))


def _last_traceback(lines: Sequence[str]) -> tuple[int, int]:
    """Return where it starts, and the line that names the exception."""
    starts = [
        n
        for n, line in enumerate(lines)
        if line.endswith(_HEADING)
        and not (n and lines[n - 1].startswith(("Exception ignored", "Error in atexit")))
    ]
    # A syntax error in the script itself has no heading.
    starts = starts or [n for n, line in enumerate(lines) if re.match(r'  File ".*\d$', line)][-1:]
    for start in reversed(starts):
        for end in range(start + 1, len(lines)):
            if not lines[end].startswith(" ") and _EXCEPTION.match(lines[end]):
                return start, end
    return -1, -1


def _earlier_errors(lines: Sequence[str], start: int) -> list[str]:
    """The exception from which the last one followed, if it tells of a full disk or the like."""
    if start and lines[start - 1].startswith(_CHAINED):
        end = _last_traceback(lines[:start])[1]
        signature = _match(lines[end : end + 1])[0]
        if signature and signature.kind != "import_error":
            return [lines[end]]
    return []


def _is_work(line: str) -> bool:
    """A progress bar is none: it draws itself once more as the process goes down."""
    is_bar = re.search(r"%\||(it/s|s/it)[],]", line)
    return not is_bar and bool(re.match(r"\W*(step|epoch|iter\w*)\W*\d", line, re.IGNORECASE))


def _crash(lines: Sequence[str]) -> list[str]:
    """Of faulthandler's threads, the one that crashed."""
    current = next((n for n, line in enumerate(lines) if line.startswith("Current thread")), None)
    first = next((n for n, line in enumerate(lines) if re.match("(Current t|T)hread 0x", line)), 3)
    frames = [] if current is None else lines[current + 1 :]
    count = next((n for n, line in enumerate(frames) if not line.startswith(" ")), len(frames))
    return [*lines[: min(first, 4)], *frames[: min(count, 8)]]


def _shorten(lines: Sequence[str]) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return list(lines)
    kept = _MOST_LINES - 4
    return [*lines[:3], f"  ... {len(lines) - 3 - kept} lines ...", *lines[-kept:]]
