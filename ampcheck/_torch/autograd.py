"""What autograd's engine is doing, and the code by which PyTorch's frames are known on a stack."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from ampcheck._torch.flags import changed
from ampcheck._torch.tensors import base_of

MODULE_CALL = torch.nn.Module._call_impl.__code__
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__  # a user's optimizer's too
BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_LEAF = "torch::autograd::AccumulateGrad"
FIRST_GRADIENT = torch.autograd._make_grads.__code__  # it makes the ones that a loss starts from

nodes_made = torch.autograd._get_sequence_nr  # by this thread
backward_number = torch._C._current_graph_task_id  # -1 outside of a backward pass


def in_backward() -> bool:
    return bool(backward_number() != -1)


def running_node_number() -> int | None:
    """How many nodes its thread had made before the one that backward is running, if any."""
    node = torch._C._current_autograd_node()
    return node and node._sequence_nr()  # type: ignore[no-any-return]


def accumulating_parameter() -> Any:
    """The leaf whose `grad` autograd is storing now, or None."""
    node = torch._C._current_autograd_node()
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None


def will_run(node: Any) -> bool:
    """Whether the running backward reaches this node."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # PyTorch raises for a leaf that `autograd.grad` was asked for
        return True


def incoming_gradients() -> list[Any]:
    """What each running backward was called with. On a GPU, another thread has called it."""
    stacks = [each for top in sys._current_frames().values() for each in frames(top)]
    return [each.f_locals["args"][0] for each in stacks if each.f_code is BACKWARD]


def frames(top: FrameType | None = None) -> Iterator[FrameType]:
    """The Python stack from `top`, or else from the caller, outwards."""
    frame: FrameType | None = top or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


class _Intermediate(torch.autograd.Function):  # type: ignore[misc]
    forward = staticmethod(lambda _, x: x.detach())
    backward = staticmethod(lambda _, gradient: gradient)


def as_intermediate(x: Any) -> Any:
    """The same memory as the result of an earlier op. Unlike a leaf, that may change in place."""
    return _Intermediate.apply(x) if x.requires_grad else x


def without_no_grad() -> AbstractContextManager[object]:
    """A context in which `torch.no_grad` has no effect."""
    return changed([torch._C], "_set_grad_enabled", lambda _: None)


def gradient_hooks(x: Any) -> list[Callable[[Any], Any]]:
    """Those of `x.register_hook`."""
    return list((x._backward_hooks or {}).values())


def node_of(x: Any, overwritten: bool) -> Any:
    """The autograd node that gets x's gradient. Ask before the call, which may overwrite x."""
    x = base_of(x) if overwritten else x
    return x.grad_fn or x.view_as(x).grad_fn.next_functions[0][0]


def around_custom_backwards(outputs: Iterable[Any], context: AbstractContextManager[Any]) -> None:
    """Has each `autograd.Function` that these come from run its backward in that context."""

    def enter(*_: Any) -> None:
        context.__enter__()

    def leave(*_: Any) -> None:  # after an error, the engine drops a mode by itself
        context.__exit__(None, None, None)

    for node in _nodes_behind(outputs):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            node.register_prehook(enter)
            node.register_hook(leave)


def leaves_behind(outputs: Iterable[Any]) -> list[Any]:
    """The tensors that a backward pass from these would train."""
    return [node.variable for node in _nodes_behind(outputs) if node.name() == _LEAF]


def _nodes_behind(outputs: Iterable[Any]) -> Iterator[Any]:
    seen, todo = set(), [x.grad_fn for x in outputs]
    while todo:
        if (node := todo.pop()) and node not in seen:
            seen.add(node)
            todo += (each for each, _ in node.next_functions)
            yield node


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
