"""Starting bash with the state that another shell saved.

A run or a login starts from a copy of that state. Start-up files are read in a shell that is thrown
away, so they cannot break a task.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import takewhile
from shlex import quote
from typing import IO

from ...common.protocol.frames import ShellProfile
from ...common.state_files import locked, write_private
from .processes import MARK

# How the launcher wants this machine's shells: a `ShellProfile`, as JSON.
PROFILE = "GPULAUNCH_PROFILE"

_HERE = os.path.dirname(os.path.abspath(__file__))
_BIN = os.path.normpath(f"{_HERE}/../../../bin")  # Where the launcher unpacks it, beside the agent.
_PRELUDE = os.path.join(_HERE, "shell.bash")
_CODE = os.path.normpath(f"{_HERE}/../../..")  # The folder that holds the agent's package.


def python_text(module: str, function: str) -> str:
    """Return a program that gives its arguments to a function of one of the agent's modules."""
    path = f"import sys; sys.path.insert(0, {_CODE!r})"
    return f"{path}; from {module} import {function}; {function}(*sys.argv[1:])"


_ENVIRONMENT = python_text(f"{__package__}.environment", "main")
_PROGRAM = f"{quote(sys.executable)} -I -S -c {quote(_ENVIRONMENT)}"
_TOOL = f'__gpulaunch_environment() {{ {_PROGRAM} "$@"; }}'
_TERMINAL_VARIABLES = "TERM COLUMNS LINES DISPLAY SSH_TTY SSH_CLIENT SSH_CONNECTION"
_START_UP_SECONDS = 90  # A new cloud disk loads each block when it is first read.
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def start(folder: str, mark: str, output: int | IO[bytes]) -> subprocess.Popen[bytes]:
    """Start a shell in the state saved in `folder`, which reads its commands from its input."""
    shell = subprocess.Popen(
        [_bash(), "--noprofile", "--norc", "-s"],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.DEVNULL,
        cwd=os.path.expanduser("~"),
        env={MARK: mark},  # All the rest is in the state, so what was unset stays unset.
        start_new_session=True,
    )
    tell(shell, f"source {quote(_state(folder))}\n{_TOOL}\n")
    return shell


def plain_state(is_interactive: bool = False) -> str:
    """Return the text that readies a shell which starts from no saved state, as in a container."""
    tidy = f"PATH=$PATH:{quote(_BIN)}" if is_interactive else f"__gpulaunch_tidy {quote(_BIN)}"
    return f"source {quote(_PRELUDE)}; {tidy}; {_TOOL}"


def tell(shell: subprocess.Popen[bytes], text: str) -> None:
    assert shell.stdin
    with suppress(BrokenPipeError):  # The runner learns of a dead shell when it reaps it.
        shell.stdin.write(text.encode(errors="surrogateescape"))
        shell.stdin.flush()


def evaluate(text: str, output: str, errors: str | None = None) -> str:
    """Return the line that runs `text` in the shell itself, where no syntax can spill out of it."""
    stderr = f"2>>{quote(errors)}" if errors else "2>&1"
    return f"builtin eval -- {quote(text)} </dev/null >>{quote(output)} {stderr}\n"


def syntax_error(text: str) -> bytes:
    """Return bash's complaint about a broken substitution, which corrupts bash 5.2's memory."""
    if not any(opening in text for opening in ("$(", "<(", ">(")):
        return b""
    script = text.encode(errors="surrogateescape")
    check = subprocess.run([_bash(), "-O", "extglob", "-n"], input=script, capture_output=True)
    return check.stderr if check.returncode else b""


def save_command(folder: str) -> str:
    """Return the line with which a shell writes its state, for `commit`."""
    return f"__gpulaunch_save {quote(_state(folder) + '.new')} 2>/dev/null || :"


def commit(folder: str) -> bool:
    """Make what `save_command` wrote the saved state, if it was written to its end."""
    new = _read(_state(folder) + ".new")
    # Removed, and replaced only when changed: ext4 writes out at once a file that replaces another.
    for leftover in (".new", ".new.names"):
        with suppress(FileNotFoundError):
            os.remove(_state(folder) + leftover)
    if not new.endswith(b"# whole\n"):
        return False
    for path, content in zip((_directory(folder), _state(folder)), new.split(b"\0", 1)):
        if content != _read(path):
            write_private(path, content)
    return True


