"""What AWS refuses in the user's own tags."""

import re

from ...errors import UsageError
from ...spec.rental import Rental
from ..rented import tags

_MOST = 50 - tags.ON_AN_INSTANCE - 1  # An instance has a Name too.
_LONGEST_KEY, _LONGEST_VALUE = 128, 256
_FOR_EFS = re.compile(r"[\w .:/=+@-]*")  # EC2 takes any character.


def check(rental: Rental) -> None:
    """Raise UsageError for a tag that would fail a request."""
    if len(rental.tags) > _MOST:
        raise UsageError(f"--tag: AWS has room for at most {_MOST} of your tags")
    for key, value in rental.tags.items():
        if len(key) > _LONGEST_KEY or len(value) > _LONGEST_VALUE:
            rule = f"AWS allows a key {_LONGEST_KEY} characters, and a value {_LONGEST_VALUE}"
        elif key.lower().startswith("aws:"):
            rule = "AWS reserves the keys that start with aws:"
        elif rental.shared_fs and not _FOR_EFS.fullmatch(key + value):
            rule = "EFS, for --shared-fs, takes only letters, digits, spaces and _ . : / = + - @"
        else:
            continue
        raise UsageError(f"--tag {key}: {rule}")
