"""The user's command, in each of the ways that it can be written."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from ..errors import UsageError

_PYTHON = re.compile(r"python[0-9.]*")
_PYTHON_OPTIONS_WITH_VALUE = ("-W", "-X")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_LAUNCHERS = {"torchrun", "mpirun", "mpiexec", "torch.distributed.run", "torch.distributed.launch"}


@dataclass(frozen=True)
class Command:
    """`program` is all up to and including the script or module; `arguments` are the script's."""

    program: tuple[str, ...]
    arguments: tuple[str, ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Command":
        """From `SCRIPT.py ARGS`, `-m MODULE ARGS`, `python ... ARGS` or `EXECUTABLE ARGS`."""
        if not words or not words[0]:
            raise UsageError("there is no command to run", "For example: gpulaunch run -- train.py")
        if words[0] == "-m" or words[0].endswith(".py"):
            words = ["python", *words]
        elif words[0].startswith("-"):
            raise UsageError(
                f"the command cannot start with {words[0]}",
                "Options for gpulaunch go before the --, and the script comes first after it.",
            )
        elif re.match(r"[A-Za-z_]\w*=", words[0]):
            name = words[0].partition("=")[0]
            raise UsageError(f"the command cannot set {name}", f"Use --env {name}=VALUE.")
        length = _python_length(words) if _is_python(words[0]) else 1
        return cls(tuple(words[:length]), tuple(words[length:]))

    @property
    def module(self) -> str | None:
        return self.program[-1] if self.program[-2:-1] == ("-m",) else None

    @property
    def script(self) -> str | None:
        """The file that holds the code, or the executable's name."""
        return None if self.program[-2:-1] in (("-m",), ("-c",)) else self.program[-1]

    @property
    def is_python(self) -> bool:
        return _is_python(self.program[0])

    @property
    def is_launcher(self) -> bool:
        return (self.module or os.path.basename(self.program[0])) in _LAUNCHERS

    @property
    def stem(self) -> str:
        if self.script:
            return PurePosixPath(self.script).stem
        return self.module.rpartition(".")[2] if self.module else "python"


def split(text: str) -> list[str]:
    """Split a job file's command as a shell would. Raises ValueError for what needs a shell."""
    text = text.strip().replace("\\\n", "")
    outside = _QUOTED.sub(lambda m: m[0].replace("\\$", "") if m[0][0] == '"' else "_", text)
    bare = _QUOTED.sub("_", text)
    # A line that starts with an option can only continue the line before it.
    found = re.search(r"[;&|<>`]|\n(?!\s*-)|(?<!\S)#", bare) or re.search(r"\$[\w{(]", outside)
    if found:
        raise ValueError(
            f"no shell reads the command, so {found[0]!r} would not work: quote it, move "
            "preparation to 'setup', or write bash -c '...'. Expected one program and its arguments"
        )
    return shlex.split(text)


def _is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def _python_length(words: Sequence[str]) -> int:
    at = 1
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-m", "-c"):
        at += 2 if words[at] in _PYTHON_OPTIONS_WITH_VALUE else 1
    length = at + 2 if words[at : at + 1] in (["-m"], ["-c"], ("-m",), ("-c",)) else at + 1
    if length > len(words):
        raise UsageError(f"{shlex.join(words)} names no script or module to run")
    return length
