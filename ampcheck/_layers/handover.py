"""From a layer to its kernel: one call of a module, ready for `compare` and `explain`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from ampcheck._errors import InputError, unknown
from ampcheck._layers.pairing import MODEL, REFERENCE, Link
from ampcheck._layers.running import Request, both_run
from ampcheck._layers.scenes import Scene, Value, leaves, mapped
from ampcheck._layers.segments import case_of
from ampcheck._layers.trace import Call


def isolated(request: Request, case: str) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    """The two modules and their arguments. The model's is None if there is only a recording."""
    with both_run(request) as runs:
        pairing = runs.pairing
        calls = {case_of(x.name, x.number): x for x in pairing.root.call.calls()}
        if not (call := calls.get(case.removesuffix("#1") or case_of("", 1))):
            raise InputError(unknown("module", case, calls))
        if not (link := next((x for x in pairing.root.links() if x.call is call), None)):
            raise InputError(f"{case} was not compared: {pairing.left_out[call]}")
        made: dict[Value, Any] = {}
        reference, ours = _restaged(link, REFERENCE, made)
        if not (request.is_live and link.calls[MODEL]):
            return None, reference, tuple(ours.args), ours.kwargs
        kernel, theirs = _restaged(link, MODEL, made)
    # Each keeps what only it takes, as eager attention does its mask.
    kwargs = {k: x for k, x in ours.kwargs.items() if _is_same(x, theirs.kwargs.get(k, ...))}
    args = ours.args if _is_same(ours.args, theirs.args) else []
    return (
        _bound(kernel, theirs, args, kwargs),
        _bound(reference, ours, args, kwargs),
        (*args,),
        kwargs,
    )


def _restaged(link: Link, side: int, made: dict[Value, Any]) -> tuple[Any, Scene]:
    """A copy of the module as it was before the call, and its arguments with the model's values."""
    call: Call | None = link.calls[side]
    assert call
    pairs = {pair.values[side]: pair for pair in link.inputs if not pair.is_mask}

    def tensor(own: Value) -> Any:
        value = pairs[own].values[MODEL] if own in pairs else own
        if (value.data.dtype, value.data.shape) != (own.data.dtype, own.data.shape):
            return value.data.reshape(own.data.shape).to(own.device, own.data.dtype, copy=True)
        if value not in made:
            made[value] = value.tensor().to(own.device).requires_grad_(value.requires_grad)
        return made[value]

    scene = mapped(call.before, tensor)
    # The copy shares the parameters, which may be large.
    module = copy.deepcopy(call.module, {id(x): x for x in call.module.parameters()})
    scene.put_state(module)
    return module, scene


def _is_same(one: Any, other: Any) -> bool:
    """Whether two arguments have the same type, and the same tensors or else the same value."""
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    ours, theirs = ([x for _, x, _ in leaves(each, "")] for each in (one, other))
    if isinstance(one, str | int | float):
        return bool(one == other)
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(x is y or Value.of(x).holds(y) for x, y in pairs)


def _bound(module: Any, scene: Scene, args: list[Any], kwargs: Any) -> Callable[..., Any]:
    """The module, with those of its own arguments that are not among the shared ones."""
    own = scene.args[len(args) :], {k: x for k, x in scene.kwargs.items() if k not in kwargs}
    return functools.partial(module, *own[0], **own[1]) if any(own) else module
