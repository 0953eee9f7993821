"""A segment of the reference, as a formula for the oracle."""

import contextlib
import functools
import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ampcheck._audit.selection import dtype_under_test
from ampcheck._formats import Array, Format, Shape
from ampcheck._judge.judge import Judge
from ampcheck._layers.pairing import REFERENCE, Pair
from ampcheck._layers.replay import Replay
from ampcheck._layers.scenes import NEW
from ampcheck._layers.segments import Point, Segment
from ampcheck._ops import Op
from ampcheck._ops.registry import UserFormula
from ampcheck._oracle.pytorch.reference import TorchReference
from ampcheck._oracle.pytorch.slices import slices_of
from ampcheck._precision import Precision
from ampcheck._results import Verdict
from ampcheck._tensors import OUT, named_outputs
from ampcheck._torch.tensors import format_of_dtype, to_array

_BLOCK = 2**16  # elements, so that the judge's arrays stay in the cache


@dataclass
class Formula:
    """Its inputs are `x0`, `x1` and so on for sources, and `.NAME` for parameters."""

    segment: Segment
    seed: int
    detached: set[Point] = field(default_factory=set, init=False)  # only in the model
    _reached: list[Point] = field(default_factory=list, init=False)

    @functools.cached_property
    def sources(self) -> dict[str, Point]:
        """Those in a cache are many and mostly unread, and so are constants."""
        points = self.segment.sources.values()
        wanted = (x for x in points if not x.pair.is_inside and x.pair.values[REFERENCE].is_data)
        return {f"x{at}": point for at, point in enumerate(wanted)}

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        own = self.segment.anchor.call.module.named_parameters()
        return {f".{name}": x for name, x in own if format_of_dtype(x.dtype)}

    @property
    def ends(self) -> dict[str, Point]:
        """By name as an output. The first run has shown which there are."""
        return named_outputs(self._reached)

    def reference(
        self,
        wrt: Sequence[str],
        context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> TorchReference:
        """It runs in `context`. A parameter is an input only if its gradient is wanted."""
        inputs = {name: _as_input(point.pair) for name, point in self.sources.items()}
        weights = [name for name in wrt if name not in inputs]
        inputs |= {name: to_array(self.parameters[name]) for name in weights}

        def function(*tensors: Any) -> list[Any]:
            given = dict(zip(inputs, tensors, strict=True))
            sources = {point.key: given[name] for name, point in self.sources.items()}
            with torch.set_grad_enabled(bool(wrt)), context():
                replay = Replay(self.segment, REFERENCE, sources)
                found = replay.run({name[1:]: given[name] for name in weights})
            self._reached = self._reached or [end for end in self.segment.ends if end in found]
            return [found[end] for end in self._reached]

        def draw(output: str, shape: Shape, fmt: Format) -> Array | None:
            drawn = self.cotangent(end := self.ends[output], shape, fmt)
            self.detached.update([end] * (drawn is None and _carries_gradient(end)))
            return drawn

        names = dict.fromkeys(inputs, inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY))
        formula = UserFormula(function, tuple(inputs), names, self.device, spoils_inputs=True)
        op = Op("layer", formula, differentiable=bool(wrt))
        precision = Precision.of(self._format, inputs)
        return TorchReference(op, inputs, {}, precision, draw, wrt=tuple(wrt))

    def cotangent(self, end: Point, shape: Shape, fmt: Format) -> Array | None:
        """Random, and the same in both models. A further result may be cut off on purpose."""
        own, theirs = end.pair.values
        is_cut_off = end.name.startswith(f"{OUT}:") and not theirs.requires_grad
        if is_cut_off or not _carries_gradient(end):
            return None
        call = end.link.call
        key = zlib.crc32(f"{call.name}#{call.number}/{end.name}".encode())
        drawn = np.random.default_rng([self.seed % 2**64, key]).standard_normal(shape, np.float32)
        for each in (own, theirs):  # both must hold it
            drawn = (format_of_dtype(each.data.dtype) or fmt).round(drawn)
        return fmt.round(drawn)

    @functools.cached_property
    def _pairs(self) -> list[Pair]:
        return [each.pair for each in (*self.segment.sources.values(), *self.segment.ends)]

    @property
    def device(self) -> str:
        devices = {str(each.values[REFERENCE].device) for each in self._pairs}
        return min(devices - {"cpu"}, default="cpu")

    @property
    def _format(self) -> Format:
        formats = (format_of_dtype(each.values[REFERENCE].data.dtype) for each in self._pairs)
        return dtype_under_test([fmt for fmt in formats if fmt and not fmt.is_quantized])


def judged(reference: TorchReference, got: Mapping[str, Array]) -> dict[str, Verdict]:
    """Most tensors are rounded just once, and those need none of the judge's statistics."""
    judge = Judge(reference, block_size=_BLOCK, is_brief=True, slices=slices_of)
    return judge.verdicts([got])[0]


def _carries_gradient(end: Point) -> bool:
    """Whether it is a float that is returned or handed to a child, and not just stored."""
    pair = end.pair
    return pair.values[REFERENCE].is_data and not (pair.is_inside or pair.label.startswith(NEW))


def _as_input(pair: Pair) -> Array:
    """Values that are wider than the reference's stay so, and only its twins round them."""
    own, theirs = (each.data for each in pair.values)
    x = theirs.reshape(own.shape).contiguous()
    is_held = x.dtype == own.dtype or torch.equal(x.to(own.dtype).to(x.dtype), x)
    return to_array(x.to(own.dtype) if is_held else x.float())
