"""Planning a run with --spares: how many machines train, and what all of them together cost."""

from dataclasses import replace

from ..clouds import registry
from ..clouds.base import Preview, Request
from ..cluster import machines
from ..errors import UsageError
from ..formatting import count_text
from ..spec.run import RunSpec


def request_for(spec: RunSpec) -> Request:
    """Return the request for all of a run's machines. Its spares are the last of them."""
    request = machines.request_for(spec)
    if not spec.spares:
        return request
    if spec.hosts:
        count = (spec.machines or max(1, len(spec.hosts) - spec.spares)) + spec.spares
        if count > len(spec.hosts):
            raise UsageError(
                f"with --spares {spec.spares}, {count} hosts are wanted, "
                f"and the hosts file names {len(spec.hosts)}",
                "Add hosts to it, or lower --machines.",
            )
        return replace(request, count=count)
    existing = registry.get(spec.cloud).machines(spec.name, online=False)
    training = spec.machines or (existing[-1].index + 1 if existing else 1)
    return replace(request, count=training + spec.spares)


def set_apart(seen: Preview, spares: int) -> Preview:
    """Return the preview with only the machines that train. Its requests and price are of all."""
    if not spares:
        return seen
    training = seen.machines[:-spares]
    note = (
        f"Of the {len(seen.machines)} machines, the workers start on {len(training)}, "
        f"with {count_text(spares, 'spare')} kept ready."
    )
    if seen.cost:
        return replace(seen, machines=training, cost=[*seen.cost, note])
    return replace(seen, machines=training, notes=[*seen.notes, note])
