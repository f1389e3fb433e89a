"""The trainer's entry point. Everything that can be checked without torch is checked first."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .._errors import InputError, exit_status_of
from .._placement import find_placement
from .folders import check_layout
from .options import Options, parse_options


def main(arguments: Sequence[str]) -> int:
    return exit_status_of(lambda: _main(parse_options(arguments, os.environ)))


def _main(options: Options) -> None:
    if options.data is not None:
        check_layout(options.data, options.schedule.data)
    if options.check:
        # A real run leaves this to rank 0, since no other machine needs the file.
        if options.resume is not None and not options.resume.is_file():
            raise InputError(f"there is no checkpoint at {options.resume}")
        return
    placement = find_placement(os.environ, options.local_rank)
    try:
        from .run import run
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "numpy", "PIL"):
            raise
        raise InputError(
            f"the trainer needs {error.name}, which this Python does not have\n"
            "  Install it with: python -m pip install torch numpy Pillow tensorboard"
        ) from None
    run(options, placement)
