"""Each kind of service gets a notification in its own format."""

import email
import email.policy
import json
import socket
from dataclasses import replace

import pytest
import requests
from aiosmtpd.controller import Controller

from gpulaunch.notify import services
from gpulaunch.notify.sender import send_for
from gpulaunch.notify.services import Notification, NotSent
from testbed.webhook import TOKEN

FAILED = Notification("job-1-end", "failed", "job", 1, "rank 0: <!channel> & é", 0, 12.5, "USD")
TEXT = "gpulaunch: job, run 1: failed\r\nrank 0: <!channel> & é\nCost so far: $12.50"


def redirect(monkeypatch, url, attribute, address):
    """Point Apprise's class for this URL at our server, in place of the service's own."""
    monkeypatch.setattr(type(services._service(url)), attribute, address)


def test_slack_gets_the_users_text_as_text(webhook, monkeypatch):
    url = "https://hooks.slack.com/services/T1AAA/B2BBB/c3CCC"
    redirect(monkeypatch, url, "webhook_url", f"http://{webhook.address}")
    services.send(url, FAILED)
    assert webhook.paths == ["/T1AAA/B2BBB/c3CCC"]
    [shown] = webhook.taken[0]["attachments"]
    assert shown["title"] == "gpulaunch: job, run 1: failed"
    assert shown["text"] == "rank 0: &lt;!channel&gt; &amp; é\nCost so far: $12.50"


@pytest.mark.parametrize(
    ("url", "field", "code"),
    [
        ("https://oapi.dingtalk.com/robot/send?access_token=abc", ("text", "content"), "errcode"),
        ("https://qyapi.weixin.qq.com/cgi-bin/webhook/send?key=a", ("text", "content"), "errcode"),
        ("https://open.feishu.cn/open-apis/bot/v2/hook/abc", ("content", "text"), "code"),
    ],
)
def test_a_robots_address_works_as_it_is_copied(webhook, monkeypatch, url, field, code):
    post = requests.post
    monkeypatch.setattr(
        requests, "post", lambda to, **rest: post(f"{webhook.url}/{to.partition('//')[2]}", **rest)
    )
    monkeypatch.setattr(services, "_service", pytest.fail)
    webhook.answer = json.dumps({code: 0}).encode()
    services.send(url, FAILED)
    assert webhook.paths == [f"/{TOKEN}/{url.removeprefix('https://')}"]
    assert webhook.taken[0][field[0]][field[1]].splitlines() == TEXT.splitlines()

    webhook.answer = json.dumps({code: 310000, "msg": f"no keyword for {url}"}).encode()
    with pytest.raises(NotSent, match=r"^the robot refuses it with the error code 310000$"):
        services.send(url, replace(FAILED, message="错" * 1000))
    assert len(webhook.taken[1][field[0]][field[1]].encode()) < 2048


def test_mail(webhook):
    class Mailbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Controller(mailbox := Mailbox(), "127.0.0.1", port)
    server.start()
    try:
        services.send(f"mailto://127.0.0.1:{port}?from=a@example.org&to=b@example.org", FAILED)
    finally:
        server.stop()
    [mail] = mailbox
    assert (mail["To"], mail["Subject"]) == ("b@example.org", "gpulaunch: job, run 1: failed")
    assert "<!channel> & é" in mail.get_body(["plain"]).get_content()


def test_a_long_message_keeps_both_ends_in_a_chat(webhook):
    long = replace(FAILED, message=f"first{'x' * 9000}last")
    services.send(f"mmost://{webhook.address}/{TOKEN}", long)
    text = webhook.taken[0]["text"]
    assert "first" in text and "last" in text and len(text) < 2000


@pytest.mark.parametrize("status", [302, 404, 500])
@pytest.mark.parametrize("scheme", ["http", "json"])
def test_a_refusal_is_an_error_without_the_secret(webhook, scheme, status):
    webhook.status = lambda body: status
    with pytest.raises(NotSent) as caught:
        services.send(f"{scheme}://{webhook.address}/{TOKEN}", FAILED)
    assert TOKEN not in str(caught.value)


def test_so_is_a_server_that_is_not_there(webhook):
    reason = send_for(0, f"http://127.0.0.1:9/{TOKEN}", [FAILED], lambda: True)
    assert reason == "the request failed (ConnectionError)"


def test_a_message_that_is_always_refused_does_not_hold_up_the_last(webhook, monkeypatch):
    monkeypatch.setattr("gpulaunch.notify.sender._POLL_SECONDS", 0.001)
    webhook.status = lambda body: 400 if body["event"] == "hang" else 200
    losses = [replace(FAILED, event="machine_lost", message=text) for text in "ab"]
    due = [*losses, replace(FAILED, event="hang"), FAILED]
    reason = send_for(60, webhook.url, due, is_wanted=lambda: "failed" not in webhook.events)
    assert "400" in reason
    assert webhook.events == ["machine_lost", "failed"]
    assert webhook.taken[0]["message"] == "a\nb"


@pytest.mark.parametrize(
    ("url", "label"),
    [
        (f"https://me:{TOKEN}@example.org:8/{TOKEN}?a={TOKEN}", "https://example.org/..."),
        (f"https://{TOKEN}:a/b@example.org", "https://..."),
        (f"https://{TOKEN}:a#b@example.org", "https://..."),
        (f"dingtalk://{TOKEN}", "dingtalk://..."),
    ],
)
def test_a_label_has_no_secret(url, label):
    assert services.label(url) == label
