"""Failures that a program reports in one message, without a traceback."""

from __future__ import annotations

import argparse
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
