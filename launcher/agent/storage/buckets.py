"""A folder in an S3 or OSS bucket, reached through rclone. Keys travel in its environment only."""

from __future__ import annotations

import copy
import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from typing import IO, Any, Callable, Iterable, Iterator, Mapping, NamedTuple, TypeVar
from urllib.parse import urlsplit

from ...common import bucket_keys
from ...common.errors import OperationError, bad_input, full_disk
from ...common.protocol.storage import BucketConfig
from ...common.state_files import locked
from ..paths import AgentPaths

_ALWAYS = ("--retries=1", "--low-level-retries=5", "--contimeout=20s", "--timeout=2m")
# Without these, rclone asks for each object's metadata, and holds one request open at a time.
_LISTING = ("--fast-list", "--use-server-modtime")
DOWNLOAD = ("--transfers=32", "--multi-thread-streams=8", "--multi-thread-cutoff=256M")
_UPLOAD = ("--transfers=4", "--s3-upload-concurrency=8", "--s3-chunk-size=32M")
# Under KMS an ETag is no MD5, and rclone would take every file for damaged. An upload loses nothing
# by this, as the server checks the MD5 that each request carries.
_NO_ETAGS = "--ignore-checksum"
_DAMAGED = "corrupted on transfer"
_STATISTICS = ("--use-json-log", "--stats=300ms", "--stats-log-level=NOTICE")

_KEYS = "Give the machines a --role that may, or pass keys with --secret."
_EXPIRED = ("ExpiredToken", "SecurityTokenExpired", "token you provided has expired")
_CLOSED = "OSS closes the public endpoint to newer accounts: use machines in the bucket's region."
_CAUSES = (
    (("NoSuchBucket", "directory not found"), "there is no such bucket", ""),
    (_EXPIRED, "the keys have expired", "Those of a --role are renewed."),
    (("PublicEndpointForbidden",), "the endpoint is closed", _CLOSED),
    (("InvalidAccessKeyId", "SignatureDoesNotMatch"), "the keys are wrong", ""),
    (("specified endpoint",), "the bucket is in another region", "Set oss_endpoint to its own."),
    (("AccessDenied", "Forbidden"), "permission is denied", _KEYS),
    (("NoCredentialProviders", "cached credentials"), "the machine has no keys", _KEYS),
)

_MOST_ROLE_KEYS = 10  # For one command. Each lasts for hours.

_T = TypeVar("_T")
Count = Callable[[int], None]  # Is told how many bytes have been moved in all.


class Item(NamedTuple):
    """An object in a listing."""

    size: int
    stamp: str


class _EncryptedWithKms(Exception):
    """A download has met an object whose ETag is not its MD5."""


