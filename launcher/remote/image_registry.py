"""Asking an image's registry about it from the client, before any machine is rented."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..common.containers import DOCKER_HUB, ImageName

if TYPE_CHECKING:
    import requests

_SECONDS = (3, 15)  # To connect, and to answer.
_FORMATS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class Refused(Exception):
    """The registry wants another login. Many say so also of an image that does not exist."""


class Missing(Exception):
    """The registry has no such image or tag."""


@dataclass(frozen=True)
class ImageFacts:
    """What a registry says of an image."""

    digest: str
    sizes: Mapping[str, int]  # Compressed, by architecture. 0 for one that was not asked about.


def describe(
    name: ImageName, login: tuple[str, str] | None, architecture: str
) -> ImageFacts | None:
    """Return None if the registry gives no clear answer: the machines may yet reach it."""
    import requests

    if re.fullmatch(r"(localhost|127\.[\d.]+|\[::1\])(:\d+)?", name.registry):
        return None  # It means each machine's own.
    try:
        with requests.Session() as session:
            return _Repository(session, name, login).describe(architecture)
    except (requests.RequestException, ValueError, LookupError, TypeError):
        return None


class _Repository:
    def __init__(
        self, session: "requests.Session", name: ImageName, login: tuple[str, str] | None
    ) -> None:
        self._session, self._name = session, name
        self._login: Any = login and (login[0].encode(), login[1].encode(errors="surrogateescape"))
        host = "registry-1.docker.io" if name.registry == DOCKER_HUB else name.registry
        self._url = f"https://{host}/v2/{name.path}"  # Never plain HTTP, for the password's sake.
        self._auth: Any = _bearer("")  # And not a login from ~/.netrc.

    def describe(self, architecture: str) -> ImageFacts:
        reply = self._get(f"manifests/{self._name.digest or self._name.tag}")
        digest, manifest = f"sha256:{hashlib.sha256(reply.content).hexdigest()}", reply.json()
        if "manifests" not in manifest:
            config = self._get(f"blobs/{manifest['config']['digest']}").json()
            return ImageFacts(digest, {config["architecture"]: _size(manifest)})
        linux = [m for m in manifest["manifests"] if m["platform"]["os"] == "linux"]
        digests = {each["platform"]["architecture"]: each["digest"] for each in linux}
        sizes = dict.fromkeys(digests, 0)
        if architecture in digests:
            sizes[architecture] = _size(self._get(f"manifests/{digests[architecture]}").json())
        return ImageFacts(digest, sizes)

    def _get(self, path: str) -> "requests.Response":
        def ask() -> "requests.Response":
            headers = {"Accept": ", ".join(_FORMATS)}
            url = f"{self._url}/{path}"
            return self._session.get(url, headers=headers, auth=self._auth, timeout=_SECONDS)

        reply = ask()
        if reply.status_code == 401:
            self._auth = self._answer(reply.headers.get("WWW-Authenticate", ""))
            reply = ask()
        # A 403, or a 404 that is not the registry's own, may come from a firewall or a proxy.
        if reply.status_code == 401:
            raise Refused
        if reply.status_code == 404 and "errors" in reply.json():
            raise Missing
        reply.raise_for_status()
        return reply

    def _answer(self, challenge: str) -> Any:
        """Return the authentication that a registry has asked for."""
        if not challenge.lower().startswith("bearer"):
            return self._login or self._auth
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not fields["realm"].startswith("https://"):
            raise ValueError("the password would travel in the clear")
        wanted = {"service": fields.get("service"), "scope": f"repository:{self._name.path}:pull"}
        auth = self._login or _bearer("")
        reply = self._session.get(fields["realm"], params=wanted, auth=auth, timeout=_SECONDS)
        if reply.status_code == 401:
            raise Refused
        reply.raise_for_status()
        return _bearer(reply.json().get("token") or reply.json()["access_token"])


def _bearer(token: str) -> Any:
    def add(request: "requests.PreparedRequest") -> "requests.PreparedRequest":
        if token:
            request.headers["Authorization"] = f"Bearer {token}"
        return request

    return add


def _size(manifest: Any) -> int:
    return sum(layer["size"] for layer in manifest["layers"])
