"""The record that the kernels at model sizes are written in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Problem:
    """An op, its ordinary inputs, and PyTorch kernels for it.

    A kernel takes the inputs by position, as tensors of the dtype under test, and the attributes
    by keyword. It returns one tensor or a tuple. Its gradients come from autograd, so a backward
    of its own is a `torch.autograd.Function`.
    """

    name: str
    op: str | Callable  # a bundled op, or a formula in NumPy
    # (random generator, **size) -> the inputs in order. float64 arrays are rounded to the dtype
    # under test. float32, integer and bool arrays stay as they are.
    draw: Callable
    model_sizes: list[dict]  # faulty and sound kernels run at these
    small_sizes: list[dict]  # from one element up; only sound kernels run at these
    eager: Callable  # plain PyTorch in the tensors' own dtype, which also runs in float64
    sound: Mapping[str, Callable]
    faulty: Mapping[str, Callable]
    attrs: Mapping[str, object] = field(default_factory=dict)
    gradients: tuple[str, ...] = ()  # the inputs whose gradients are judged
    dtypes: tuple[str, ...] = ("fp16", "bf16")
