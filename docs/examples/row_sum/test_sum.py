import torch
from kernels import row_sum

import ampcheck


def reference(x):
    return x.sum(1)


def test_row_sum():
    torch.manual_seed(0)
    x = torch.randn(64, 512, dtype=torch.bfloat16)
    torch.testing.assert_close(row_sum(x), reference(x), atol=0.5, rtol=0.01)
    ampcheck.compare(row_sum, reference, (x,))
