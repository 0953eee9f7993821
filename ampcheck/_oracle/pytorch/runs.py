"""One run of a PyTorch formula, forward and backward, from NumPy arrays to NumPy arrays."""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ampcheck._errors import InputError, described, is_device_fault, is_out_of_memory
from ampcheck._formats import USUAL, Array, Format, Shape, format_of, same_bits, widen
from ampcheck._layouts import Layout, by_storage, far_rows, laid_out, placement, strides_of
from ampcheck._ops.registry import UserFormula
from ampcheck._oracle.pytorch.assertions import HostFirst
from ampcheck._oracle.pytorch.calls import Calls
from ampcheck._oracle.pytorch.choices import Choices
from ampcheck._oracle.pytorch.dtype_reads import Answers, DtypeReads
from ampcheck._oracle.pytorch.exact import Exact, Nudge
from ampcheck._oracle.pytorch.operands import Lineage, OperandRounding, lineage_of
from ampcheck._oracle.pytorch.tensors import unrounded
from ampcheck._oracle.pytorch.twin import Rounding
from ampcheck._oracle.pytorch.unaided import NoAnswers
from ampcheck._precision import Precision, unknown_dtype
from ampcheck._rounded import ROUNDING
from ampcheck._tensors import gradient_name, labelled, mutated_name, named_outputs
from ampcheck._torch.attention import plain_flex_attention
from ampcheck._torch.compiler import eagerly
from ampcheck._torch.flags import changed, full_fp32
from ampcheck._torch.modes import DispatchMode, unseen_constructors
from ampcheck._torch.tensors import (
    QUANTIZED,
    dtype_of,
    format_of_dtype,
    from_array,
    name_of,
    to_array,
    views_in,
    wait_for,
    writes_to,
)

Draw = Callable[[str, Shape, Format], Array | None]


@dataclass
class Values:
    tensors: dict[str, Array] = field(default_factory=dict)  # outputs, changed inputs, gradients
    formats: dict[str, Format] = field(default_factory=dict)  # of a twin's float outputs
    cotangents: dict[str, Array] = field(default_factory=dict)
    mutated: list[str] = field(default_factory=list)
    first_label: str | None = None
    longest_product: int = 0
    has_products: bool = False
    quantizes: bool = False
    rounds: bool = False  # whether a twin has a step below fp32
    calls: int = 0
    dtype_reads: Answers = field(default_factory=dict)
    range_errors: set[str] = field(default_factory=set)
    lineages: dict[str, Lineage] = field(default_factory=dict)
    lost: dict[str, Array] = field(default_factory=dict)  # where autograd's own gradient is NaN


