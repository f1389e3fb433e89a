"""The error with which an operation on a machine reports what the user can mend."""

from __future__ import annotations


class OperationError(Exception):
    """A failure that the user can understand and mend. Lines after the first are advice."""

    def __init__(self, *lines: str, is_input: bool = False) -> None:
        super().__init__("\n".join(filter(None, lines)))
        self.is_input = is_input


def bad_input(*lines: str) -> OperationError:
    """Return the error for data or an address that is wrong, so that a retry cannot help."""
    return OperationError(*lines, is_input=True)


def full_disk(how: str = "the disk is full") -> OperationError:
    advice = "Free some space, or rent more with --disk-size or a type with NVMe disks."
    return OperationError(how, advice)
