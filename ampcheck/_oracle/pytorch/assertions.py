"""Keeps values that we made up from the assertions in a GPU's kernels."""

import contextlib
from typing import Any

import torch

from ampcheck._torch.modes import DispatchMode, no_function_modes
from ampcheck._torch.ops import schema_of
from ampcheck._torch.tensors import pytree, tensors_in

# An op with such a tensor requires a range of it, or of the probabilities beside it.
_CHECKED = ("index", "indices", "target")


class HostFirst(DispatchMode):
    """Tries those ops on the CPU, which raises. A GPU's assertion spoils it for the process."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_function_modes():
            name, parameters, *_ = schema_of(op)
            checked = [x for key, x in zip(parameters, args, strict=False) if key in _CHECKED]
            if tensors_in(checked) and "backward" not in name:
                copies = pytree.tree_map_only(torch.Tensor, _on_host, (args, kwargs or {}))
                with contextlib.suppress(NotImplementedError):  # the CPU lacks the op
                    op(*copies[0], **copies[1])
            return op(*args, **kwargs or {})


def _on_host(x: Any) -> Any:
    return x.to("cpu", copy=True)
