"""What the client learns from a registry that gives tokens, as Docker Hub and NGC do."""

import base64
import hashlib
import json

import pytest
import responses
from responses.matchers import header_matcher, query_param_matcher

from gpulaunch.clouds.base import Preview
from gpulaunch.common.containers import PASSWORD_VARIABLE
from gpulaunch.errors import UsageError
from gpulaunch.runs.container_image import checked
from gpulaunch.spec.container import Container

WANTED = Container("registry.test/team/train:1", user="ada")
PLATFORMS = [("linux", "amd64"), ("linux", "arm64"), ("unknown", "unknown")]
INDEX = json.dumps(
    {
        "manifests": [
            {"digest": f"sha256:{name}", "platform": {"os": system, "architecture": name}}
            for system, name in PLATFORMS
        ]
    }
)


@pytest.fixture
def serve(monkeypatch):
    """Answers in place of the network, so no request leaves this process."""
    monkeypatch.setenv(PASSWORD_VARIABLE, "hunter2")

    def serve(realm="https://auth.test/token"):
        login = {"Authorization": f"Basic {base64.b64encode(b'ada:hunter2').decode()}"}
        scope = {"service": "it", "scope": "repository:team/train:pull"}
        asked = [header_matcher(login), query_param_matcher(scope)]
        network.get(realm, json={"token": "t"}, match=asked)
        network.get(realm, status=401)
        url = "https://registry.test/v2/team/train/manifests"
        has_token = [header_matcher({"Authorization": "Bearer t"})]
        challenge = {"WWW-Authenticate": f'Bearer realm="{realm}",service="it"'}
        network.get(f"{url}/1", status=401, headers=challenge)
        network.get(f"{url}/1", body=INDEX, match=has_token)
        layers = {"layers": [{"size": 20 * 10**9}, {"size": 10**10}]}
        network.get(f"{url}/sha256:amd64", json=layers, match=has_token)
        return network

    with responses.RequestsMock(assert_all_requests_are_fired=False) as network:
        yield serve


def check(architecture="amd64", disk=10**11):
    seen = Preview(machines=[], disk=disk, architectures=[architecture])
    return checked(WANTED, "aws", seen, may_have_role=False)


def test_the_index_of_all_architectures_is_what_is_pinned(serve):
    serve()
    digest = hashlib.sha256(INDEX.encode()).hexdigest()
    assert check().pinned == f"registry.test/team/train@sha256:{digest}"


@pytest.mark.parametrize(
    ("machines", "said"),
    [
        ({"disk": 25 * 10**9}, r"(?s)no room .* 30 GB even when compressed.*--disk-size"),
        ({"architecture": "s390x"}, r"It is for amd64, arm64\. "),
    ],
)
def test_an_image_that_does_not_suit_the_machines_is_refused(serve, machines, said):
    serve()
    with pytest.raises(UsageError, match=said):
        check(**machines)


def test_a_login_that_gets_no_token_is_refused(serve, monkeypatch):
    serve()
    monkeypatch.setenv(PASSWORD_VARIABLE, "wrong")
    with pytest.raises(UsageError, match="refused the login of ada"):
        check()


def test_the_password_never_goes_over_plain_http(serve):
    network = serve("http://auth.test/token")
    assert not check().pinned
    assert len(network.calls) == 1
