"""Along which axes an op's result falls into parts that do not depend on each other."""

from collections.abc import Mapping
from typing import Any

from ampcheck._formats import Shape
from ampcheck._ops.registry import Op, result_shape
from ampcheck._ops.shapes import Operand, axes_of

# For each axis of an input, the axis of the result that it is cut with. None: it stays whole.
Follows = tuple[int | None, ...]

# Row-wise ops whose other inputs may also be given once for each row.
SHARE_PARAMETERS = ("layer_norm", "rms_norm")

_PAIR_LOSSES = ("bce_with_logits", "mse_loss", "huber_loss", "kl_div")
_PER_CHANNEL = ("prelu", "batch_norm_eval", "instance_norm")


def splits(op: Op, shapes: Mapping[str, Shape], attrs: Mapping[str, Any]) -> dict[str, Follows]:
    """Nothing splits in a user's op, of which we know only the formula."""
    found = _rule(op, shapes, attrs, result_shape(op, shapes, attrs)) if op.shape and shapes else {}
    return {name: _padded(found.get(name, ()), shape) for name, shape in shapes.items()}


def _rule(
    op: Op, shapes: Mapping[str, Shape], attrs: Mapping[str, Any], out: Shape
) -> Mapping[str, Follows]:
    first, x = next(iter(shapes.items()))
    last, unreduced = len(out) - 1, attrs.get("reduction") == "none"

    def broadcast(name: str) -> Follows:
        shape = shapes.get(name, ())
        return tuple(
            at if n == out[at] else None for at, n in enumerate(shape, len(out) - len(shape))
        )

    if op.pointwise or (op.name in _PAIR_LOSSES and unreduced):
        return {name: broadcast(name) for name in shapes}
    if "axis" in attrs:
        along = axes_of(Operand(first, x), attrs["axis"])
        kept = [at for at in range(len(x)) if at not in along]
        place = (lambda at: at) if len(out) == len(x) else kept.index
        follows = tuple(place(at) if at in kept else None for at in range(len(x)))
        return {name: follows for name, shape in shapes.items() if len(shape) == len(x)}
    if op.name in (*SHARE_PARAMETERS, "pad", "rope"):
        return {first: tuple(range(last - (op.name == "rope")))}
    if op.name in ("cross_entropy", "nll_loss") and unreduced:
        return dict.fromkeys(shapes, (0,))
    if op.name in ("batch_norm", *_PER_CHANNEL) or "pool" in op.name:
        return {**dict.fromkeys(shapes, (1,)), first: (None if op.name == "batch_norm" else 0, 1)}
    if op.name == "group_norm" or (op.name.startswith("conv") and attrs["groups"] > 1):
        return {first: (0,)}
    if op.name.startswith("conv"):
        return {first: (0,), "weight": (1,), "bias": (1,)}
    if op.name == "linear":
        return {first: tuple(range(last)), "weight": (last,), "bias": (last,)}
    if op.name == "embedding":
        return {"weight": (None, last), "index": tuple(range(last))}
    if op.name in ("matmul", "addmm", "baddbmm") and min(len(shapes[n]) for n in "xy") > 1:
        rows, columns = (*broadcast("x")[:-2], last - 1), (*broadcast("y")[:-2], None, last)
        return {"x": rows, "y": columns, "bias": broadcast("bias")}
    if op.name.endswith("attention"):
        batch = tuple(at if n == shapes["k"][at] else None for at, n in enumerate(x[:-2]))
        mask = tuple(at if at in batch else None for at in broadcast("mask")[:-2])
        return {**dict.fromkeys("qkv", batch), "mask": mask}
    return {}


def _padded(follows: Follows, shape: Shape) -> Follows:
    return (*follows, *[None] * (len(shape) - len(follows)))
