"""The tags by which a job is found in the cloud. They are stored data: their meaning is fixed."""

from collections.abc import Mapping, Sequence
from itertools import islice

from ...errors import UsageError
from ...formatting import spans
from ..base import SWEEP_MARK
from .service import Instance

OWNER = "gpulaunch-owner"
JOB = "gpulaunch-job"
JOB_ID = "gpulaunch-job-id"
ORDER = "gpulaunch-order"  # The token of the request that made it.
INDEXES = "gpulaunch-indexes"  # Of all machines of that request, as in "0-3.7".
INDEX = "gpulaunch-index"  # Its own, once that has changed.
HOLDER = "gpulaunch-instance"  # On what was made for one instance.
RELEASED = "gpulaunch-released"  # On a release marker: the id of the job,
RELEASED_AT = "gpulaunch-released-at"  # and the time, in Unix seconds.
FORMAT = "gpulaunch-format"
# A controller has these in place of JOB and JOB_ID, so that it is never taken for a worker:
CONTROLLER = "gpulaunch-controller"  # the name of its job,
CONTROLLER_ID = "gpulaunch-controller-id"  # its own id,
SUPERVISES = "gpulaunch-supervises"  # the id of its job, or the token of its sweep,
LOGIN = "gpulaunch-login"  # and its user and public host key, as in "ubuntu ssh-ed25519 AAAA".
NAT = "gpulaunch-nat"  # On a job's NAT gateway, and on all that is made for it.
PUBLIC_SUBNET = "gpulaunch-public-subnet"  # On a private subnet: the public one of its zone.

OF_NAT = {NAT: "1"}

ON_AN_INSTANCE = 7  # The most of these that one has.

_LONGEST = 128


def of_owner(owner: str) -> dict[str, str]:
    return {OWNER: owner, FORMAT: "1"}


def of_job(owner: str, job: str, job_id: str) -> dict[str, str]:
    return {**of_owner(owner), JOB: job, JOB_ID: job_id}


def of_controller(owner: str, job: str, controller_id: str) -> dict[str, str]:
    return {**of_owner(owner), CONTROLLER: job, CONTROLLER_ID: controller_id}


def of_order(indexes: Sequence[int], token: str) -> dict[str, str]:
    text = ".".join(spans(indexes))
    if len(text) > _LONGEST:
        raise UsageError("the job lacks too many scattered machines", "Release it, and start anew.")
    return {INDEXES: text, ORDER: token}


def of_user(instance_tags: Mapping[str, str]) -> dict[str, str]:
    """Return those of an instance's tags that neither gpulaunch nor its cloud reserves."""
    reserved = ("gpulaunch-", "aws:", "acs:")
    return {key: value for key, value in instance_tags.items() if not key.startswith(reserved)}


def sweep_of(found: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the name and the token of the sweep that rented the job with these tags, if any."""
    token = found.get(JOB_ID, "").partition(SWEEP_MARK)[2]
    return (found.get(JOB, "").rpartition("-")[0], token) if token else None


def index_of(instance: Instance) -> int:
    """Return its index, or its position if someone has edited the tags: it must still be listed."""
    try:
        if instance.tags.get(INDEX, "").isdigit():
            return int(instance.tags[INDEX])
        ends = [list(map(int, span.split("-"))) for span in instance.tags[INDEXES].split(".")]
        indexes = (index for span in ends for index in range(span[0], span[-1] + 1))
        return next(islice(indexes, instance.position, None))
    except (KeyError, ValueError, StopIteration):
        return instance.position
