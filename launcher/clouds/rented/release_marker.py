"""How a `down` on one computer keeps a supervisor on another from renting the job's machines again.

To a supervisor, released machines look just like preempted ones, and a cloud soon stops listing
them. So `down` first leaves a marker: a tagged resource that costs nothing. Whoever rents for a job
that has had machines looks for it before the request and after, so one side always sees the other.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from ...errors import CloudError, ReleasedElsewhere
from . import tags
from .ledger import Ledger
from .service import Resource, Service

_KEEP_SECONDS = 90 * 24 * 3600  # The other computer may sleep for long. After that, `gc` takes it.
_MOST = 50  # Of one owner in a region. They count against a quota that launches need too.


def leave(service: Service, ledger: Ledger, say: Callable[[str], None]) -> None:
    """Mark the job as released. A failure is only a warning, as the machines must still go."""
    name = f"gpulaunch-released-{ledger.job_id}"
    labels = {**_tags_of(ledger), tags.RELEASED_AT: str(int(time.time()))}
    try:
        for region in ledger.regions[-1:]:
            service.mark_released(region, name, labels)
            with suppress(CloudError):  # The next `down` tries again.
                _delete_oldest(service, region, ledger)
    except CloudError as error:
        say(
            f"warning: {ledger.job} could not be marked as released: {error}\n"
            "  If it has a live run, that may rent machines again, at the same rate. "
            f"On the computer that started it, run: gpulaunch down {ledger.job}"
        )


def check(service: Service, ledger: Ledger) -> None:
    """Raise ReleasedElsewhere if the job has been marked as released."""
    if any(service.resources(region, _tags_of(ledger)) for region in ledger.regions[-1:]):
        raise ReleasedElsewhere(
            f"{ledger.job} was released by a `gpulaunch down` elsewhere, such as on another "
            "computer, so no more machines are rented for it"
        )


def is_needed(resource: Resource) -> bool:
    """Return whether this is a marker that a supervisor may yet look for."""
    when = resource.tags.get(tags.RELEASED_AT, "")
    return when.isdecimal() and time.time() < int(when) + _KEEP_SECONDS


def _delete_oldest(service: Service, region: str, ledger: Ledger) -> None:
    """Delete the owner's markers for other jobs, but for the newest."""
    found = service.resources(region, tags.of_owner(ledger.owner))
    others = [r for r in found if r.tags.get(tags.RELEASED) not in (None, ledger.job_id)]
    others.sort(key=lambda marker: marker.tags.get(tags.RELEASED_AT, ""), reverse=True)
    for marker in others[_MOST - 1 :]:
        service.delete(marker)


def _tags_of(ledger: Ledger) -> dict[str, str]:
    return {**tags.of_owner(ledger.owner), tags.RELEASED: ledger.job_id}
