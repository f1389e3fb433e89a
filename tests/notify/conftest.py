import pytest

from testbed.webhook import Webhook


@pytest.fixture
def webhook(monkeypatch):
    """A server on loopback. A request for any other host meets a proxy that is not there."""
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Webhook() as server:
        yield server
