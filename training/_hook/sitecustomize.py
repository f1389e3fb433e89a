"""Lets the launcher ask an unmodified Python script where it is, and whether it died in a save.

The worker shim puts this folder on PYTHONPATH, and Python imports this file as it starts. A thread
then sleeps on a named pipe and answers with the main thread's stack, so no system call of the
script is interrupted. It also adapts libraries as the script imports them (`_AFTER_IMPORT`),
and is where a standby worker waits, so that its script still starts as any other does.
Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import io
import os
import signal
import sys
from contextlib import nullcontext, suppress
from importlib import import_module
from types import FrameType, ModuleType, TracebackType

TYPE_CHECKING = False  # typing is slow to import.
if TYPE_CHECKING:
    from typing import Any

# Once the script has imported the module on the left, the function of gpulaunch_training on the
# right is called with it. A module may have several rows. Other scripts import none of this.
_AFTER_IMPORT: list[tuple[str, str]] = [
    ("argparse", "_local_rank:adapt_argparse"),
    ("argparse", "_separate_copies:note_launcher"),
    ("mlflow.tracking.client", "_trackers:adapt_mlflow"),
    ("multiprocessing.popen_spawn_posix", "_rendezvous:adapt_spawn"),
    ("subprocess", "_rendezvous:adapt_subprocess"),
    ("torch", "_training_start:mark_import"),
    ("torch._inductor.codecache", "_compile_cache:note_folder"),
    ("torch.autograd", "_training_start:watch_backward"),
    ("torch.distributed.distributed_c10d", "_separate_copies:watch_groups"),
    ("torch.distributed.rendezvous", "_rendezvous:adapt_rendezvous"),
    ("wandb", "_trackers:adapt_wandb"),
    ("transformers.trainer", "auto_resume.transformers:install"),
    ("lightning.pytorch.trainer.trainer", "auto_resume.lightning:install"),
    ("pytorch_lightning.trainer.trainer", "auto_resume.lightning:install"),
    ("lightning.pytorch.trainer.trainer", "_lightning_defaults:adapt_trainer"),
    ("pytorch_lightning.trainer.trainer", "_lightning_defaults:adapt_trainer"),
]

# A Python that the script has started finds this folder by another spelling, and gets only these.
_IS_CHILD = f"{os.path.dirname(__file__)}/." in os.environ.get("PYTHONPATH", "").split(os.pathsep)
if _IS_CHILD:
    _AFTER_IMPORT = [
        ("multiprocessing.popen_spawn_posix", "_rendezvous:adapt_spawn"),
        ("subprocess", "_rendezvous:adapt_subprocess"),
        ("torch.distributed.rendezvous", "_rendezvous:wrap_store"),
    ]

_early: Any = None  # The script's `EarlyImports`.

_MOST_FRAMES = 60
_SAVING = r"(?:\w*_)?(?:save|savez|dump|write|tofile)(?:_\w*)?"  # The name of a function.


def _listen(stem: str) -> None:
    faulthandler.enable()  # A crash then leaves a traceback.
    for part in ("ask", "dump"):
        with suppress(FileNotFoundError):  # An earlier Python of the same rank may have left it.
            os.remove(f"{stem}.{part}")
    with open(f"{stem}.pid", "w") as file:
        file.write(str(os.getpid()))
    dump = os.open(f"{stem}.dump", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    # SIGURG is for when C code holds the interpreter's lock. Unhandled, it does nothing.
    faulthandler.register(signal.SIGURG, dump, all_threads=False)
    faulthandler.register(signal.SIGTERM, dump, all_threads=False, chain=True)
    os.mkfifo(f"{stem}.ask", 0o600)
    pipes = [os.open(f"{stem}.ask", os.O_RDWR)]

    def let_go() -> None:
        for pipe in pipes:
            faulthandler.unregister(signal.SIGURG)
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                faulthandler.unregister(signal.SIGTERM)
            with suppress(OSError):
                os.close(pipe)
        pipes.clear()

    os.register_at_fork(after_in_child=let_go)
    # The thread inherits this mask, so the script's signals never go to it.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(_answer, (stem, pipes[0], _thread.get_ident()))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _answer(stem: str, pipe: int, main: int) -> None:
    with suppress(OSError):
        while os.read(pipe, 4096):
            with suppress(Exception):
                # Not JSON: an import here could wait for one in which the script is stuck.
                with open(f"{stem}.draft", "w") as file:
                    file.write(ascii({"frames": _frames(main), "collectives": _collectives()}))
                os.replace(f"{stem}.draft", f"{stem}.stack")


def _frames(thread: int) -> list[tuple[str, int, str]]:
    """The outermost first."""
    frames, frame = [], sys._current_frames().get(thread)
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[:_MOST_FRAMES][::-1]


def _collectives() -> int | None:
    """How many this rank has begun, if torch.distributed is up and will say."""
    with suppress(Exception):
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        return sum(int(g._get_sequence_number_for_group()) for g in groups) if groups else None
    return None


def _watch_saves(stem: str) -> None:
    """A save that raises closes its file as a good one does. Only the traceback tells which."""
    earlier, process = sys.excepthook, os.getpid()

    def note(trace: TracebackType | None) -> None:
        with suppress(Exception):
            while trace and not _is_saving(trace.tb_frame, trace.tb_lineno):
                trace = trace.tb_next
            if trace and os.getpid() == process:
                os.replace(f"{stem}.saves", f"{stem}.torn")

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        note(trace)
        earlier(kind, error, trace)

    with suppress(FileNotFoundError):  # Or a script that tries again could never save.
        os.remove(f"{stem}.torn")
    # Made now and renamed then, since a full disk is the likeliest cause.
    open(f"{stem}.saves", "w").close()
    sys.excepthook = hook
    atexit.register(lambda: note(getattr(sys, "last_traceback", None)))  # If ours is replaced.


def _is_saving(frame: FrameType, line: int) -> bool:
    """Whether it is in a function or a call that saves, or in the `with` of a checkpoint file."""
    import ast
    import linecache
    import re

    lines = linecache.getlines(frame.f_code.co_filename)
    is_named = re.fullmatch(_SAVING, frame.f_code.co_name)
    if is_named or re.search(rf"(?<!\w){_SAVING}\(", "".join(lines[line - 1 : line])):
        return True
    files = {name for name, value in frame.f_locals.items() if _is_checkpoint_file(value)}
    return any(
        getattr(item.optional_vars, "id", "") in files
        for node in (ast.walk(ast.parse("".join(lines))) if files else ())
        if isinstance(node, ast.With) and node.lineno <= line <= (node.end_lineno or 0)
        for item in node.items
    )


def _is_checkpoint_file(value: object) -> bool:
    if not issubclass(type(value), io.IOBase):
        return False
    name, mode = (str(getattr(value, key, "")) for key in ("name", "mode"))
    folder = os.path.join(os.path.realpath(os.environ["GPULAUNCH_CHECKPOINT_DIR"]), "")
    return os.path.realpath(name).startswith(folder) and bool(set(mode) & set("wax+"))


class _ImportWatcher:
    """Finds the modules of `_AFTER_IMPORT` as Python would, and gives them a `_NotifyingLoader`."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> Any:
        is_followed = _early and _early.follows(name)
        if not (is_followed or any(name == watched for watched, _ in _AFTER_IMPORT)):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _NotifyingLoader(spec)
                return spec
        return None


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs, then calls `_AFTER_IMPORT`'s rows."""

    def __init__(self, spec: Any) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        with _early.importing(self._spec.name) if _early else nullcontext():
            self._loader.exec_module(module)
        for watched, target in _AFTER_IMPORT:
            if watched == self._spec.name:
                home, function = target.split(":")
                try:
                    getattr(import_module(f"gpulaunch_training.{home}"), function)(module)
                except Exception as error:  # The script must run all the same.
                    if not _IS_CHILD:  # Its output may be the script's input.
                        sys.stderr.write(f"gpulaunch: warning: cannot adapt {watched}: {error!r}\n")


