"""Kernels of liger-kernel and fla-core, unchanged.

`KERNELS[name](dtype)` returns a kernel, its reference, the example's arguments and, where it needs
any, options for `ampcheck.compare`.
"""

from published import fla_chunked, fla_other, liger

KERNELS = {
    name: example
    for module in (liger, fla_other, fla_chunked)
    for name, example in vars(module).items()
    if name.startswith(("liger_", "fla_"))
}
