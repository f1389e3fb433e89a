"""A machine's serial console, which may tell why it accepts no login.

It is shown in terminals and journals that get pasted into bug reports, so keys are left out.
"""

import re
from collections.abc import Sequence

from ...common import masking
from ...errors import CloudError
from .access import Keys
from .ledger import Ledger
from .service import Instance, Service

_LAST_LINES, _MOST_FAILURES, _LONGEST_LINE = 30, 10, 200
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|.)")
_FAILURE = re.compile(r"fail|error|panic|emergency|timed out|no space", re.IGNORECASE)
_KEY_LINE = re.compile(
    r"""
    -----(BEGIN|END)\ | PRIVATE\ KEY
    | (ssh-(rsa|dss|ed25519)|ecdsa-sha2-\S+)\ +AAAA
    | SHA256: | ([0-9a-f]{2}:){15}  # Fingerprints,
    | \+-+\[.*\]-+\+$ | \|.{17}\|$  # and their pictures.
    """,
    re.VERBOSE,
)
_SECRET = re.compile(
    r"""
    (?<=://)[^/\s]+(?=@)  # The user and the password in an address.
    | (?P<name>(?i:password|passwd|secret|token|key)\w*[\\"']*\s*[=:]\s*).+
    | (?=[\w+/]*[A-Z])[A-Za-z0-9+/]{40,}=*  # Base64.
    | ^[A-Za-z0-9+/]+=+$
    """,
    re.VERBOSE,
)


def report(service: Service, ledger: Ledger, instance: Instance) -> str:
    """Return what to tell the user of an instance's console, even if it cannot be read."""
    title = f"The console of machine {ledger.index_of(instance)} ({instance.id})"
    try:
        text = service.console_output(instance.region, instance.id)
    except CloudError as error:
        return f"{title} cannot be read: {str(error).splitlines()[0]}"
    own = Keys(ledger.folder).secrets(service.key_kind)
    lines = excerpt(text, [own.boot.private, own.watchdog])
    return "\n  ".join([f"{title}, without keys:", *lines]) if lines else f"{title} is empty."


def excerpt(text: str, secrets: Sequence[str]) -> list[str]:
    """Return the last lines, after earlier ones that tell of failures. None has a key."""
    plain = (_ESCAPES.sub("", line) for line in text.splitlines())
    printable = ("".join(filter(str.isprintable, line.expandtabs())).strip() for line in plain)
    kept = "\n".join(line for line in printable if line and not _KEY_LINE.search(line))
    masked = masking.mask(kept.encode(), masking.forms_of(secrets)).decode(errors="replace")
    lines = masked.splitlines()
    failures = list(filter(_FAILURE.search, lines[:-_LAST_LINES]))[:_MOST_FAILURES]
    chosen = [*failures, "...", *lines[-_LAST_LINES:]] if failures else lines[-_LAST_LINES:]
    return [_SECRET.sub(r"\g<name>***", line)[:_LONGEST_LINE] for line in chosen]
