"""gpulaunch doctor --trial: the question, the lines on the terminal, and the report."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..clouds import registry
from ..clouds.base import Request
from ..errors import GpulaunchError, UsageError
from ..runs import buckets, planning
from ..trial import cleanup
from ..trial.report import FAILED, OK, WARNING, Report, Result
from ..trial.steps import Steps, take
from ..trial.terms import MACHINES, Terms
from . import accounts, console, options

_LEVELS = {True: OK, False: FAILED, None: WARNING}


def make_trial(flags: Mapping[str, Any], dry_run: bool, as_json: bool, yes: bool) -> int:
    """Make a trial, or show its plan. Returns how many steps failed."""
    if not flags["cloud"]:
        raise UsageError(f"--trial needs --cloud {' or '.join(registry.ACCOUNTS)}")
    [(account, resolved)] = accounts.each(flags)
    terms = Terms.of(account.name, resolved, options.given(flags))
    cloud = registry.trial(terms.cloud, terms.name)
    if dry_run:
        _show_plan(terms, cloud, as_json)
        return 0
    if terms.store:
        spec = terms.spec(None, with_store=True)
        planning.check_secrets(spec)
        buckets.resolve(spec)
    report = Report(terms, Path(f"gpulaunch-{terms.name}.txt"))
    report.hide("account", cloud.identity(terms.rental))

    def note(result: Result) -> None:
        report.results.append(result)
        if not as_json:
            console.result(str(result))

    terms = _with_cheapest_types(terms, cloud)
    for result in _check_account(terms):
        note(result)
    if all(result.level != FAILED for result in report.results):
        cost = terms.cost(cloud, cloud.offers(terms.rental, MACHINES))
        console.confirm_cost(terms.cloud, cost, yes)
        _rent_and_check(terms, cloud, report, note)
    report.write(is_whole=True)
    console.say(f"The report, without secrets, account numbers or addresses: {report.path}")
    if as_json:
        steps = list(map(asdict, report.results))
        console.as_json({"name": terms.name, "steps": steps, "report": str(report.path)})
    return sum(result.level == FAILED for result in report.results)


def _with_cheapest_types(terms: Terms, cloud: "registry.TrialCloud") -> Terms:
    if not terms.is_type_named:
        with suppress(GpulaunchError):  # The check of the account names the cause.
            return terms.with_types(cloud.cheapest_types(terms.rental, MACHINES))
        return terms.with_types(())
    return terms


def _check_account(terms: Terms) -> Iterator[Result]:
    account = registry.account(terms.cloud)
    for finding in account.check(terms.rental, MACHINES):
        yield Result(finding.subject, _LEVELS[finding.ok], finding.text)


def _rent_and_check(
    terms: Terms, cloud: "registry.TrialCloud", report: Report, note: Callable[[Result], None]
) -> None:
    def say(text: str) -> None:
        report.messages.append(text)
        console.say(text)

    steps = Steps(terms, cloud, say)
    report.write(is_whole=False)  # If it cannot be written, nothing is rented.
    console.interrupt_on_end()
    with cleanup.guarded(terms.cloud, terms.name):
        try:
            for result in take(steps.before_release()):
                note(result)
                report.write(is_whole=False)
        except KeyboardInterrupt:
            say(f"Interrupted. Releasing the machines. What was seen is in {report.path}")
            raise
        finally:
            for result in take(steps.ending()):
                note(result)
            report.messages += [text for run in steps.runs for text in run.messages()]
            report.write(is_whole=False)


def _show_plan(terms: Terms, cloud: "registry.TrialCloud", as_json: bool) -> None:
    request = Request(MACHINES, rental=terms.rental)
    seen = registry.get(terms.cloud).preview(terms.name, request, online=False)
    steps = Steps(terms, cloud, console.say)
    names = [*steps.before_release(), *steps.ending()]
    cost = terms.cost(cloud, [])
    if not terms.is_type_named:
        cost.insert(1, "They are of the cheapest type with one GPU, which a real trial looks up.")
    if as_json:
        console.as_json({"steps": names, "cost": cost, "requests": list(seen.requests)})
        return
    console.result("\n  ".join([f"A trial on {terms.cloud} would ask, and then rent:", *cost]))
    console.result(f"Its steps: {', '.join(names)}.")
    actions = dict.fromkeys(request["action"] for request in seen.requests)
    console.result(f"It rents with {', '.join(actions)}. --json shows these requests in full.")
