"""YAML read as text with line numbers, so that `2:4`, `3.10` and `no` stay as they were written."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import UsageError
from .text import read_text

if TYPE_CHECKING:
    import yaml

T = TypeVar("T")

_DEEPEST = 20
_MOST_VALUES = 100_000


@dataclass(frozen=True)
class Value:
    """Something that the user wrote, and where: "job.yaml:3: machines" or "--machines"."""

    content: str | list[Value] | dict[str, Value] | None
    where: str
    folder: Path = Path()  # What a relative path in it starts from.

    @classmethod
    def of(cls, plain: Any, where: str) -> Value:
        """Wrap an option or a function's argument."""
        if isinstance(plain, Mapping):
            return cls({str(key): cls.of(item, where) for key, item in plain.items()}, where)
        if isinstance(plain, list | tuple):
            return cls([cls.of(item, where) for item in plain], where)
        return cls(None if plain is None else str(plain), where)

    def error(self, problem: str, *details: str) -> UsageError:
        return UsageError(f"{self.where}: {problem}", *details)

    def text(self) -> str:
        if isinstance(self.content, dict):
            raise self.error(
                f"expected text, but found the key {next(iter(self.content), '')!r} under it",
                "Check the indentation, and quote text that has ': ' or braces in it.",
            )
        if not isinstance(self.content, str):
            raise self.error("expected a value" if self.content is None else "expected one value")
        if "\0" in self.content:
            raise self.error("the text holds a NUL character")
        return self.content

    def parse(self, parser: Callable[[str], T]) -> T:
        text = self.text()
        try:
            return parser(text)
        except ValueError as error:
            raise self.error(f"{error}, not {text!r}") from None

    def choice(self, choices: Collection[str]) -> str:
        wanted = self.text().strip().lower().replace("_", "-")
        if wanted not in choices:
            raise self.error(f"expected one of {', '.join(choices)}, not {self.text()!r}")
        return wanted

    def path(self) -> Path:
        if not self.text():
            raise self.error("expected a path, not empty text")
        return (self.folder / os.path.expanduser(self.text())).absolute()

    def items(self) -> list[Value]:
        """A list; a single value counts as a list of one."""
        return self.content if isinstance(self.content, list) else [self]

    def fields(
        self, known: Collection[str], synonyms: Mapping[str, str] | None = None
    ) -> dict[str, Value]:
        """A mapping with only these keys, in any letter case and with - or _. Empty ones go."""
        if not isinstance(self.content, dict):
            raise self.error("expected lines of the form 'key: value'")
        found: dict[str, Value] = {}
        for written, value in self.content.items():
            key = written.strip().lower().replace("-", "_")
            if key not in known:
                raise value.error("unknown key", _suggestion(key, known, synonyms or {}))
            if key in found:
                raise value.error(f"this key is given twice; see {found[key].where}", _KEEP_ONE)
            found[key] = value
        return {key: value for key, value in found.items() if value.content is not None}


_KEEP_ONE = "Keep one of the two."


def read(path: Path) -> Value:
    import yaml

    text = read_text(path)
    try:
        node = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}:{line}: this is not plain text", "Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path}: values are nested more than {_DEEPEST} deep") from None
    if node is None:
        return Value({}, str(path))
    return _Converter(path).convert(node, f"{path}:{node.start_mark.line + 1}", 0)


class _Converter:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0

    def convert(self, node: yaml.Node, where: str, depth: int) -> Value:
        self.count += 1
        if depth > _DEEPEST or self.count > _MOST_VALUES:
            raise UsageError(f"{where}: more than {_MOST_VALUES:,} values or {_DEEPEST} levels")
        if node.tag.startswith("!"):
            raise UsageError(f"{where}: YAML takes {node.tag} for a tag", "Put the text in quotes.")
        return Value(self._content(node, where, depth + 1), where, self.path.parent)

    def _content(self, node: Any, where: str, depth: int) -> Any:
        if node.id == "scalar":
            is_null = not node.style and node.value in ("", "~", "null", "Null", "NULL")
            return None if is_null else node.value
        if node.id == "sequence":
            key = where.removeprefix(str(self.path)).lstrip(":0123456789")
            key = f":{key}" if key else ""
            return [self.convert(item, self._at(item) + key, depth) for item in node.value]
        fields: dict[str, Value] = {}
        for key, item in node.value:
            if key.id != "scalar":
                raise UsageError(f"{self._at(key)}: a key must be plain text")
            value = self.convert(item, f"{self._at(key)}: {key.value}", depth)
            if key.value in fields:
                first = fields[key.value].where
                raise value.error(f"this key is given twice; see {first}", _KEEP_ONE)
            fields[key.value] = value
        return fields

    def _at(self, node: yaml.Node) -> str:
        return f"{self.path}:{node.start_mark.line + 1}"


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> UsageError:
    # These two are noticed only further on; the fault is where the construct began.
    began = error.context in ("while scanning a quoted scalar", "while scanning a simple key")
    mark = error.context_mark if began else error.problem_mark
    number = mark.line if mark else 0
    line = [*text.split("\n"), ""][number]
    hints = {
        "YAML takes no tabs here: use spaces.": "\t" in line,
        "Delete the ``` lines.": line.startswith("```"),
        "The file has no-break spaces, as from a web page: retype them.": "\xa0" in text,
    }
    usual = "Check the indentation of this key, and quote text that has ': ' in it."
    hint = next((hint for hint, applies in hints.items() if applies), usual)
    problem = ", ".join(filter(None, [error.context, error.problem]))
    return UsageError(f"{path}:{number + 1}: {problem}", f"> {line[:200]}", hint)


def _suggestion(key: str, known: Collection[str], synonyms: Mapping[str, str]) -> str:
    from difflib import get_close_matches

    close = [synonyms[key]] if synonyms.get(key) in known else get_close_matches(key, known, 1)
    return f"Did you mean {close[0]!r}?" if close else f"The keys are: {', '.join(known)}."
