"""Options that several commands share, the settings' flags, and help with headings.

The flags' values are parsed in `spec`, like a job file's.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from ..cluster import machines
from ..cluster.connection import Connection
from ..errors import UsageError
from ..formatting import machines_text
from ..spec import kinds, table
from ..spec.document import Value
from ..spec.settings import SYNONYMS, TABLE

F = TypeVar("F", bound=Callable[..., Any])

HelpRow = tuple[str, str]  # An option's form, and its help.


class _SettingOption(click.Option):
    def __init__(self, *arguments: Any, section: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.section = section


class Sectioned(click.Command):
    """A command with the settings' flags, which its help shows under their sections."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Answer another launcher's word for a setting with ours, as in a job file."""
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            key = SYNONYMS.get(error.option_name.lstrip("-").replace("-", "_"))
            if meant := [option.opts[0] for option in self.params if option.name == key]:
                ctx.fail(f"No such option {error.option_name!r}. Did you mean {meant[0]!r}?")
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section, rows in by_section(self.get_params(ctx), ctx).items():
            with formatter.section(section):
                formatter.write_dl(rows, col_max=27)


class WithTail(Sectioned):
    """A command whose `tail` argument is all that follows the first `--`, untouched."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:cut])
        except click.UsageError as error:
            is_extra = isinstance(error, click.NoSuchOption) or "extra argument" in error.message
            if is_extra and cut == len(args):
                hint = "What is meant for the command goes after a --."
                raise click.UsageError(f"{error.format_message()}\n  {hint}", ctx) from None
            raise
        ctx.params["tail"] = args[cut + 1 :]
        return rest


def by_section(params: Iterable[click.Parameter], ctx: click.Context) -> dict[str, list[HelpRow]]:
    """Group the options' help by section, with the command's own first."""
    found: dict[str, list[HelpRow]] = {table.OWN: []}
    for parameter in params:
        if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
            found.setdefault(getattr(parameter, "section", table.OWN), []).append(row)
    return found


def _all(*options: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def settings_flags(*names: str) -> Callable[[F], F]:
    """Give a command the flags of these rows of the settings table."""
    return _all(*(_flag(name, TABLE[name]) for name in names))


def flags_of(rows: Mapping[str, table.Setting]) -> Callable[[F], F]:
    """Give a command the flags of a table of its own."""
    return _all(*(_flag(name, row) for name, row in rows.items() if row.section != table.NO_FLAG))


def _flags_under(*sections: str) -> Callable[[F], F]:
    return settings_flags(*(name for name, row in TABLE.items() if row.section in sections))


def _flag(name: str, row: table.Setting) -> Callable[[F], F]:
    """Make a flag that has no value unless it is given, so that a job file can set it."""
    word = name.replace("_", "-")
    how: dict[str, Any] = {"metavar": row.metavar, "multiple": row.kind.adds_up}
    if row.kind is kinds.SWITCH:
        how = {"is_flag": True, "default": None}
    if row.metavar == "FILE":
        how["shell_complete"] = click.Path().shell_complete
    forms = f"--{word}/--no-{word}" if row.negatable else f"--{word}"
    return click.option(forms, cls=_SettingOption, section=row.section, help=row.help, **how)


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
yes = click.option("--yes", "-y", is_flag=True, help="Go ahead without asking.")
dry_run = click.option("--dry-run", is_flag=True, help="Print the plan, and do nothing.")
machine = click.option("--machine", type=int, metavar="I", help="Only this machine, from 0.")


def job_names(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    """Complete a job's name in the shell."""
    from ..runs.record import run_names

    known = {*machines.every_job(online=False), *run_names()}
    return sorted(name for name in known if name.startswith(start))


job = click.argument("name", shell_complete=job_names)

where = _flags_under(table.WHERE)
location = settings_flags("region", "zone")
machine_type = settings_flags("gpus", "instance_type", "spot", "max_price")
rental = _flags_under(table.TO_RENT, table.LIMITS, table.MACHINES, table.NETWORK)
launch_settings = _all(
    _flags_under(table.WHERE, table.ENVIRONMENT, table.WORKERS, table.DATA, table.RECOVERY), rental
)
output = click.option(
    "--output",
    type=Path,
    metavar="DIR",
    help="A new or empty folder for the results. [default: gpulaunch-runs/NAME/N]",
)
launch = _all(
    launch_settings,
    output,
    click.option("--resume", is_flag=True, help="Go on from the last run's checkpoints."),
    click.option("--fresh", is_flag=True, help="Start over, even after an unfinished run."),
    click.option("--keep", is_flag=True, help="Keep the machines afterwards."),
    click.option("--detach", is_flag=True, help="Return at once; the run goes on."),
    dry_run,
    as_json,
    yes,
)


def given(flags: Mapping[str, Any]) -> dict[str, Value]:
    """Return the settings that were given as flags."""
    return {
        key: Value.of(value, f"--{key.replace('_', '-')}")
        for key, value in flags.items()
        if value not in (None, ())
    }


def pick(conns: Sequence[Connection], index: int | None) -> list[Connection]:
    """Return the machine that --machine names, or all."""
    chosen = [conn for conn in conns if index in (None, conn.index)]
    if not chosen:
        have = machines_text(conn.index for conn in conns)
        raise UsageError(f"{conns[0].machine.job} has no machine {index}; it has {have}")
    return chosen
