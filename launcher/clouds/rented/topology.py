"""Numbering new machines so that neighbours in the network get neighbouring ranks.

Rings and trees of collectives then cross the upper switches as seldom as they can.
"""

from collections.abc import Callable, Mapping, Sequence

from ...errors import CloudError
from ...parallel import in_parallel
from . import tags
from .access import Keys
from .ledger import Ledger
from .service import Instance, InstanceType, Service

_FEWEST = 3  # Two machines are neighbours in either order.


def matters(kind: InstanceType, count: int) -> bool:
    """Return whether the order of that many machines of a type is worth asking about."""
    return count >= _FEWEST and kind.fabric > 0


def is_due(service: Service, ledger: Ledger) -> bool:
    """Return whether the machines on their way are to be renumbered. None is after a login."""
    if not (service.has_topology and (pending := ledger.pending)):
        return False
    has_login = any(map(Keys(ledger.folder).pin, pending.ids))
    return matters(pending.offer.type, len(pending.ids)) and not has_login


def renumber(
    service: Service, ledger: Ledger, instances: Sequence[Instance], say: Callable[[str], None]
) -> None:
    """Share out the indexes of these running instances anew. A failure costs only speed."""
    region = instances[0].region
    ids = [instance.id for instance in sorted(instances, key=ledger.index_of)]
    try:
        paths = service.topology(region, ids)
    except CloudError as error:
        say(f"The machines are not numbered by network topology: {str(error).splitlines()[0]}")
        paths = {}  # The order stays, but a killed launcher may have left tags to write.
    indexes = sorted(map(ledger.index_of, instances))
    wanted = dict(zip(by_proximity(ids, paths), indexes, strict=True))
    moved = [i.id for i in instances if {tags.index_of(i), ledger.index_of(i)} != {wanted[i.id]}]
    if moved:
        set_indexes(service, ledger, region, {name: wanted[name] for name in moved}, say)
    if moved and paths:
        say("The machines are numbered by network topology.")


def set_indexes(
    service: Service,
    ledger: Ledger,
    region: str,
    wanted: dict[str, int],
    say: Callable[[str], None],
) -> None:
    """Give instances new indexes, in the ledger and then in their tags."""
    with ledger.edit():  # All at once, so that a kill leaves no two with one index.
        ledger.indexes |= wanted

    def tag(instance: str) -> None:
        try:
            service.tag(region, instance, {tags.INDEX: str(wanted[instance])})
        except CloudError as error:
            say(f"warning: other computers will misnumber {instance}: {error}")

    in_parallel(list(wanted), tag)


def by_proximity(ids: Sequence[str], paths: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the ids with those under each network node together, and otherwise as they were.

    A path has a machine's network nodes, from the top layer down. Those with none come last.
    """
    first_under: dict[str, int] = {}
    for position, name in enumerate(ids):
        for node in paths.get(name, ()):
            first_under.setdefault(node, position)
    return sorted(ids, key=lambda name: [first_under[n] for n in paths.get(name, ())] or [len(ids)])
