"""Turning words and variables into shell text. Everything is quoted here, once."""

import re
import shlex
from collections.abc import Iterable, Mapping


class Placeholder(str):
    """A value that is known only at launch. It reads `<name>`, and is a variable in shell text."""

    variable: str
    example: str
    meaning: str

    def __new__(cls, name: str, example: str, meaning: str) -> "Placeholder":
        self = super().__new__(cls, f"<{name}>")
        self.variable = name.replace("-", "_")
        self.example = example
        self.meaning = meaning
        return self

    def definition(self) -> str:
        return f"{self.variable}={shlex.quote(self.example)}"


def quote(word: str) -> str:
    if isinstance(word, Placeholder):
        return f'"${word.variable}"'
    # zsh, which a command may be pasted into, expands a word that starts with "=".
    return f"'{word}'" if word.startswith("=") and shlex.quote(word) == word else shlex.quote(word)


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def continued(lines: Iterable[Iterable[str]]) -> str:
    """One command over several lines."""
    return " \\\n  ".join(map(join, lines))


def exports(env: Mapping[str, str]) -> list[str]:
    return [f"export {name}={_value(name, text)}" for name, text in env.items()]


def overlay(env: Mapping[str, str], changes: Mapping[str, str]) -> dict[str, str]:
    """`env` with `changes` on top; a variable that refers to itself builds on its earlier value."""
    merged = dict(env)
    for name, text in changes.items():
        merged[name] = env[name].join(_own_name(name).split(text)) if name in env else text
    return merged


def _value(name: str, text: str) -> str:
    """The one rule for `$`: a variable's own name stands for its old value; all else is text."""
    parts = _own_name(name).split(text)
    if len(parts) == 1:
        return quote(text)
    # An empty entry in a search path means the current folder, so the colon goes with the value.
    if len(parts) == 2 and parts[0].endswith(":") and not parts[1]:
        return f'{quote(parts[0][:-1])}"${{{name}:+:${name}}}"'
    if len(parts) == 2 and parts[1].startswith(":") and not parts[0]:
        return f'"${{{name}:+${name}:}}"{quote(parts[1][1:])}'
    return f'"${name}"'.join(quote(part) if part else "" for part in parts)


def _own_name(name: str) -> re.Pattern[str]:
    return re.compile(rf"\${name}(?![A-Za-z0-9_])|\$\{{{name}\}}")
