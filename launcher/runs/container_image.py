"""Checking and pinning a container's image on the client, so that a mistake rents nothing."""

import os
from collections.abc import Collection
from dataclasses import replace

from ..clouds import registry
from ..clouds.base import Preview
from ..common import bucket_keys
from ..common.containers import LOG_IN, PASSWORD_VARIABLE, ImageName
from ..errors import UsageError
from ..formatting import size_text
from ..spec.container import Container


def checked(
    wanted: Container, cloud: str, seen: Preview, may_have_role: bool, secrets: Collection[str] = ()
) -> Container:
    """Return the container with its image pinned, if the client can ask the image's registry."""
    from ..remote import image_registry  # Slow to import, and most runs have no container.

    name = ImageName.parse(wanted.image)
    login = (wanted.user, os.environ[PASSWORD_VARIABLE]) if wanted.user else None
    # Others may have a login, or an image of that name, of their own. And they cost nothing.
    is_rented = registry.capabilities(cloud).provisions
    try:
        facts = image_registry.describe(
            name, login, seen.architectures[0] if seen.architectures else ""
        )
    except image_registry.Missing:
        if is_rented:
            raise UsageError(f"the registry has no {name}", "Check its name and its tag.") from None
        return wanted
    except image_registry.Refused:
        if login:
            problem = f"the registry refused the login of {wanted.user} for {name}"
            unset = "If the login is for another registry, and the image is public, unset them."
            raise UsageError(f"{problem}, or has no such image", LOG_IN, unset) from None
        if is_rented:
            _require_keys(name, cloud, may_have_role, secrets)
        return wanted
    if not facts:
        return wanted
    for architecture in seen.architectures:
        if architecture not in facts.sizes:
            raise UsageError(
                f"{name} is not built for the machines' architecture, {architecture}",
                f"It is for {', '.join(facts.sizes) or 'no Linux'}. "
                f"Build it with --platform linux/{architecture}.",
            )
    if seen.disk and (size := max(facts.sizes.values(), default=0)) > seen.disk:
        raise UsageError(
            f"there is no room for {name}: it has {size_text(size)} even when compressed, "
            f"and a machine's whole disk has {size_text(seen.disk)}",
            "Rent more with --disk-size.",
        )
    return replace(wanted, pinned=name.at(name.digest or facts.digest))


def _require_keys(
    name: ImageName, cloud: str, may_have_role: bool, secrets: Collection[str]
) -> None:
    """Raise unless the machines may get a login for a registry that wants one."""
    owner = name.cloud_registry()[0]
    scheme = registry.capabilities(owner).bucket_scheme if owner else ""
    has_keys = scheme and bucket_keys.given(scheme, dict.fromkeys(secrets, "set"))
    if not (has_keys or (owner == cloud and may_have_role)):
        advice = "Give the machines a --role that may pull it." if owner == cloud else LOG_IN
        raise UsageError(f"the registry needs a login for {name}, or has no such image", advice)
