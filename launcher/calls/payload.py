"""A function and its arguments, packed into a folder with all that they need."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UsageError
from . import modules

WORKER = "gpulaunch_training.call"
PYTHON = "{}.{}".format(*sys.version_info)


@dataclass(frozen=True)
class Call:
    """A function to call on every rank, with its arguments."""

    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    size: int | None = None  # Workers beyond this many leave at once.
    every_result: bool = True  # Or only rank 0's, with None for the others.
    prepare: Callable[[], object] | None = None  # Called on each rank before the rest is unpickled.

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"expected a function to call, not {self.function!r}")
        if isinstance(self.args, str | bytes) or not isinstance(self.args, Sequence):
            raise UsageError("args must be a tuple or a list", "For one argument, write (value,).")
        if not isinstance(self.kwargs, Mapping):
            raise UsageError("kwargs must be a dict")


def pack(call: Call, folder: Path, with_modules: bool = True) -> None:
    """Write the call into `folder`, and `with_modules` the caller's own modules too."""
    from .pickler import Pickler

    prepare = _Called(call.prepare) if call.prepare else None
    with (folder / "call.pickle").open("wb") as file:
        pickler = Pickler(file)
        try:
            pickler.dump((prepare, call.function, tuple(call.args), dict(call.kwargs)))
        except OSError:
            raise
        except Exception as error:
            raise UsageError(
                f"the function or its arguments cannot be sent: {error}",
                "Make locks, open files, connections and jobs inside the function, not around it.",
            ) from error
    about = {
        "python": PYTHON,
        "size": call.size,
        "every_result": call.every_result,
        "sources": pickler.sources,
    }
    (folder / "call.json").write_text(json.dumps(about))
    if with_modules:
        modules.copy(pickler.imports, folder / "modules")


class _Called:
    """Unpickling this calls the function."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return self._function, ()
