"""Sending one notification to one URL: as JSON, or through Apprise in a service's own format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..errors import UsageError
from ..formatting import money_text

if TYPE_CHECKING:
    from apprise import NotifyBase

_WEB = ("http", "https")
_TIMEOUT_SECONDS = 20
_LONGEST_CHAT_TEXT = 1500  # Discord takes 2,000 characters in all.
# Webhooks that Apprise knows only by a scheme of its own.
_WEBHOOKS = {
    r"https://oapi\.dingtalk\.com/robot/send\?access_token=(\w+)$": r"dingtalk://\1",
    r"https://open\.feishu\.cn/open-apis/bot/v2/hook/([\w-]+)/?$": r"feishu://\1",
}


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
        if not (parts.hostname if parts.scheme in _WEB else _service(url)):
            raise UsageError(
                f"--notify: {label(url)} is of no known service, or a part of it is missing",
                "Give a webhook's https:// address, or a URL in Apprise's form, such as mailto://.",
            )


def send(url: str, notification: Notification) -> None:
    """Send it once. Raises NotSent."""
    if service := _service(url):
        _send_as_text(service, notification)
    else:
        _post_json(url, notification)


def _service(url: str) -> "NotifyBase | None":
    """Return Apprise's sender for a URL, or None if it is of no service that Apprise knows."""
    from apprise import Apprise

    for webhook, own_form in _WEBHOOKS.items():
        url = re.sub(f"^{webhook}", own_form, url)
    return Apprise.instantiate(url)


def _send_as_text(service: "NotifyBase", notification: Notification) -> None:
    from apprise import Apprise, NotifyFormat

    event = notification.event.replace("_", " ")
    title = f"gpulaunch: {notification.name}, run {notification.run}: {event}"
    body = notification.message
    if len(body) > _LONGEST_CHAT_TEXT:  # A traceback says most at its end.
        half = _LONGEST_CHAT_TEXT // 2
        body = f"{body[:half]}\n...\n{body[-half:]}"
    if notification.cost is not None:
        body += f"\nCost so far: {money_text(notification.cost, notification.currency)}"
    if not Apprise(service).notify(body, title, body_format=NotifyFormat.TEXT):
        raise NotSent(f"{service.service_name} did not answer, or refused it")


def _post_json(url: str, notification: Notification) -> None:
    import requests

    try:
        # A redirect would turn the POST into a GET, and look like a success.
        answer = requests.post(
            url, json=vars(notification), timeout=_TIMEOUT_SECONDS, allow_redirects=False
        )
    except requests.RequestException as error:  # Its text has the URL.
        raise NotSent(f"the request failed ({type(error).__name__})") from None
    if answer.status_code >= 300:
        raise NotSent(f"it answers with the HTTP status {answer.status_code}")
