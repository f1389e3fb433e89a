"""Turning words and variables into shell text. Everything is quoted here, once.

A word is plain text, in which `variable(name)` may stand. It is marked by NUL characters, which no
argument, path or value can hold, so a user's text is never mistaken for one.
"""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..errors import UsageError

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# zsh, which a command may be pasted into, expands a word that starts with "=".
_ZSH_EXPANDS = re.compile(r"=[\w.-]*")


@dataclass(frozen=True)
class Placeholder:
    """A value that a dry run cannot know. Its name is in lower case."""

    name: str
    example: str
    meaning: str

    @property
    def word(self) -> str:
        return variable(self.name)


def variable(name: str) -> str:
    """Return the part of a word that the shell will replace with this variable's value."""
    return f"\0{name}\0"


def readable(word: str) -> str:
    """Show a word to people and in JSON: `<port>` for a placeholder, `${PATH}` for a variable."""
    if "\0" not in word:
        return word
    return re.sub("\0(.*?)\0", lambda m: f"<{m[1]}>" if m[1].islower() else f"${{{m[1]}}}", word)


def quote(word: str) -> str:
    parts = word.split("\0")
    if len(parts) == 1:
        return f"'{word}'" if _ZSH_EXPANDS.fullmatch(word) else shlex.quote(word)
    if len(parts) % 2 == 0 or not all(map(_NAME.fullmatch, parts[1::2])):
        raise UsageError(f"{word[:200]!r} holds a NUL character, which no name or argument can")
    # Text and variables' names alternate.
    return "".join(f'"${part}"' if at % 2 else quote(part) for at, part in enumerate(parts) if part)


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def continued(lines: Iterable[Iterable[str]]) -> str:
    """Write one command over several lines."""
    return " \\\n  ".join(map(join, lines))


def exports(env: Mapping[str, str]) -> list[str]:
    return [f"export {name}={_value(name, word)}" for name, word in env.items()]


def user_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Turn `--env` values into words: `$NAME` in NAME is its old value, and all else is text."""
    return {
        name: variable(name).join(re.split(rf"\${name}(?![A-Za-z0-9_])|\$\{{{name}\}}", text))
        for name, text in env.items()
    }


def overlay(env: Mapping[str, str], changes: Mapping[str, str]) -> dict[str, str]:
    """Put `changes` on top of `env`. A variable that refers to itself builds on its old value."""
    return {**env} | {
        name: word.replace(variable(name), env.get(name, variable(name)))
        for name, word in changes.items()
    }


def _value(name: str, word: str) -> str:
    # An empty entry in a search path means the current folder, so the colon goes with the value.
    if word.endswith(f":{variable(name)}"):
        return quote(word.removesuffix(f":{variable(name)}")) + f'"${{{name}:+:${name}}}"'
    if word.startswith(f"{variable(name)}:"):
        return f'"${{{name}:+${name}:}}"' + quote(word.removeprefix(f"{variable(name)}:"))
    return quote(word)
