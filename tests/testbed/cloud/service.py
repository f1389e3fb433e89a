"""The API side of a simulated cloud: the record of calls, hooks, and failures on demand."""

import math
import threading
import traceback
from dataclasses import dataclass, field
from typing import ClassVar

from .http import Server


@dataclass
class Call:
    action: str
    region: str
    params: dict
    service: str = ""
    request: object = field(default=None, repr=False)
    error: str | None = None  # The code that it was refused with.
    dropped: bool = False  # A `before_call` hook may set it: the request never arrives.
    machine: object = field(default=None, repr=False)  # The Instance that sent it, if one did.

    @property
    def changes(self):
        return not self.action.startswith(("Describe", "Get", "List"))


class Refusal(Exception):
    def __init__(self, code, message="", status=400):
        super().__init__(f"{code}: {message}")
        self.code, self.message, self.status = code, message, status


@dataclass
class _Fault:
    action: str
    kind: str
    times: float
    region: str | None


class Service:
    # (code, message, HTTP status) for each kind: capacity, unsupported, quota, spot-quota, price,
    # throttle, internal, denied and expired.
    ERRORS: ClassVar[dict]

    def __init__(self):
        self.lock = threading.RLock()
        self.calls = []
        # Functions of a Call. They run without the lock, so one may hold its call up.
        self.before_call, self.after_call = [], []
        self.bugs = []  # Of the simulation itself, or calls that it does not know.
        self._faults = []
        self._is_client_cut_off = False
        self._server = Server(self._answer)
        self.port = self._server.port

    def parse(self, request):
        """The Call that an HTTP request makes."""
        raise NotImplementedError

    def act(self, call):
        """Carry it out and return a Reply, or raise a Refusal. The lock is held."""
        raise NotImplementedError

    def refuse(self, call, refusal):
        """The Reply for a Refusal."""
        raise NotImplementedError

    def error(self, kind, call=None):
        return Refusal(*self.ERRORS[kind]) if kind in self.ERRORS else Refusal(kind, kind)

    def called(self, *actions):
        return [call for call in self.calls if call.action in actions]

    def fail(self, action, kind="internal", times=1, region=None):
        """Refuse the next calls of `action` ("*": any) with a kind from ERRORS, or with that very
        code. With `times=None` it goes on until `mend`."""
        self._faults.append(_Fault(action, kind, math.inf if times is None else times, region))

    def throttle(self, action, times=1):
        self.fail(action, "throttle", times)

    def lose_reply(self, action, times=1):
        """The service acts, and the connection drops."""
        self.fail(action, "lost", times)

    def expire_credentials(self):
        self.fail("*", "expired", None)

    def mend(self):
        """Undo `fail`, `throttle`, `lose_reply` and `expire_credentials`."""
        self._faults.clear()

    def _answer(self, request, machine=None):
        if self._is_client_cut_off and not machine:
            return None
        try:
            call = self.parse(request)
            call.machine = machine
            self.calls.append(call)
            for hook in list(self.before_call):
                hook(call)
            if call.dropped:
                return None
            with self.lock:
                fault = self._next_fault(call)
                reply = self._reply(call, fault)
            for hook in list(self.after_call):
                hook(call)
        except Exception:
            self.bugs.append(traceback.format_exc())
            return None
        return None if fault == "lost" else reply

    def _reply(self, call, fault):
        try:
            if fault not in (None, "lost"):
                raise self.error(fault, call)
            return self.act(call)
        except Refusal as refusal:
            call.error = refusal.code
            return self.refuse(call, refusal)

    def _next_fault(self, call):
        for fault in self._faults:
            here = fault.region in (None, call.region)
            if fault.times > 0 and here and fault.action in ("*", call.action):
                fault.times -= 1
                return fault.kind
        return None
