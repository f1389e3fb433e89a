"""What Alibaba Cloud refuses in the user's own tags. The rules of ECS and of VPC both apply."""

import re

from ...errors import UsageError
from ...spec.rental import Rental
from ..rented import tags

_MOST = 20 - tags.ON_AN_INSTANCE
_LONGEST = 128


def check(rental: Rental) -> None:
    """Raise UsageError for a tag that would fail a request."""
    if len(rental.tags) > _MOST:
        raise UsageError(f"--tag: Alibaba Cloud has room for at most {_MOST} of your tags")
    for key, value in rental.tags.items():
        if any(
            len(text) > _LONGEST or re.search("^aliyun|^acs:|https?://", text)
            for text in (key, value)
        ):
            raise UsageError(
                f"--tag {key}: on Alibaba Cloud, a key or a value has at most {_LONGEST} "
                "characters, has no http:// or https://, and does not start with aliyun or acs:"
            )
