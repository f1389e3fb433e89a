"""The cloud keys of a process that lasts for days: renewing them, within one account.

A command signs with the keys that it finds. A supervisor or limit enforcer calls `keep_renewed`.
When its keys are refused it then looks for new ones, first where it found them and then from a
terminal (`handover`). To another account a living job looks like one that is gone, so a new key
is used only once the cloud has said whose it is.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

from ..errors import CloudError, GpulaunchError
from . import handover
from .handover import Inbox, Key, offer_keys

_T = TypeVar("_T")

_TERMINAL_SECONDS = 2  # For a terminal that is attached already to see the request.
_MOST_HANDED = 4
_REST_SECONDS = 60  # A source that has failed is left alone this long, unless the key is refused.


class KeySource(Protocol):
    """Where one cloud's keys are found on this computer."""

    def key(self, region: str) -> Key:
        """Return the key, which may be remembered. Raises GpulaunchError if there is none."""

    def forget(self) -> None:
        """Have the next `key` read the files and run the programs again."""

    def account_of(self, key: Key, region: str) -> str:
        """Ask the cloud whose key this is."""

    def is_bad_key(self, error: CloudError) -> bool:
        """Return whether a request was refused for its key, and so was not carried out."""


class _Renewer:
    """The one key that the whole process signs with, and how it is replaced."""

    def __init__(self, cloud: str, job: str, account: str, warn: Callable[[str], None]) -> None:
        self.cloud, self.account = cloud, account
        self._job = job
        self._warn = warn
        self._lock = threading.Lock()
        self._source: KeySource | None = None  # The first. Two would assume a role twice.
        self._key: Key | None = None
        self._last_found: Key | None = None
        self._failed = -math.inf  # When following the source last failed.
        self._inbox: Inbox | None = None
        self._handed: list[Key] = []
        self.refusal: tuple[str, str] | None = None  # While no key works: why, and the remedy.
        self._warned: set[str] = set()  # Since the keys were last accepted.

    def signed(self, source: KeySource, region: str, send: Callable[[Key], _T]) -> _T:
        source = self._source = self._source or source
        key = None
        try:
            key = self._current(source, region)
            reply = send(key)
        except GpulaunchError as error:
            if key and not (isinstance(error, CloudError) and source.is_bad_key(error)):
                raise
            if not (key := self._renew(source, region, key, error)):
                raise
            reply = send(key)
        self._note_accepted()
        return reply

    def pass_on(self) -> None:
        if (key := self._key) and not self._inbox:
            offer_keys(self._job, lambda _: key)

    def _current(self, source: KeySource, region: str) -> Key:
        """Return the key to try. One that renews itself is followed before it is refused."""
        with self._lock:
            if not self._key:
                self._key = self._last_found = source.key(region)
            if time.monotonic() < self._failed + _REST_SECONDS:
                return self._key
            try:
                if (found := source.key(region)) != self._last_found:
                    self._last_found = found
                    self._adopt(source, found, region)
            except GpulaunchError:
                # The key that we have may still be good. If it is not, `_renew` says what is wrong.
                self._failed = time.monotonic()
            return self._key

    def _renew(
        self, source: KeySource, region: str, refused: Key | None, error: GpulaunchError
    ) -> Key | None:
        """Return a good key in place of this one, or else say what the user can do."""
        with self._lock:
            if self._key != refused:
                return self._key  # Another thread has renewed it.
            source.forget()
            try:
                found = self._last_found = source.key(region)
                if found != refused and self._adopt(source, found, region):
                    return found
            except GpulaunchError as problem:
                error = problem
            for key in self._from_terminals():
                with suppress(GpulaunchError):  # A terminal's may have expired just the same.
                    if key != refused and self._adopt(source, key, region):
                        handover.leave_for_successor(key)
                        return key
            text = f"the keys for {self._job} do not work, so its machines cannot be replaced or "
            remedy = (
                "If they are from a file or a sign-in, renew them there. "
                f"Else run `gpulaunch attach {self._job}` in a shell that has good ones."
            )
            cause = str(error).split("\n")[0]
            self.refusal = self.refusal or (f"{text}released: {cause}", remedy)
            self._warn_once("refused", f"{text}released: {error}\n  {remedy}")
            return None

    def _adopt(self, source: KeySource, key: Key, region: str) -> bool:
        """Sign with this key from now on, if it is the account's. Raises if the cloud refuses."""
        account = source.account_of(key, region)
        if self.account not in ("", account):
            self._warn_once(
                account,
                f"new keys were not used: they are for the account {account}, "
                f"and {self._job} is in {self.account}",
            )
            return False
        self._key, self.account = key, account
        return True

    def _from_terminals(self) -> list[Key]:
        """Ask for keys, and return those that have come, newest first."""
        seconds = 0 if self._inbox else _TERMINAL_SECONDS
        try:
            self._inbox = self._inbox or Inbox(self.cloud, self._job)
            self._handed = [*self._handed, *self._inbox.take(seconds)][-_MOST_HANDED:]
        except OSError as error:
            self._warn_once("inbox", f"cannot take keys from a terminal: {error}")
        return list(dict.fromkeys([*reversed(self._handed), *handover.left_by_predecessor()]))

    def _note_accepted(self) -> None:
        if self._inbox or self.refusal:
            with self._lock:
                if self._inbox:
                    self._inbox.close()
                self._inbox, self._handed, self._warned = None, [], set()
                self.refusal = None

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            with suppress(OSError):  # With a full disk, it is said at a later try.
                self._warn(text)
                self._warned.add(subject)


_renewers: dict[str, _Renewer] = {}  # By cloud.


def keep_renewed(cloud: str, job: str, account: str, warn: Callable[[str], None]) -> None:
    """From now on, renew this process's keys, and only with those of the job's `account`.

    For a job that is yet to be made it is "", and the first that is seen counts.
    """
    _renewers[cloud] = _Renewer(cloud, job, account, warn)


def offer(job: str, key_for: Callable[[str], Key], *, at_once: bool = False) -> None:
    """As `offer_keys`. A process that keeps its key renewed gives that one, while it works."""
    if not _renewers:
        offer_keys(job, key_for, at_once=at_once)
    for renewer in _renewers.values():
        renewer.pass_on()


def refusal(cloud: str) -> tuple[str, str] | None:
    """While this process waits for keys that work, return the problem and its remedy."""
    return _renewers[cloud].refusal if cloud in _renewers else None


def note_account(cloud: str, account: str) -> None:
    """Note whose the keys in use are."""
    if renewer := _renewers.get(cloud):
        renewer.account = renewer.account or account


def signed(cloud: str, source: KeySource, region: str, send: Callable[[Key], _T]) -> _T:
    """Call `send` with the key. If that is refused and can be renewed, call it once more."""
    if renewer := _renewers.get(cloud):
        return renewer.signed(source, region, send)
    return send(source.key(region))
