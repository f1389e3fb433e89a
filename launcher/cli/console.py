"""Results go to stdout; progress, warnings and questions go to stderr."""

import json
import signal
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from ..errors import UsageError
from ..lines import printable

if TYPE_CHECKING:
    from rich.table import Table


def result(text: str) -> None:
    print(printable(text), flush=True)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


def as_json(value: Any) -> None:
    print(json.dumps(value, indent=2), flush=True)


def report(is_json: bool, value: Any, text: str) -> None:
    """Print a command's result: `value` with --json, and else `text`."""
    if is_json:
        as_json(value)
    else:
        result(text)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console

    Console(width=None if sys.stdout.isatty() else 10_000).print(grid(heads, rows))


def grid(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """Return a table in which no text counts as markup."""
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(Text(printable(head)), overflow="fold") for head in heads)
    found = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        found.add_row(*(Text(printable(str(cell))) for cell in row))
    return found


def interrupt_on_end() -> None:
    """Count being told to end, or losing the terminal, as Ctrl-C from here on."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # Not under nohup.
            signal.signal(number, signal.default_int_handler)


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm(problem: str, details: Sequence[str], question: str, yes: bool) -> None:
    """Go on only with the user's consent. With no terminal, that takes --yes."""
    if not yes and not can_ask():
        raise UsageError(problem, *details, "To go ahead all the same, pass --yes.")
    warn("\n  ".join([problem, *details]))
    if not yes:
        click.confirm(question, abort=True, err=True)


def confirm_cost(cloud: str, cost: Sequence[str], yes: bool) -> None:
    """Show the price and the limits, and go on only with consent. No lines means no cost."""
    if not cost:
        return
    if not yes and not can_ask():
        problem = f"this would rent machines on {cloud}, and there is no terminal to ask at"
        raise UsageError(problem, *cost, "To go ahead, pass --yes.")
    say("\n  ".join([f"Renting on {cloud}:", *cost]))
    if not yes:
        click.confirm("Go ahead?", abort=True, err=True)


def abridged(lines: Sequence[str], most: int = 10) -> list[str]:
    if len(lines) <= most:
        return list(lines)
    return [*lines[:most], f"... and {len(lines) - most:,} more"]
