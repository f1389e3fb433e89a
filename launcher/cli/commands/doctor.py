"""gpulaunch doctor"""

from dataclasses import asdict
from typing import Any

import click

from ...clouds.base import RUNNING
from ...cluster import machines
from ...diagnosis.checks import FAILED, GPU_USERS
from ...diagnosis.health_check import examine
from ...diagnosis.network import measure
from ...errors import GpulaunchError, UsageError
from ...formatting import count_text, machines_text
from ...plan import build
from ...runs.record import live_run
from ...spec.rental import Rental
from ...spec.run import check_name
from .. import accounts, console, options

_MARKS = {True: "ok", False: "FAILED", None: "unknown"}
_CONNECTIVITY = ("connection", "network")


@click.command(cls=options.Sectioned)
@click.argument("name", required=False, shell_complete=options.job_names)
@click.option("--network", is_flag=True, help="With NAME: time all-reduces between machines.")
@click.option("--trial", is_flag=True, help="Rent two cheap machines, and check a real launch.")
@accounts.cloud_option
@click.option("--machines", metavar="N", help="How many the quotas must allow. [default: 1]")
@options.rental
@options.settings_flags("checkpoint_store", "secret")
@options.dry_run
@options.as_json
@options.yes
def doctor(
    name: str | None,
    network: bool,
    trial: bool,
    dry_run: bool,
    as_json: bool,
    yes: bool,
    **flags: Any,
) -> None:
    """Check the GPUs, versions, disks and network of the job NAME.

    With no NAME, check credentials, permissions and quotas for a job like the one that the options
    describe. Nothing is rented, unless you pass --trial: that asks first, tries all that a run
    needs on real machines, releases them, and writes a report.
    """
    if network and name is None:
        raise UsageError("--network needs the NAME of a job")
    if trial and name is not None:
        raise UsageError("--trial rents machines of its own, so it takes no NAME")
    if trial:
        from ..trial import make_trial

        _conclude(make_trial(flags, dry_run, as_json, yes))
    elif dry_run or flags["checkpoint_store"] or flags["secret"]:
        raise UsageError("--dry-run, --checkpoint-store and --secret need --trial")
    elif name is None:
        _check_accounts(flags, as_json)
    elif given := [flag for flag, value in flags.items() if value not in (None, ())]:
        option = f"--{given[0].replace('_', '-')}"
        raise UsageError(f"{option} is for the check of an account, which takes no NAME")
    else:
        _check_job(name, network, as_json)


def _check_job(name: str, with_network: bool, as_json: bool) -> None:
    conns = machines.require(check_name(name))
    if stopped := [conn.index for conn in conns if conn.machine.state != RUNNING]:
        raise UsageError(f"{name} is not running on {machines_text(stopped)}", "Start it first.")
    is_busy = live_run(name) is not None
    if with_network and (is_busy or len(conns) < 2):
        problem = "would disturb the run that is going" if is_busy else "needs two machines or more"
        raise UsageError(f"--network {problem}")

    found = examine(conns, build.in_last_environment, is_quick=False)
    found = [finding for finding in found if not (is_busy and finding.subject == GPU_USERS)]
    cut_off = {i for f in found if f.subject in _CONNECTIVITY for i in f.machines}
    if with_network and len(able := [conn for conn in conns if conn.index not in cut_off]) > 1:
        found += measure(able, build.in_last_environment, console.say)
    if as_json:
        console.as_json(list(map(asdict, found)))
    else:
        for finding in found:
            mark = finding.level.replace(FAILED, "FAILED")
            console.result(f"{mark:<9}{finding.subject:<15}{finding}")
    _conclude(sum(finding.level == FAILED for finding in found))


def _check_accounts(flags: dict[str, Any], as_json: bool) -> None:
    rows = []
    for account, chosen in accounts.each(flags):
        rental = Rental.of({"spot": "reservation" not in chosen, **chosen})
        for finding in account.check(rental, chosen.get("machines", 1)):
            rows.append({"cloud": account.name, **vars(finding)})
            text = "\n    ".join(line.strip() for line in finding.text.split("\n"))
            if not as_json:
                console.result(f"{_MARKS[finding.ok]:<8}{account.name} {finding.subject}: {text}")
    if as_json:
        console.as_json(rows)
    _conclude(sum(row["ok"] is False for row in rows))


def _conclude(failed: int) -> None:
    if failed:
        raise GpulaunchError(f"{count_text(failed, 'check')} failed")
