"""What the client can find out about a run's buckets and archive before a machine is rented.

It asks with the keys that the machines will have, if it has them. With other keys, only the lack
of a bucket proves anything. What it cannot reach, the machines may: they check again.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import IO, Any

from ..clouds import registry
from ..cluster.connection import new_name
from ..common import bucket_keys
from ..errors import GpulaunchError, UsageError
from ..plan.storage import bucket_config
from ..spec import storage
from ..spec.document import Value
from ..spec.rental import Rental
from ..spec.run import RunSpec

_SECONDS = 5
_MOST_PAGES = 5  # Of 1,000 objects. To list a million would take minutes.
_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")


class Inconclusive(Exception):
    """The bucket gave no answer that proves anything."""


def resolve(spec: RunSpec) -> RunSpec:
    """Return the spec with how to reach its buckets. Raises UsageError for what will fail."""
    access, notes = {}, list(spec.notes)
    store = spec.checkpoint_store
    if spec.data and store and f"{store}/{spec.name}/".startswith(f"{spec.data}/"):
        raise UsageError(
            f"--checkpoint-store is inside {spec.data}, so checkpoints would be staged as data",
            "Give each a folder of its own.",
        )
    if spec.data and spec.data.startswith(storage.WEB):
        archive_size(spec.data)
    elif spec.data and spec.data.startswith(storage.BUCKETS):
        bucket = Bucket(spec, spec.data, "--data")
        with suppress(Inconclusive):
            bucket.check_data()
        access[spec.data] = bucket.access
        notes += bucket.notes
    if store:
        bucket = Bucket(spec, store, "--checkpoint-store")
        with suppress(Inconclusive):
            bucket.check_store()
            bucket.access["is_checked"] = True
        access[store] = bucket.access
        notes += bucket.notes
    return replace(spec, buckets=access, notes=tuple(dict.fromkeys(notes)))


def with_mounts(spec: RunSpec) -> RunSpec:
    """Return the spec with the data disks and the shared file system that the run will have.

    A job that was made with a shared file system has it for every run.
    """
    if not registry.capabilities(spec.cloud).provisions:
        is_shared = bool(spec.shared_dir)
        return replace(spec, rental=replace(spec.rental, shared_fs=is_shared, volumes=""))
    if spec.shared_dir:
        raise UsageError("--shared-dir is for your own hosts", "On a cloud, use --shared-fs.")
    if spec.checkpoint_store and spec.rental.shared_fs:
        raise UsageError("--checkpoint-store and --shared-fs exclude each other")
    is_shared = not spec.checkpoint_store and (spec.rental.shared_fs or _job_rental(spec).shared_fs)
    return replace(spec, rental=replace(spec.rental, shared_fs=is_shared))


class Bucket:
    """A bucket's folder as the client sees it. `access` is how the machines are to reach it."""

    def __init__(self, spec: RunSpec, source: str, flag: str) -> None:
        self._spec = spec
        self._flag = flag
        self.notes: list[str] = []  # For the user, on what could not be checked.
        self._cloud = registry.capabilities(spec.cloud)
        self._url = storage.split_checksum(source)[0]
        self._scheme, _, rest = self._url.partition("://")
        self._name, _, self._path = rest.partition("/")
        passed = {name: os.environ.get(name, "") for name in spec.secret}
        self._keys = bucket_keys.given(self._scheme, {**spec.env, **passed})
        role = _job_rental(spec).role
        has_role = role and self._cloud.bucket_scheme == self._scheme
        # A local machine has a home of its own, and none of this shell's variables.
        self._is_keyless = not (self._keys or has_role or self._cloud.may_have_keys)
        self.access: dict[str, Any] = {
            "endpoint": self._endpoint(),
            "region": "",
            "is_public": self._is_keyless,
            "role": role if self._cloud.bucket_scheme == "oss" else "",
            **spec.buckets.get(source, {}),
        }

    @classmethod
    def of_store(cls, spec: RunSpec, secrets: Mapping[str, str], region: str = "") -> "Bucket":
        """Return the checkpoint store, for a computer in `region` to read and write by itself."""
        url = spec.checkpoint_store or ""
        env = {**spec.env, **{name: secrets.get(name, "") for name in spec.secret}}
        bucket = cls(replace(spec, env=env, secret=()), url, "--checkpoint-store")
        bucket.access |= bucket_config(spec, url, region)
        bucket._is_keyless = False  # With no keys among the secrets, it uses its own.
        return bucket

    def upload(self, file: IO[bytes], *path: str) -> None:
        with self.conclusively(), self._asking("write to"):
            self._client.upload_fileobj(file, self._name, self._below(*path))

    def download(self, file: IO[bytes], *path: str) -> None:
        with self.conclusively(), self._asking("read"):
            reply = self._client.get_object(Bucket=self._name, Key=self._below(*path))
            file.writelines(reply["Body"].iter_chunks(1 << 20))

    @contextmanager
    def conclusively(self) -> Iterator[None]:
        """Turn an answer that proves nothing into an error."""
        try:
            yield
        except Inconclusive as error:
            reason = error.__context__ or error
            raise GpulaunchError(f"cannot use {self._url}: {reason}") from None

    def check_data(self) -> None:
        """Raise UsageError if there is neither an object nor a folder at the address."""
        # A listing is in order, so an object of this very name comes first.
        names = [item["Key"] for item in self._list(self._path, MaxKeys=1).get("Contents", [])]
        if names and (not self._path or names[0] == self._path):
            return
        if not names or not self._list(f"{self._path}/", MaxKeys=1).get("Contents"):
            raise UsageError(f"--data: there is nothing in {self._url}")

    def least_size(self) -> tuple[int, bool]:
        """Return the bytes of its first objects, and whether the address names one object."""
        first = self._list(self._path, MaxKeys=1).get("Contents", [])
        if first and first[0]["Key"] == self._path:
            return first[0]["Size"], True
        pages = islice(self._pages(self._below("")), _MOST_PAGES)
        return sum(item["Size"] for page in pages for item in page.get("Contents", [])), False

    def check_store(self) -> None:
        """Raise UsageError if the machines could not keep checkpoints here."""
        if self._is_keyless:
            raise self._no_keys()
        self._list(self._below(self._spec.name, ""), MaxKeys=1)
        if self._keys:
            probe = {"Bucket": self._name, "Key": self._below(self._spec.name, f".{new_name()}")}
            with self._asking("write to"):
                self._client.put_object(**probe, Body=b"")
            with self._asking("delete from"):
                self._client.delete_object(**probe)

    def _below(self, *parts: str) -> str:
        return "/".join([self._path, *parts] if self._path else parts)

    def names(self, *folder: str) -> list[str]:
        """Return the objects and folders in a folder."""
        prefix, found = self._below(*folder, ""), []
        for page in self._pages(prefix, Delimiter="/"):
            found += [item["Key"] for item in page.get("Contents", [])]
            found += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
        return [path.removeprefix(prefix).rstrip("/") for path in found]

    def _list(self, prefix: str, **options: Any) -> Any:
        with self._asking("list"):
            reply = self._client.list_objects_v2(Bucket=self._name, Prefix=prefix, **options)
        self._note_region(reply)
        return reply

    def _pages(self, prefix: str, **options: Any) -> Iterator[Any]:
        yield (page := self._list(prefix, **options))
        while page.get("IsTruncated"):
            token = page["NextContinuationToken"]
            yield (page := self._list(prefix, ContinuationToken=token, **options))

    @contextmanager
    def _asking(self, verb: str) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except ClientError as error:
            self._note_region(error.response)
            raise self._explain(verb, error.response.get("Error", {})) from None
        except (BotoCoreError, GpulaunchError, EOFError, OSError):  # The last two: a profile's.
            raise Inconclusive from None

    def _explain(self, verb: str, error: dict[str, str]) -> Exception:
        code, start = error.get("Code"), f"{self._flag}: cannot {verb} {self._url}"
        if code == "NoSuchBucket":
            return UsageError(f"{self._flag}: there is no bucket called {self._name}")
        if code == "PublicEndpointForbidden":
            return self._closed_endpoint(start)
        if self._scheme == "oss" and (own := error.get("Endpoint")):
            return UsageError(f"{start}: it is in another region", f"Set oss_endpoint to {own}.")
        if self._keys and code in _BAD_KEYS:
            return UsageError(f"{start}: the keys given with --secret are refused ({code})")
        if self._keys and code == "AccessDenied":
            return UsageError(f"{start}: the keys given with --secret have no permission")
        return self._no_keys() if self._is_keyless and code == "AccessDenied" else Inconclusive()

    def _closed_endpoint(self, start: str) -> Exception:
        """A newer account's mainland bucket answers only to the machines of its own region."""
        why = "OSS has closed its public endpoint to this account"
        named = re.fullmatch(r"https://oss-(.+)\.aliyuncs\.com", self.access["endpoint"])
        region = named[1] if named else "REGION"
        if self._cloud.bucket_scheme != "oss" or _job_regions(self._spec) != [region]:
            return UsageError(
                f"{start}: {why}",
                f"Only machines in the bucket's region reach it: --cloud aliyun --region {region}.",
            )
        self.notes.append(
            f"{self._url} was not checked, since {why}. The machines use the internal one. "
            "Before a large order, try it with one."
        )
        return Inconclusive()

    def _no_keys(self) -> UsageError:
        names = " ".join(f"--secret {name}" for name in bucket_keys.VARIABLES[self._scheme][0][:2])
        role = "--role NAME, or " if self._cloud.bucket_scheme == self._scheme else ""
        return UsageError(
            f"{self._flag}: the machines would have no keys for {self._url}", f"Pass {role}{names}."
        )

    def _note_region(self, reply: Any) -> None:
        headers = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        if self._scheme == "s3":
            self.access["region"] = headers.get("x-amz-bucket-region") or self.access["region"]

    def _endpoint(self) -> str:
        spec = self._spec
        is_s3 = self._scheme == "s3"
        if own := spec.s3_endpoint if is_s3 else spec.oss_endpoint:
            return own
        for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") if is_s3 else ("OSS_ENDPOINT",):
            if os.environ.get(name):
                return storage.endpoint(Value(os.environ[name], name))
        endpoint = "" if is_s3 else registry.oss_endpoint(spec.cloud, spec.rental)
        if endpoint is None:
            raise UsageError(
                f"{self._flag}: the region of {self._url} is not known",
                "Set oss_endpoint, for example to oss-cn-beijing.aliyuncs.com.",
            )
        return endpoint

    @cached_property
    def _client(self) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config

        session = registry.s3_session()
        endpoint = str(self.access["endpoint"])
        keys = self._keys or ([] if self._is_keyless else self._own_keys(session))
        names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
        config = Config(
            signature_version="s3v4" if keys else UNSIGNED,
            s3={"addressing_style": "virtual" if endpoint.endswith(".aliyuncs.com") else "auto"},
            request_checksum_calculation="when_required",  # Only AWS takes the newer kinds.
            retries={"total_max_attempts": 2},
            connect_timeout=_SECONDS,
            read_timeout=4 * _SECONDS,
        )
        given = {name: key or None for name, key in zip(names, keys, strict=False)}
        region = self.access["region"] or session.region_name or "us-east-1"
        return session.client("s3", region, endpoint_url=endpoint or None, config=config, **given)

    def _own_keys(self, session: Any) -> Sequence[str]:
        if self._scheme == "oss":
            return bucket_keys.given("oss", os.environ) or registry.oss_key()
        found = session.get_credentials()
        return list(found.get_frozen_credentials()[:3]) if found else []


def _job_rental(spec: RunSpec) -> Rental:
    """Return what the job is rented with. One that exists keeps what it was made with."""
    job = registry.rented_job(spec.cloud, spec.name)
    return job.rental if job and job.rental and job.has_machines else spec.rental


def _job_regions(spec: RunSpec) -> list[str]:
    """Return the regions that the job's machines may be in. One that exists stays where it is."""
    job = registry.rented_job(spec.cloud, spec.name)
    if job and job.has_machines:
        return list(job.regions[-1:])
    return registry.regions(spec.cloud, spec.rental)


def archive_size(source: str) -> int:
    """Return a download's size, or 0 if unknown. Raises UsageError if it is sure to be refused."""
    from http.client import HTTPException

    from ..common import downloads
    from ..common.errors import OperationError

    try:
        with suppress(OSError, HTTPException):
            return downloads.look(source, _SECONDS).size or 0
    except OperationError as error:
        if error.is_input:
            raise UsageError(f"--data: {error}") from None
    return 0
