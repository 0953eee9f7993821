"""Runs a call again as the torch backend will, and accepts it only if the result is the same."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ampcheck._backends.bindings.pytorch import bindings
from ampcheck._capture.calls import Call
from ampcheck._capture.fit import strides_for
from ampcheck._capture.record import NotCovered
from ampcheck._capture.translate import Draft
from ampcheck._tensors import OUT, named_outputs
from ampcheck._torch.modes import no_autocast
from ampcheck._torch.ops import has_autocast_rule
from ampcheck._torch.tensors import tensors_in, writes_to

_REPEATS = 4  # of a replay that gave other bits, to see whether it varies
_SPREADS = 3  # how much further from a replay the model's result may lie than the others do
_MOST_SCATTER = 0.1  # of the result. More is no matter of order, but memory that was never written

# The call with what its replay showed, the replay's tensors, and the model's own in the same order.
_Replay = tuple[Draft, list[Any], list[Any]]


def copy_inputs(draft: Draft) -> Draft:
    """The call on copies, laid out as the spec will say. The op may overwrite the model's."""
    return draft.map_tensors(lambda x: x.new_empty_strided(x.shape, strides_for(x)).copy_(x))


def replayed(call: Call, draft: Draft, returned: Any) -> Draft:
    """The call as its kernel got it. Capture sees the inputs before autocast casts them.

    If autocast or a `dtype` argument applies to a bundled op, its kernel gets all inputs in the
    dtype of the result.
    """
    outputs = tensors_in(returned)
    first = (outputs or call.inputs)[0]
    autocast, cast = torch.is_autocast_enabled(first.device.type), functools.partial(_cast, first)
    has_rule = autocast and has_autocast_rule(call.name, first.device.type)
    is_told = bool(call.dtypes) and not draft.expression  # an expression has the argument itself
    all_cast = [draft.map_tensors(cast)] if autocast or is_told else []
    if draft.expression:
        candidates = [*all_cast, draft] if has_rule else [draft, *all_cast]
    elif has_rule or is_told:
        candidates = all_cast
    else:
        # Most kernels get a 0-d tensor rounded to the result's dtype, and some get it as it is.
        # An inner op may autocast.
        candidates = [draft.map_tensors(lambda x: x if x.ndim else cast(x)), draft, *all_cast]

    def by_binding(each: Draft) -> _Replay:
        again = named_outputs(bindings()[each.op](*each.inputs.values(), **each.attrs))[OUT]
        return replace(each, out_shape=again.shape), [again], [first]

    def by_expression(each: Draft) -> _Replay:
        inputs = copy_inputs(each).inputs
        versions = {key: writes_to(x) for key, x in inputs.items()}
        with _no_draws(first):
            # The very text that is written to the capture is what must give the bits.
            again = tensors_in(eval(str(each.expression), {"torch": torch}, inputs))
        if [x.shape for x in again] != [x.shape for x in outputs]:
            raise RuntimeError("other shapes")
        mutates = tuple(
            key
            for key, x in inputs.items()
            if writes_to(x) != versions[key] or not _same(x, each.inputs[key])
        )
        models = dict(zip(inputs, call.inputs, strict=True))  # as its call has left them
        ours, theirs = [*again, *map(inputs.get, mutates)], [*outputs, *map(models.get, mutates)]
        return replace(each, mutates=mutates), ours, theirs

    return _faithful(candidates, by_expression if draft.expression else by_binding)


def _faithful(candidates: Sequence[Draft], replay: Callable[[Draft], _Replay]) -> Draft:
    """The candidate that gives the model's bits, or else one that varies around them."""
    with no_autocast():
        for count, each in itertools.product((1, _REPEATS), candidates):
            with contextlib.suppress(RuntimeError):
                drafts, ours, theirs = zip(*(replay(each) for _ in range(count)), strict=True)
                if all(map(_is_among, theirs[0], zip(*ours, strict=False))):
                    return drafts[0]  # type: ignore[no-any-return]
    raise NotCovered("its replay gives other bits than the model's call")


def _is_among(x: Any, runs: Sequence[Any]) -> bool:
    """Whether x could be one more of the runs. Atomics add in another order each time."""
    first, *others = runs
    if any(_same(x, each) for each in runs):
        return True
    if x.dtype != first.dtype or not x.is_floating_point() or all(_same(first, y) for y in others):
        return False
    size = _distance(first.nan_to_num(0, 0, 0), torch.zeros_like(first))
    # A few runs may all round a large element one way, and the model's call the other way.
    spread = max(_distance(first, each) for each in others) + torch.finfo(x.dtype).eps * size
    return _distance(x, first) <= min(_SPREADS * spread, _MOST_SCATTER * size)


def _distance(x: Any, y: Any) -> float:
    """The L2 distance. It is not finite unless the two have their NaNs and infinities alike."""
    x, y = x.flatten().double(), y.flatten().double()
    return float((x - y).masked_fill((x == y) | (x.isnan() & y.isnan()), 0).norm())


@contextlib.contextmanager
def _no_draws(x: Any) -> Iterator[None]:
    """Refuses what draws random numbers, and gives the script its random stream back."""
    generators = [torch.default_generator]
    generators += [torch.cuda.default_generators[x.device.index]] if x.is_cuda else []
    states = {each: each.get_state() for each in generators}
    try:
        yield
    finally:
        drawn = [each for each, state in states.items() if not each.get_state().equal(state)]
        for each in drawn:
            each.set_state(states[each])
    if drawn:
        raise NotCovered("it draws random numbers")


def _cast(like: Any, x: Any) -> Any:
    return x.to(like.dtype) if x.is_floating_point() and like.is_floating_point() else x


def _same(x: Any, y: Any) -> bool:
    dense = (each.flatten().clone(memory_format=torch.contiguous_format) for each in (x, y))
    return x.dtype == y.dtype and bool(torch.equal(*(each.view(torch.uint8) for each in dense)))