@dataclass(frozen=True)
class Problem:
    formula: UserFormula
    inputs: Mapping[str, Array]
    layouts: Mapping[str, Layout]
    attrs: Mapping[str, Any]
    wrt: Sequence[str]
    precision: Precision
    mutates: Sequence[str]  # those that are known to change
    dtype_reads: Answers | None = None  # what the code read in its own types
    to_tf32: Callable[[Array], Array] | None = None  # what a twin does to its products' operands
    # Whether 0 times a saved NaN is 0, so that one masked row does not spoil a whole gradient.
    drops_nans: bool = False
    # Elements of memory for an input that was cut. Some ops trust a size without checking it.
    capacity: Mapping[str, int] = field(default_factory=dict)
    is_trial: bool = False  # its inputs or choices are ours, and the code may well refuse them
    nudge: Nudge | None = None  # for an exact run

    def twin(self, seed: int, choices: Choices, draw: Draw, most_calls: float = math.inf) -> Values:
        """Its floats are in fp32, as they were before their last rounding."""
        tested, dtype = self.precision.tested, dtype_of(self.precision.working)
        rounding = Rounding(seed, dtype, self.to_tf32)
        inputs, draws = self._tensors(), None if seed else _random_states()  # 0 runs first
        guards = self._guards()
        calls = Calls(choices, rounding, most_calls, skips=not guards)

        def modes(backward: bool) -> list[Any]:
            is_plain = backward and not calls.rounds_inside
            return [self._finished(), calls, *([] if is_plain else [*guards, rounding])]

        def rounded(x: Any) -> Any:
            if tested in USUAL:
                return x.to(dtype).to(x.dtype)
            nearest = self.precision.declared.nearest(x.detach().double().numpy(force=True))
            return x + (torch.from_numpy(nearest).to(x) - x.detach()).nan_to_num(0, 0, 0)

        with _settings(rounded, torch.get_default_dtype()):
            found = self._run(inputs, modes, draw, _from_twin)
        if draws and draws != _random_states():
            raise InputError("it draws random numbers. Pass them as an argument")
        found.rounds = rounding.count > 0
        found.longest_product, found.calls = rounding.longest_product, calls.count
        found.dtype_reads, found.has_products = calls.reads.answers, rounding.has_products
        found.range_errors, found.quantizes = rounding.range_errors, rounding.quantizes
        return found

    def exact(
        self, choices: Choices, cotangents: Mapping[str, Array], operand_seed: int | None = None
    ) -> Values:
        """With `operand_seed`, the operands of sums of products are rounded to 16 bits."""
        inputs, precision = self._tensors(torch.float64), self.precision
        reads = NoAnswers() if self.dtype_reads is None else DtypeReads(self.dtype_reads)
        modes: list[Any] = [Exact(choices, reads, operand_seed is not None, self.nudge)]
        if operand_seed is not None:
            is_low = precision.is_wide(precision.accumulator)
            dtype = dtype_of(precision.working) if is_low else None
            modes.append(OperandRounding(dtype, operand_seed))
            # If all inputs are wider than the dtype under test, a kernel may round any of them.
            narrow = [name for name, fmt in precision.inputs.items() if not precision.is_wide(fmt)]
            for name in narrow or precision.inputs:
                modes[-1].mark_narrow(inputs[name])
        try:
            with _settings(lambda x: x, torch.float64):
                return self._run(
                    inputs,
                    lambda _: [self._finished(), *self._guards(), *modes],
                    lambda name, *_: cotangents.get(name),
                    _from_exact,
                )
        except InputError:
            raise
        except Exception as error:  # it has run in its own types
            if is_device_fault(error) or is_out_of_memory(error):
                raise
            refusal = InputError(f"it cannot run in float64: {described(error)}")
            raise refusal.with_traceback(error.__traceback__) from None

    def _guards(self) -> list[Any]:
        return [HostFirst()] if self.is_trial and self.formula.pytorch_device != "cpu" else []

    @contextlib.contextmanager
    def _finished(self) -> Iterator[None]:
        """A context for code that may use a stream of its own, and leave it running."""
        wait_for(self.formula.pytorch_device)
        yield
        wait_for(self.formula.pytorch_device)

    def _tensors(self, dtype: Any = None) -> dict[str, Any]:
        # The code widens a quantised input itself, or reads its bits.
        quantized = (
            n for n, x in self.inputs.items() if (fmt := format_of(x)) and fmt.is_quantized
        )
        dtypes = dict.fromkeys(self.inputs, dtype) | dict.fromkeys({*quantized} - {*self.wrt})
        found = tensors_for(self.inputs, self.layouts, self.formula.pytorch_device, dtypes)
        for name, tensor in found.items():
            if self.inputs[name].size < self.capacity.get(name, 0):
                memory = tensor.new_zeros(self.capacity[name])[: tensor.numel()]
                found[name] = memory.view(tensor.shape).copy_(tensor).detach()
        return found

    def _run(
        self,
        inputs: dict[str, Any],
        modes: Callable[[bool], list[Any]],  # of forward, or with True of backward
        draw: Draw,
        read: Callable[[str, Any], Array],
    ) -> Values:
        leaves = [inputs[name].requires_grad_() for name in self.wrt]
        versions = {name: writes_to(x) for name, x in inputs.items()}
        is_dropping = False

        def unpack(x: Any) -> Any:
            return x.masked_fill(x.isnan(), 0) if is_dropping and x.dtype not in QUANTIZED else x

        saving = torch.autograd.graph.saved_tensors_hooks(lambda x: x, unpack)
        with _entered(modes(False) + [saving] * self.drops_nans):
            returned = self.formula(**inputs, **self.attrs)
        found = Values(first_label=next(iter(labelled(returned)), None))
        for name, x in () if self.formula.spoils_inputs else inputs.items():
            # A write through `.data`, and a batch norm's, leave the version as it was.
            is_written = name in self.mutates or writes_to(x) != versions[name]
            if is_written or not self._holds_input(name, x):
                found.mutated.append(name)
        outputs, pairs = named_outputs(returned, found.mutated), []
        written = {mutated_name(name): inputs[name] for name in found.mutated}
        for name, x in (outputs | written).items():
            if not isinstance(x, torch.Tensor):
                raise InputError(f"its {name} is a {type(x).__name__}, not a tensor")
            found.tensors[name], found.lineages[name] = read(name, x), lineage_of(x)
            if fmt := format_of_dtype(x.dtype):
                found.formats[name] = fmt
            if leaves and name in outputs and x.requires_grad:
                cotangent = draw(name, tuple(x.shape), fmt or self.precision.working)
                if cotangent is not None:
                    found.cotangents[name] = cotangent
                    pairs.append((x, _from_numpy(cotangent, x.device, x.dtype)))
        if not pairs:
            return found
        ends, incoming = zip(*pairs, strict=True)
        for is_dropping in (False, True) if self.drops_nans else (False,):
            with _entered(modes(True)):
                gradients = torch.autograd.grad(
                    ends, leaves, incoming, retain_graph=self.drops_nans, materialize_grads=True
                )
            for name, gradient in zip(map(gradient_name, self.wrt), gradients, strict=True):
                value = read(name, gradient.to_dense())
                if is_dropping:
                    found.lost[name] = np.isnan(found.tensors[name])
                    value = np.where(found.lost[name], value, found.tensors[name])
                found.tensors[name], found.lineages[name] = value, lineage_of(gradient)
        return found

    def _holds_input(self, name: str, x: Any) -> bool:
        given, now = self.inputs[name], to_array(x)
        if x.dtype in QUANTIZED or not x.is_floating_point():
            return same_bits(given, now)
        if format_of(now) and same_bits(given, now):
            return True
        given, now = widen(given), widen(now)
        return np.array_equal(given, now) or np.array_equal(given, now, equal_nan=True)


