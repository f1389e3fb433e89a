"""A trial's report: a file that is fit to attach to a public bug report."""

import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .. import __version__, state_dir
from ..common.masking import SHORTEST_SECRET
from ..lines import printable
from .terms import Terms

OK, WARNING, FAILED, SKIPPED = "ok", "warning", "failed", "skipped"

_PRIVATE_SETTINGS = (
    *("owner", "role", "reservation", "subnet", "security_group", "key_pair", "jump_host"),
    *("proxy_command", "s3_endpoint", "oss_endpoint", "tag"),
)
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD")
# A cloud's own messages can quote anything of the account's, so these go by their form.
_FORMS = {
    "url": r"\b[a-z][a-z0-9+]*://\S*[^\s.,:;)'\"]",
    "resource": r"\b(?:arn:aws[\w-]*|acs:[\w-]+):\S*[^\s.,:;)'\"]",
    "user": r"[\w.+-]+@[\w-]+(?:\.[\w-]+)*",
    "secret": r"\b(?:AKIA|ASIA|AROA|AIDA|LTAI|STS\.)\w{8,}|[\w+=-]{100,}|\b[A-Za-z0-9+/]{40,}=*",
    "address": (
        r"\b(?:ip|ec2)(?:-\d{1,3}){4}[\w.-]*|\b\d{1,3}(?:\.\d{1,3}){3}\b"
        r"|(?<![\w:])(?:(?:[0-9a-fA-F]{1,4}:){7}[0-9a-fA-F]{1,4}|[0-9a-fA-F:]*::[0-9a-fA-F:]+)"
    ),
    "id": r"\b(?:i|d|m|sg|vol|vpc|vsw|eni|subnet|eipalloc|cr|crp)-[0-9a-z]{8,}\b",
    "account": r"(?<!\d)\d{12,}(?!\d)",
}


@dataclass(frozen=True)
class Result:
    """How one step of a trial went."""

    step: str
    level: str
    text: str
    seconds: float = 0

    def __str__(self) -> str:
        text = "\n    ".join(line.strip() for line in self.text.split("\n"))
        return f"{self.level.replace(FAILED, 'FAILED'):<9}{self.step:<16} {text}"


class Report:
    """The results and the progress messages so far. The file is written again after each result."""

    def __init__(self, terms: Terms, path: Path) -> None:
        self.path = path
        self.results: list[Result] = []
        self.messages: list[str] = []
        self._terms = terms
        self._hidden: dict[str, str] = {}
        self._hide_settings()

    def hide(self, kind: str, values: Iterable[str]) -> None:
        """Have these values written as `<kind>`."""
        self._hidden |= {value: f"<{kind}>" for value in values if len(value) > 1}

    def redacted(self, text: str) -> str:
        # The longest go first, since one value may be a part of another.
        known = "|".join(map(re.escape, sorted(self._hidden, key=len, reverse=True)))
        forms = "|".join(f"(?P<{kind}>{form})" for kind, form in _FORMS.items())
        pattern = f"{forms}|(?<![A-Za-z0-9])(?:{known})(?![A-Za-z0-9])"
        for value, mark in self._hidden.items():  # A form may match only a part of one.
            if len(value) >= 16:
                text = text.replace(value, mark)
        return re.sub(
            pattern, lambda m: f"<{m.lastgroup}>" if m.lastgroup else self._hidden[m[0]], text
        )

    def write(self, is_whole: bool) -> None:
        client = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
        lines = [f"Trial of gpulaunch {__version__} on {self._terms.cloud}, from {client}", ""]
        for result in self.results:
            safe = Result(result.step, result.level, self.redacted(result.text))
            lines.append(f"{safe} [{result.seconds:.0f} s]" if result.seconds >= 1 else str(safe))
        if not is_whole:
            lines.append("The trial did not reach its end.")
        lines += ["", "Messages:", *map(self.redacted, self.messages)]
        partial = self.path.with_name(f".{self.path.name}")  # A kill must not leave it empty.
        partial.write_text(printable("\n".join(lines)) + "\n", errors="replace")
        partial.replace(self.path)

    def _hide_settings(self) -> None:
        chosen = self._terms.chosen
        for key in _PRIVATE_SETTINGS:
            value = chosen.get(key, ())
            self.hide(key, [value] if isinstance(value, str) else map(str, value))
        self.hide("host", re.findall(r"[^@:]{4,}", chosen.get("jump_host", "")))
        if store := self._terms.store:
            bucket, _, folder = store.partition("://")[2].partition("/")
            self.hide("bucket", [bucket])
            self.hide("folder", [folder])
        self.hide("folder", map(str, (Path.home(), Path.cwd(), state_dir.home())))
        self.hide("profile", (os.environ.get(f"{x}_PROFILE", "") for x in ("AWS", "ALIBABA_CLOUD")))
        for name, value in os.environ.items():
            is_secret = name in chosen.get("secret", ()) or _SECRET_VARIABLE.search(name)
            if is_secret and len(value) >= SHORTEST_SECRET:
                self.hide("secret", [value])
