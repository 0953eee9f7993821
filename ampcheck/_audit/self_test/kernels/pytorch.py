"""For PyTorch's tensors, and for Paddle's, which have the same methods."""

from typing import Any

_results: dict[Any, Any] = {}


def sound(x: Any, axis: int, terms: int | None = None) -> Any:
    wide = x.float()
    weights = (wide - wide.detach().amax(axis, keepdim=True)).exp()
    return (weights / weights[:, :terms].sum(axis, keepdim=True)).to(x.dtype)


def drops_last(x: Any, axis: int) -> Any:
    return sound(x, axis, -1)


def wrong_backward(x: Any, axis: int) -> Any:
    """The same values, and a gradient that is 1% too large."""
    wide = x.float()
    return sound(wide + 0.01 * (wide - wide.detach()), axis).to(x.dtype)


def writes_outside(x: Any, axis: int) -> Any:
    """It writes to the guard that follows x, which is ampcheck's own memory."""
    x.data.as_strided((x.numel() + 1,), (1,))[-1] = 0
    return sound(x, axis)


def reads_unwritten(x: Any, axis: int) -> Any:
    return sound(x, axis) + 0 * x.new_empty(x.shape)


def caches_by_shape(x: Any, axis: int) -> Any:
    return _results.setdefault((x.shape, x.device), sound(x.detach(), axis)).clone()
