"""The insides of `flex_attention`, and the masks in `torch.nn.attention.bias`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn.attention import flex_attention as _flex

from ampcheck._torch.flags import all_changed

FLEX_ATTENTION = _flex.flex_attention_hop  # what `flex_attention` calls once it has checked all


class Blocks(NamedTuple):
    """A `BlockMask`. Each list is a count for each row of blocks, and the blocks' columns."""

    partial: tuple[Any, Any]  # in these, `mask_mod` decides
    full: tuple[Any, Any] | None
    size: tuple[int, int]
    mask_mod: Callable[..., Any]

    @classmethod
    def of(cls, flat: tuple[Any, ...]) -> "Blocks":
        """From the form in which `FLEX_ATTENTION` gets it."""
        return cls(flat[2:4], None if flat[4] is None else flat[4:6], flat[-3:-1], flat[-1])


def plain_flex_attention() -> contextlib.AbstractContextManager[None]:
    """A context in which `flex_attention` compiles nothing, and refuses nothing on the CPU."""
    return all_changed(
        [
            (_flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True),
            (_flex, "setup_compilation_env", contextlib.nullcontext),
            (_flex, "_validate_device", lambda *_: None),
            (_flex, "_apply_kernel_options", lambda *_: {}),
        ]
    )


def is_causal_bias(kind: type) -> bool:
    bias = sys.modules.get("torch.nn.attention.bias")  # importing it loads the compiler
    return bias is not None and issubclass(kind, bias.CausalBias)


def causal_offset(mask: Any) -> int:
    """The last key that the first query sees under a `CausalBias`."""
    return int(mask.seq_len_kv - mask.seq_len_q) if mask.variant.name == "LOWER_RIGHT" else 0
