"""The twin: the code as written, with each ATen op run in fp32 and then rounded to its own type.

So a fault of PyTorch's own 16-bit kernels, such as a 16-bit accumulator, excuses nothing.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck._errors import InputError
from ampcheck._formats import Array
from ampcheck._oracle.pytorch.attention import row_sum_error
from ampcheck._oracle.pytorch.exact import require_open
from ampcheck._oracle.pytorch.products import (
    OPERANDS,
    fp8_error,
    holds_quantized,
    in_tf32,
    mark_quantized,
)
from ampcheck._oracle.pytorch.tensors import remember_unrounded
from ampcheck._oracle.pytorch.weights import wide_copy
from ampcheck._torch.modes import DispatchMode, no_function_modes
from ampcheck._torch.ops import MOVING, schema_of, softmax_backward
from ampcheck._torch.tensors import QUANTIZED, tensors_in

HALVES = (torch.float16, torch.bfloat16)

# After their first result they return statistics for backward, which a sound kernel keeps in fp32.
_NORMS = ("_norm", "_norm_legit", "_no_training", "_with_update", "_interface")
_SAVING = (*_NORMS, "_forward", "_ctc_loss", "_attention_for_cpu")
_BMM = torch.ops.aten.bmm.default
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_SOFTMAXES = ("_softmax", "_log_softmax")
_ARITHMETIC = (*_PRODUCTS, *_SOFTMAXES, "add", "sub", "mul", "div", "sum", "mean", "exp")


@dataclass(frozen=True)
class _Traits:
    is_exact: bool
    is_softmax: bool
    is_product: bool
    is_arithmetic: bool
    saves_statistics: bool
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes


@functools.cache
def _traits(op: Any) -> _Traits:
    require_open(op)
    name, parameters, declared, _ = schema_of(op)
    # Fused attention and recurrent layers have the tag even when their dropout is off.
    if torch.Tag.nondeterministic_seeded in op.tags and not ("attention" in name or "rnn" in name):
        raise InputError(
            f"it draws random numbers ({op}), and the kernel would draw others. Pass the noise or "
            "the mask as an argument, or turn dropout off with .eval()"
        )
    written = [
        (at, each)
        for at, each in enumerate(parameters)
        # Batch norms update their running statistics without declaring it.
        if each in declared or each.startswith("running_")
    ]
    is_exact = op.is_view or torch.Tag.inplace_view in op.tags or name in MOVING.split()
    kinds = name in _SOFTMAXES, name in _PRODUCTS, name in _ARITHMETIC
    return _Traits(is_exact, *kinds, name.endswith(_SAVING), tuple(written))


def grid_of(seed: int) -> float:
    """A factor for the grid that is rounded to. The golden ratio spreads them over a binade."""
    return float(2 ** -(seed * 0.6180339887 % 1))


class Rounding(DispatchMode):
    """A seed other than 0 gives another sample of the rounding errors, about √2 times as large."""

    supports_higher_order_operators = True  # so that `require_open` can refuse them in plain words

    def __init__(
        self, seed: int, working: Any, to_tf32: Callable[[Array], Array] | None = None
    ) -> None:
        super().__init__()
        self.seed, self.count = seed, 0  # of the ops on 16 bits
        self.working, self._random = working, torch.Generator().manual_seed(seed)
        self.widens = True  # if not, a 16-bit op runs in PyTorch's own kernel
        self._in_attention = False  # a batched product has run, and a softmax may feed one
        self._grid = grid_of(seed) if seed else None
        self.range_errors: set[str] = set()  # "overflow" and "underflow" in fp16, given a seed
        self.longest_product = 0  # the most terms in a product that tensor cores would take
        self._to_tf32, self.has_products = to_tf32, False
        self.quantizes = False  # whether the code casts to fp8 itself
        self.has_quantized = False  # from then on, each op may have to pass the mark on

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In backward `Calls` is still on, and would see every attribute that is read here.
        with no_function_modes():
            traits, kwargs = _traits(op), kwargs or {}
            if traits.is_exact:  # its backward may add
                self.count += any(x.dtype in HALVES for x in tensors_in(args))
            result = op(*args, **kwargs) if traits.is_exact else self._run(op, traits, args, kwargs)
            if not traits.is_product and any(map(holds_quantized, tensors_in(args))):
                self.has_quantized = True
                mark_quantized(tensors_in(result))
            return result

    def _run(self, op: Any, traits: _Traits, args: Any, kwargs: Any) -> Any:
        if traits.is_softmax and args[2]:  # `half_to_float`, with which CUDA takes only fp16
            self.count += 1
            args = args[0].float(), args[1], False
        given = [*args, *kwargs.values()]
        floats = [x for x in tensors_in(given) if x.is_floating_point()]
        asked = next((each for each in given if isinstance(each, torch.dtype)), None)
        if any(x.dtype in QUANTIZED for x in floats):
            if traits.is_product:
                raise InputError("it multiplies fp8 tensors as they are. Widen them with .float()")
            self.count += 1
            floats = [x for x in floats if x.dtype not in QUANTIZED]
        if asked in QUANTIZED and floats:
            self.count, self.quantizes = self.count + 1, True
            remember_unrounded(result := op(*args, **kwargs), args[0].float())
            return result
        if traits.is_product and floats and self.working in HALVES:
            self.longest_product = max(self.longest_product, floats[-1].shape[-2])
        if asked not in HALVES and not any(x.dtype in HALVES for x in floats):
            result = self._computed(op, args, args, kwargs)
            return self._in_fp32(result) if self._grid and traits.is_arithmetic else result
        self.count += 1
        if not self.widens:
            return op(*args, **kwargs)
        is_read = traits.is_product and not traits.written
        copies = {
            id(x): wide_copy(x, torch.float32) if is_read else x.float()
            for x in floats
            if x.dtype in HALVES
        }
        wide_kwargs = {key: _widened(each, copies) for key, each in kwargs.items()}
        result = self._computed(op, args, _widened(args, copies), wide_kwargs)
        originals = {}
        for at, name in traits.written:
            for x in tensors_in([args[at] if at < len(args) else kwargs.get(name)]):
                originals[id(copies.get(id(x), x))] = x
                if id(x) in copies:
                    self._write(x, copies[id(x)])
        first = floats[0].dtype if traits.saves_statistics else None
        dtype = asked or first or _promoted(floats)

        def narrowed(x: Any, position: int = 0) -> Any:
            if isinstance(x, list | tuple):
                return type(x)(narrowed(each, at) for at, each in enumerate(x))
            if id(x) in originals:
                return originals[id(x)]
            is_wide = isinstance(x, torch.Tensor) and x.dtype is torch.float32
            stays = dtype not in HALVES or (position and traits.saves_statistics)
            return self._rounded(x, dtype) if is_wide and not stays else x

        return narrowed(result)

    def _computed(self, op: Any, given: Any, args: Any, kwargs: Any) -> Any:
        """`args` are the `given` ones, widened."""
        positions = OPERANDS.get(op.overloadpacket.__name__, ())
        self.has_products |= bool(positions)
        if positions and self._to_tf32:
            self.count += 1
            narrowed = functools.partial(in_tf32, self._to_tf32, self._grid)
            args = [narrowed(x) if at in positions else x for at, x in enumerate(args)]
        result = op(*args, **kwargs)
        is_fp8 = _traits(op).is_product and all(holds_quantized(given[at]) for at in positions)
        if is_fp8 and result.dtype is torch.float32:
            self.count += 1
            a, b = (args[at] for at in positions)
            result += fp8_error(a, b, self._random, self.seed) * kwargs.get("alpha", 1)
        self._in_attention |= op is _BMM
        if self._grid and self._in_attention and op is softmax_backward:
            result += row_sum_error(args[0], args[1], args[2], self.working, self._random)
        return result

    def _rounded(self, wide: Any, dtype: Any) -> Any:
        rounded = wide.to(dtype)
        if self._grid and dtype is torch.float16:
            lost = {
                "overflow": rounded.isinf() & wide.isfinite(),
                "underflow": (rounded == 0) & (wide != 0),
            }
            self.range_errors |= {name for name, where in lost.items() if where.any()}
        if self._grid:
            # What the other grid adds. It is 0 for a value that is exact, and for inf and NaN.
            shift = (wide * self._grid).to(dtype).float().div_(self._grid).sub_(wide)
            shift *= rounded.float().sub_(wide).sign_().abs_()
            rounded = shift.nan_to_num_(0, 0, 0).add_(wide).to(dtype)
        remember_unrounded(rounded, wide)
        return rounded

    def _write(self, x: Any, wide: Any) -> None:
        if x.shape != wide.shape:  # an `out` argument
            x.resize_(wide.shape)
        x.copy_(self._rounded(wide, x.dtype))
        is_all = x.untyped_storage().nbytes() == x.nbytes and x.stride() == wide.stride()
        x.untyped_storage().unrounded = wide if is_all else None

    def _in_fp32(self, x: Any) -> Any:
        """Moved by up to an ULP. Short numbers, such as counts and positions, stay exact."""
        if x.dtype is not torch.float32:
            return x
        is_long = (x.view(torch.int32) & 0xF).clamp_(max=1)
        return x.addcmul_((x * self._grid).div_(self._grid).sub_(x).nan_to_num_(0, 0, 0), is_long)


def _widened(value: Any, copies: dict[int, Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(each, copies) for each in value]
    return (
        torch.float32
        if value is torch.float16 or value is torch.bfloat16
        else copies.get(id(value), value)
    )


def _promoted(floats: list[Any]) -> Any:
    """As PyTorch promotes: a 0-d tensor counts only if all are."""
    dtypes = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats]
    return functools.reduce(torch.promote_types, dtypes)
