"""The model's gradients in one segment, from a backward pass through that segment alone.

So no gradient inherits an error, and no more than one module's are in memory.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck._errors import facts_of, is_device_fault
from ampcheck._formats import Array
from ampcheck._layers.formula import Formula
from ampcheck._layers.pairing import MODEL, Link
from ampcheck._layers.recording import Weight
from ampcheck._layers.replay import Replay
from ampcheck._layers.weights import Counterpart, counterparts
from ampcheck._results import Reason, Verdict
from ampcheck._torch.modules import plain_name
from ampcheck._torch.tensors import format_of_dtype, from_array, is_plain

_NOT_PLAIN = Verdict.of(Reason.NO_COUNTERPART, "It is of a subclass with its own ops.")


@dataclass(frozen=True)
class Backward:
    formula: Formula
    module: Any  # the model's
    weights: Mapping[str, Weight]

    def gradients(self) -> dict[str, Any]:
        """By the formula's input: the gradient, or the verdict if there is none to judge."""
        sources = self.formula.sources
        leaves = {
            name: value.tensor().requires_grad_()
            for name, point in sources.items()
            if (value := point.pair.values[MODEL]).requires_grad
        }
        wrt = [*leaves.values(), *(x for x in self.module.parameters() if x.requires_grad)]
        if not wrt:
            return {}
        try:
            given = {sources[name].key: x for name, x in leaves.items()}
            gradients = dict(zip(map(id, wrt), self._run(given, wrt), strict=True))
        except Exception as error:
            if is_device_fault(error):
                raise
            trouble = Verdict.of(Reason.EXCEPTION, **facts_of(error))
            return dict.fromkeys([*leaves, *self._parameters(set())], trouble)

        def gradient(x: Any) -> Any:
            return torch.zeros_like(x) if gradients[id(x)] is None else gradients[id(x)].to_dense()

        found = {name: gradient(x) for name, x in leaves.items()}
        used = {key for key, x in gradients.items() if x is not None}
        for name, other in self._parameters(used).items():
            if not is_plain(own := self.formula.parameters[name]):
                found |= {name: _NOT_PLAIN} if own.requires_grad else {}
            elif other and id(other.parameter) in gradients:
                found[name] = other.part(gradient(other.parameter))
            elif not other and own.requires_grad:
                said = "The model has no weight with this name or these values."
                found[name] = Verdict.of(Reason.NO_COUNTERPART, said)
        return found

    def _run(self, given: Mapping[Any, Any], wrt: list[Any]) -> list[Any]:
        with torch.enable_grad():
            ends = Replay(self.formula.segment, MODEL, given).run()
        pairs = (
            (x, self.formula.cotangent(end, tuple(x.shape), fmt))
            for end, x in ends.items()
            if x.requires_grad and (fmt := format_of_dtype(x.dtype))
        )
        return backward(pairs, wrt)

    def _parameters(self, used: set[int]) -> dict[str, Counterpart | None]:
        """Those of no child that stands alone, and those that the model has `used` besides."""
        segment, own = self.formula.segment, self.formula.parameters
        skipped = (link.call.module for link in segment.members if link.stands_alone)
        others = {id(x) for module in skipped for x in module.parameters()}
        others -= {id(x) for x in segment.anchor.call.module.parameters(recurse=False)}
        names = {plain_name(whole_name(segment.anchor, name)): name for name in own}
        ours = {
            whole: own[name]
            for whole, name in names.items()
            if id(own[name]) not in others
            or (whole in self.weights and id(self.weights[whole].tensor) in used)
        }
        found = counterparts(ours, self.weights, list(self.module.parameters()))
        return {names[whole]: each for whole, each in found.items()}


def whole_name(anchor: Link, parameter: str) -> str:
    """From a formula's name for it, its name in the reference."""
    return (anchor.call.name + parameter).lstrip(".")


def backward(pairs: Iterable[tuple[Any, Array | None]], wrt: list[Any]) -> list[Any]:
    """The gradients from these outputs and their cotangents. None where none arrives."""
    given = [(x, from_array(dy, torch.tensor).to(x.device)) for x, dy in pairs if dy is not None]
    if not given:
        return [None] * len(wrt)
    outputs, cotangents = zip(*given, strict=True)
    return list(torch.autograd.grad(outputs, wrt, cotangents, allow_unused=True))