def ensure_state(folder: str, mark: str) -> None:
    """Give a new shell session the state of a shell that has just started."""
    os.makedirs(folder, exist_ok=True)
    with locked(_state(folder) + ".lock"):
        if not os.path.exists(_state(folder)):
            _read_start_up_files(folder, mark)


def saved_directory(folder: str) -> str:
    directory = os.fsdecode(_read(_directory(folder)))
    return directory if os.path.isdir(directory) else os.path.expanduser("~")


def login_text(folder: str) -> str:
    """Return start-up text that gives an interactive shell the state saved in `folder`."""
    state = _state(folder)
    restore = f"source {quote(state)}" if os.path.exists(state) else _initial_state()
    return f"""\
[ ! -f ~/.bashrc ] || source ~/.bashrc
__gpulaunch_own=$(declare -p {_TERMINAL_VARIABLES} PS1 HISTFILE 2>/dev/null; alias -p; shopt -p)
{restore} 2>/dev/null
eval "$__gpulaunch_own"
{_TOOL}
"""


def _read_start_up_files(folder: str, mark: str) -> None:
    """Save the state of a new interactive shell.

    That shell is thrown away, so a start-up file that prints, prompts, hangs or becomes another
    shell costs only its own settings.
    """
    script = f"{_initial_state()}; {save_command(folder)}"
    # A login shell reads .bashrc only if a profile says so, and /etc/profile may reset PATH.
    bashrc = "[ ! -f ~/.bashrc ] || source ~/.bashrc"
    login = ["-l", "-i", "-c", f"{bashrc}; {_restore_path()} {script}"]
    plain = ["--norc", "-c", script]
    for options in (login if _profile()["login"] else ["-i", "-c", script], plain):
        with subprocess.Popen(
            [_bash(), *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE if options is plain else subprocess.DEVNULL,
            cwd=os.path.expanduser("~"),
            env={**os.environ, MARK: mark},
            start_new_session=True,
        ) as shell:
            try:
                errors = shell.communicate(timeout=_START_UP_SECONDS)[1]
            except subprocess.TimeoutExpired:
                os.killpg(shell.pid, signal.SIGKILL)
                errors = b"it timed out"
        if commit(folder):
            return
    raise OSError(f"bash could not save its state in {folder}: {os.fsdecode(errors)}")


def _restore_path() -> str:
    """Return text that puts back what the login shell had before and after the system's folders.

    A login bash may reset PATH. If bash is the user's shell, only what it has dropped is put back.
    """
    own = takewhile(lambda path: path not in _SYSTEM_FOLDERS, os.get_exec_path())
    is_bash = os.path.basename(os.environ.get("SHELL", "bash")) == "bash"
    lines = []
    for folder in map(quote, filter(None, own)):
        is_kept = f"[[ :$PATH: == *:{folder}:* ]] || " if is_bash else ""
        lines.append(f"{is_kept}PATH={folder}:$PATH;")
    rest = (quote(path) for path in os.get_exec_path() if path and path not in _SYSTEM_FOLDERS)
    last = [f"[[ :$PATH: == *:{folder}:* ]] || PATH=$PATH:{folder};" for folder in rest]
    return " ".join([*reversed(lines), *last])


def _initial_state() -> str:
    """Return the text that readies a new shell: the machine's variables and environment."""
    variables = [quote(f"{name}={value}") for name, value in _profile()["env"].items()]
    tidy = f"source {quote(_PRELUDE)}; __gpulaunch_tidy {quote(_BIN)} {' '.join(variables)}"
    activate = _profile()["activate"]
    return f"{{ {tidy}; {_TOOL}; eval {quote(activate)}; }}" if activate else tidy


def _profile() -> ShellProfile:
    profile: ShellProfile = json.loads(os.environ[PROFILE])
    return profile


def _bash() -> str:
    candidates = (os.path.join(folder, "bash") for folder in os.get_exec_path())
    return next((path for path in candidates if os.access(path, os.X_OK)), "/bin/bash")


def _state(folder: str) -> str:
    return os.path.join(folder, "state")


def _directory(folder: str) -> str:
    return os.path.join(folder, "directory")


def _read(path: str) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read()
    return b""
