"""Conda's environment files. Conda reads them, but only once the machines are paid for."""

import os
from pathlib import Path

from ..errors import UsageError
from . import yaml_file
from .document import Value

_KEYS = ("name", "channels", "dependencies", "prefix", "variables")


def is_environment_file(conda_env: str) -> bool:
    return conda_env.lower().endswith((".yml", ".yaml"))


def environment(value: Value) -> str:
    """Parse `conda_env`: a name, a prefix on the machines, or a YAML file on the client."""
    if not is_environment_file(value.text()):
        return value.path_text()
    if not os.path.isfile(value.path()):
        raise value.error(f"there is no file {value.path()}")
    _check(value.path())
    return str(value.path().resolve())


def _check(path: Path) -> None:
    from difflib import get_close_matches

    for key in yaml_file.top_keys(path):
        # Conda skips a key that it does not know, and makes an empty environment.
        close = get_close_matches(key.text().lower(), _KEYS, 1, cutoff=0.85)
        if close and close != [key.text()]:
            raise key.error(f"conda would skip {key.text()!r}", f"Did you mean {close[0]!r}?")
    if b"\r" in (data := path.read_bytes()) and b"\n" not in data:
        raise UsageError(f"{path}:1: micromamba cannot read these line ends", "Save it with LF.")
