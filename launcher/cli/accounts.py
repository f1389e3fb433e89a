"""Which cloud accounts a command is about."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from ..clouds import registry
from ..errors import UsageError
from ..spec import settings
from ..spec.rental import Rental
from ..spec.settings import Settings
from . import console, options

if TYPE_CHECKING:
    from ..clouds.account import Account, Search

cloud_option = click.option(
    "--cloud",
    metavar="|".join(registry.ACCOUNTS),
    help="Only this cloud. [default: each that has credentials here]",
)


def each(flags: Mapping[str, Any], must: bool = True) -> list[tuple["Account", Settings]]:
    """Return the account that --cloud names, or else all with credentials, with their settings."""
    if flags.get("cloud"):
        found = [registry.account(options.given(flags)["cloud"].choice(registry.ACCOUNTS))]
    else:
        found = [each for each in map(registry.account, registry.ACCOUNTS) if each.is_configured()]
    if must and not found:
        raise UsageError(
            "no cloud has credentials on this computer",
            "Set them up with `aws configure` or `aliyun configure`, or name one with --cloud.",
        )
    return [(a, settings.resolve(options.given({**flags, "cloud": a.name}))) for a in found]


def rental(flags: Mapping[str, Any], cloud: str) -> Rental:
    """Return the settings that say whose jobs are meant on this cloud."""
    return Rental.of(settings.resolve(options.given({**flags, "cloud": cloud})))


def named_regions(flags: Mapping[str, Any], cloud: str) -> Sequence[str]:
    """Return the regions that --region names; none without that flag."""
    return rental(flags, cloud).region if flags.get("region") else ()


def search(
    account: "Account", chosen: Settings, flags: Mapping[str, Any], job: str | None = None
) -> "Search":
    """Find the user's jobs, or this one, for all later commands too.

    It looks in all regions, unless the flag names some: a forgotten machine may be anywhere.
    """
    found = account.search(Rental.of(chosen), chosen["region"] if flags.get("region") else ())
    for region, error in sorted(found.failures.items()):
        console.warn(
            f"{region} was not searched: {str(error).splitlines()[0]}\n"
            "  Machines there would bill at an unknown rate. To end a job there, run: "
            f"gpulaunch down {job or 'NAME'} --cloud {account.name} --region {region}"
        )
    for warning in account.adopt(found, job):
        console.warn(warning)
    return found
