"""A controller's part in the question before a run, and in a dry run."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...clouds import registry
from ...clouds.base import ClientLine, Preview
from ...common.threads import in_background
from ...errors import GpulaunchError
from ...spec.run import RunSpec
from .choice import CLOUD, Choice, rental_of


def start_preview(spec: RunSpec, choice: Choice, online: bool) -> Callable[[Preview], Preview]:
    """Begin to ask for the controller's price. Returns what adds it to the machines' preview."""
    if not choice.has_controller:
        return lambda seen: seen
    asked = in_background(_preview, spec, online) if choice.where == CLOUD else None

    def add(seen: Preview) -> Preview:
        own = asked.result() if asked else Preview([])
        return replace(
            seen,
            requests=[*seen.requests, *own.requests],
            notes=[*_with_controller(seen.notes), *own.notes],
            cost=[*_with_controller(seen.cost), *own.cost],
        )

    return add


def _preview(spec: RunSpec, online: bool) -> Preview:
    from .preparation import patience  # Slow to import, and most dry runs do not need it.

    controllers = registry.controllers(spec.cloud)
    try:
        return controllers.preview(
            spec.name, rental_of(spec), patience=patience(spec), online=online
        )
    except GpulaunchError as error:  # The run needs none, and says so if it cannot get one.
        problem = str(error).splitlines()[0]
        text = (
            f"Warning: no controller is on offer, so this computer may have to stay on: {problem}"
        )
        return Preview([], cost=[text]) if online else Preview([], notes=[text])


def _with_controller(lines: Sequence[str]) -> list[str]:
    changed = (line.instead if isinstance(line, ClientLine) else line for line in lines)
    return list(filter(None, changed))
