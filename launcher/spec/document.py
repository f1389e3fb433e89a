"""What the user wrote, from a file, a flag or an argument, with where it was written."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..errors import UsageError
from .limits import DEEPEST, MOST_TEXT, MOST_VALUES
from .text import hyphenated

T = TypeVar("T")


@dataclass(frozen=True)
class Value:
    """Something that the user wrote, and where: "job.yaml:3: machines" or "--machines"."""

    content: str | list[Value] | dict[str, Value] | None
    where: str
    folder: Path | None = None  # That of its file, from which a relative path in it starts.
    is_blank: bool = False  # Nothing follows its key, not even `null`.
    is_run_together: bool = False  # YAML joined unquoted lines that no program had wrapped.
    joins_commands: bool = False  # YAML joined on a line that starts with a common command.

    @classmethod
    def of(cls, plain: Any, where: str) -> Value:
        """Wrap an option or a function's argument."""
        budget = Budget()

        def wrap(item: Any, depth: int) -> Value:
            text = _as_text(item, where)
            budget.spend(where, depth, text or "")
            if isinstance(item, Mapping):
                return cls({str(key): wrap(item[key], depth + 1) for key in item}, where)
            if text is None and item is not None:
                return cls([wrap(part, depth + 1) for part in item], where)
            return cls(text, where)

        return wrap(plain, 0)

    def error(self, problem: str, *details: str) -> UsageError:
        """Return an error that says where this was written."""
        if len(problem) > 600:  # It quotes a very long value, and the cause may be at either end.
            problem = f"{problem[:300]} ... {problem[-300:]}"
        return UsageError(f"{self.where}: {problem}", *details)

    def given_twice(self, first: Value) -> UsageError:
        return self.error(f"this key is given twice; see {first.where}", "Keep one of the two.")

    def text(self) -> str:
        if isinstance(self.content, dict):
            raise self.error(
                f"expected text, but found the key {next(iter(self.content), '')!r} under it",
                "Check the indentation, and quote text that has ': ' or braces in it.",
            )
        if not isinstance(self.content, str):
            raise self.error("expected a value" if self.content is None else "expected one value")
        try:
            if b"\0" in self.content.encode(errors="surrogateescape"):
                raise self.error("the text holds a NUL character")
        except UnicodeEncodeError:
            raise self.error("the text holds half of a UTF-16 pair") from None
        return self.content

    def parse(self, parser: Callable[[str], T]) -> T:
        """Give the text to a parser, whose ValueError becomes an error that says where."""
        text = self.text()
        try:
            return parser(text)
        except ValueError as error:
            raise self.error(f"{error}, not {text!r}") from None

    def choice(self, choices: Collection[str]) -> str:
        wanted = hyphenated(self.text())
        if wanted not in choices:
            raise self.error(f"expected one of {', '.join(choices)}, not {self.text()!r}")
        return wanted

    def path_text(self) -> str:
        """Return a path as it was written, such as one on the machines."""
        if not self.text():
            raise self.error("expected a path, not empty text")
        return self.text()

    def path(self) -> Path:
        """Return the absolute path on the client."""
        if len(self.path_text()) > 4096:
            raise self.error("this is longer than any path can be")
        return Path(self.folder or "", os.path.expanduser(self.text())).absolute()

    def items(self) -> list[Value]:
        """Return the list. A single value counts as a list of one."""
        return self.content if isinstance(self.content, list) else [self]

    def fields(
        self,
        known: Collection[str],
        synonyms: Mapping[str, str] | None = None,
        never_blank: Collection[str] = (),
    ) -> dict[str, Value]:
        """Return a mapping's non-empty values. Keys must be known, in any case and with - or _."""
        if not isinstance(self.content, dict):
            raise self.error("expected lines of the form 'key: value', with a space after ':'")
        found: dict[str, Value] = {}
        for written, value in self.content.items():
            key = written.strip().lower().replace("-", "_")
            if key not in known:
                raise value.error("unknown key", _suggestion(key, known, synonyms or {}))
            if key in found:
                raise value.given_twice(found[key])
            if value.is_blank and key in never_blank:
                raise value.error("the value is missing", "Give one, or delete the line.")
            found[key] = value
        return {key: value for key, value in found.items() if value.content is not None}


class Budget:
    """A count of how many more values and characters one file or argument may hold."""

    def __init__(self) -> None:
        self._values = MOST_VALUES
        self._text = MOST_TEXT

    def spend(self, where: str, depth: int, text: str = "", count: int = 1) -> None:
        self._values -= count
        self._text -= len(text)
        if depth > DEEPEST:
            raise too_deep(where)
        if self._values < 0:
            raise UsageError(f"{where}: there are more than {MOST_VALUES:,} values in all")
        if self._text < 0:
            raise UsageError(f"{where}: there is more than 1 MiB of text in all")

    def spend_on(self, value: Value, where: str, depth: int) -> None:
        """Count one more use of a value, with all that is in it."""
        content = value.content
        if content is None or isinstance(content, str):
            return self.spend(where, depth, content or "")
        self.spend(where, depth, "".join(content) if isinstance(content, dict) else "")
        for item in content.values() if isinstance(content, dict) else content:
            self.spend_on(item, where, depth + 1)


def too_deep(where: str) -> UsageError:
    return UsageError(f"{where}: values are nested more than {DEEPEST} levels deep")


def _as_text(plain: Any, where: str) -> str | None:
    """Return the text of a single value, and None for a collection."""
    if isinstance(plain, str | bytes | os.PathLike):
        return os.fsdecode(plain)
    # A tensor or an array of no dimensions claims to be iterable, and is a number.
    if plain is None or (isinstance(plain, Iterable) and getattr(plain, "ndim", None) != 0):
        return None
    try:
        return str(plain)
    except ValueError:
        raise UsageError(f"{where}: the number is too large") from None


def _suggestion(key: str, known: Collection[str], synonyms: Mapping[str, str]) -> str:
    from difflib import get_close_matches

    close = [synonyms[key]] if synonyms.get(key) in known else get_close_matches(key[:99], known, 1)
    return f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(known)}."
