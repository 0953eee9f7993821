"""Runs a PyTorch reference for the search, and notes what it does."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ampcheck._errors import is_device_fault
from ampcheck._formats import Array, Format, Shape, format_of
from ampcheck._layouts import Layout
from ampcheck._ops.registry import UserFormula
from ampcheck._oracle.pytorch.attention import MASKED
from ampcheck._oracle.pytorch.choices import Choices
from ampcheck._oracle.pytorch.exact import RECURRENT
from ampcheck._oracle.pytorch.runs import Problem
from ampcheck._oracle.pytorch.unchecked import require_safe
from ampcheck._precision import Precision
from ampcheck._search.subject import Trace
from ampcheck._tensors import gradient_name, named_outputs
from ampcheck._torch.autograd import without_no_grad
from ampcheck._torch.flags import changed
from ampcheck._torch.modes import no_dispatch_modes, no_function_modes

_SOFTMAXES = ("softmax", "logsumexp")
_TELLING = re.compile(
    r"(__)?(gt|lt|ge|le|eq|ne)(__)?|(clamp|clip|hardtanh|threshold|softplus|\w+shrink)\w*|"
    + "|".join(_SOFTMAXES)
)
_MOST_CALLS = 50_000


class _Tracer(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[str, int] = {}
        self.thresholds: dict[float, set[Shape]] = {}
        self.tests_sign = self.hides_a_row = self.has_finite_mask = False
        # Counted as calls, since they run one by one: a convolution's groups, a recurrence's steps.
        self.groups = 0
        self._is_on = False

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, of which alone the calls are noted."""

        def noted(*args: Any, **kwargs: Any) -> Any:
            with changed([self], "_is_on", True):
                return function(*args, **kwargs)

        return noted

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(function, "__name__", "")) == "__get__":
            return function(*args, **kwargs or {})
        with no_function_modes():
            require_safe(name, args, kwargs or {})
        result = function(*args, **kwargs or {})
        if not self._is_on:
            return result
        with no_function_modes():
            size = result.numel() if isinstance(result, torch.Tensor) else 0
            self.sizes[name] = max(self.sizes.get(name, 0), size)
            if name.startswith("conv") and len(args) > 1 and size:  # its work can dwarf its result
                self.sizes["its terms"] = max(
                    self.sizes.get("its terms", 0), size * args[1][0].numel() // 32
                )
                self.groups += args[0].shape[1] // args[1].shape[1] // 8
            if function in RECURRENT:
                weights, is_batch_first = args[2], args[-1]
                self.groups += args[0].shape[int(is_batch_first)] * len(weights)
            if args and isinstance(args[0], torch.Tensor) and _TELLING.fullmatch(name):
                given = (*args[1:], *(kwargs or {}).values())
                self._note(name, args[0], [x for x in given if type(x) in (int, float)])
        return result

    def _note(self, name: str, x: Any, numbers: list[float]) -> None:
        if name in _SOFTMAXES:
            with no_dispatch_modes(), contextlib.suppress(RuntimeError, IndexError):  # as if empty
                top = x.detach().amax(numbers[0] if numbers else -1, keepdim=True)
                self.has_finite_mask |= bool(((x - top < MASKED) & x.isfinite()).any())
                self.hides_a_row |= bool(((top < MASKED) & top.isfinite()).any())
        elif x.is_floating_point():
            for number in numbers:
                self.thresholds.setdefault(number, set()).update(
                    [x.shape] * ("eq" in name or "ne" in name)
                )
        else:
            self.tests_sign |= -1 in numbers or (0 in numbers and name.strip("_") in ("lt", "ge"))


@dataclass(frozen=True)
class Probe:
    """The reference as written, on an input that it may well refuse."""

    formula: UserFormula
    arrays: Mapping[str, Array]
    layouts: Mapping[str, Layout]
    attrs: Mapping[str, Any]
    format: Format

    def trace(self) -> Trace | None:
        with _tentatively(), _Tracer() as seen:
            problem = self._problem(seen.around(self.formula.function), [])
            found = problem.twin(0, Choices(), lambda *_: None, _MOST_CALLS)
            facts = seen.sizes, seen.thresholds, seen.tests_sign, found.calls + seen.groups
            masks = seen.hides_a_row, seen.has_finite_mask
            return Trace(found.tensors, found.mutated, *facts, *masks, found)
        return None

    def gradients(self, cotangent: float) -> dict[str, Array]:
        """Of each float, also through what it changes in place. Empty if there are none."""
        floats = [
            n for n, x in self.arrays.items() if (fmt := format_of(x)) and not fmt.is_quantized
        ]

        def draw(_: str, shape: Shape, fmt: Format) -> Array:
            return fmt.as_input(np.full(shape, cotangent))

        with _tentatively(), torch.enable_grad(), without_no_grad():
            found = self._problem(_with_writes(self.formula.function), floats).twin(
                0, Choices(), draw
            )
            return {name: found.tensors[gradient_name(name)] for name in floats}
        return {}

    def _problem(self, function: Callable[..., Any], wrt: list[str]) -> Problem:
        given = replace(self.formula, function=function), self.arrays, self.layouts, self.attrs
        return Problem(*given, wrt, Precision.of(self.format, self.arrays), (), is_trial=True)


@contextlib.contextmanager
def _tentatively() -> Iterator[None]:
    """A context for inputs that the reference may well refuse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Exception, SystemExit) as error:
        if is_device_fault(error):
            raise


def _with_writes(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which also returns the elements that it changes in place."""

    def whole(*tensors: Any) -> Any:
        copies = [x.clone() for x in tensors]
        found = list(named_outputs(function(*copies)).values())
        pairs = (each for each in zip(copies, tensors, strict=True) if each[1].requires_grad)
        return found + [new.where(new != old, 0) for new, old in pairs]

    return whole
