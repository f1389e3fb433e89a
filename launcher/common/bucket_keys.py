"""The environment variables that hold a bucket's keys."""

from __future__ import annotations

from typing import Mapping

# For each kind of address: the variables that may hold an id, its secret and a token.
VARIABLES = {
    "s3": [("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")],
    "oss": [
        (
            "ALIBABA_CLOUD_ACCESS_KEY_ID",
            "ALIBABA_CLOUD_ACCESS_KEY_SECRET",
            "ALIBABA_CLOUD_SECURITY_TOKEN",
        ),
        ("OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET", "OSS_SESSION_TOKEN"),
    ],
}


def given(scheme: str, env: Mapping[str, str]) -> list[str]:
    """Return the id, secret and token that `env` has for this kind of address, or nothing."""
    for names in VARIABLES[scheme]:
        if env.get(names[0]) and env.get(names[1]):
            return [env.get(name, "") for name in names]
    return []
