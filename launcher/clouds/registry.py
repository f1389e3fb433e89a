"""The clouds by name. Each is imported only when it is used."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from .. import state_dir
from ..errors import GpulaunchError, UsageError
from ..spec.rental import Rental
from ..spec.run import is_name
from . import handover, keys
from .base import Cloud, Lapse, Machine, RentedJob
from .capabilities import CAPABILITIES, Capabilities

if TYPE_CHECKING:
    from .account import Account
    from .by_tags import JobByTags as JobByTags
    from .controllers import Controllers as Controllers
    from .controllers_by_tags import ControllersByTags
    from .inventory import InventoryCloud
    from .rented.cloud import RentedCloud
    from .rented.service import Service
    from .roles import OwnerRoles
    from .trial import TrialCloud as TrialCloud

DEFAULT = "local"
# The names of the clouds at which a user has an `account`.
ACCOUNTS = tuple(name for name, can in CAPABILITIES.items() if can.provisions)


def capabilities(name: str) -> Capabilities:
    """Return what a cloud can do, without importing it."""
    if name not in CAPABILITIES:
        raise _unknown(name)
    return CAPABILITIES[name]


def get(name: str) -> Cloud:
    if name == "local":
        from .local import LocalCloud

        return LocalCloud()
    if name == "hosts":
        from .hosts.cloud import HostsCloud

        return HostsCloud()
    return rented(name)


def account(name: str) -> "Account":
    """Return the user's account at one of the clouds in `ACCOUNTS`."""
    from .account import Account

    return Account(service(name))


def account_of(cloud: Cloud) -> "Account":
    """Return the account behind a cloud that rents machines, sharing that cloud's `service`."""
    from .account import Account

    return Account(cast("RentedCloud", cloud).service)


def roles(name: str) -> "OwnerRoles":
    """Return the user's roles at one of the clouds in `ACCOUNTS`."""
    from .roles import OwnerRoles

    return OwnerRoles(service(name))


def controllers(name: str) -> "Controllers":
    """Return the rented controllers at one of the clouds in `ACCOUNTS`."""
    from .controllers import Controllers

    return Controllers(service(name))


def with_controllers(job: str | None = None) -> list[tuple[str, str]]:
    """Return the cloud and the name of this job, or of each, if it has a controller known here."""
    paths = state_dir.home().glob(f"controllers/*/{job or '*'}/*/job.json")
    found = {(path.parts[-4], path.parts[-3]) for path in paths}
    return sorted((cloud, name) for cloud, name in found if cloud in ACCOUNTS and is_name(name))


def known_controllers(job: str) -> list[tuple[str, Machine]]:
    """Return a job's rented controllers as they were last seen, each with its cloud."""
    clouds = [cloud for cloud, _ in with_controllers(job)]
    return [(cloud, m) for cloud in clouds for m in controllers(cloud).known(job, online=False)]


def controllers_by_tags(cloud: str, job: str, regions: Sequence[str]) -> "ControllersByTags":
    """Return the way to end a job's controllers that needs no login, and none of their files."""
    from .controllers_by_tags import ControllersByTags

    return ControllersByTags(service(cloud), job, regions)


def set_handed_over(cloud: str, job: str, is_handed_over: bool) -> None:
    """Leave a rented job's limits to a controller, or enforce them from this computer again."""
    if capabilities(cloud).provisions:
        rented(cloud).set_handed_over(job, is_handed_over)


def keep_keys_renewed(cloud: str, job: str, warn: Callable[[str], None]) -> None:
    """Have this process renew its keys when they are refused, within the job's account."""
    if capabilities(cloud).provisions:
        known = rented_job(cloud, job)
        keys.keep_renewed(cloud, job, known.account if known else "", warn)


def key_refusal(cloud: str) -> tuple[str, str] | None:
    """While this process waits for keys that work, return the problem and its remedy."""
    return keys.refusal(cloud)


def share_keys_with_forks() -> None:
    """Have each fork of this process leave a key that it was handed for the next."""
    handover.share_with_forks()


def offer_keys(job: str, *, at_once: bool = False) -> None:
    """Give our keys to the job's supervisor or limit enforcer, if it asks. Cheap to call often."""
    keys.offer(job, lambda cloud: service(cloud).current_key(), at_once=at_once)


def begun(job: str) -> list["RentedCloud"]:
    """Return the clouds on which this computer knows this rented job, even an empty one."""
    return [rented(name) for name in ACCOUNTS if (state_dir.home() / name / job).is_dir()]


