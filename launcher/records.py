"""Records on the client: dataclasses stored as versioned JSON, written whole or not at all.

A dataclass's annotations are its format. A key that is missing takes the field's default. A key
that a later release has added is kept, at any depth, and written back.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints, overload

from .errors import UnreadableRecord

T = TypeVar("T")

FORMAT = 1
_UNKNOWN = "_unknown_keys"


def stored_as(key: str) -> dict[str, str]:
    """Return the `metadata` for a field whose key in the record is not its name."""
    return {"key": key}


def if_absent(value: object) -> dict[str, object]:
    """Return the `metadata` for a field whose default is not what earlier releases did."""
    return {"if_absent": value}


def text_of(record: object) -> str:
    """Return a dataclass or a mapping as it is stored."""
    # Single values go first, so that `salvage` finds them in a record that was cut short.
    items = sorted(encode(record).items(), key=lambda item: isinstance(item[1], dict | list))
    return json.dumps({"version": FORMAT, **dict(items)}, indent=2) + "\n"


def write_record(path: Path, record: object) -> None:
    """Store a dataclass or a mapping, whole or not at all."""
    text = text_of(record)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_if_changed(path: Path, record: object) -> None:
    """Store a record, unless the file has just that already."""
    with suppress(FileNotFoundError, UnreadableRecord):
        if read_record(path) == encode(record):
            return
    write_record(path, record)


@overload
def read_record(path: Path) -> dict[str, Any]: ...
@overload
def read_record(path: Path, kind: type[T]) -> T: ...
def read_record(path: Path, kind: Any = dict) -> Any:
    """Read a record as a dataclass or a typed mapping. Raises OSError if there is no such file."""
    return parse_record(path.read_bytes(), kind, str(path))


def parse_record(text: bytes, kind: type[T], name: str) -> T:
    """Read a record from its text. Errors call it "the record `name`"."""
    try:
        stored = json.loads(text)
        if stored.pop("version") <= FORMAT:
            return decode(kind, stored)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableRecord(f"the record {name} is damaged: {error}") from None
    raise UnreadableRecord(f"{name} was written by a later gpulaunch", "Upgrade to read it.")


def why_unreadable(path: Path, kind: type) -> str:
    """Return why a record that exists cannot be read, or ""."""
    try:
        read_record(path, kind)
    except FileNotFoundError:
        pass
    except (UnreadableRecord, OSError) as error:
        return str(error)
    return ""


def is_from_later_release(path: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads(path.read_bytes())["version"] > FORMAT)
    return False


def salvage(path: Path, key: str) -> str | None:
    """Return a top-level text from a record that cannot be read, if that much of it is whole."""
    with suppress(OSError, ValueError, AttributeError):
        text = path.read_text(errors="replace")
        line = re.search(rf'^  "{key}": (".*"),?$', text, re.MULTILINE)
        value = json.loads(line[1]) if line else json.loads(text).get(key)
        return value if isinstance(value, str) else None
    return None


def encode(value: object) -> Any:
    """Return a copy of a value as plain JSON data, with its stored keys and its unknown ones."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if is_dataclass(value):
        known = {f.metadata.get("key", f.name): getattr(value, f.name) for f in fields(value)}
        value = known | getattr(value, _UNKNOWN, {})
    return {key: encode(item) for key, item in _expect(Mapping, value).items()}


def decode(kind: type[T], data: object) -> T:
    """Build a value from JSON data. Raises TypeError or ValueError if the two do not fit."""
    return cast(T, _decode(kind, data))


def _decode(kind: Any, data: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        choices = [part for part in parts if part is not NoneType]
        return data if data is None or len(choices) > 1 else _decode(choices[0], data)
    if origin in (dict, Mapping):
        return {key: _decode(parts[1], item) for key, item in _expect(dict, data).items()}
    if origin is tuple and ... not in parts:
        return tuple(_decode(*pair) for pair in zip(parts, _expect(list, data), strict=True))
    if origin in (list, tuple, Sequence):
        items = [_decode(parts[0], item) for item in _expect(list, data)]
        return tuple(items) if origin is tuple else items
    if hasattr(kind, "__dataclass_fields__"):
        return _decode_dataclass(kind, _expect(dict, data))
    return data


def _decode_dataclass(kind: type, data: dict[str, Any]) -> object:
    unknown = dict(data)
    values = {f.name: f.metadata["if_absent"] for f in fields(kind) if "if_absent" in f.metadata}
    for key, (name, annotation) in _stored_fields(kind).items():
        if key in unknown:
            values[name] = _decode(annotation, unknown.pop(key))
    if not unknown:
        return kind(**values)
    record = _subclass_keeping(kind, unknown)(**values)
    vars(record)[_UNKNOWN] = unknown  # For a copy by way of `vars`, which leaves the class behind.
    return record


def _subclass_keeping(kind: type, unknown: dict[str, Any]) -> type:
    """Make a subclass that carries unknown keys.

    `dataclasses.replace` copies only the class and its fields, and a field would show in `asdict`.
    """
    compared = [field.name for field in fields(kind) if field.compare]

    def equals(self: object, other: object) -> bool:
        return isinstance(other, kind) and all(
            getattr(self, name) == getattr(other, name) for name in compared
        )

    members = {_UNKNOWN: unknown, "__eq__": equals, "__hash__": kind.__hash__}
    return type(kind.__name__, (kind,), members)


@cache
def _stored_fields(kind: type) -> dict[str, tuple[str, Any]]:
    """Return the name and the annotation of each field, by its stored key."""
    hints = get_type_hints(kind)
    return {f.metadata.get("key", f.name): (f.name, hints[f.name]) for f in fields(kind)}


def _expect(kind: type, value: object) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected a {kind.__name__}, and found {type(value).__name__}")
    return value
