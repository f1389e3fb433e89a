"""Numbers, switches, sizes, times and money as people write them. Each parser raises ValueError."""

import re

from .limits import LARGEST_AMOUNT, LARGEST_NUMBER, LARGEST_SIZE, MOST_DAYS

FIGURE = r"(?:[0-9]{1,18}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"

SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_PREFIXES = ("", "k", "m", "g", "t")
SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}


def switch(text: str) -> bool:
    if text.strip().lower() not in SWITCHES:
        raise ValueError("expected yes or no")
    return SWITCHES[text.strip().lower()]


def whole(text: str, least: int = 1, most: int = LARGEST_NUMBER) -> int:
    match = re.fullmatch(r"\+?([0-9]{1,18})(\.0)?", text.strip())
    if not match or not least <= int(match[1]) <= most:
        raise ValueError(f"expected a whole number from {least} to {most:,}")
    return int(match[1])


def figure(text: str) -> float:
    """Parse what FIGURE has matched. In much of the world, 1.500 is fifteen hundred."""
    if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{2}0", text):
        raise ValueError(
            f"the point could mark decimals or thousands: expected {float(text):g} or "
            + text.replace(".", "")
        )
    return float(text)


def number(text: str) -> float:
    match = re.fullmatch(r"\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text.strip())
    if not match or float(match[0]) > LARGEST_NUMBER:
        raise ValueError(f"expected a number from 0 to {LARGEST_NUMBER:,}, such as 0.5 or 1e-3")
    return float(match[0])


def size(text: str) -> int:
    """Parse a size into bytes. kB, MB, GB and TB count in thousands, KiB to TiB in 1024s."""
    if text.strip() == "0":
        return 0
    match = re.fullmatch(rf"({FIGURE})\s*(?:([kmgt])(i?)b?|b)", text.strip().lower())
    if not match:
        raise ValueError("expected a size with its unit, such as 500MB or 2GiB")
    unit: int = (1024 if match[3] else 1000) ** _PREFIXES.index(match[2] or "")
    if (count := round(figure(match[1]) * unit)) > LARGEST_SIZE:
        raise ValueError(f"expected at most {LARGEST_SIZE // 10**12}TB")
    return count


def disk_size(text: str) -> int:
    """Parse a disk's size into GiB. Clouds sell those, and people say GB for them."""
    match = re.fullmatch(rf"({FIGURE})\s*(?:([gt])(?:i?b)?)?", text.strip().lower())
    gib = figure(match[1]) * (1024 if match[2] == "t" else 1) if match else 0
    if not 1 <= gib <= 65_536:
        raise ValueError("expected a size from 1GB to 64TB, such as 500GB")
    return round(gib)


def duration(text: str) -> float:
    """Parse a time into seconds. A bare number is refused: it could be hours or minutes."""
    text = text.strip().lower()
    part = rf"({FIGURE})\s*([a-z]+)\s*"
    parts = re.findall(part, text) if re.fullmatch(rf"({part}){{1,4}}", text) else []
    lengths = [SECONDS.get(unit, 0) for _, unit in parts]
    seconds = sum(figure(count) * length for (count, _), length in zip(parts, lengths, strict=True))
    if not (seconds and all(lengths) and lengths == sorted(set(lengths), reverse=True)):
        raise ValueError("expected a time above zero with its unit, such as 90s, 30m or 1h30m")
    if seconds > MOST_DAYS * SECONDS["d"]:
        raise ValueError(f"expected at most {MOST_DAYS}d")
    return seconds


def money(text: str) -> float:
    """Parse an amount above zero, in the currency of the cloud account."""
    digits = _digits_of(text)
    if re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?", digits):
        return _amount(digits.replace(",", ""))
    _amount(digits)
    return figure(digits)


def price(text: str) -> float:
    """Parse an amount for one hour. Price lists have three decimals, so 1,212 is not a thousand."""
    return _amount(_digits_of(text))


def _digits_of(amount: str) -> str:
    return amount.strip().removeprefix("$").lstrip()


def _amount(digits: str) -> float:
    if not re.fullmatch(rf"{FIGURE}|[0-9]+\.", digits) or not float(digits):
        raise ValueError(
            "expected an amount above zero in the account's currency, such as 50 or 12.50"
        )
    if float(digits) > LARGEST_AMOUNT:
        raise ValueError(f"expected at most {LARGEST_AMOUNT:,}")
    return float(digits)
