"""Reading the small text files that users write."""

import codecs
import re
import unicodedata
from pathlib import Path

from ..errors import UsageError
from .limits import LARGEST_FILE

# Spaces other than ASCII's, and marks that take no room. Web pages and chat programs add them.
ODD_SPACES = "\xa0\u1680\u2000-\u200a\u202f\u205f\u3000"
UNSEEN = "\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff"
CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e"


def read_text(path: Path) -> str:
    """Read a file in UTF-8, or in UTF-16 with a byte-order mark, with any kind of line end."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise UsageError(f"{path} is larger than 1 MiB, which is too large for this kind of file")
    try:
        text = decode(data)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8 text", "Save it as UTF-8.") from None
    if (at := text.find("\0")) >= 0:
        raise UsageError(f"{path}:{line_at(text, at)}: this is not plain text", "Save it as UTF-8.")
    return text


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or the UTF-16 with a byte-order mark that PowerShell writes."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return unix_lines(data.decode("utf-16" if is_wide else "utf-8", errors))


def unix_lines(text: str) -> str:
    """End all lines with LF, and drop byte-order marks, of which joined files have several."""
    return re.sub("(?m)^\ufeff+", "", text.replace("\r\n", "\n").replace("\r", "\n"))


def hyphenated(name: str) -> str:
    """Return a name such as US_East_1 in its usual spelling, us-east-1."""
    return name.strip().lower().replace("_", "-")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def character_name(character: str) -> str:
    return f"U+{ord(character):04X} ({unicodedata.name(character, 'control character').lower()})"
