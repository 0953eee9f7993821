"""What people write today: the op and its backward in bf16, again in float64, and assert_close.

python benchmarks/by_hand.py OP ROWS COLUMNS
"""

import sys

import torch

OPS = {
    "mean": (1, lambda x: x.mean(-1)),
    "softmax": (1, lambda x: x.softmax(-1)),
    "gelu": (1, torch.nn.functional.gelu),
    "matmul": (2, torch.matmul),
}

count, op = OPS[sys.argv[1]]
shape = int(sys.argv[2]), int(sys.argv[3])
inputs = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for _ in range(count)]
out = op(*inputs)
cotangent = torch.randn_like(out)
gradients = torch.autograd.grad(out, inputs, cotangent)

wide = [x.detach().double().requires_grad_() for x in inputs]
expected = op(*wide)
expected_gradients = torch.autograd.grad(expected, wide, cotangent.double())

for got, right in zip([out, *gradients], [expected, *expected_gradients], strict=True):
    try:
        torch.testing.assert_close(got, right.bfloat16())
    except AssertionError as error:
        print(error)
