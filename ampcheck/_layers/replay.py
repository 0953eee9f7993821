"""Runs a segment again, in the reference or in the model, from the model's tensors."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ampcheck._layers.pairing import MODEL, Link, Pair
from ampcheck._layers.scenes import Scene, Value, mapped, masked, unseen
from ampcheck._layers.segments import Key, Point, Segment, made_by
from ampcheck._layers.trace import Call
from ampcheck._oracle.pytorch.exact import forget_copies
from ampcheck._oracle.pytorch.tensors import copy_of
from ampcheck._torch.modules import intercepted, without_checkpoints
from ampcheck._torch.settings import autocast_as


class Replay:
    """One run. It may write to `given`, its tensors for some sources. The others are constants."""

    def __init__(self, segment: Segment, side: int, given: Mapping[Key, Any]) -> None:
        self._segment, self._side, self._given = segment, side, given
        self._links = {link.calls[side]: link for link in (segment.anchor, *segment.members)}
        self._anchor = self._call_of(segment.anchor)
        self._due: dict[Any, deque[Call]] = defaultdict(deque)
        for call in self._calls_from(self._anchor):
            self._due[call.module].append(call)
        self._ends: dict[tuple[Link, bool], list[Point]] = defaultdict(list)
        for end in segment.ends:
            self._ends[end.link, end.is_input].append(end)
        self._made: dict[tuple[Key, Value], Any] = {}
        self._found: dict[Point, Any] = {}

    def run(self, weights: Mapping[str, Any] = {}) -> dict[Point, Any]:
        """The ends that it reaches. `weights` stand in for the module's parameters."""
        link, call = self._segment.anchor, self._anchor
        tensors = self._sources(link, link.inputs, read_only=call)
        scene = mapped(call.before, functools.partial(self._tensor, tensors))
        scene.put_state(call.module)
        with (
            without_checkpoints(),
            autocast_as(call.autocast),
            intercepted(self._due, self._around),
        ):
            if weights:
                torch.func.functional_call(call.module, weights, (*scene.args,), scene.kwargs)
            else:
                call.module(*scene.args, **scene.kwargs)
        return self._found

    def _call_of(self, link: Link) -> Call:
        call = link.calls[self._side]
        assert call
        return call

    def _calls_from(self, call: Call) -> Iterator[Call]:
        yield call
        link = self._links.get(call)
        if call is self._anchor or not (link and link.stands_alone):
            for child in call.children:
                yield from self._calls_from(child)

    def _around(self, module: Any, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        link = self._links.get(self._due[module].popleft()) if self._due[module] else None
        if link is self._segment.anchor:
            result = inner(*args, **kwargs)
            self._note(link, False, Scene.of(module, args, kwargs, result))
        elif link:
            self._note(link, True, scene := Scene.of(module, args, kwargs))
            if link.stands_alone:
                return self._skipped(link, scene)
            scene = self._cut(link, True, scene)
            result = inner(*scene.args, **scene.kwargs)
            self._note(link, False, scene := Scene.of(module, scene.args, scene.kwargs, result))
            result = self._cut(link, False, scene).result
        else:
            result = inner(*args, **kwargs)
        forget_copies(module.parameters())
        return result

    def _tensors_in(self, scene: Scene, link: Link, is_input: bool) -> dict[str, Any]:
        module = self._call_of(link).module
        found = scene.inputs(module) if is_input else scene.outputs(module)
        return {label: x for label, x, _ in found}

    def _note(self, link: Link, is_input: bool, scene: Scene) -> None:
        ends = self._ends[link, is_input]
        live = self._tensors_in(scene, link, is_input) if ends else {}
        keep = _at_the_end if link is self._segment.anchor else copy_of
        for end in ends:
            if (x := live.get(end.pair.labels[self._side] or "")) is not None:
                self._found[end] = masked(x) if end.pair.is_mask else keep(x)

    def _skipped(self, link: Link, scene: Scene) -> Any:
        """The model's result of the call, which also leaves its arguments as the model did."""
        call = self._call_of(link)
        live = self._tensors_in(scene, link, True)
        tensors = {x: live[label] for label, x in (call.inputs or {}).items() if label in live}
        assert link.parent
        tensors |= self._sources(link.parent, made_by(link))
        for old, new in call.written.items():
            if old in tensors and tensors[old].shape == new.data.shape:
                tensors[new] = tensors[old].copy_(self._tensor(tensors, new))
        scene = mapped(call.after, functools.partial(self._tensor, tensors), into=scene)
        scene.put_state(call.module)
        return scene.result

    def _cut(self, link: Link, is_input: bool, scene: Scene) -> Scene:
        """With the model's tensors in place of those that this run has made."""
        call, owner = self._call_of(link), link if is_input else link.parent
        live, new = self._tensors_in(scene, link, is_input), {}
        judged = {end.pair for end in self._ends[link, is_input]}
        assert owner
        for pair in link.inputs if is_input else made_by(link):
            x, value = live.get(pair.labels[self._side] or ""), pair.values[self._side]
            if x is None or pair.labels[MODEL] is None or (pair.is_inside and pair not in judged):
                continue
            with unseen():
                fits = x.shape == value.data.shape
            if fits and value in (call.written if is_input else call.written.values()):
                x.copy_(self._source(owner, pair))  # the caller holds it too
            elif fits:
                new[id(x)] = self._source(owner, pair)
        if new:
            scene = mapped(scene, lambda x: new.get(id(x), x), into=scene)
            scene.put_state(call.module)
        return scene

    def _sources(self, owner: Link, pairs: list[Pair], read_only: Call | None = None) -> Any:
        """By this side's Value. What the call `read_only` does not write needs no copy."""

        def as_it_is(pair: Pair) -> Any:
            own, theirs = pair.values[self._side], pair.values[MODEL].data
            is_kept = read_only and pair.is_inside and own not in read_only.written
            is_ready = is_kept and (own.data.dtype, own.data.shape) == (theirs.dtype, theirs.shape)
            return theirs.to(own.device) if is_ready else None

        with unseen():
            ready = [(pair, as_it_is(pair)) for pair in reversed(pairs)]
        return {
            pair.values[self._side]: self._source(owner, pair) if x is None else x
            for pair, x in ready
        }

    def _source(self, owner: Link, pair: Pair) -> Any:
        """The model's tensor, in the form that this side has it in."""
        key, own = (owner, pair.values[MODEL]), pair.values[self._side]
        if (key, own) not in self._made:
            with unseen():
                like = own.data
                x = self._given[key] if key in self._given else _constant(pair, own)
                shape, strides, dtype = like.shape, like.stride(), like.dtype
                is_ready = key in self._given and pair.values[MODEL].data.dtype == dtype
                is_ready &= (x.shape, x.stride()) == (shape, strides) and not x.requires_grad
            if is_ready and key not in self._segment.shared:
                self._made[key, own] = x
            else:  # in the exact run, this dtype means float64
                new = x.new_empty_strided(shape, strides, dtype=dtype)
                self._made[key, own] = new.copy_(x.reshape(shape))
        return self._made[key, own]

    def _tensor(self, tensors: dict[Value, Any], value: Value) -> Any:
        """From `tensors`, or else as this side had it."""
        if value not in tensors:
            constant = self._anchor.constants.get(value)
            with unseen():
                tensors[value] = value.tensor() if constant is None else constant
        return tensors[value]


def _at_the_end(x: Any) -> Any:
    """Nothing writes to it any more. In the exact run, a view of a constant is in float64 too."""
    with unseen():
        is_contiguous = x.is_contiguous()
    return x[...] if is_contiguous else copy_of(x)


def _constant(pair: Pair, own: Value) -> Any:
    x = pair.values[MODEL].data
    if pair.is_mask and own.data.numel() and own.data.min() < 0:
        x = masked(x).to(own.data.dtype).masked_fill_(masked(x), own.data.min())
    return x.to(own.device)
