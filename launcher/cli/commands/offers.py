"""gpulaunch offers and images"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

from ...clouds import registry
from ...clouds.account import Account, Offer
from ...errors import GpulaunchError
from ...formatting import money_text
from ...spec.images import ANY_REGION
from ...spec.rental import Rental
from .. import accounts, console, options

_MOST_ROWS = 30


@click.command()
@accounts.cloud_option
@options.location
@options.machine_type
@click.option("--machines", metavar="N", help="Also show the price of this many.")
@click.option("--all", "everything", is_flag=True, help=f"Not only the cheapest {_MOST_ROWS}.")
@options.as_json
def offers(everything: bool, as_json: bool, **flags: Any) -> None:
    """List what the clouds offer, cheapest first. A price is no promise of capacity."""
    rows: list[dict[str, Any]] = []
    chosen = accounts.each(flags)
    failures = []
    for account, settings in chosen:
        rental = replace(Rental.of({"spot": True, **settings}), on_demand_fallback=False)
        try:
            found = account.offers(rental)
        except GpulaunchError as error:
            failures.append(error)
            continue
        for note in found.notes:
            console.warn(note)
        cheap = (o for o in found.offers if (o.price or 0) <= (rental.max_price or math.inf))
        rows += [_offer_json(account, offer, settings.get("machines", 1)) for offer in cheap]
    if len(failures) == len(chosen):
        raise failures[0]
    for failure in failures:
        console.warn(str(failure))
    rows.sort(key=lambda row: (row["currency"], row["price"] is None, row["price"] or 0))
    if as_json:
        console.as_json(rows)
        return
    currencies = list(dict.fromkeys(row["currency"] for row in rows))
    if len(currencies) > 1:
        console.say(f"Prices are in {' and '.join(currencies)}, and are not converted or compared.")
    for currency in currencies:
        _show([row for row in rows if row["currency"] == currency], everything)
    if not rows:
        console.say("All offers are above --max-price.")


@click.command()
@accounts.cloud_option
@click.option("--region", metavar="NAME,...", help="Ask the cloud for each image's id there.")
@options.as_json
def images(as_json: bool, **flags: Any) -> None:
    """List the images that --image knows by name. Only with --region is the cloud asked."""
    rows = []
    if flags["cloud"] or flags["region"]:
        chosen = accounts.each(flags)
    else:
        chosen = [(registry.account(name), {}) for name in registry.ACCOUNTS]
    for account, settings in chosen:
        regions = account.regions(Rental.of(settings)) if flags["region"] else []
        for entry in account.images():
            for region in regions or entry.sources:
                image = account.find_image(entry, region) if regions else None
                row = {
                    "name": entry.name,
                    "cloud": account.name,
                    "region": None if region == ANY_REGION else region,
                    "source": entry.source(region),
                    "id": image.id if image else None,
                    "user": (image.user if image else entry.user) or None,
                    "activate": entry.activate or None,
                }
                rows.append(row)
    if as_json:
        console.as_json(rows)
        return
    last, absent = ("id", "not there") if flags["region"] else ("source", "")
    console.table(
        ("NAME", "CLOUD", "REGION", "USER", last.upper()),
        (
            (r["name"], r["cloud"], r["region"] or ANY_REGION, r["user"] or "", r[last] or absent)
            for r in rows
        ),
    )


def _offer_json(account: Account, offer: Offer, machines: int) -> dict[str, Any]:
    kind = offer.type
    return {
        "cloud": account.name,
        "region": offer.region,
        "zone": offer.zone,
        "instance_type": kind.name,
        "gpu": kind.gpu or None,
        "gpus": kind.gpus,
        "gpu_memory_gib": round(kind.gpu_mib / 1024),
        "cpus": kind.cpus,
        "memory_gib": kind.memory_gib,
        "fabric": account.fabric_name if kind.fabric else None,
        "spot": offer.spot,
        "stock": offer.stock or None,
        "price": offer.price,
        "machines": machines,
        "total_price": None if offer.price is None else round(offer.price * machines, 6),
        "currency": offer.currency,
    }


def _show(rows: list[dict[str, Any]], everything: bool) -> None:
    machines = rows[0]["machines"]
    columns: dict[str, Callable[[dict[str, Any]], object]] = {
        "CLOUD": lambda r: r["cloud"],
        "ZONE": lambda r: r["zone"],
        "TYPE": lambda r: r["instance_type"],
        "GPUS": lambda r: f"{r['gpu']}:{r['gpus']} ({r['gpu_memory_gib']} GB)" if r["gpus"] else "",
        "CPUS": lambda r: r["cpus"],
        "FABRIC": lambda r: r["fabric"] or "",
        "MARKET": lambda r: "spot" if r["spot"] else "on-demand",
        "AN HOUR": lambda r: money_text(r["price"], r["currency"]),
    }
    if machines > 1:
        columns[f"FOR {machines}"] = lambda r: money_text(r["total_price"], r["currency"])
    if any(row["stock"] for row in rows):
        columns["STOCK"] = lambda r: r["stock"] or ""
    shown = rows if everything else rows[:_MOST_ROWS]
    console.table(list(columns), ([cell(row) for cell in columns.values()] for row in shown))
    if len(shown) < len(rows):
        console.say(f"... and {len(rows) - len(shown)} dearer ones. Pass --all, or --gpus.")
