"""A sweep as the user asked for it: its settings, its trials, and each trial's command."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from ..errors import UsageError
from . import command, kinds, settings, units
from .document import Value
from .run import RunSpec
from .table import NO_FLAG, OWN, rows, setting

MOST_TRIALS = 10_000
MOST_PARALLEL = 256

Parameters = Mapping[str, str]

_KEY = r"[A-Za-z_][A-Za-z0-9_.-]*"
# A shell's and Hydra's ${name} is left alone, and {{name}} stands for {name}.
_PLACEHOLDER = re.compile(rf"\{{(\{{{_KEY}\}})\}}|(?<!\$)\{{({_KEY})\}}")
_FOLDERS = ("checkpoint_dir", "output_dir", "data_dir")  # Every run replaces these.


def _key(value: Value, key: str) -> str:
    if not re.fullmatch(_KEY, key) or key in _FOLDERS:
        raise value.error(
            f"{key!r} cannot be a key",
            "Use letters, digits, '_', '.' and '-', starting with a letter or '_'. "
            f"{', '.join(_FOLDERS)} are taken.",
        )
    return key


def _grid(value: Value) -> dict[str, tuple[str, ...]]:
    """Parse a mapping from keys to lists, or items of the form KEY=A,B."""
    if isinstance(value.content, dict):
        pairs = list(value.content.items())
    else:
        pairs = []
        for item in value.items():
            key, equals, text = item.text().partition("=")
            if not equals:
                raise item.error(f"expected KEY=A,B,..., not {item.text()!r}")
            pairs.append((key, replace(item, content=text)))
    grid = {}
    for key, listed in pairs:
        if _key(listed, key) in grid:
            raise listed.error(f"{key} is given twice", "List all of its values at once.")
        grid[key] = _values(key, listed)
    return grid


def _values(key: str, listed: Value) -> tuple[str, ...]:
    if isinstance(listed.content, list):
        values = tuple(item.text() for item in listed.content)
    else:
        values = tuple(part.replace("\\,", ",") for part in re.split(r"(?<!\\),", listed.text()))
        if "" in values:
            raise listed.error(f"{key} has an empty value", "Look for a comma too many.")
    if not values:
        raise listed.error(f"{key} has no values")
    return values


def _trials(value: Value) -> tuple[Parameters, ...]:
    trials: list[Parameters] = []
    for item in value.items():
        if not (isinstance(item.content, dict) and item.content):
            raise item.error("expected each trial's keys and values, as in: - {rate: 0.1}")
        trials.append({_key(part, key): part.text() for key, part in item.content.items()})
        if odd := sorted(trials[-1].keys() ^ trials[0].keys()):
            raise item.error(f"{odd[0]} is in only some of the trials", "Give all the same keys.")
    if not trials:
        raise value.error("the list is empty")
    return tuple(trials)


_GRID = kinds.Kind("grid", _grid, "KEY=A,B,...", adds_up=True)
_TRIALS = kinds.Kind("trials", _trials)
_PARALLEL = kinds.Kind("parallel", lambda v: v.parse(partial(units.whole, most=MOST_PARALLEL)), "K")


@dataclass(frozen=True)
class SweepSpec:
    """What a sweep has besides the settings of a run."""

    # fmt: off
    grid: Mapping[str, Sequence[str]] = setting({}, _GRID, OWN,
        help="Try each of these values for {KEY} in the command. Repeatable.")
    trials: tuple[Parameters, ...] = setting((), _TRIALS, NO_FLAG,
        help="A sweep's trials, each a mapping from keys to values.")
    minimize: str = setting("", kinds.LINE, OWN, "FIELD",
        help="Rank the trials by this field, lowest first.")
    maximize: str = setting("", kinds.LINE, OWN, "FIELD",
        help="Rank the trials by this field, highest first.")
    parallel: int | None = setting(None, _PARALLEL, OWN,
        help="How many trials run at once. [default: all that the hosts allow, or 1]")
    # fmt: on

    def parameters(self) -> list[Parameters]:
        """Return each listed trial with each combination of the grid. The last key runs fastest."""
        if not (self.grid or self.trials):
            raise UsageError(
                "the sweep has no trials",
                "Pass --grid KEY=A,B,..., or list them under `trials` in a job file.",
            )
        listed = self.trials or ({},)
        if both := sorted(self.grid.keys() & listed[0].keys()):
            raise UsageError(f"{both[0]} is both in the grid and in `trials`")
        count = len(listed) * math.prod(map(len, self.grid.values()))
        if count > MOST_TRIALS:
            many = f"{count:,}" if count < 10**12 else "over a trillion"
            raise UsageError(f"the sweep has {many} trials, and the most is {MOST_TRIALS:,}")
        found: dict[frozenset[tuple[str, str]], Parameters] = {}
        for trial, values in product(listed, product(*self.grid.values())):
            whole = {**trial, **dict(zip(self.grid, values, strict=True))}
            if found.setdefault(frozenset(whole.items()), whole) is not whole:
                raise UsageError(f"the trial {parameters_text(whole)} is given twice")
        return list(found.values())


TABLE = rows(SweepSpec)


def resolve(given: Mapping[str, Value], job_file: Path | None) -> SweepSpec:
    """Parse the flags and the job file. A flag wins, and one of --grid only for its own key."""
    in_file = settings.read_job_file(job_file, TABLE) if job_file else {}
    spec = SweepSpec()
    for layer in (in_file, given):
        found = {key: row.kind.parse(layer[key]) for key, row in TABLE.items() if key in layer}
        if "minimize" in found and "maximize" in found:
            raise layer["maximize"].error(f"this does not go with {layer['minimize'].where}")
        if "minimize" in found or "maximize" in found:
            spec = replace(spec, minimize="", maximize="")
        found["grid"] = {**spec.grid, **found.get("grid", {})}
        spec = replace(spec, **found)
    return spec


def check_command(spec: RunSpec, trials: Sequence[Parameters]) -> None:
    """Raise UsageError unless the keys and the placeholders match, and each trial can start."""
    keys, typed = trials[0].keys(), spec.command
    words = [*typed.arguments, *typed.program[_first_filled(spec) :]]
    used = _names(words)
    for name in sorted((used | _names(spec.resume_args)) - {*keys, *_FOLDERS}):
        raise UsageError(
            f"the command has {{{name}}}, but there is no such key",
            f"The keys are: {', '.join(keys)}. For the braces themselves, write {{{{{name}}}}}.",
        )
    fixed = {
        "the script's name, or what comes before it": [
            *typed.program[: _first_filled(spec)],
            *typed.uv,
            *typed.launcher_options,
        ],
        "--env": list(spec.env.values()),
        "--setup": [spec.setup],
        "--data": [spec.data or ""],
        "--checkpoint-dir": [spec.checkpoint_dir or ""],
        "--collect": list(spec.collect),
    }
    for where, texts in fixed.items():
        for name in sorted(_names(texts) & keys):
            raise UsageError(
                f"{{{name}}} would not be replaced in {where}",
                "The trials of a sweep differ only in the script's arguments.",
            )
    for key in keys:
        if key not in used:
            raise UsageError(
                f"the command never uses {key}", f"Put {{{key}}} where its value goes."
            )
    for parameters in trials:
        command.check_length(filled(spec, parameters).command.words)


def filled(spec: RunSpec, parameters: Parameters) -> RunSpec:
    """Return the spec with one trial's values in its command. A value never becomes two words."""

    def fill(words: Sequence[str]) -> tuple[str, ...]:
        return tuple(
            _PLACEHOLDER.sub(lambda m: m[1] or parameters.get(m[2], m[0]), w) for w in words
        )

    typed, at = spec.command, _first_filled(spec)
    program = (*typed.program[:at], *fill(typed.program[at:]))
    return replace(
        spec,
        command=replace(typed, program=program, arguments=fill(typed.arguments)),
        resume_args=fill(spec.resume_args),
    )


def parameters_text(parameters: Parameters) -> str:
    return " ".join(f"{key}={value}" for key, value in parameters.items())


def _first_filled(spec: RunSpec) -> int:
    """Return where the program's words begin to be filled in: only the text of `python -c` is."""
    program = spec.command.program
    return len(program) - 1 if program[-2:-1] == ("-c",) else len(program)


def _names(texts: Sequence[str]) -> set[str]:
    return {found[2] for text in texts for found in _PLACEHOLDER.finditer(text) if found[2]}
