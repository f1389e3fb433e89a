"""Reading the options of a program that stands before the script, such as torchrun or uv."""

from collections.abc import Callable, Sequence

from ..errors import UsageError


def split(
    program: str, words: Sequence[str], takes_value: Callable[[str], bool]
) -> tuple[list[str], list[str]]:
    """Return the leading options, each as one word (`--name=value`), and the words after them."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        is_whole = "=" in word or (len(word) > 2 and not word.startswith("--"))
        # A switch that is newer than our tables must not take the script for its value.
        if is_whole or not takes_value(word) or (rest and _is_no_value(word, rest[0])):
            options.append(word)
        elif rest:
            options.append(f"{word}={rest.pop(0)}")
    if not rest:
        raise UsageError(f"{program} is given nothing to run", "Put the script after its options.")
    return options, rest


def name(option: str) -> str:
    """Return an option's name, with hyphens for underscores."""
    return option.partition("=")[0].replace("_", "-")


def value(options: Sequence[str], *names: str) -> str | None:
    """Return the last value of the option with one of these names: "" for a switch."""
    found = [option.partition("=")[2] for option in options if name(option) in names]
    return found[-1] if found else None


def without(options: Sequence[str], *names: str) -> list[str]:
    return [option for option in options if name(option) not in names]


def _is_no_value(option: str, word: str) -> bool:
    return word.startswith("--") or (word.endswith(".py") and option != "--with-requirements")