@contextlib.contextmanager
def as_written(kind: type[Calls] = Calls) -> Iterator[None]:
    """A context in which PyTorch code runs as a twin does, so also where PyTorch lacks a kernel."""
    calls = kind(Choices(), rounding := Rounding(0, torch.bfloat16), math.inf)
    with _settings(lambda x: x, torch.get_default_dtype()), _entered([calls, rounding]):
        yield


def tensors_for(
    arrays: Mapping[str, Array],
    layouts: Mapping[str, Layout],
    device: Any,
    dtypes: Mapping[str, Any] = {},
) -> dict[str, Any]:
    """Copies with no guards. Huge strides would cost memory here, so those are contiguous."""
    found: dict[str, Any] = {}
    for names in by_storage(arrays, layouts):
        x, dtype, layout = (
            arrays[names[0]],
            dtypes.get(names[0]),
            layouts.get(names[0], "contiguous"),
        )
        if layout == "contiguous" or not x.size or far_rows(x.shape, strides_of(x.shape, layout)):
            found[names[0]] = _from_numpy(x, device, dtype)
        else:
            placed = {name: placement(arrays[name], layouts[name]) for name in names}
            found |= views_in(_from_numpy(laid_out([*placed.values()]), device, dtype), placed)
    return {name: found[name] for name in arrays}


def _from_numpy(x: Array, device: Any, dtype: Any) -> Any:
    """A copy. Floats are converted to `dtype`, if there is one."""
    if not format_of(x):
        return torch.tensor(x, device=device, dtype=dtype if x.dtype.kind == "f" else None)
    is_cast = dtype is torch.float64 and x.flags.carray  # which makes the copy
    make = torch.as_tensor if is_cast else torch.tensor
    return from_array(x, lambda each: make(each, device=device)).to(dtype)


def _from_twin(name: str, x: Any) -> Array:
    dtype = name_of(x.dtype)
    if format_of_dtype(x.dtype):
        return np.asarray(unrounded(x).numpy(force=True))
    if x.is_floating_point() or x.is_complex():
        hint = " Cast it to the dtype that the kernel returns." * (x.dtype is torch.float64)
        raise InputError(f"its {unknown_dtype(name, dtype)}{hint}")
    return np.asarray(x.to_dense().numpy(force=True))


def _from_exact(name: str, x: Any) -> Array:
    x = unrounded(x, torch.float64) if x.dtype in QUANTIZED else x
    if x.is_floating_point() and x.dtype is not torch.float64:
        raise InputError(f"it cannot run in float64: its {name} comes out as {x.dtype}")
    return np.asarray(x.numpy(force=True))


def _random_states() -> object:
    legacy: Any = np.random.get_state()  # noqa: NPY002  (it is the user's code that may use it)
    return random.getstate(), legacy[1].tobytes(), legacy[2]


@contextlib.contextmanager
def _entered(modes: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if any(isinstance(mode, DispatchMode) for mode in modes):
            stack.enter_context(unseen_constructors())
        for mode in modes:
            stack.enter_context(mode)
        yield


@contextlib.contextmanager
def _settings(rounded: Callable[[Any], Any], default_dtype: Any) -> Iterator[None]:
    """Eager, and with products in full fp32 whatever the user has set for the kernel."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(full_fp32())
        stack.enter_context(eagerly())
        stack.enter_context(plain_flex_attention())
        # It would move the weights into a buffer for cuDNN, which these runs do without.
        stack.enter_context(changed([torch.nn.RNNBase], "flatten_parameters", lambda _: None))
        stack.callback(torch.set_default_dtype, own := torch.get_default_dtype())
        torch.set_default_dtype(default_dtype)
        # What the code reads of the default stays as it was, like any other dtype. A twin runs
        # first and has no stand-ins, which a module that the code imports would keep for good.
        reads: dict[str, Callable[..., Any]] = {
            "get_default_dtype": lambda: own,
            "finfo": functools.partial(_finfo, torch.finfo, own),
        }
        for name, stand_in in reads.items() if default_dtype is not own else ():
            stack.enter_context(changed([torch], name, stand_in))
        stack.callback(ROUNDING.reset, ROUNDING.set(rounded))
        yield


def _finfo(real: Callable[[Any], Any], default: Any, type: Any = None) -> Any:
    return real(type or default)
