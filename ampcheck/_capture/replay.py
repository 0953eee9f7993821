"""Runs a call again as the torch backend will, and accepts it only if the result is the same."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck._backends.bindings.pytorch import bindings
from ampcheck._capture.fit import strides_for
from ampcheck._capture.record import NotCovered
from ampcheck._capture.translate import Draft
from ampcheck._tensors import OUT, named_outputs
from ampcheck._torch.modes import no_autocast
from ampcheck._torch.ops import has_autocast_rule
from ampcheck._torch.tensors import tensors_in, writes_to

_OTHER_BITS = "its replay gives other bits than the model's call"
_REPEATS = 4  # of a replay that gave other bits, to see whether it varies
_SPREADS = 3  # how much further from a replay the model's result may lie than the others do
_MOST_SCATTER = 0.1  # of the result. More is no matter of order, but memory that was never written


@dataclass(frozen=True)
class _Replay:
    ours: list[Any]
    theirs: list[Any]  # the model's own, in the same order
    mutates: tuple[str, ...] = ()


def copy_inputs(draft: Draft) -> Draft:
    """The call on copies, laid out as the spec will say. The op may overwrite the model's."""
    return draft.map_tensors(lambda x: x.new_empty_strided(x.shape, strides_for(x)).copy_(x))


def replayed(draft: Draft, name: str, out: Any, told_dtype: bool) -> tuple[Draft, Any]:
    """The call as its kernel got it, and the replay's result.

    Capture sees the inputs before autocast casts them. If autocast or a `dtype` argument applies
    to the op, its kernel gets all inputs in the dtype of the result.
    """
    device = out.device.type
    autocast, cast = torch.is_autocast_enabled(device), functools.partial(_cast, like=out)
    if told_dtype or (autocast and has_autocast_rule(name, device)):
        candidates = [draft.map_tensors(cast)]
    else:
        # Most kernels get a 0-d tensor rounded to the result's dtype, and some get it as it is.
        candidates = [draft.map_tensors(lambda x: x if x.ndim else cast(x)), draft]
        candidates += [draft.map_tensors(cast)] if autocast else []  # an inner op may autocast

    def replay(each: Draft) -> _Replay:
        again = named_outputs(bindings()[each.op](*each.inputs.values(), **each.attrs))[OUT]
        return _Replay([again], [out])

    chosen, found = _faithful(candidates, replay)
    return chosen, found.ours[0]


def replayed_verbatim(
    draft: Draft, name: str, returned: Any, after: Sequence[Any]
) -> tuple[Draft, tuple[str, ...]]:
    """The call as its kernel got it, and the inputs that it changes.

    `after` holds the model's own inputs, as its call has left them.
    """
    outputs = list(tensors_in(returned))
    first = (outputs or after)[0]
    candidates = [draft]
    if torch.is_autocast_enabled(first.device.type):
        cast = draft.map_tensors(functools.partial(_cast, like=first))
        candidates = [cast, draft] if has_autocast_rule(name, first.device.type) else [draft, cast]

    def replay(each: Draft) -> _Replay:
        inputs = copy_inputs(each).inputs
        versions = {key: writes_to(x) for key, x in inputs.items()}
        with _no_draws(first):
            # The very text that is written to the capture is what must give the bits.
            again = list(tensors_in(eval(str(each.expression), {"torch": torch}, inputs)))
        if [x.shape for x in again] != [x.shape for x in outputs]:
            raise RuntimeError("other shapes")
        mutates = tuple(
            key
            for key, x in inputs.items()
            if writes_to(x) != versions[key] or not _same(x, each.inputs[key])
        )
        theirs = dict(zip(inputs, after, strict=True))
        return _Replay(
            [*again, *map(inputs.get, mutates)], [*outputs, *map(theirs.get, mutates)], mutates
        )

    chosen, found = _faithful(candidates, replay)
    return chosen, found.mutates


def _faithful(
    candidates: Sequence[Draft], replay: Callable[[Draft], _Replay]
) -> tuple[Draft, _Replay]:
    """The candidate that gives the model's bits, or else one that varies around them."""
    with no_autocast():
        for each in candidates:
            with contextlib.suppress(RuntimeError):
                if all(map(_same, (found := replay(each)).ours, found.theirs)):
                    return each, found
        for each in candidates:
            with contextlib.suppress(RuntimeError):
                runs = [replay(each) for _ in range(_REPEATS)]
                if all(map(_is_among, runs[0].theirs, zip(*(x.ours for x in runs), strict=False))):
                    return each, runs[0]
    raise NotCovered(_OTHER_BITS)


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


def _cast(x: Any, like: Any) -> Any:
    return x.to(like.dtype) if x.is_floating_point() and like.is_floating_point() else x


def _same(x: Any, y: Any) -> bool:
    return x.dtype == y.dtype and bool(torch.equal(_bits(x), _bits(y)))


def _bits(x: Any) -> Any:
    return x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
