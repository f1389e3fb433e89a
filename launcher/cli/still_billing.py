"""What `down`, `cancel` and `ls` say of money when they could not do all of their work."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from .. import state_dir
from ..clouds import registry
from ..clouds.base import STOPPED, Machine
from ..errors import GpulaunchError, NoSuchJob, UnreadableRecord, exit_status
from ..formatting import count_text, money_text
from . import console


def lines(name: str, cloud: str | None = None) -> list[str]:
    """Return what of a job may bill, its rate and the remedy, for each cloud that may have it.

    Those are the clouds on which this computer knows it, and `cloud`.
    """
    found = []
    for each in registry.ACCOUNTS:
        is_known = (state_dir.home() / each / name).is_dir()
        if is_known or each == cloud:
            command = f"gpulaunch down {name}{'' if is_known else f' --cloud {each}'}"
            found.append(f"{_what_bills(name, each)} To end that, run: {command}")
    for each, machine in registry.known_controllers(name):
        found.append(
            f"{name} may still have {controller_text(machine)}, on {each}. "
            f"To end that, run: gpulaunch down {name}"
        )
    return found


def controller_text(machine: Machine) -> str:
    """Return what bills of a controller."""
    if machine.state == STOPPED and not machine.bills:
        return "the disk of its stopped controller"
    if machine.price is None:
        return "a controller, at an unknown rate"
    return f"a controller, at {money_text(machine.price, machine.currency)} an hour"


def nat_gateway(name: str) -> str:
    """Return the job's NAT gateway with its price, or "" if none is known to bill."""
    for cloud in registry.begun(name):
        with suppress(UnreadableRecord, OSError):
            job = registry.rented_job(cloud.name, name)
            if job and (span := job.bill.nat_gateway):
                price = f"{money_text(span.price, job.bill.currency)} an hour"
                return f"a NAT gateway, at {'an unknown rate' if span.price is None else price}"
    return ""


@contextmanager
def on_failure(name: str, cloud: str | None = None) -> Iterator[None]:
    """Add `lines` to the error of the block, or say them if it is interrupted."""
    try:
        yield
    except (NoSuchJob, BrokenPipeError):
        raise
    except (GpulaunchError, OSError) as error:
        if "To release all that is left" in str(error):  # The clean-up has said it all.
            raise
        told = GpulaunchError(str(error), *lines(name, cloud))
        told.exit_status = exit_status(error)
        raise told from None
    except (KeyboardInterrupt, click.Abort):
        for line in lines(name, cloud):
            console.say(line)
        raise


def _what_bills(name: str, cloud: str) -> str:
    job = None
    with suppress(UnreadableRecord, OSError):
        job = registry.rented_job(cloud, name)
    count = sum(span.end is None for span in job.bill.spans) if job else 0
    rate = job.bill.rate() if job and count else None
    what = f"{count_text(count, 'machine')} of {name}" if count else f"What {name} has"
    price = f"{money_text(rate, job.bill.currency)} an hour" if job and rate else "an unknown rate"
    return f"{what} on {cloud} may still bill, at {price}."
