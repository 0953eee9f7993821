"""Waits for the gradient that the model's backward sends into a call."""

from collections.abc import Callable
from typing import Any

from ampcheck._torch.autograd import will_run
from ampcheck._torch.tensors import base_of


def node_of(x: Any, overwritten: bool) -> Any:
    """The autograd node that gets x's gradient. Ask before the call, which may overwrite x."""
    x = base_of(x) if overwritten else x
    return x.grad_fn or x.view_as(x).grad_fn.next_functions[0][0]


def wanted(nodes: dict[str, Any]) -> set[str]:
    """The inputs whose gradients the running backward computes."""
    return {name for name, node in nodes.items() if will_run(node)}


def on_gradient(out: Any, receive: Callable[[Callable[[], Any]], None]) -> None:
    """Calls `receive` in backward, with a function that returns the cotangent of `out`."""
    # An op in place on a view cuts the view's own node out of the graph, but never its base's.
    holder = base_of(out)
    position, is_view = holder.output_nr, holder is not out
    whole = holder.shape, holder.stride()
    part = out.shape, out.stride(), out.storage_offset() - holder.storage_offset()

    def own_part(gradient: Any) -> Any:
        return gradient.new_empty_strided(*whole).copy_(gradient).as_strided(*part)

    def hook(gradients: Any) -> None:
        if (gradient := gradients[position]) is not None:
            receive(lambda: own_part(gradient) if is_view else gradient)

    # A hook on the node runs after the script's own tensor hooks, and so sees their changes.
    holder.grad_fn.register_prehook(hook)
