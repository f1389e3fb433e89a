"""Numbers, switches and sizes as people write them. Each parser raises ValueError."""

import math
import re

_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_PREFIXES = ("", "k", "m", "g", "t")


def switch(text: str) -> bool:
    if text.strip().lower() not in _SWITCHES:
        raise ValueError("expected yes or no")
    return _SWITCHES[text.strip().lower()]


def whole(text: str, least: int = 1, most: int = 1_000_000) -> int:
    match = re.fullmatch(r"\+?([0-9]{1,18})(\.0)?", text.strip())
    if not match or not least <= int(match[1]) <= most:
        raise ValueError(f"expected a whole number from {least} to {most:,}")
    return int(match[1])


def number(text: str) -> float:
    """A finite number that is not negative."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError("expected a number that is not negative, such as 0.5")
    return value


def size(text: str) -> int:
    """Bytes. kB, MB, GB and TB count in thousands, KiB to TiB in 1024s."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?)b?|b)", text.strip().lower())
    if match:
        base = 1024 if match[3] else 1000
        return round(float(match[1]) * math.pow(base, _PREFIXES.index(match[2] or "")))
    if text.strip() == "0":
        return 0
    raise ValueError("expected a size with its unit, such as 500MB or 2GiB")


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def duration_text(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
