"""Counts the changes to a weight that are too small to survive its rounding."""

import re

import numpy as np

from ampcheck._formats import Array, Format

# Weight decay's product and a copy from master weights are no steps of their own.
STEPS = re.compile(r"(_foreach_)?(add|sub|addcdiv|addcmul)_|_fused_.*")


def count_updates(before: Array, after: Array, fmt: Format) -> tuple[int, int]:
    """How many elements were to change, and how many of those stay as they are in `fmt`."""
    with np.errstate(invalid="ignore"):
        change, stored = after - before, fmt.nearest(before)
        wanted = np.isfinite(change) & (change != 0)
        return int(wanted.sum()), int((wanted & (fmt.nearest(stored + change) == stored)).sum())
