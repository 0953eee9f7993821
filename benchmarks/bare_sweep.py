"""The least that a sweep must do: the bf16 kernel, the op in float64, and a comparison.

python benchmarks/bare_sweep.py add|multiply|divide
"""

import sys

import torch

op = getattr(torch, sys.argv[1])
values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
ROWS = 4  # the quickest of 1, 4, 16 and 64 on two cores
y, wide_y, differing = values.repeat(ROWS), values.double(), 0
for first in range(0, 2**16, ROWS):
    x = values[first : first + ROWS]
    got = op(x.repeat_interleave(2**16), y)
    expected = op(x.double()[:, None], wide_y).ravel().bfloat16()
    differing += int(torch.count_nonzero((got != expected) & ~(got.isnan() & expected.isnan())))
print(differing)
