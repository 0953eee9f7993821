"""Deals a run's checks out to the jobs of a CI matrix."""

import hashlib
import json
from collections.abc import Sequence

from ampcheck._audit.plan import Check
from ampcheck._results import Shard


def dealt(checks: Sequence[Check], number: int, count: int) -> tuple[list[Check], Shard]:
    """In turn, so that each shard gets its share of the slow ops, and in an order of their own."""
    keys = sorted((check.key, sorted(check.targets)) for check in checks)
    own = {key for key, _ in keys[number - 1 :: count]}
    whole = hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:12]
    return [check for check in checks if check.key in own], Shard(number, count, whole)
