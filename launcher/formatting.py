"""Amounts and lists of machines as text for people."""

from collections.abc import Iterable


def machines_text(indexes: Iterable[int]) -> str:
    """Name machines, as in "machine 3" or "machines 0-2, 5"."""
    ordered = sorted(indexes)
    return f"{'machines' if len(ordered) > 1 else 'machine'} {', '.join(spans(ordered))}"


def spans(numbers: Iterable[int]) -> list[str]:
    """Group consecutive numbers, as in ["0-2", "5"]."""
    found: list[list[int]] = []
    for number in numbers:
        if found and found[-1][1] == number - 1:
            found[-1][1] = number
        else:
            found.append([number, number])
    return [str(low) if low == high else f"{low}-{high}" for low, high in found]


def money_text(amount: float | None, currency: str) -> str:
    if amount is None:
        return "unknown"
    figure = f"{amount:,.2f}" if amount >= 0.1 or not amount else f"{amount:.4f}"
    return f"${figure}" if currency == "USD" else f"{figure} {currency}".strip()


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
    text = f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
    return text.removesuffix(" 0 s").removesuffix(" 0 min")


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
