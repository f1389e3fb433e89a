"""A terminal's view of a run, which it can leave at any time."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from ..clouds.base import Observer
from ..runs.controller.location import RELEASED, Controller
from ..runs.handle import Run, raise_for
from ..runs.journal import SETUP, WORKER, Message, Reader, Source
from . import console
from .views import summary
from .views.output import View

_QUESTION = "\nDetach and leave the run going, cancel it, or keep watching? [d/c/W] "


class Detached(Exception):
    """The user has chosen to stop watching."""


def follow_run(run: Run, as_json: bool, *, recent: bool = False) -> None:
    """Follow a run to its end, and end as it did. Ctrl-C offers to detach or to cancel.

    With `recent`, most of a long run's earlier output is left out.
    """

    def is_shown(source: Source) -> bool:
        return source.kind == WORKER or (source.kind == SETUP and source.machine == 0)

    def on_interrupt() -> bool:
        view.leave()
        return detach_or_cancel(run._ask_to_cancel)

    def attend() -> None:
        heed_interrupt()
        view.refresh()

    view = _view(run, as_json)
    run._observer, run._show = Observer(say=view.message), view.transfer
    try:
        with interrupts(on_interrupt) as heed_interrupt:
            view.show(run._events(is_shown, attend, recent=recent))
    except Detached:
        report_detached(run, as_json, f"Run {run.number} goes on.")
        return
    record = run._files.load()
    summary.ending(record, as_json)
    raise_for(record)


def await_hand_over(run: Run) -> None:
    """Return when it is safe to shut this computer, or known that it will not be."""
    console.say("Waiting for the controller to take over. Ctrl-C ends only the waiting.")

    def is_pending() -> bool:
        controller = Controller.load(run._files)
        if not controller or controller.is_in_charge or controller.stage == RELEASED:
            return False
        return run._is_live()

    for event in Reader(run._files.load(), lambda source: False).read(is_pending):
        if isinstance(event, Message) and event.is_warning:
            console.warn(event.text)
    record, controller = run._files.load(), Controller.load(run._files)
    if controller and controller.is_in_charge:
        console.say(controller.announcement)
    elif record.error:
        console.warn(f"the run has failed already: {record.error}")


def report_detached(run: Run, as_json: bool, opening: str) -> None:
    """Say that the run goes on without this terminal."""
    if as_json:
        console.as_json(summary.run_json(run._files.load()))
    else:
        console.result(f"{opening} Follow it with: gpulaunch attach {run.name}")


def _view(run: Run, as_json: bool) -> View:
    if sys.stdout.isatty() and not as_json:
        from .views import live

        if live.is_possible():
            return live.LiveView(run._files)
    return View(sys.stderr if as_json else sys.stdout)


def detach_or_cancel(cancel: Callable[[], None]) -> bool:
    """Detach, cancel or go on. Returns whether the next Ctrl-C should be met in the same way."""
    answer = _ask() if console.can_ask() else "c"
    if answer == "d":
        raise Detached
    if answer == "c":
        console.say("Cancelling. Press Ctrl-C again to leave that to the background.")
        cancel()
    return answer != "c"


def _ask() -> str:
    print(_QUESTION, end="", file=sys.stderr, flush=True)
    try:
        return sys.stdin.readline().strip().lower()[:1]
    except KeyboardInterrupt:
        console.say("\nDetached: the run goes on until it ends, or until `gpulaunch cancel`.")
        raise click.Abort from None


@contextmanager
def interrupts(action: Callable[[], bool]) -> Iterator[Callable[[], None]]:
    """Only note a Ctrl-C, and yield a function that calls `action` if there has been one."""
    is_pending = False

    def note(*_: object) -> None:
        nonlocal is_pending
        is_pending = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def attend() -> None:
        nonlocal is_pending
        if is_pending:
            is_pending = False
            if action():
                signal.signal(signal.SIGINT, note)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield attend
    finally:
        signal.signal(signal.SIGINT, before)
