"""Per library, a transport and a table of bindings. Only workers import them, one each."""

import re
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def kernel_named(pattern: re.Pattern[str], error: Exception) -> str | None:
    """The kernel that an error names: the first group that took part, or None with no match."""
    found = pattern.search(str(error))
    return next(filter(None, found.groups()), "") if found else None
