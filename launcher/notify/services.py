"""Sending one notification to one URL: as JSON, or in a service's own format."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..errors import UsageError
from ..formatting import money_text

if TYPE_CHECKING:
    from apprise import NotifyBase
    from requests import Response

_WEB = ("http", "https")
_TIMEOUT_SECONDS = 20
_LONGEST_CHAT_BYTES = 1500  # In all, Discord takes 2,000 characters and WeCom 2,048 bytes.
# These chat robots refuse a message with the HTTP status 200, which Apprise takes for a success.
_DINGTALK_AND_WECOM = (
    "https://oapi.dingtalk.com/robot/send?",
    "https://qyapi.weixin.qq.com/cgi-bin/webhook/send?",
)
_FEISHU = (
    "https://open.feishu.cn/open-apis/bot/v2/hook/",
    "https://open.larksuite.com/open-apis/bot/v2/hook/",
)


@dataclass(frozen=True)
class Notification:
    """Something that has happened to a run or a sweep, as it is sent."""

    id: str  # The same each time that it is tried.
    event: str
    name: str
    run: int
    message: str
    time: float
    cost: float | None  # So far. None where the machines are free, or their price is unknown.
    currency: str


class NotSent(Exception):
    """A service did not take a notification. The text has no secret in it."""


def label(url: str) -> str:
    """Return the part of a URL that may be shown. After other schemes, the host may be a token."""
    parts = urlsplit(url)
    host = parts.hostname if parts.scheme in _WEB else None
    if url.count("@") > parts.netloc.count("@"):  # An unescaped password was cut short.
        host = None
    return f"{parts.scheme}://{host}/..." if host else f"{parts.scheme}://..."


def check(urls: Sequence[str]) -> None:
    """Raise UsageError for a URL that nothing could be sent to. No service is asked."""
    for url in urls:
        parts = urlsplit(url)
        if not (_is_web_address(url) if parts.scheme in _WEB else _service(url)):
            raise UsageError(
                f"--notify: {label(url)} is of no known service, or a part of it is missing",
                "Give a webhook's https:// address, or a URL in Apprise's form, such as mailto://.",
            )


def send(url: str, notification: Notification) -> None:
    """Send it once. Raises NotSent."""
    title, body = _as_text(notification)
    text = f"{title}\n{body}"
    if url.startswith(_DINGTALK_AND_WECOM):
        _check_code(_post(url, {"msgtype": "text", "text": {"content": text}}), "errcode")
    elif url.startswith(_FEISHU):
        _check_code(_post(url, {"msg_type": "text", "content": {"text": text}}), "code")
    elif service := _service(url):
        _send_with_apprise(service, title, body)
    else:
        _post(url, vars(notification))


def _is_web_address(url: str) -> bool:
    with suppress(ValueError):  # For a port that is no number, or a host that can be no name.
        parts = urlsplit(url)
        return bool((parts.hostname or "").encode("idna")) and parts.port != 0
    return False


def _service(url: str) -> "NotifyBase | None":
    """Return Apprise's sender for a URL, or None if it is of no service that Apprise knows."""
    from apprise import Apprise

    return Apprise.instantiate(url)


def _as_text(notification: Notification) -> tuple[str, str]:
    """Return the title and the body of a chat message or a mail."""
    event = notification.event.replace("_", " ")
    title = f"gpulaunch: {notification.name}, run {notification.run}: {event}"
    body, half = notification.message, _LONGEST_CHAT_BYTES // 2
    if len(data := body.encode(errors="replace")) > _LONGEST_CHAT_BYTES:
        # A traceback says most at its end.
        body = (data[:half] + b"\n...\n" + data[-half:]).decode(errors="ignore")
    if notification.cost is not None:
        body += f"\nCost so far: {money_text(notification.cost, notification.currency)}"
    return title, body


def _send_with_apprise(service: "NotifyBase", title: str, body: str) -> None:
    from apprise import Apprise, NotifyFormat

    if not Apprise(service).notify(body, title, body_format=NotifyFormat.TEXT):
        raise NotSent(f"{service.service_name} did not answer, or refused it")


def _post(url: str, content: Mapping[str, Any]) -> "Response":
    import requests

    try:
        # A redirect would turn the POST into a GET, and look like a success.
        answer = requests.post(url, json=content, timeout=_TIMEOUT_SECONDS, allow_redirects=False)
    except requests.RequestException as error:  # Its text has the URL.
        raise NotSent(f"the request failed ({type(error).__name__})") from None
    if answer.status_code >= 300:
        raise NotSent(f"it answers with the HTTP status {answer.status_code}")
    return answer


def _check_code(answer: "Response", field: str) -> None:
    """Raise if a robot's answer has an error code. Its text is not shown: it may quote the URL."""
    with suppress(ValueError, TypeError, KeyError):
        if code := int(answer.json()[field]):
            raise NotSent(f"the robot refuses it with the error code {code}")
