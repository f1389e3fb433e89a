"""The kinds of value that a setting can have, and how each is read."""

import ipaddress
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ..errors import UsageError
from . import command, conda, container, hosts, public_keys, storage, units
from .document import Value
from .limits import MOST_MACHINES, MOST_WORKERS
from .text import hyphenated, unix_lines

OFF = ("none", "never", "off", "no", "false")
STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")

_WORD = re.compile(r"[A-Za-z0-9][\w.-]{0,127}", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# The launcher owns the first kind, and bash will not assign to the second.
_RESERVED = re.compile(
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|GPULAUNCH_\w+"
    r"|E?UID|PPID|SHELLOPTS|BASHOPTS|BASH_VERSINFO"
)


class Kind(NamedTuple):
    """A kind of value, such as a size or a switch."""

    form: str  # The name of its definition in the JSON Schema; see scripts/schema.py.
    parse: Callable[[Value], Any]  # Raises UsageError.
    metavar: str = ""
    unit: str = ""  # Of a plain number that is passed to `Job.launch`.
    adds_up: bool = False  # Its flag can be repeated, and adds to the job file and the config.


def choice(form: str, words: Sequence[str]) -> Kind:
    """Make the kind whose value is one of these words."""
    return Kind(form, lambda value: value.choice(words), "|".join(words))


def variable_name(value: Value, name: str) -> str:
    """Return `name` if the user may set a variable of that name."""
    if not _VARIABLE.fullmatch(name):
        raise value.error(
            f"{name!r} cannot be the name of a variable",
            "Use letters, digits and '_', and do not start with a digit.",
        )
    if _RESERVED.fullmatch(name):
        raise value.error(f"{name} is set by gpulaunch or by the shell, and cannot be changed")
    return name


def _of_text(parser: Callable[..., Any], **bounds: int) -> Callable[[Value], Any]:
    """Adapt a parser that takes text and raises ValueError."""
    return lambda value: value.parse(partial(parser, **bounds))


def _machines(text: str) -> tuple[int, int]:
    """Parse N, or MIN:MAX."""
    counts = [units.whole(part, most=MOST_MACHINES) for part in text.split(":", 1)]
    if counts != sorted(counts):
        raise ValueError("expected MIN:MAX with the smaller number first")
    return counts[0], counts[-1]


def _gpus(text: str) -> str:
    text = re.sub(r" ?[xX] ?(?=[1-9][0-9]?$)", ":", " ".join(text.split()))
    match = re.fullmatch(r"(?:([A-Za-z][A-Za-z0-9_ -]{0,63}?) ?(?::|$))? ?([1-9][0-9]?)?", text)
    if not match or not any(match.groups()) or (match[1] or "").lower() in units.SWITCHES:
        raise ValueError("expected a GPU and how many each machine has, such as H100:8")
    return ":".join(filter(None, match.groups()))


def _stop_signal(text: str) -> str:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    if name not in (*STOP_SIGNALS, "SIGNONE"):
        raise ValueError(f"expected one of {', '.join(STOP_SIGNALS)}, or none")
    return name if name in STOP_SIGNALS else ""


def _owner(text: str) -> str:
    if not re.fullmatch(r"[\w.@+=-]{1,64}", text, re.ASCII):
        raise ValueError("expected up to 64 letters, digits and . _ - @ + =")
    return text


def _login(text: str) -> str:
    if not _WORD.fullmatch(text):
        raise ValueError("expected a user name")
    return text


def _limit(value: Value, parser: Callable[[str], float] = units.duration) -> float | None:
    return None if value.text().strip().lower() in OFF else value.parse(parser)


def _line(value: Value) -> str:
    if not (text := value.text().strip()) or not text.isprintable():
        raise value.error("expected one line of text")
    return text


def _comma_separated(value: Value) -> list[str]:
    return [word.strip() for item in value.items() for word in item.text().split(",")]


def _names(value: Value, spelling: Callable[[str], str] = str) -> tuple[str, ...]:
    words = _comma_separated(value)
    for word in words:
        if not _WORD.fullmatch(word):
            raise value.error(f"expected a name, or several with commas between, not {word!r}")
    return tuple(dict.fromkeys(map(spelling, words)))


def _ranges(value: Value) -> tuple[str, ...]:
    words = _comma_separated(value) or [""]  # An empty list is refused too.
    try:
        return tuple(str(ipaddress.IPv4Network(word)) for word in words)
    except ValueError as error:
        raise value.error(f"expected an IPv4 range such as 203.0.113.0/24: {error}") from None


def _jump_host(value: Value) -> str:
    try:
        hosts.parse(_line(value))
    except ValueError:
        raise value.error(f"expected [user@]host[:port], not {value.text()!r}") from None
    return _line(value)


def _controller(value: Value) -> str:
    with suppress(ValueError):
        if str(host := hosts.parse(_line(value))) == host.line:
            return host.line
    raise value.error(f"expected auto, cloud, local or [user@]host[:port], not {value.text()!r}")


def _download(value: Value) -> str:
    if not re.match("(https?|file)://", value.text()):
        raise value.error("expected an https://, http:// or file:// address")
    return value.text()


def _mirror(value: Value) -> str:
    if not re.fullmatch(r"https?://[!-~]+", value.text()):
        raise value.error("expected an https:// or http:// address")
    return value.text()


def _machine_paths(value: Value) -> list[str]:
    if value.is_run_together or (isinstance(value.content, str) and ", " in value.content):
        raise value.error("this would be one path", "Write a list: [FIRST, SECOND].")
    return [item.path_text() for item in value.items()]


def _working_subfolder(value: Value) -> str:
    path = os.path.normpath(value.text())
    if not value.text() or path.startswith(("/", "~")) or path.split("/")[0] == "..":
        raise value.error(
            f"expected a path within the working folder, such as out or ., not {value.text()!r}",
            "For a script that is told where to save, pass it {checkpoint_dir} instead.",
        )
    if re.search(r"\{(checkpoint|output|data)_dir\}", path):
        raise value.error("this is not replaced here. {checkpoint_dir} is copied with no option")
    return path


def _shared_folder(value: Value) -> str:
    if not re.match("/|~(/|$)", value.text()):
        raise value.error("expected a path on the machines that starts with / or ~/")
    return os.path.normpath(value.text())


def _arguments(value: Value) -> tuple[str, ...]:
    if isinstance(value.content, list):
        return tuple(item.text() for item in value.content)
    command.check_typing(value, value.text())
    return tuple(value.parse(lambda text: command.split(unix_lines(text))))


def _folder(value: Value) -> str:
    if "://" in value.text():
        raise value.error(f"expected a folder on this computer, not {value.text()!r}")
    if not os.path.isdir(value.path()):
        problem = "is not a folder" if os.path.exists(value.path()) else "does not exist"
        raise value.error(f"{value.path()} {problem}")
    return str(value.path().resolve())


def _data(value: Value) -> str:
    if value.text() == storage.REMOTE:
        raise value.error(f"expected a path after {storage.REMOTE!r}")
    if value.text().startswith(storage.REMOTE):
        return value.text()
    return storage.source(value) if "://" in value.text() else _folder(value)


def _hosts_file(value: Value) -> tuple[str, ...]:
    return tuple(host.line for host in hosts.read(value.path()))


def _command(value: Value) -> list[str]:
    if value.joins_commands:
        raise value.error(
            "YAML makes one command of these lines",
            "Move preparation to 'setup'. If it is one command, write it on one line.",
        )
    if isinstance(value.content, list):
        words = [item.text() for item in value.content]
    else:
        command.check_typing(value, value.text())
        words = value.parse(lambda text: command.split(unix_lines(text)))
    if value.folder:  # In a file, so there is a line to name.
        try:
            command.Command.parse(words)
        except UsageError as error:
            raise value.error(str(error)) from None
    return words


def _shell_text(value: Value) -> str:
    scripts = [unix_lines(item.text()) for item in value.items()]
    for item, script in zip(value.items(), scripts, strict=True):
        if item.is_run_together or item.joins_commands:
            raise item.error("YAML makes one command of these lines", "Write | after the key.")
        command.check_typing(item, script)
    return command.mend_continuations("\n".join(scripts))


def _variables(value: Value) -> dict[str, str]:
    if isinstance(value.content, dict):
        return {variable_name(item, name): item.text() for name, item in value.content.items()}
    if isinstance(value.content, str) and re.search(r"[\s,;][A-Za-z_]\w*=", value.content):
        raise value.error(
            "this would be one variable, whose value holds the others",
            "Give each a line of its own, as NAME: VALUE.",
        )
    env = {}
    for item in value.items():
        name, equals, text = item.text().partition("=")
        if not equals:
            raise item.error(
                "expected NAME=VALUE", "To pass on a variable of this computer, use --secret NAME."
            )
        env[variable_name(item, name)] = text
    return env


def _tags(value: Value) -> dict[str, str]:
    if isinstance(value.content, dict):
        found = [(item, key, "=", item.text()) for key, item in value.content.items()]
    else:
        found = [(item, *item.text().partition("=")) for item in value.items()]
    for item, key, equals, text in found:
        if not (key.strip() and equals) or "=" in key or not (key + text).isprintable():
            raise item.error("expected KEY=VALUE, on one line")
        if key.strip().lower().startswith("gpulaunch-"):
            raise item.error("the keys that start with gpulaunch- are gpulaunch's own")
    return {key.strip(): text.strip() for _, key, _, text in found}


def _secrets(value: Value) -> list[str]:
    # No message here repeats what was written, since it may be the secret itself.
    if not all(_VARIABLE.fullmatch(item.text()) for item in value.items()):
        raise value.error(
            "expected only the name of a variable", "Export the value, then give its name."
        )
    return [variable_name(item, item.text()) for item in value.items()]


def _notify_urls(value: Value) -> list[str]:
    # No message here repeats what was written, since it is a secret.
    urls = [url for item in value.items() for url in item.text().split() or [""]]
    try:
        are_sound = all(re.match(r"[A-Za-z][A-Za-z0-9]*://", url) and urlsplit(url) for url in urls)
    except ValueError:
        are_sound = False
    if not are_sound:
        raise value.error(
            "expected a URL with no spaces in it",
            "Give a webhook's https:// address, or a URL in Apprise's form, such as mailto://.",
        )
    return urls


SWITCH = Kind("switch", _of_text(units.switch))
COUNT = Kind("count", _of_text(units.whole, least=0), "N")
MACHINE_COUNT = Kind("machines", _of_text(_machines), "N")
WORKER_COUNT = Kind("workers", _of_text(units.whole, most=MOST_WORKERS), "N")
CARD_COUNT = Kind("cards", _of_text(units.whole, most=64), "N")
BANDWIDTH = Kind("bandwidth", _of_text(units.whole, least=0, most=100))
SIZE = Kind("size", _of_text(units.size), "SIZE", unit="B")
DISK_SIZE = Kind("disk_size", _of_text(units.disk_size), "SIZE")
TIME = Kind("time", _of_text(units.duration), "TIME", unit="s")
TIME_LIMIT = Kind("time_limit", _limit, "TIME", unit="s")  # Off is None.
WAIT = Kind("time_limit", lambda value: _limit(value) or 0, "TIME", unit="s")
PRICE_LIMIT = Kind("price", lambda value: _limit(value, units.price), "AMOUNT")
COST_LIMIT = Kind("cost", lambda value: _limit(value, units.money), "AMOUNT")

LINE = Kind("filled_text", _line, "NAME")
IDS = Kind("names", _names, "ID,...")
INSTANCE_TYPES = Kind("names", lambda value: _names(value, str.lower), "TYPE,...")
LOCATIONS = Kind("names", lambda value: _names(value, hyphenated), "NAME,...")
GPUS = Kind("gpus", _of_text(_gpus), "NAME:N")
LOGIN = Kind("login", _of_text(_login))
OWNER = Kind("owner", _of_text(_owner))
SIGNAL = Kind("signal", _of_text(_stop_signal), "SIGNAL")

IP_RANGES = Kind("ranges", _ranges, "CIDR,...")
JUMP_HOST = Kind("filled_text", _jump_host, "[USER@]HOST")
CONTROLLER = Kind("filled_text", _controller, "auto|cloud|local|[USER@]HOST")
DOWNLOAD = Kind("download", _download)
MIRROR = Kind("mirror", _mirror)
ENDPOINT = Kind("filled_text", storage.endpoint)
STORE = Kind("store", storage.store, "URL")

FOLDER = Kind("filled_text", _folder, "DIR")
DATA_SOURCE = Kind("filled_text", _data, "SOURCE")
HOSTS_FILE = Kind("filled_text", _hosts_file, "FILE")
CONDA_ENV = Kind("filled_text", conda.environment, "NAME|FILE")
CONTAINER_IMAGE = Kind("filled_text", container.image, "IMAGE")
MOUNTS = Kind("paths", container.mounts, "SOURCE[:TARGET][:ro]", adds_up=True)
ENGINE_OPTIONS = Kind("paths", container.options, "OPTION", adds_up=True)
MACHINE_IMAGE = Kind("filled_text", lambda value: container.machine_image(value, _line(value)))
MACHINE_PATH = Kind("text", Value.text, "PATH")
WORKING_SUBFOLDER = Kind("subfolder", _working_subfolder, "PATH")
SHARED_FOLDER = Kind("full_path", _shared_folder, "PATH")
MACHINE_PATHS = Kind("paths", _machine_paths, "PATH", adds_up=True)

COMMAND = Kind("script", _command)
ARGUMENTS = Kind("script", _arguments, "TEXT")
SHELL_TEXT = Kind("script", _shell_text, "COMMANDS")
VARIABLES = Kind("env", _variables, "NAME=VALUE", adds_up=True)
TAGS = Kind("tags", _tags, "KEY=VALUE", adds_up=True)
NOTIFY_URLS = Kind("urls", _notify_urls, "URL", adds_up=True)
PUBLIC_KEYS = Kind("paths", public_keys.parse, "KEY|FILE", adds_up=True)
SECRETS = Kind("variables", _secrets, "NAME", adds_up=True)
