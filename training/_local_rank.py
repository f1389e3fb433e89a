"""Gives each worker's local rank to a script that takes it only as an option.

torch.distributed.launch passed `--local_rank` until torch 2.0, and has passed `--local-rank` since.
torchrun passes neither, which leaves all of such a script's workers on device 0. Needs only the
standard library of Python 3.8.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

_SPELLINGS = ("--local_rank", "--local-rank")


def adapt_argparse(argparse: Any) -> None:
    """Have a parser with either spelling take both, and default to the worker's LOCAL_RANK."""
    parse = argparse.ArgumentParser.parse_known_args
    local_rank = os.environ.get("LOCAL_RANK", "")
    # A default of -1 often means "not distributed", which is right for a worker that is alone.
    has_peers = local_rank and os.environ.get("WORLD_SIZE", "1") != "1"

    @functools.wraps(parse)
    def parse_known_args(parser: Any, args: Any = None, namespace: Any = None) -> Any:
        options = parser._option_string_actions
        if own := next((name for name in _SPELLINGS if name in options), None):
            words = sys.argv[1:] if args is None else args
            args = [_respelled(word, own, options) for word in words]
            if has_peers:
                option = options[own]
                # argparse converts a default that is text, but only if the option has a `type`.
                is_number = option.type is None and isinstance(option.default, int)
                option.default = int(local_rank) if is_number else local_rank
                option.required = False
        return parse(parser, args, namespace)

    argparse.ArgumentParser.parse_known_args = parse_known_args


def _respelled(word: Any, own: str, options: dict[str, Any]) -> Any:
    name, equals, value = str(word).partition("=")
    return own + equals + value if name in _SPELLINGS and name not in options else word
