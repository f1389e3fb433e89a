"""How requests travel: HTTPS, retries, and what errors may show."""

import logging
import socket
import subprocess
import sys

import pytest

from gpulaunch.clouds.aliyun import api
from gpulaunch.clouds.rented.service import Unanswered
from gpulaunch.errors import CloudError, UsageError
from testbed.cloud.http import Reply, Server

ENDPOINT = "GPULAUNCH_ALIYUN_ENDPOINT"


@pytest.mark.parametrize("product", ["ecs", "vpc", "sts"])
def test_the_default_endpoint_is_https(home, product):
    assert api.endpoint(product, "cn-beijing") == f"https://{product}.cn-beijing.aliyuncs.com"


def test_every_product_is_reached_over_tls_with_no_scheme_given(ecs, service, rent):
    assert "://" not in ecs.env[ENDPOINT]
    service.identity(None)
    rent()
    assert {call.service for call in ecs.calls} == {"ecs", "vpc", "sts", "quotas"}
    assert {call.request.headers["Host"] for call in ecs.calls} == {f"127.0.0.1:{ecs.tls.port}"}


def test_the_quota_center_has_one_endpoint(home):
    assert api.endpoint("quotas", "cn-beijing") == "https://quotas.aliyuncs.com"


def test_the_host_name_is_sent_by_a_python_that_lacks_wrap_socket(ecs, monkeypatch):
    """As 3.12 and later do. The SDK takes that for a lack of SNI."""
    monkeypatch.setenv(ENDPOINT, f"localhost:{ecs.tls.port}")
    code = (
        "import ssl; vars(ssl).pop('wrap_socket', None); "
        "from gpulaunch.clouds.aliyun.service import AliyunService as S; S().regions()"
    )
    done = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert ecs.tls.names == ["localhost"] and not done.stderr


def test_a_region_with_no_sts_address_uses_the_central_one(ecs, service, impatient, monkeypatch):
    look_up = socket.getaddrinfo

    def loopback_only(host, *more, **options):
        if host not in ("localhost", "127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up(host, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv(ENDPOINT, f"localhost.{{region}}:{ecs.tls.port}")
    assert service.identity(None).user == "tester"
    with pytest.raises(Unanswered, match=r"localhost\.cn-beijing"):
        service.regions()


def test_a_certificate_from_an_unknown_authority_is_refused(ecs, service, monkeypatch):
    monkeypatch.delenv("ALIBABA_CLOUD_CA_BUNDLE")
    api._client.cache_clear()  # An earlier test's client may trust this port.
    with pytest.raises(CloudError, match=r"(?s)CERTIFICATE_VERIFY_FAILED.*CA_BUNDLE"):
        service.regions()
    assert not ecs.calls


def test_plain_http_has_to_be_asked_for(ecs, service, monkeypatch):
    monkeypatch.setenv(ENDPOINT, f"http://127.0.0.1:{ecs.port}")
    assert ecs.region in service.regions()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("http://ecs.example.invalid", "go over HTTPS"),
        ("HTTP://127.0.0.1.example.invalid", "go over HTTPS"),
        ("http://127.0.0.1@example.invalid", "go over HTTPS"),
        ("ftp://example.invalid", "not https://HOST"),
        ("example.invalid:port", "not https://HOST"),
        ("https://example.invalid/path", "not https://HOST"),
    ],
)
def test_other_endpoints_are_refused(home, monkeypatch, text, problem):
    monkeypatch.setenv(ENDPOINT, text)
    with pytest.raises(UsageError, match=problem):
        api.endpoint("ecs", "cn-beijing")


@pytest.mark.parametrize("region", ["", "beijing", "cn-beijing.example.invalid/", "cn beijing"])
def test_a_region_cannot_change_the_host(home, region):
    with pytest.raises(UsageError, match="not a region"):
        api.endpoint("ecs", region)


def test_loopback_is_not_sent_through_a_proxy(ecs, service, monkeypatch):
    seen = []
    proxy = Server(lambda request: seen.append(request) or Reply(502, b"", {}))
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy.port}")
    monkeypatch.setenv(ENDPOINT, f"http://127.0.0.1:{ecs.port}")
    assert service.regions() and not seen
    proxy.close()


@pytest.mark.parametrize("kind", ["throttle", "internal", "lost", "TaskConflict"])
def test_passing_trouble_is_waited_out(ecs, service, kind):
    ecs.fail("DescribeRegions", kind, 2)
    assert service.regions()
    assert len(ecs.calls) == 3


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("denied", "RAM policy"),
        ("expired", "Renew"),
        ("InvalidAccountStatus.NotEnoughBalance", "funds"),
        ("PaymentMethodNotFound", "funds"),
        ("RealNameAuthenticationError", "real-name"),
    ],
)
def test_an_account_problem_is_not_retried_and_has_a_remedy(ecs, service, kind, advice):
    ecs.fail("*", kind, None)
    with pytest.raises(CloudError, match=f"(?s)ecs:DescribeRegions.*{advice}.*Request id"):
        service.regions()
    assert len(ecs.calls) == 1


def test_retries_end(ecs, service, impatient):
    ecs.fail("*", "internal", None)
    with pytest.raises(Unanswered, match="InternalError"):
        service.regions()


def test_a_reply_that_is_not_json_is_no_answer(ecs, service, impatient, monkeypatch):
    portal = Server(lambda request: Reply(200, b"<html>Sign in to the Wi-Fi", {}))
    monkeypatch.setenv(ENDPOINT, f"http://127.0.0.1:{portal.port}")
    with pytest.raises(Unanswered, match="did not answer in JSON"):
        service.regions()
    portal.close()


def test_user_data_stays_out_of_the_url(ecs, rent):
    rent()
    [call] = ecs.called("RunInstances")
    assert "UserData" in call.params and "UserData" not in call.request.path


@pytest.mark.parametrize("trouble", ["refused", "wrong secret"])
def test_errors_and_logs_hold_no_token(ecs, service, impatient, monkeypatch, caplog, trouble):
    key = ecs.access.temporary_key("trainer/me")
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_ID", key["AccessKeyId"])
    monkeypatch.setenv("ALIBABA_CLOUD_SECURITY_TOKEN", key["SecurityToken"])
    if trouble == "refused":
        ecs.tls.close()
    caplog.set_level(logging.INFO)
    with pytest.raises(CloudError, match=r"refused|InvalidAccessKeySecret") as error:
        service.regions()
    assert key["SecurityToken"] not in str(error.value) + caplog.text


def test_the_sdk_is_loaded_only_by_a_call():
    code = (
        "import sys; from gpulaunch.clouds.aliyun.service import AliyunService as S; S(); "
        "sys.exit(any(name.startswith('aliyunsdk') for name in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("kind", "is_denial"),
    [("denied", True), ("InvalidAccessKeyId.Inactive", True), ("InvalidAuthType", False)],
)
def test_errors_that_waiting_will_not_mend_are_marked(ecs, service, kind, is_denial):
    ecs.fail("DescribeRegions", kind)
    with pytest.raises(CloudError) as failure:
        service.regions()
    assert failure.value.is_denial == is_denial
