"""Waits for the gradient that the model's backward sends into a call."""

from collections.abc import Callable
from typing import Any

import torch


def nodes_of(tensors: dict[str, Any]) -> dict[str, Any]:
    """Where the gradients of these inputs go. Asked before the call, which may work in place."""
    with torch.enable_grad():
        return {
            name: x.grad_fn or x.view_as(x).grad_fn.next_functions[0][0]
            for name, x in tensors.items()
        }


def wanted(nodes: dict[str, Any]) -> set[str]:
    """The inputs whose gradients the running backward computes."""
    return {name for name, node in nodes.items() if _will_run(node)}


def _will_run(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it refuses to say so of a leaf that `autograd.grad` was asked for
        return True


def on_gradient(out: Any, receive: Callable[[Callable[[], Any]], None]) -> None:
    """`receive` gets a function that returns the cotangent, since it seldom needs it."""
    # An op in place on a view cuts the view's own node out of the graph, but never its base's.
    base = out._base if out._is_view() and out._base.requires_grad else None
    whole = None if base is None else (base.shape, base.stride())
    part = whole and (out.shape, out.stride(), out.storage_offset() - base.storage_offset())  # type: ignore[union-attr]

    def hook(gradient: Any) -> None:
        def cotangent() -> Any:
            if not (whole and part):
                return gradient
            return gradient.new_empty_strided(*whole).copy_(gradient).as_strided(*part)

        if gradient is not None:
            receive(cotangent)

    holder = out if base is None else base
    position = holder.output_nr
    # On the node, it sees the gradient as the script's own hooks on the tensor leave it.
    holder.grad_fn.register_prehook(lambda gradients: hook(gradients[position]))
