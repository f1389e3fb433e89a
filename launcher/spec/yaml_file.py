"""YAML read as text with line numbers, so that `2:4`, `3.10` and `no` stay as they were written.

It is built from the parser's events, so a file that is past a limit is refused where it passes it.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .document import Budget, Value, too_deep
from .text import CURLY_QUOTES, ODD_SPACES, UNSEEN, character_name, line_at, read_text

_CORE = "tag:yaml.org,2002:"
_TAGS = {_CORE + name for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_IT = "Put the text in quotes."
# What YAML forbids, and what it takes for a line end where an editor shows none.
_CONTROL = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]"
# Between a number and its unit an odd space does no harm.
_PASTED = rf"[{UNSEEN}]|[{ODD_SPACES}](?!(?<=[0-9].)[A-Za-z]{{1,7}}\b)|^[{CURLY_QUOTES}]"
_WRAP_COLUMN = 80  # At which programs that write YAML break a line.
_COMMON_COMMAND = re.compile(
    r"(pip|python)[0-9.]*|(micro)?mamba|conda|uv|apt(-get)?|yum|dnf|sudo|git|curl|wget|tar|unzip"
    r"|cd|cp|mv|rm|ln|mkdir|chmod|echo|export|source|(ba)?sh|c?make|aws|torchrun|\./\S+\.(sh|py)"
)


def read(path: Path) -> Value:
    return _Reader(path, read_text(path)).document()


def top_keys(path: Path) -> list[Value]:
    """Return the top-level keys of another program's file, checking only syntax and limits."""
    budget, nodes = Budget(), []
    depth = -2  # The stream and the document have starts too.
    for event in _events(path, read_text(path)):
        where = f"{path}:{event.start_mark.line + 1}"
        if _kind(event).endswith("End"):
            depth -= 1
            continue
        budget.spend(where, depth)
        if depth == 1:
            nodes.append(Value(getattr(event, "value", ""), where))
        if _kind(event).endswith("Start"):
            depth += 1
    return nodes[::2]


class _Reader:
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._lines = text.split("\n")
        self._events = _events(path, text)
        self._anchors: dict[str, Value | None] = {}  # None: not at its end yet.
        self._budget = Budget()

    def document(self) -> Value:
        found = None
        for event in self._events:
            if _kind(event) == "DocumentStart":
                value = self._value(next(self._events), "", 0)
                if value.content is None:
                    continue
                if found:
                    raise UsageError(
                        f"{self._at(event)}: a second document starts here",
                        "Delete the --- line, or make two files.",
                    )
                found = value
        return found or Value({}, str(self._path))

    def _value(self, event: Any, key: str, depth: int, where: str = "") -> Value:
        if not where:
            where = f"{self._at(event)}: {key}" if key else self._at(event)
        if _kind(event) == "Alias":
            return self._alias(event.anchor, where, depth)
        self._budget.spend(where, depth, getattr(event, "value", ""))
        if event.tag and event.tag not in _TAGS:
            tag = event.tag.replace(_CORE, "!!")
            raise UsageError(f"{where}: YAML takes {tag} for a tag", _QUOTE_IT)
        self._anchors[event.anchor] = None
        value = Value(None, where, self._path.parent)
        if _kind(event) == "Scalar":
            value = self._scalar(event, value)
        elif _kind(event) == "SequenceStart":
            items = [self._value(item, key, depth + 1) for item in self._until("SequenceEnd")]
            value = replace(value, content=items)
        else:
            value = replace(value, content=self._mapping(depth + 1))
        self._anchors[event.anchor] = value
        return value

    def _alias(self, name: str, where: str, depth: int) -> Value:
        if name not in self._anchors:
            raise UsageError(f"{where}: YAML takes *{name} for an alias of &{name}", _QUOTE_IT)
        if not (value := self._anchors[name]):
            raise UsageError(f"{where}: *{name} is inside itself, so its levels have no end")
        self._budget.spend_on(value, where, depth)
        return replace(value, where=where)

    def _scalar(self, event: Any, value: Value) -> Value:
        lines = self._lines[event.start_mark.line : event.end_mark.line + 1]
        is_continued = any(line.rstrip().endswith("\\") for line in lines[:-1])
        if is_continued and event.style not in ("|", '"') and "\\ " in event.value:
            raise value.error(
                "YAML joins these lines, and the \\ at the end of one would become text",
                "Write | after the key and start on the next line, or delete the \\.",
            )
        joins = list(_doubtful_joins(lines, event.value))
        joins_commands = any(_COMMON_COMMAND.fullmatch(word.rstrip("'\"")) for _, word in joins)
        if event.style:  # In quotes, or after | or >.
            return replace(value, content=event.value, joins_commands=joins_commands)
        text = event.value.strip()
        if pasted := re.search(_PASTED, text):
            raise _pasted(value.where, pasted[0])
        if text in _NULLS and event.tag != f"{_CORE}str":
            return replace(value, is_blank=not text)
        by_hand = not all(_is_wrapped(line, word) for line, word in joins)
        return replace(value, content=text, joins_commands=joins_commands, is_run_together=by_hand)

    def _mapping(self, depth: int) -> dict[str, Value]:
        fields: dict[str, Value] = {}
        for event in self._until("MappingEnd"):
            if _kind(event) != "Scalar":
                raise UsageError(f"{self._at(event)}: a key must be plain text", _QUOTE_IT)
            key = event.value
            # Indented with these, a key would silently belong to the level above.
            if pasted := re.search(f"[{UNSEEN}{ODD_SPACES}{CURLY_QUOTES}]", key):
                raise _pasted(self._at(event), pasted[0])
            where = f"{self._at(event)}: {key[:200]}"
            self._budget.spend(where, depth, key, count=0)
            value = self._value(next(self._events), key[:200], depth, where)
            if key in fields:
                raise value.given_twice(fields[key])
            fields[key] = value
        return _merged(fields)

    def _until(self, end: str) -> Iterator[Any]:
        while _kind(event := next(self._events)) != end:
            yield event

    def _at(self, event: Any) -> str:
        return f"{self._path}:{event.start_mark.line + 1}"