def _step_aside() -> None:
    """The script and its children see the search path, and the sitecustomize, that they would."""
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    paths = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    rest = [path for path in paths if path not in (here, f"{here}/.")]
    if any(rest):
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        sys.modules["_gpulaunch_hook"] = ours


def _wait_if_standby(stem: str) -> None:
    may_run = not os.path.exists(os.path.join(os.path.dirname(stem), "standby"))
    try:
        may_run = may_run or import_module("gpulaunch_training._standby").wait(stem)
    finally:  # Python would print an exception from here, and then run the script.
        if not may_run:
            os._exit(os.EX_TEMPFAIL)


if __name__ == "sitecustomize":
    # Auto-resume has stopped a shell script's training, so its later steps have no finished model.
    if not _IS_CHILD and os.path.exists(os.environ.get("GPULAUNCH_STOPPED_MARK", "")):
        os._exit(os.EX_TEMPFAIL)
    if _stem := os.environ.pop("GPULAUNCH_STACKS", ""):
        with suppress(Exception):  # A full disk, say, must not keep the script from starting.
            _early = import_module("_gpulaunch_early_imports").EarlyImports(_stem)
            import_module("_gpulaunch_quick_exit").install(_stem)  # Before reads are watched.
            import_module("_gpulaunch_stop_reads").StopFileReads(_stem).watch()
            _watch_saves(_stem)
            _listen(_stem)
    sys.meta_path.insert(0, _ImportWatcher())
    try:
        _step_aside()
    finally:  # The user's own sitecustomize may raise.
        if _early:
            _early.begin()
        if _stem:
            _wait_if_standby(_stem)
        if _early:
            _early.check_script()
