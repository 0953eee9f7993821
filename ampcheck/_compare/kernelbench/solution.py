"""The solution as a kernel. It is pickled, and only a worker loads it."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcheck._compare.flatten import Arguments, Flat
from ampcheck._compare.kernelbench.source import Source, seed_all
from ampcheck._compare.pairing import Pair, Weight, weights_of
from ampcheck._errors import facts_of, line_in
from ampcheck._results import Reason, Verdict
from ampcheck._worker.messages import Call
from ampcheck.backend import Backend


@dataclass(frozen=True)
class Recipe:
    """How to build the solution's model, and what to call it with."""

    outline: bytes  # see Problem
    in_eval_mode: bool
    dtype: str = "float32"
    # For each tensor after the inputs, where it goes. None: the solution has no place for it.
    weights: tuple[Pair | None, ...] = ()


@dataclass(frozen=True)
class Solution:
    source: Source
    problem: Source
    seed: int
    # It has no part in loading the file, which a worker then tries just once.
    recipe: Recipe = field(compare=False)
    function = "ModelNew"

    @property
    def module(self) -> str:
        return str(self.source.path)

    def __str__(self) -> str:
        return f"{self.source}:{self.function}"

    def load(self) -> Callable[..., Any]:
        _model_class(self.source, self.problem, self.seed)
        return _kernel(self, self.recipe)

    def build(self, device: Any) -> Flat:
        model_class = _model_class(self.source, self.problem, self.seed)
        arguments, inputs = pickle.loads(self.recipe.outline)  # may need the problem's classes
        seed_all(self.seed)
        with torch.no_grad():
            model = model_class(*arguments)
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{self.function} must be a torch.nn.Module")
        model.to(device, getattr(torch, self.recipe.dtype))
        if self.recipe.in_eval_mode:
            model.eval()
        return Flat(model, Arguments.of(model, inputs, {}))


def initial_weights(backend: Backend, call: Call) -> list[Weight] | Verdict:
    """For `Worker.run`."""
    assert isinstance(call.kernel, Solution)
    try:
        flat = call.kernel.build("cpu")
    except (Exception, SystemExit) as error:
        where = line_in(call.kernel.module, error) or call.kernel.source
        return Verdict.of(Reason.EXCEPTION, source=where, **facts_of(error))
    return weights_of(flat.state)


@functools.cache
def _model_class(source: Source, problem: Source, seed: int) -> Any:
    """As in KernelBench, the solution starts from the problem's globals."""
    seed_all(seed)
    with source.keeping_neighbours():
        inherited = problem.run()
    seed_all(seed)
    return source.run(Solution.function, inherited=inherited)[Solution.function]


@functools.lru_cache(maxsize=1)  # checks come dtype by dtype
def _kernel(solution: Solution, recipe: Recipe) -> Callable[..., Any]:
    """A function of the inputs and then the reference's weights, by position.

    One model serves all inputs, so a result that it remembers is caught. Other weights get a new
    model, which may then cache what it derives from them.
    """
    built: tuple[Flat, list[Any]] | None = None

    def kernel(*tensors: Any) -> Any:
        nonlocal built
        weights = tensors[len(tensors) - len(recipe.weights) :]
        key = [torch.empty(0, device=tensors[0].device)]
        key += [x.detach() for pair, x in zip(recipe.weights, weights, strict=True) if pair]
        if not built or not all(map(_same, built[1], key)):
            built = solution.build(key[0].device), [x.clone() for x in key]
        with torch.set_grad_enabled(any(x.requires_grad for x in tensors)):
            return built[0].taking(recipe.weights)(*tensors)

    return kernel


def _same(one: Any, other: Any) -> bool:
    return bool(one.device == other.device and torch.equal(one, other))
