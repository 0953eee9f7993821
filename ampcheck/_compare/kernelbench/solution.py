"""The solution as a kernel. It is pickled, and only a worker loads it."""

import enum
import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcheck._compare.flatten import Binding
from ampcheck._compare.inventory import Inventory
from ampcheck._compare.kernelbench.problem import cast_inputs
from ampcheck._compare.kernelbench.source import Source, seed_all
from ampcheck._compare.reach import Reach
from ampcheck._compare.sides import kernel_side
from ampcheck._compare.snapshot import Snapshot, initialise_lazy_modules
from ampcheck._errors import facts_of, line_in
from ampcheck._results import Reason, Verdict
from ampcheck._worker.messages import Call
from ampcheck.backend import Backend


@dataclass(frozen=True)
class Recipe:
    """How to build the solution's model, and what to call it with."""

    outline: bytes  # see Problem
    in_eval_mode: bool
    positional: tuple[tuple[int, str], ...]  # the problem's names for its inputs
    device: str  # of the problem's model. Only weights on the same one are a pair
    dtype: str = "float32"
    binding: Binding = field(default_factory=Binding)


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

    def build(self, device: Any) -> Reach:
        model_class = _model_class(self.source, self.problem, self.seed)
        arguments, inputs = pickle.loads(self.recipe.outline)  # may need the problem's classes
        seed_all(self.seed)
        with torch.no_grad():
            model = model_class(*arguments)
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{self.function} must be a torch.nn.Module")
        model.to(device, dtype := getattr(torch, self.recipe.dtype))
        if self.recipe.in_eval_mode:
            model.eval()
        reach = Reach(model, cast_inputs(inputs, dtype, device), {}, dict(self.recipe.positional))
        initialise_lazy_modules(reach)
        return reach.again()


def inventory(backend: Backend, call: Call) -> Inventory | Verdict:
    """What the solution has when it is built. For `Worker.run`."""
    assert isinstance(call.kernel, Solution)
    try:
        reach = call.kernel.build(call.kernel.recipe.device)
    except (Exception, SystemExit) as error:
        where = line_in(call.kernel.module, error) or call.kernel.source
        return Verdict.of(Reason.EXCEPTION, source=where, **facts_of(error))
    found, inherited = Inventory.of(reach), call.kernel.problem.module_name
    for label, (_, value) in list(found.numbers.attributes.items()):
        # To unpickle it, the problem's process would have to run the solution's code.
        if isinstance(value, enum.Enum) and type(value).__module__ != inherited:
            del found.numbers.attributes[label]
    return found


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
    built: tuple[Callable[..., Any], list[Any]] | None = None

    def kernel(*tensors: Any) -> Any:
        nonlocal built
        pairs = zip(recipe.binding.targets, tensors, strict=True)
        key = [torch.empty(0, device=tensors[0].device)]
        key += [x.detach() for target, x in pairs if target and target.is_own]
        if not built or not all(map(_same, built[1], key)):
            reach = solution.build(key[0].device)
            side = kernel_side(reach, recipe.binding, Snapshot(reach), None)
            built = side.function(recipe.binding), [x.clone() for x in key]
        with torch.set_grad_enabled(any(x.requires_grad for x in tensors)):
            return built[0](*tensors)

    return kernel


def _same(one: Any, other: Any) -> bool:
    return bool(one.device == other.device and torch.equal(one, other))
