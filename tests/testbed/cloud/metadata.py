"""The metadata service of one host, on that host's loopback."""

import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from ..bed import _NEW_NETWORK, _libc
from .http import Reply, Server, listen

_PORT = 8169
_ENDPOINT = f"http://127.0.0.1:{_PORT}"


class Metadata:
    """Tests may set `ends_at` and `at_risk_since` (Unix times), and read `requests`."""

    def __init__(self, flavour, facts=None, tokens_required=True):
        self.flavour = flavour
        self.facts = facts or {}  # By their path below /latest/meta-data/.
        self.tokens_required = tokens_required
        self.ends_at = self.at_risk_since = None
        self.requests = []  # (method, path, status)
        self._header = f"X-{'aws-ec2' if flavour == 'aws' else 'aliyun-ecs'}-metadata-token"
        self._tokens = {}
        self._servers = []
        self._answers = {_PORT: self._answer}
        self._variables = {}

    @property
    def environment(self):
        if self.flavour == "aws":
            for_boto = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": _ENDPOINT}
        else:
            for_boto = {"AWS_EC2_METADATA_DISABLED": "true"}
        return {"GPULAUNCH_METADATA_ENDPOINT": _ENDPOINT, **for_boto, **self._variables}

    def add_service(self, port, answer, variables):
        """Before the first boot: serve that port too, and lead the host's programs to it."""
        self._answers[port] = answer
        self._variables |= variables

    def expire_tokens(self):
        self._tokens.clear()

    def serve(self, pid):
        def inside():
            with open(f"/proc/{pid}/ns/net") as network:
                assert not _libc.setns(network.fileno(), _NEW_NETWORK)
            return [listen(port) for port in self._answers]

        with ThreadPoolExecutor(1) as thread:  # The thread, and only it, moves into the host.
            listeners = thread.submit(inside).result()
        # Answers are made outside, since a call to the API may have to change the network.
        self._servers = list(map(Server, self._answers.values(), listeners))

    def close(self):
        while self._servers:
            self._servers.pop().close()

    def _answer(self, request):
        status, text = self._look_up(request)
        self.requests.append((request.method, request.path, status))
        # As the real one does. Go's SDK drops a token that comes without its lifetime.
        lifetime = f"{self._header}-ttl-seconds"
        echoed = {lifetime: request.headers[lifetime]} if lifetime in request.headers else {}
        return Reply(status, text.encode(), {"Content-Type": "text/plain", **echoed})

    def _look_up(self, request):
        if request.path == "/latest/api/token":
            return self._new_token(request)
        token = request.headers.get(self._header)
        if (token or self.tokens_required) and self._tokens.get(token, 0) < time.monotonic():
            return (401 if self.flavour == "aws" else 403), ""
        if request.method != "GET":
            return 405, ""
        known = {f"/latest/meta-data/{k}": v for k, v in (self.facts | self._notices()).items()}
        return (200, known[request.path]) if request.path in known else (404, "Not Found")

    def _new_token(self, request):
        seconds = request.headers.get(f"{self._header}-ttl-seconds", "")
        if request.method != "PUT":
            return 405, ""
        if not (seconds.isdigit() and 1 <= int(seconds) <= 21600):
            return 400, ""
        token = secrets.token_urlsafe(40)
        self._tokens[token] = time.monotonic() + int(seconds)
        return 200, token

    def _notices(self):
        found = {}
        if self.ends_at and self.flavour == "aws":
            action = {"action": "terminate", "time": stamp(self.ends_at)}
            found["spot/instance-action"] = json.dumps(action)
            found["spot/termination-time"] = stamp(self.ends_at)
        elif self.ends_at:
            found["instance/spot/termination-time"] = stamp(self.ends_at)
        if self.at_risk_since and self.flavour == "aws":
            risk = {"noticeTime": stamp(self.at_risk_since)}
            found["events/recommendations/rebalance"] = json.dumps(risk)
        return found


def stamp(moment):
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
