"""A secret's value that the user has also typed out is stored and shown as `<secret:NAME>`."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..common.masking import SHORTEST_SECRET
from ..notify.services import label
from ..spec.run import RunSpec
from ..spec.storage import WEB


def redacted(spec: RunSpec) -> RunSpec:
    """Return the spec with a mark in place of each value that its secrets have in this process.

    Of each URL of --notify, only its label is left.
    """
    values = {name: os.environ.get(name, "") for name in spec.secret}
    marks = {value: _mark(name) for name, value in values.items() if len(value) >= SHORTEST_SECRET}
    shown = _rewritten(spec, lambda text: _swap(text, marks))
    return replace(shown, notify=tuple(map(label, spec.notify)))


def restored(spec: RunSpec, secrets: Mapping[str, str]) -> RunSpec:
    return _rewritten(spec, lambda text: restored_text(text, secrets))


def restored_text(text: str, secrets: Mapping[str, str]) -> str:
    return _swap(text, {_mark(name): value for name, value in secrets.items()})


def _mark(name: str) -> str:
    return f"<secret:{name}>"


def _swap(text: str, swaps: Mapping[str, str]) -> str:
    """Replace in one pass, the longest first: a value may be a part of another, or of a mark."""
    pattern = "|".join(map(re.escape, sorted(swaps, key=len, reverse=True)))
    return re.sub(pattern, lambda found: swaps[found[0]], text) if swaps else text


def _rewritten(spec: RunSpec, change: Callable[[str], str]) -> RunSpec:
    program, data = spec.command.program, spec.data
    if program[-2:-1] == ("-c",):
        program = (*program[:-1], change(program[-1]))
    if data and data.startswith(WEB):
        data = change(data)
    parts = ("arguments", "uv", "launcher_options", "as_typed")
    words = {part: tuple(map(change, getattr(spec.command, part))) for part in parts}
    return replace(
        spec,
        command=replace(spec.command, program=program, **words),
        resume_args=tuple(map(change, spec.resume_args)),
        env={name: change(value) for name, value in spec.env.items()},
        setup=change(spec.setup),
        data=data,
    )