def _kind(event: Any) -> str:
    return type(event).__name__.removesuffix("Event")


def _merged(fields: dict[str, Value]) -> dict[str, Value]:
    """Add what `<<` names. A key of its own comes first, and then the earlier source."""
    if "<<" not in fields:
        return fields
    for source in fields.pop("<<").items():
        if not isinstance(source.content, dict):
            raise source.error("expected an alias of keys and values, such as *defaults")
        for key, value in source.content.items():
            fields.setdefault(key, value)
    return fields


def _doubtful_joins(lines: list[str], text: str) -> Iterator[tuple[str, str]]:
    """Yield each line that YAML joined to the next in `text`, with the next one's first word.

    A command plainly goes on after an operator, and before an operator or an option.
    """
    neighbours = {pair for line in text.split("\n") for pair in pairwise(line.split())}
    for line, following in pairwise(map(str.rstrip, lines)):
        if not line or not following:
            continue
        last, first = line.split()[-1], following.split()[0]
        goes_on = line.endswith(("&&", "|", ";", " -m")) or first.startswith(("-", "&&", "|"))
        if not goes_on and (last.lstrip("'\""), first.rstrip("'\"")) in neighbours:
            yield line, first


def _is_wrapped(line: str, next_word: str) -> bool:
    """Return whether a line ends as a program ends it: next to the word that crosses its width."""
    is_full = len(line) + len(next_word) >= _WRAP_COLUMN - 2
    return is_full and len(line.rpartition(" ")[0]) <= _WRAP_COLUMN


def _pasted(where: str, character: str) -> UsageError:
    return UsageError(
        f"{where}: the text holds {character_name(character)}, as from a web page",
        "Retype it. If it is meant, put the text in straight quotes.",
    )


def _events(path: Path, text: str) -> Iterator[Any]:
    import yaml

    if found := re.search(_CONTROL, text):
        problem = f"this is not plain text: it holds {character_name(found[0])}"
        raise UsageError(f"{path}:{line_at(text, found.start())}: {problem}")
    try:
        # libyaml, which PyYAML's wheels have, takes a tab between words and is much faster.
        yield from yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None


def _syntax_error(path: Path, text: str, error: Any) -> UsageError:
    # libyaml looks ahead, so it can reach its own limit first.
    if "nesting depth" in error.problem:
        return too_deep(f"{path}:{error.problem_mark.line + 1}")
    # These are noticed only further on; the fault is where the construct began.
    began = re.search("quoted scalar|simple key|flow (sequence|mapping)", error.context or "")
    mark = error.context_mark if began and "escape" not in error.problem else error.problem_mark
    lines = text.removesuffix("\n").split("\n")
    number = min(mark.line, len(lines) - 1)
    line = lines[number]
    hints = {
        "YAML takes no tabs here: use spaces.": "\t" in line,
        "Delete the ``` lines.": line.startswith("```"),
        "The file has no-break spaces, as from a web page: retype them.": "\xa0" in text,
        "The file has full-width colons: retype them as ': '.": "\uff1a" in text,
        "Put text with a \\ in single quotes.": "escape" in error.problem,
        "Put text that starts with one of * & @ ` % in quotes.": re.search(r"[ [][*&@`%]", line),
    }
    usual = "Check the indentation of this key, and quote text that has ': ' in it."
    hint = next((hint for hint, applies in hints.items() if applies), usual)
    problem = ", ".join(filter(None, [error.context, error.problem]))
    return UsageError(f"{path}:{number + 1}: {problem}", f"> {line[:200]}", hint)
