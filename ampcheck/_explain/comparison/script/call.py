"""Writes the kernel's call into a script, while the case's tensors are in their places."""

import functools
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ampcheck._compare.flatten import Binding
from ampcheck._compare.holders import contents_of, is_data, part_of
from ampcheck._compare.kernelbench.solution import Solution
from ampcheck._compare.kernelbench.source import is_settable
from ampcheck._compare.reach import Place, Reach
from ampcheck._compare.snapshot import has_memory
from ampcheck._explain.comparison.script.definitions import Unwritable, following, is_importable
from ampcheck._explain.comparison.script.program import Program
from ampcheck._explain.comparison.script.tensors import Tensors
from ampcheck._oracle.pytorch.runs import tensors_for
from ampcheck._places import device_at
from ampcheck._tensors import WithStored, cotangent_name, matched_outputs
from ampcheck._worker.messages import Call


class WrittenCall:
    """Its methods give expressions of the script, in which `result` is what the call returns."""

    def __init__(
        self, call: Call, reach: Reach, binding: Binding, folder: Path, moves: bool, guards: bool
    ) -> None:
        """`moves` puts all tensors on the script's device, and `guards` the inputs between NaNs."""
        self._call, self._reach, self._binding = call, reach, binding
        pairs = zip(call.inputs, binding.targets, strict=True)
        self._targets = {name: target for name, target in pairs if target}
        self._places = {name: reach.tensors[x.name].place for name, x in self._targets.items()}
        self._live = {name: place.value({}) for name, place in self._places.items()}
        self._names = {id(x): name for name, x in self._live.items()}
        trained = call.gradients or call.floats if call.cotangents else ()
        self.has_gradients = bool(trained) or any(x.requires_grad for x in self._live.values())
        self.program = Program(folder, self._tensor, set(self._names))
        self.tensors = Tensors(
            self.program,
            moves,
            {
                x.untyped_storage().data_ptr()
                for x in self._live.values()
                if guards and has_memory(x)
            },
            {key for key, name in self._names.items() if name in trained},
            {key for key, name in self._names.items() if call.may_change(name)},
        )
        self.tensors.note({id(x): x for x in self._live.values()}.values())
        kernel = self._solution() or self.program.variable(reach.call["function"], "kernel")
        given = self.program.arguments(reach.call["args"], reach.call["kwargs"], reach.positional)
        for name, x in self._live.items():
            if not self.program.known(x):
                self._assign(self._places[name])
        self.expression = f"{kernel}({given})"

    def variable(self, name: str) -> str:
        """That of an input or a cotangent."""
        return self._incoming.get(name) or self.program.variable(self._live[name], name)

    def output(self, tensor: str) -> str:
        if name := self._call.written.get(tensor):
            place = self._place_of(name)
            is_argument = place.in_arguments and len(place.keys) <= 2
            return self._as_ours(self.variable(name) if is_argument else self._path(place), name)
        if tensor not in self._outputs:
            raise Unwritable(f"the kernel gives no {tensor}")
        return self._outputs[tensor]

    def gradient(self, name: str) -> str:
        """Every input is trained that was in the audit, since a backward may depend on that."""
        self._place_of(name)
        first = self.tensors.leaves[id(self._live[name])]
        trained = (x for key, x in self.tensors.leaves.items() if key in self.tensors.trained)
        leaves = ", ".join(dict.fromkeys([first, *trained]))
        flowing = [x for x in self._call.cotangents if x in self._outputs]
        outputs = ", ".join(self._outputs[x] for x in flowing)
        incoming = ", ".join(self._incoming[cotangent_name(x)] for x in flowing)
        given = f"[{outputs}], [{leaves}], [{incoming}], materialize_grads=True"
        return self._as_ours(f"torch.autograd.grad({given})[0]", name)

    def _place_of(self, name: str) -> Place:
        if name not in self._places:
            raise Unwritable(f"the kernel has no {name}")
        return self._places[name]

    def _as_ours(self, expression: str, name: str) -> str:
        """A tensor like the kernel's own, in the shape of the reference's."""
        target, shape = self._targets[name], list(self._call.inputs[name].shape)
        if target.transposed:
            return f"{expression}.t()"
        return expression + f".reshape({shape})" * (list(self._live[name].shape) != shape)

    def _tensor(self, x: Any, hint: str) -> str:
        name = self._names.get(id(x))
        own = self._reach.tensors[self._targets[name].name].tensor if name else x
        return self.tensors.define(x, name or hint, isinstance(own, torch.nn.Parameter))

    def _solution(self) -> str | None:
        """Builds a problem's solution from its files, if that is what the kernel is."""
        if not isinstance(solution := self._call.kernel, Solution):
            return None
        program, model, recipe = self.program, self._reach.function, solution.recipe
        files = solution.problem.path, solution.source.path
        own = vars(sys.modules[type(model).__module__])
        if solution.source.lengths:
            raise Unwritable("numbers in the models' classes were changed to shrink the problem")
        names = sorted(following(solution.source.followed, *files))
        numbers = {name: own[name] for name in names if is_settable(own.get(name))}
        code = program.assign("code", "{'__name__': 'solution'}")
        program.statements += [
            f"for file in ({', '.join(map(program.file, files))}):",
            f"    {code}['__file__'] = str(file)",
            f"    exec(compile(file.read_bytes(), file, 'exec'), {code})",
            *[f"    {code}.update({numbers!r})"] * bool(numbers),
            f"torch.manual_seed({solution.seed % 2**64})",
        ]
        given = program.arguments(pickle.loads(recipe.outline)[0], {}, {})
        made = f"{code}[{solution.function!r}]({given}).to(device, torch.{recipe.dtype})"
        name = program.know(model, program.assign("model", made + ".eval()" * recipe.in_eval_mode))
        places = list(self._reach.holders.values())
        for number, keys, _ in self._binding.settings:
            if not places[number].in_arguments:
                self._assign(places[number], keys[0])
        return name

    def _assign(self, place: Place, *further: Any) -> None:
        """Puts a value where the script's import or constructor has left another."""
        value = self.program.variable(place.value({}, *further), "value")
        self.program.statements.append(f"{self._path(place, *further)} = {value}")

    def _path(self, place: Place, *further: Any) -> str:
        """An expression for what lies there."""
        (first, *rest), start, known = (*place.keys, *further), place.start, self.program.known
        value, found = start.read().get(first), None
        is_global = start.only and isinstance(start.owner, dict)
        if is_global and (is_importable(start.owner) or known(start.owner)):
            found = self.program.global_in(start.owner, first)
        for key in rest:
            found = known(value) or found
            found, value = found and _part(found, value, key), part_of(value, key)
        if not (found := found or known(value)):
            raise Unwritable(f"it has no way to {self._reach.label(place)}")
        return found

    @functools.cached_property
    def _incoming(self) -> dict[str, str]:
        """By the cotangents' names, their variables."""
        arrays = {cotangent_name(name): x for name, x in self._call.cotangents.items()}
        layouts = {name: self._call.layouts.get(name, "contiguous") for name in arrays}
        near = {name: "strided" if x == "huge_stride" else x for name, x in layouts.items()}
        tensors = tensors_for(arrays, near, device_at(self._call.place)).items()
        return {name: self.program.variable(x, name.removeprefix("the ")) for name, x in tensors}

    @functools.cached_property
    def _outputs(self) -> dict[str, str]:
        """By name. Only a call shows how the kernel nests them."""
        call, places, stored = self._call, list(self._reach.holders.values()), {}
        try:
            returned = _expressions(self._reach.run(), "result")
        except Exception as error:
            raise Unwritable(f"a further call raised {type(error).__name__}") from error
        for label, number, key in self._binding.stored:
            place = places[number]
            stored[label] = _expressions(place.value({}, key), self._path(place, key))
        whole = WithStored(returned, stored)
        return matched_outputs(whole, call.outputs, call.first_label, call.mutates)


def _part(expression: str, owner: Any, key: Any) -> str:
    if isinstance(owner, dict) or not isinstance(key, str):
        return f"{expression}[{key!r}]"
    return f"{expression}.{key}" if key.isidentifier() else f"getattr({expression}, {key!r})"


def _expressions(value: Any, expression: str) -> Any:
    """The value as `flatten.py` nests it, with an expression in place of each output."""
    if isinstance(value, torch.Tensor):
        more = {key: f"{expression}.{key}" for key, x in vars(value).items() if torch.is_tensor(x)}
        return (expression, more) if more else expression
    if isinstance(value, bool | int | float | np.ndarray | np.generic):
        return expression
    if isinstance(value, set | frozenset) or not is_data(value):
        return None
    contents = ((key, x) for key, x in contents_of(value).items() if key != "__class__")
    parts = {key: _expressions(x, _part(expression, value, key)) for key, x in contents}
    if hasattr(value, "_fields"):
        return type(value)(*parts.values())
    return tuple(parts.values()) if isinstance(value, tuple | list) else parts
