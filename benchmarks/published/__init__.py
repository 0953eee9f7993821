"""Kernels of liger-kernel and fla-core, unchanged.

`KERNELS[name](dtype)` returns a kernel, its reference, the example's arguments and, where it needs
any, options for `ampcheck.compare`.
"""

import torch

from published import fla_chunked, fla_other, liger

KERNELS = {
    name: example
    for module in (liger, fla_other, fla_chunked)
    for name, example in vars(module).items()
    if name.startswith(("liger_", "fla_"))
}
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# The rest run in bf16. Triton's own interpreter can confirm a fault of rounding only in fp16.
IN_FP16 = {"liger_layer_norm", "liger_group_norm", "liger_softmax"} | {
    f"fla_chunk_{op}" for op in ("gated_delta_rule", "gla", "retention", "kda", "comba")
}


def example(name, dtype):
    """The kernel, its reference, the arguments and the options, the same on each call."""
    torch.manual_seed(0)
    kernel, reference, args, *options = KERNELS[name](dtype)
    return kernel, reference, args, dict(*options)