class Bucket:
    """A folder in a bucket. A method that fails raises OperationError."""

    def __init__(
        self, agent_dir: AgentPaths, config: BucketConfig, env: Mapping[str, str] = os.environ
    ) -> None:
        self.url = config["url"]
        self._config = config
        self._env = dict(env)
        self._program = _find_rclone(agent_dir, config["rclone_source"], env)

    def at(self, path: str) -> Bucket:
        """Return a folder below this one; ".." is the one above."""
        other = copy.copy(self)
        other.url = self.url.rpartition("/")[0] if path == ".." else f"{self.url}/{path}"
        return other

    def listing(self, *options: str) -> dict[str, Item]:
        """Return every object below the folder, or the one object that the address names."""
        words = ["lsjson", self._path(), "-R", "--files-only", "--no-mimetype", *_LISTING, *options]
        found = json.loads(self._output("list", words))
        return {i["Path"]: Item(i["Size"], i["ModTime"]) for i in found if i["Path"][-1:] != "/"}

    def read(self, path: str) -> bytes:
        return self._output("read", ["cat", self._path(path)])

    def write(self, path: str, data: bytes) -> None:
        with tempfile.NamedTemporaryFile() as file:  # rcat checks the ETag whatever it is told.
            file.write(data)
            file.flush()
            words = ["copyto", file.name, self._path(path), "--no-check-dest", _NO_ETAGS]
            self._output("write to", words)

    def delete(self, paths: Iterable[str]) -> None:
        if names := _lines(paths):
            words = ["delete", self._path(), "--files-from-raw=-", "--no-traverse"]
            self._output("delete from", words, names)

    @contextmanager
    def stream(self, path: str) -> Iterator[IO[bytes]]:
        """Open an object, to be read as it arrives."""
        with tempfile.TemporaryFile() as log:
            process = self._start(["cat", self._path(path)], stdout=subprocess.PIPE, stderr=log)
            try:
                with process.stdout:
                    yield process.stdout
            finally:
                # Its own failure explains the reader's. A closed pipe ends it by a signal.
                if process.wait() > 0:
                    log.seek(0)
                    text = log.read().decode(errors="replace")
                    if "broken pipe" not in text:
                        raise self._error("read", text)

    def mirror_to(self, folder: str, count: Count) -> None:
        """Make a folder on the machine equal to this one."""
        # To delete first, rclone lists the bucket twice.
        deleting = ["--delete-before"] if os.path.isdir(folder) and os.listdir(folder) else []
        words = ["sync", self._path(), folder, *deleting, *_LISTING, *DOWNLOAD]
        # The listing says nothing of a file's own time, so a new version is told by the server's.
        self._download(words, count)

    def fetch(self, paths: Iterable[str], folder: str, count: Count) -> None:
        with tempfile.NamedTemporaryFile() as names:
            names.write(_lines(paths))
            names.flush()
            only = [f"--files-from-raw={names.name}", "--no-traverse", "--use-server-modtime"]
            self._download(["copy", self._path(), folder, *only, *DOWNLOAD], count)

    def upload(self, folder: str, count: Count) -> None:
        """Send all files below `folder`, through symbolic links, except those that are there."""
        # Each part has a checksum. One for the whole would mean reading every file twice.
        how = ["--copy-links", "--size-only", "--no-traverse", "--s3-disable-checksum", *_UPLOAD]
        self._transfer(
            "write to", ["copy", folder, self._path(), *how, _NO_ETAGS], count, is_nice=True
        )

    def _path(self, path: str = "") -> str:
        return "store:" + "/".join(filter(None, [self.url.partition("://")[2], path]))

    def _output(self, verb: str, words: list[str], data: bytes = b"") -> bytes:
        return self._with_renewed_keys(lambda: self._output_once(verb, words, data))

    def _transfer(self, verb: str, words: list[str], count: Count, is_nice: bool = False) -> None:
        self._with_renewed_keys(lambda: self._transfer_once(verb, words, count, is_nice))

    def _with_renewed_keys(self, run: Callable[[], _T]) -> _T:
        """Run rclone, and again if it fails and the RAM role has new keys, which it never reads."""
        for _ in range(_MOST_ROLE_KEYS - 1 if self._uses_ram_role() else 0):
            keys = self._credentials()
            try:
                return run()
            except OperationError:
                if self._credentials() == keys:
                    raise
        return run()

    def _output_once(self, verb: str, words: list[str], data: bytes) -> bytes:
        pipe = subprocess.PIPE
        process = self._start(words, stdin=pipe, stdout=pipe, stderr=pipe)
        output, errors = process.communicate(data)
        if process.returncode:
            raise self._error(verb, errors.decode(errors="replace"))
        return bytes(output)

    def _download(self, words: list[str], count: Count) -> None:
        """Transfer with MD5 checks, or without them once an object turns out to be under KMS."""
        try:
            self._transfer("read", words, count)
        except _EncryptedWithKms:
            self._transfer("read", [*words, _NO_ETAGS], count)

    def _is_under_kms(self, path: str) -> bool:
        """Ask for an object's headers, which rclone shows only in its log."""
        path = re.sub(r"\.\w{8}\.partial$", "", path)
        words = ["lsjson", self._path(), "--files-from-raw=-", "--no-traverse", "-R"]
        pipe = subprocess.PIPE
        process = self._start([*words, "--dump=headers"], stdin=pipe, stdout=pipe, stderr=pipe)
        return (
            b"x-amz-server-side-encryption: aws:kms"
            in process.communicate(_lines([path]))[1].lower()
        )

    def _transfer_once(self, verb: str, words: list[str], count: Count, is_nice: bool) -> None:
        process = self._start([*words, *_STATISTICS], is_nice, stderr=subprocess.PIPE)
        errors: list[str] = []
        with process:
            for line in process.stderr:
                try:
                    entry = json.loads(line)
                except ValueError:
                    entry = {"msg": line.decode(errors="replace")}
                if "stats" in entry:
                    count(entry["stats"]["bytes"])
                elif entry.get("level") not in ("info", "warning") and len(errors) < 20:
                    errors.append(entry["msg"])
                    is_damaged = _DAMAGED in entry["msg"] and _NO_ETAGS not in words
                    if is_damaged and self._is_under_kms(entry.get("object", "")):
                        process.terminate()
                        process.communicate()
                        raise _EncryptedWithKms
        if process.returncode:
            raise self._error(verb, "\n".join(errors))

    def _start(
        self,
        words: list[str],
        is_nice: bool = False,
        stdin: Any = subprocess.DEVNULL,
        **streams: Any,
    ) -> Any:
        env = {name: text for name, text in self._env.items() if not name.startswith("RCLONE_")}
        settings = {**self._settings(), **self._credentials()}
        env.update({f"RCLONE_CONFIG_STORE_{key.upper()}": text for key, text in settings.items()})
        nice = ["nice", "-n19"] if is_nice else []  # Training has the cores first.
        argv = [*nice, self._program, *words, *_ALWAYS, "--config="]
        return subprocess.Popen(argv, stdin=stdin, env=env, **streams)

    def _settings(self) -> dict[str, str]:
        endpoint = self._config["endpoint"]
        is_alibaba = (urlsplit(endpoint).hostname or "").endswith(".aliyuncs.com")
        return {
            "type": "s3",
            "provider": "Alibaba" if is_alibaba else "Other" if endpoint else "AWS",
            "endpoint": endpoint,
            "region": self._config["region"],
            "no_check_bucket": "true",  # Or a mistyped name would make a bucket.
            "use_multipart_etag": "false",  # See _NO_ETAGS.
        }

    def _credentials(self) -> dict[str, str]:
        """rclone finds an AWS role and profile by itself, and knows nothing of Alibaba's."""
        scheme = self.url.partition(":")[0]
        keys = bucket_keys.given(scheme, self._env)
        if self._uses_ram_role():
            keys = _ram_role_keys(self._config["role"], self._env)
        if keys:
            return dict(zip(("access_key_id", "secret_access_key", "session_token"), keys))
        return {"env_auth": str(scheme == "s3" and not self._config["is_public"]).lower()}

    def _uses_ram_role(self) -> bool:
        has_role = self.url.startswith("oss:") and bool(self._config["role"])
        return has_role and not bucket_keys.given("oss", self._env)

    def _error(self, verb: str, text: str) -> OperationError:
        if "no space left" in text or "quota exceeded" in text:
            return full_disk()
        if self._uses_ram_role() and any(word in text for word in _EXPIRED):
            # Not bad input, for which staging would delete all that it has fetched.
            return OperationError(f"cannot {verb} {self.url}: the role's keys have expired")
        if self.url.startswith("oss:") and "HeadObject" in text and "StatusCode: 400" in text:
            # The answer to a HEAD has no error code.
            return OperationError(f"cannot {verb} {self.url}: the request is refused", _CLOSED)
        for words, cause, advice in _CAUSES:
            if any(word in text for word in words):
                return bad_input(f"cannot {verb} {self.url}: {cause}", advice)
        last = text.strip().rpartition(" ERROR : ")[2][-600:]
        return OperationError(f"cannot {verb} {self.url}", f"rclone: {' '.join(last.split())}")


def _find_rclone(agent_dir: AgentPaths, source: str, env: Mapping[str, str]) -> str:
    """Return the path of the machine's rclone, or else of one that is fetched from `source`."""
    own = os.path.join(agent_dir.root, "rclone")
    if found := shutil.which("rclone", path=env.get("PATH")):
        return found
    with locked(own + ".lock"):
        if not os.path.exists(own):
            from ..exec.programs import install  # Slow to import, and seldom needed.

            install("rclone", source, own, agent_dir.root)
    return own


def _ram_role_keys(role: str, env: Mapping[str, str]) -> list[str]:
    from ...common.metadata import SERVICES, role_keys  # Slow to import, and seldom needed.

    url = env.get("GPULAUNCH_METADATA_ENDPOINT") or SERVICES["aliyun"].address
    if keys := role_keys("aliyun", url, role):
        return keys
    raise OperationError(f"the machine's metadata service has no keys for the role {role}")


def _lines(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\n" for path in paths)