def every(job: str = "") -> list[Cloud]:
    """Return the clouds that need no asking, and those on which this job, or any, is known."""
    return [*(get(name) for name in CAPABILITIES if name not in ACCOUNTS), *begun(job)]


def knowing(job: str) -> list[Cloud]:
    """Return the clouds on which this job has a folder. No other is imported."""
    return cast("list[Cloud]", [*unrented(job), *begun(job)])


def unrented(job: str) -> list["InventoryCloud"]:
    """Return the clouds that need no asking, and on which this job has a folder."""
    names = [name for name in CAPABILITIES if name not in ACCOUNTS]
    found = [get(name) for name in names if (state_dir.home() / name / job).is_dir()]
    return cast("list[InventoryCloud]", found)


def job_names(cloud: str) -> list[str]:
    """Return the jobs that have a folder on the client, whatever state it is in."""
    folders = (state_dir.home() / cloud).glob("*")
    return sorted(path.name for path in folders if path.is_dir() and is_name(path.name))


def damage(job: str) -> list[str]:
    """Return what is wrong with each record of the job's machines that cannot be read."""
    found = [line for cloud in unrented(job) for line in cloud.damage(job)]
    return found + [line for cloud in begun(job) for line in by_tags(cloud.name, job).damage()]


def by_tags(cloud: str, job: str) -> "JobByTags":
    """Return the way to a rented job that needs none of its files on the client."""
    from .by_tags import JobByTags

    return JobByTags(service(cloud), job)


def trial(cloud: str, job: str) -> "TrialCloud":
    """Return what `doctor --trial` asks of one of the clouds in `ACCOUNTS`."""
    from .trial import TrialCloud

    return TrialCloud(service(cloud), job)


def rented_job(cloud: str, job: str) -> RentedJob | None:
    """Return what this computer knows of a job on a cloud that bills. No cloud is asked."""
    if not capabilities(cloud).bills:
        return None
    from .rented.ledger import Ledger

    found = Ledger.load(cloud, job)
    return found.summary() if found else None


def lapse_of_limits(cloud: str, job: str) -> Lapse | None:
    """Return why this computer does not enforce the job's limits, if it should and does not."""
    if not capabilities(cloud).bills:
        return None
    from .rented import lapses

    return lapses.find(cloud, job)


def rented_jobs(clouds: tuple[str, ...] = ACCOUNTS) -> list[RentedJob]:
    """Return all rented jobs that this computer knows and that have not been released."""
    from .rented.ledger import Ledger

    return [found.summary() for cloud in clouds for found in Ledger.every(cloud)]


def oss_endpoint(cloud: str, rental: Rental) -> str | None:
    """Return OSS's endpoint in the job's region, or else in the configured one, if there is one."""
    from .rented import offers

    regions = offers.named_regions(service("aliyun"), rental if cloud == "aliyun" else Rental())
    if not regions or offers.ALL_REGIONS in regions:
        return None
    return f"https://oss-{regions[0]}.aliyuncs.com"


def oss_key() -> list[str]:
    """Return the id, secret and token of the user's own key to OSS, or nothing."""
    with suppress(GpulaunchError):
        key = service("aliyun").current_key()
        return [key.id, key.secret, key.token]
    return []


def s3_session() -> Any:
    """Return a boto3 session of the user's own AWS profile."""
    import boto3

    from .aws import profiles

    return boto3.Session(botocore_session=profiles.open_session())


def regions(cloud: str, rental: Rental) -> list[str]:
    """Return the regions that a new job may get. No cloud is asked, so one may be "all"."""
    from .rented import offers

    return offers.named_regions(service(cloud), rental)


def rented(name: str) -> "RentedCloud":
    """Return a cloud that rents machines, with what only this package and `compat` may use."""
    from .rented.cloud import RentedCloud

    return RentedCloud(service(name))


def service(name: str) -> "Service":
    """Return a cloud's own API. Only this package and `compat` may use it.

    Each opens an SDK session of its own, which takes 25 MB on AWS. So never make one per machine.
    """
    if name == "aws":
        from .aws.service import AwsService

        return AwsService()
    if name == "aliyun":
        from .aliyun.service import AliyunService

        return AliyunService()
    raise _unknown(name)


def _unknown(name: str) -> UsageError:
    names = ", ".join(CAPABILITIES)
    return UsageError(f"there is no cloud called {name!r}", f"The clouds are: {names}.")
