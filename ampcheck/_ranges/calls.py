"""One call of an ATen op: what it reads, what it writes, and what kind of op it is."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcheck._ranges.record import NOWHERE, Site
from ampcheck._ranges.tensors import Extremes, has_floats
from ampcheck._torch.ops import schema_of
from ampcheck._torch.tensors import tensors_in

_PRODUCT = re.compile(r"(add|badd)?b?m[mv]_?|_?convolution|.*(attention|rnn).*")
_IGNORES_VALUES = re.compile(r".*_like|new_.*")
_OVERWRITES = re.compile(r"(_foreach_)?(copy|fill|zero|normal|uniform|bernoulli|random)_")
# Beside their result, these return working memory in which an inf means nothing.
_HAS_SCRATCH = re.compile(r"(?!.*backward).*(attention|attn|ctc_loss).*")
_RUNNING = ("running_mean", "running_var")
_NO_COMPUTE = ("c10d", "_c10d_functional", "prim", "profiler")


class Op:
    def __init__(self, function: Any) -> None:
        self.function = function
        name, self.parameters, self.written, self.unread = schema_of(function)
        if _IGNORES_VALUES.fullmatch(name) or _OVERWRITES.fullmatch(name):
            self.unread += self.parameters[:1]
        self.name = name if function.namespace == "aten" else f"{function.namespace}.{name}"
        self.is_view = (
            (function.is_view and name != "lift_fresh")
            or name == "_unsafe_view"
            or torch.Tag.inplace_view in function.tags
            or function.namespace in _NO_COMPUTE
        )
        self.is_product = bool(_PRODUCT.fullmatch(name))
        self.has_scratch = bool(_HAS_SCRATCH.fullmatch(name))


op_of = functools.cache(Op)


@dataclass
class Result:
    """A float tensor that a call returned or wrote."""

    index: int  # among all of the call's results
    x: Any
    span: Extremes
    sides: frozenset[int] = frozenset()  # those on which it holds a mask
    overflow: float | None = None  # if it overflowed in this call: the true magnitude, or 0


@dataclass
class Call:
    op: Op
    arguments: dict[str, Any]  # by name
    site: Site = NOWHERE
    weight: int = 0  # how many calls it stands for in a histogram
    samples: list[Any] | None = None  # of the true results, if it was tried beforehand
    # By id, what the tensors that it writes held before. A large one is not kept.
    before: dict[int, Any] = field(default_factory=dict)

    @functools.cached_property
    def written(self) -> list[Any]:
        names = dict.fromkeys([*self.op.written, *self._statistics])
        return [x for name in names for x in tensors_in(self.arguments.get(name))]

    @property
    def _statistics(self) -> list[str]:
        """The running statistics that a batch norm updates. Most of its ops do not declare them."""
        is_training = self.arguments.get("training") is True
        return [name for name in _RUNNING if is_training or name in self.op.written]

    @functools.cached_property
    def read(self) -> list[Any]:
        values = [each for name, each in self.arguments.items() if name not in self.op.unread]
        return tensors_in(values)

    @functools.cached_property
    def inputs(self) -> list[Any]:
        return [x for x in self.read if has_floats(x)]

    @property
    def scalars(self) -> list[float]:
        return [each for each in self.arguments.values() if isinstance(each, int | float)]

    def keep_inputs(self, most_elements: float) -> None:
        """Copies what the op is about to read and then overwrite."""
        read = set(map(id, self.read))
        overwritten = [x for x in self.written if id(x) in read]
        is_small = sum(x.numel() for x in overwritten) <= most_elements
        self.before = {id(x): x.clone() if is_small else None for x in overwritten}

    def values_of(self, x: Any) -> Any:
        """An input as the op found it, or None if that is gone."""
        return self.before.get(id(x), x)

    def results(self, returned: Any) -> list[Any]:
        """Every tensor that it returned or wrote. A second run gives them in the same order."""
        found = tensors_in(returned)[: 1 if self.op.has_scratch else None]
        updated = tensors_in([self.arguments.get(name) for name in self._statistics])
        return [*found, *updated] or self.written
