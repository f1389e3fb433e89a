"""What each cloud can do. Code outside this package asks this, and never for a cloud's name."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Capabilities:
    """The ways in which clouds differ, as far as their users have to know."""

    # Machines cost money. A job has a bill, and limits of its own that its machines enforce.
    bills: bool = False
    # Machines are made to order from the `Rental` settings: type, image, role, volumes. Those of
    # one instance type are alike. `registry.account` gives the cloud's offers and images.
    provisions: bool = False
    # A service lists, stops, starts and releases machines without logging in to them. So the
    # listing shows a machine that shut itself down, and jobs can be found by their tags.
    has_api: bool = False
    # A silent machine is replaced and not waited for, though capacity may be slow to come.
    can_replace: bool = False
    # A job can move to another zone.
    can_move: bool = False
    # Machines exist for their job alone, so they may be destroyed with all of their files.
    may_destroy: bool = False
    # The whole operating system is the job's, so gpulaunch may use sudo on it.
    may_sudo: bool = False
    # Machines may have keys for buckets that the user put there.
    may_have_keys: bool = False
    # The deadline releases on-demand machines too, where another cloud only stops them.
    deadline_deletes_disks: bool = False
    # Its GPU machines have no local disks, so a run's data goes on the root disk.
    data_on_root_disk: bool = False
    # The scheme of the buckets that a machine's role can reach: "s3", "oss" or none.
    bucket_scheme: str = ""
    # How the names of its SDK's packages begin. A controller for another cloud does without them.
    sdk_prefix: str = ""
    # Machines go on while the client is off, so a controller has something to supervise.
    is_remote: bool = False


def _rented(bucket_scheme: str, sdk_prefix: str) -> Capabilities:
    return Capabilities(
        bills=True,
        provisions=True,
        has_api=True,
        can_replace=True,
        can_move=True,
        may_destroy=True,
        may_sudo=True,
        bucket_scheme=bucket_scheme,
        sdk_prefix=sdk_prefix,
        is_remote=True,
    )


CAPABILITIES = {
    "local": Capabilities(may_destroy=True),
    "hosts": Capabilities(may_have_keys=True, is_remote=True),
    "aws": _rented("s3", "boto3"),
    "aliyun": replace(
        _rented("oss", "aliyun-"), deadline_deletes_disks=True, data_on_root_disk=True
    ),
}
