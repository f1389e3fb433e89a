"""What a row of the settings table is. The rows are the fields of `RunSpec` and `Rental`.

A row gives a setting its field, its key in job files and the config, its flag, and its entries in
the JSON Schema and docs/reference.md. `settings.TABLE` has all of them by name.

Its arguments are its default, its kind of value, and its heading in --help. Under OWN, only a
command that asks for the flag by name gets it. A new kind of value needs an entry in `kinds.py`,
and its form in scripts/schema.py.
"""

from dataclasses import MISSING, field, fields
from typing import Any, NamedTuple, TypeVar, cast

from ..formatting import size_text
from ..records import if_absent
from . import kinds

T = TypeVar("T")

REQUIRED: Any = MISSING  # In place of a default.

# A section is the heading under which `--help` shows a flag. Within it, flags are in table order.
WHERE = "Where"
ENVIRONMENT = "Environment"
WORKERS = "Workers"
DATA = "Data and results"
RECOVERY = "Recovery"
TO_RENT = "What to rent"
LIMITS = "Limits"
MACHINES = "Rented machines"
NETWORK = "Their network"
OWN = "Options"  # Not shared: a command that wants such a flag asks for it by name.
NO_FLAG = ""  # Only a key of job files and the config.


class Setting(NamedTuple):
    """One row of the table, less its name and its default, which its field has."""

    kind: kinds.Kind
    section: str
    metavar: str
    help: str
    negatable: bool  # The switch can be turned off with --no-NAME.
    never_blank: bool  # A slip or a template that left it blank would leave money or machines open.


def setting(
    default: T,
    kind: kinds.Kind,
    section: str,
    metavar: str = "",
    *,
    help: str,
    negatable: bool = False,
    never_blank: bool = False,
    earlier: T | None = None,
) -> T:
    """Declare a dataclass field that is a setting. In `help`, {default} stands for the default.

    A run that began before there was such a setting goes on with `earlier`, if that is given.
    """
    text = help.replace("{default}", _as_typed(default, kind))
    own = Setting(kind, section, metavar or kind.metavar, text, negatable, never_blank)
    row: dict[Any, Any] = {Setting: own}
    if earlier is not None:
        row |= if_absent(earlier)
    if isinstance(default, dict):
        return cast(T, field(default_factory=default.copy, metadata=row))
    return field(default=default, metadata=row)


def rows(owner: type[Any]) -> dict[str, Setting]:
    """Return the settings that a dataclass declares, by name."""
    return {one.name: one.metadata[Setting] for one in fields(owner) if Setting in one.metadata}


def _as_typed(default: Any, kind: kinds.Kind) -> str:
    if isinstance(default, bool):
        return "yes" if default else "no"
    return size_text(default).replace(" ", "") if kind is kinds.SIZE else str(default)
