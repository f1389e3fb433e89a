"""The user's command, in each of the ways that it can be written."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from ..errors import UsageError
from .document import Value
from .limits import LONGEST_COMMAND, LONGEST_WORD
from .text import CURLY_QUOTES, ODD_SPACES, UNSEEN, character_name

_PYTHON = re.compile(r"python[0-9.]*")
_ARGUMENT = re.compile(r"-|[+~]+\w|\w[\w.@/-]*=")  # An option, or an override as Hydra has them.
_PYTHON_OPTIONS_WITH_VALUE = ("-W", "-X")
# A quote that is never closed takes all the rest, so that the text is read only once.
_QUOTED = re.compile(r"""\\.|'[^']*'?|"(?:\\.|[^"\\])*"?""", re.DOTALL)
_WORD = re.compile(rf"(?:{_QUOTED.pattern}|[^ \t\n])+", re.DOTALL)
# Also comments, and all after the start of a here-document.
_INERT = re.compile(rf"{_QUOTED.pattern}|(?<![^ \t\n])#[^\n]*|<<.*", re.DOTALL)
# What a word processor makes of a space, a quote and the start of an option.
_DASHES = "\u2010-\u2015\u2212"
_TYPESET = rf"[{ODD_SPACES}{UNSEEN}]|(?<![^\s=])(?:[{CURLY_QUOTES}]|[{_DASHES}](?=-?[A-Za-z]))"
_LAUNCHERS = {"torchrun", "mpirun", "mpiexec", "torch.distributed.run", "torch.distributed.launch"}


@dataclass(frozen=True)
class Command:
    """The user's command, divided where the script's own arguments begin."""

    program: tuple[str, ...]  # All up to and including the script or module.
    arguments: tuple[str, ...] = ()
    # What was typed before the script, split off by `uv.py` and `launchers.py`:
    uv: tuple[str, ...] = ()  # `uv run` and its options.
    launcher: tuple[str, ...] = ()  # Such as `accelerate launch`.
    launcher_options: tuple[str, ...] = ()
    as_typed: tuple[str, ...] = ()  # With either of those: all words before the arguments.

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Command":
        """Parse `SCRIPT.py ARGS`, `-m MODULE ARGS`, `python ... ARGS` or `EXECUTABLE ARGS`."""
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
    def words(self) -> list[str]:
        """The whole command, to be shown."""
        return [*(self.as_typed or self.program), *self.arguments]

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
    def ignores_more_arguments(self) -> bool:
        """Whether it is `bash -c TEXT` or the like, with a text that uses no arguments."""
        is_shell = os.path.basename(self.program[-1]) in ("bash", "sh", "zsh", "dash")
        if not (is_shell and self.arguments and re.fullmatch("-[a-z]*c", self.arguments[0])):
            return False
        return not (self.arguments[2:] and re.search(r"\$\{?[@*1-9]", self.arguments[1]))

    @property
    def stem(self) -> str:
        if self.script:
            return PurePosixPath(self.script).stem
        return self.module.rpartition(".")[2] if self.module else "python"


def are_arguments(words: Sequence[str], folder: str) -> bool:
    """Return whether words cannot start a command in this folder, as `--lr` and `optim.lr=1`."""
    first, second = [*words, "", ""][:2]
    if first == "-m":  # Hydra's option for several runs, if an override follows.
        return "=" in second
    if re.match(r"[A-Z_][A-Z0-9_]*=", first) and not all(map(_ARGUMENT.match, words)):
        return False  # A variable before a command, which `Command.parse` explains.
    return bool(_ARGUMENT.match(first)) and not os.path.isfile(os.path.join(folder, first))


def split(text: str) -> list[str]:
    """Split a job file's command as a shell would. Raises ValueError for what needs a shell."""
    text = _QUOTED.sub(_unwrap, mend_continuations(text)).lstrip(" \t\n")
    bare = _QUOTED.sub("_", text)
    expanded = _QUOTED.sub(lambda m: re.sub(r"\\.", ".", m[0]) if m[0][0] == '"' else "_", text)
    # A line that starts with an option can only continue the line before it.
    found = re.search(r"[;&|<>\\]|\n(?![ \t]*(?:[-\n]|$))|(?<!\S)#", bare)
    found = found or re.search(r"""`|\$[\w{(@*#?!$]""", expanded)
    if found:
        raise ValueError(
            f"no shell reads the command, so {found[0]!r} would not work: quote it, move "
            "preparation to 'setup', or write bash -c '...'. Expected one program and its arguments"
        )
    # shlex takes the square of a word's length, and in double quotes keeps the \ of \$.
    return [_QUOTED.sub(_unquote, word) for word in _WORD.findall(text)]


def check_typing(value: Value, shell_text: str) -> None:
    """Refuse what looks like a space, a quote or an option, and to a shell is part of a word."""
    if found := re.search(_TYPESET, _INERT.sub("_", shell_text)):
        raise value.error(
            f"the text holds {character_name(found[0])}, as from a web page",
            "Retype it. If it is meant, put that word in straight quotes.",
        )


def mend_continuations(shell_text: str) -> str:
    """Drop the spaces after a \\ that ends a line: they cannot be seen, and end the command."""
    pattern = re.compile(rf"(\\[ \t]+\n)|{_INERT.pattern}", re.DOTALL)
    return pattern.sub(lambda part: "\\\n" if part[1] else part[0], shell_text)


def check_length(words: Iterable[str]) -> None:
    """Refuse a command whose words and variables, as NAME=VALUE, are too long to be started."""
    total = 0
    for word in words:
        size = len(word.encode(errors="replace"))
        total += size + 9  # With its end, and the pointer to it.
        if size > LONGEST_WORD:
            raise UsageError(
                f"the argument or variable {word[:20]!r}... is longer than {LONGEST_WORD:,} bytes",
                "Put the text in a file, and pass its path.",
            )
    if total > LONGEST_COMMAND:
        raise UsageError(f"the command and its variables take more than {LONGEST_COMMAND:,} bytes")


def _unwrap(part: re.Match[str]) -> str:
    if part[0][0] == '"':
        return re.sub(r"\\\n|(\\.)", r"\1", part[0])
    return "" if part[0] == "\\\n" else part[0]


def _unquote(part: re.Match[str]) -> str:
    mark, rest = part[0][0], part[0][1:]
    if mark == "\\":
        return rest
    if not (re.sub(r"\\.", "", rest) if mark == '"' else rest).endswith(mark):
        raise ValueError("No closing quotation")
    return re.sub(r'\\([$`"\\])', r"\1", rest[:-1]) if mark == '"' else rest[:-1]


def _is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def _python_length(words: Sequence[str]) -> int:
    """Count the words of a `python` command up to and including its script or module."""
    at = 1
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-m", "-c"):
        at += 2 if words[at] in _PYTHON_OPTIONS_WITH_VALUE else 1
    length = at + 2 if at < len(words) and words[at] in ("-m", "-c") else at + 1
    if length > len(words):
        raise UsageError(f"{shlex.join(words)} names no script or module to run")
    return length
