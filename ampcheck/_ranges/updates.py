"""Counts the changes to a weight that are too small to survive its rounding."""

import re
from typing import Any

import numpy as np

from ampcheck._formats import Format
from ampcheck._ranges.record import Updates
from ampcheck._ranges.tensors import sampled, to_numpy

# Weight decay's product and a copy from master weights are no steps of their own.
STEPS = re.compile(r"(_foreach_)?(add|sub|addcdiv|addcmul)_|_fused_.*")


def count(updates: Updates, x: Any, after: Any, fmt: Format, calls: int) -> None:
    """Adds one step of the weight `x`, whose `sampled` elements are about to become `after`."""
    before, weight = to_numpy(sampled(x)), calls * x.numel() / after.numel()
    with np.errstate(invalid="ignore"):
        change, stored = to_numpy(after) - before, fmt.nearest(before)
        wanted = np.isfinite(change) & (change != 0)
        lost = wanted & (fmt.nearest(stored + change) == stored)
    updates.wanted += weight * int(wanted.sum())
    updates.lost += weight * int(lost.sum())
