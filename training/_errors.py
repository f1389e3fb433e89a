"""How a program ends: failures told in one message, and exit statuses."""

from __future__ import annotations

import argparse
import atexit
import os
import sys
from collections.abc import Callable
from typing import NoReturn


class TrainingError(Exception):
    """The run cannot go on, for a reason that the message explains."""

    exit_status = 1


class InputError(TrainingError):
    """An argument, a variable or a file that the user gave is unusable."""

    exit_status = 2


class ArgumentParser(argparse.ArgumentParser):
    """Raises InputError where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def exit_status_of(program: Callable[[], None]) -> int:
    """Run a program, print the message of a TrainingError, and return the status to exit with."""
    try:
        program()
    except TrainingError as error:
        # One write, so that the lines of ranks which share a terminal stay whole.
        sys.stderr.write(f"error: {error}\n")
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    return 0


def run_and_exit(main: Callable[[], int]) -> NoReturn:
    """Exit with main's status once all exit handlers have run, skipping the interpreter's teardown.

    gloo's threads can outlive their process group. One that frees a tensor during the teardown
    aborts the process, which would turn a finished run into a failed one.
    """
    status: int | None = None

    @atexit.register  # Registered before main's handlers, so it runs after them.
    def leave() -> None:
        if status is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    status = main()
    sys.exit(status)
