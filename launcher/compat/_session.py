"""What `gpulaunch python` has decided for this process. Without it, the defaults hold."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..clouds.base import Cloud, Request
from ..common import masking
from ..errors import UsageError
from ..lines import printable
from ..spec.document import Value
from ._listing import Listing


class Refused(UsageError, AssertionError):
    """Bad input, which ncluster's scripts know as an AssertionError."""


@dataclass
class Session:
    """The user's options for a script, and its messages with secrets masked."""

    options: Mapping[str, Value] = field(default_factory=dict)  # They beat the script's choices.
    setup: str | None = None  # In place of each install script.
    listing: Listing | None = None  # In a dry run.
    # Called before a job is made, grown or started. It raises if the user does not agree.
    approve: Callable[[Cloud, str, Request], None] = lambda cloud, name, request: None
    jobs: list[tuple[Cloud, str]] = field(default_factory=list)  # Those that were asked for.
    at_end: list[Callable[[], None]] = field(default_factory=list)
    secrets: set[str] = field(default_factory=set)  # Names of variables.
    hidden: set[str] = field(default_factory=set)  # The lines of sanitized commands.
    _said: set[str] = field(default_factory=set)

    def say(self, text: str) -> None:
        sys.stderr.write(printable(self.mask(text)) + "\n")
        sys.stderr.flush()

    def note(self, text: str) -> None:
        """Say something once."""
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def warn(self, text: str) -> None:
        self.note(f"warning: {text}")

    def hide(self, command: str) -> None:
        lines = (line.strip() for line in command.splitlines())
        self.hidden.update(line for line in lines if len(line) >= masking.SHORTEST_GUESS)

    def mask(self, text: str) -> str:
        """Scripts paste keys into their commands, which are then shown."""
        for line in list(self.hidden):  # bash quotes a line that it cannot parse.
            text = text.replace(line, "(a hidden command)")
        for name, value in masking.likely_secrets(self.secrets):
            text = text.replace(value, f"<{name}>")
        return text

    def has_secret(self, text: str) -> bool:
        return any(value in text for _, value in masking.likely_secrets(self.secrets))


session = Session()


def is_consent_waived(cloud: Cloud) -> bool:
    """Return whether FastGPU's own variable says to rent on this cloud without asking."""
    return cloud.name == "aliyun" and os.environ.get("FASTGPU_SKIP_COST_CONFORM", "0") != "0"
