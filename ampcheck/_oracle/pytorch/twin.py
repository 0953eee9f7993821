"""The twin: the code as written, with each ATen op run in fp32 and then rounded to its own type.

So a fault of PyTorch's own 16-bit kernels, such as a 16-bit accumulator, excuses nothing.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ampcheck._errors import InputError
from ampcheck._formats import Array
from ampcheck._oracle.pytorch.attention import row_sum_error
from ampcheck._oracle.pytorch.exact import require_open
from ampcheck._oracle.pytorch.products import (
    MARKED,
    OPERANDS,
    fp8_error,
    holds_quantized,
    in_tf32,
    mark_quantized,
)
from ampcheck._oracle.pytorch.tensors import remember_unrounded
from ampcheck._oracle.pytorch.weights import wide_copy
from ampcheck._torch.modes import DispatchMode, no_function_modes
from ampcheck._torch.ops import MOVING, cast, changes_of, schema_of, softmax_backward
from ampcheck._torch.tensors import QUANTIZED, tensors_in

HALVES = (torch.float16, torch.bfloat16)
_QUANTIZED, _NARROW = frozenset(QUANTIZED), frozenset((*HALVES, *QUANTIZED))
_LAST_BITS = torch.tensor(0xF, dtype=torch.int32, device="cpu")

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
    is_plain: bool  # it is no product and no part of attention
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes


@functools.cache
def _traits(op: Any) -> _Traits:
    require_open(op)
    name = schema_of(op).name
    # Fused attention and recurrent layers have the tag even when their dropout is off.
    if torch.Tag.nondeterministic_seeded in op.tags and not ("attention" in name or "rnn" in name):
        raise InputError(
            f"it draws random numbers ({op}), and the kernel would draw others. Pass the noise or "
            "the mask as an argument, or turn dropout off with .eval()"
        )
    is_exact = op.is_view or torch.Tag.inplace_view in op.tags or name in MOVING
    kinds = name in _SOFTMAXES, name in _PRODUCTS, name in _ARITHMETIC
    is_plain = not (name in OPERANDS or name in _SOFTMAXES or op is softmax_backward)
    return _Traits(is_exact, *kinds, name.endswith(_SAVING), is_plain, changes_of(op))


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
        # PyTorch would make a tensor of the number in each op.
        self._factor = torch.tensor(grid_of(seed), dtype=torch.float32, device="cpu")
        self.range_errors: set[str] = set()  # "overflow" and "underflow" in fp16, given a seed
        self.longest_product = 0  # the most terms in a product that tensor cores would take
        self._to_tf32, self.has_products = to_tf32, False
        self.quantizes = False  # whether the code casts to fp8 itself
        self.has_quantized = False  # from then on, each op may have to pass the mark on

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In backward `Calls` is still on, and would see every attribute that is read here.
        with no_function_modes():
            traits, kwargs, tensors = _traits(op), kwargs or {}, tensors_in(args)
            dtypes = {x.dtype for x in tensors}
            is_wide = _NARROW.isdisjoint(dtypes)
            if traits.is_exact:
                self.count += not (is_wide or dtypes.isdisjoint(HALVES))  # its backward may add
                result = op(*args, **kwargs)
            elif is_wide and traits.is_plain and not (kwargs or torch.dtype in map(type, args)):
                result = self._in_fp32(traits, op(*args))  # as for most ops of a long loop
            else:
                result = self._run(op, traits, args, kwargs)
            may_mark = not traits.is_product and (MARKED or not is_wide)
            if may_mark and any(map(holds_quantized, tensors)):
                self.has_quantized = True
                mark_quantized(tensors_in(result))
            return result

    def _run(self, op: Any, traits: _Traits, args: Any, kwargs: Any) -> Any:
        if traits.is_softmax and args[2]:  # `half_to_float`, with which CUDA takes only fp16
            self.count += 1
            args = args[0].float(), args[1], False
        given = [*args, *kwargs.values()]
        floats = [x for x in tensors_in(given) if x.is_floating_point()]
        asked = next((each for each in given if type(each) is torch.dtype), None)
        if not _QUANTIZED.isdisjoint([x.dtype for x in floats]):
            if traits.is_product:
                raise InputError("it multiplies fp8 tensors as they are. Widen them with .float()")
            self.count += 1
            floats = [x for x in floats if x.dtype not in QUANTIZED]
        if asked in _QUANTIZED and floats:
            self.count, self.quantizes = self.count + 1, True
            remember_unrounded(result := op(*args, **kwargs), args[0].float())
            return result
        if traits.is_product and floats and self.working in HALVES:
            self.longest_product = max(self.longest_product, floats[-1].shape[-2])
        halves = [x for x in floats if x.dtype in HALVES]
        if not (halves or asked in HALVES):
            return self._in_fp32(traits, self._computed(op, traits, args, args, kwargs))
        self.count += 1
        if not self.widens or (op is cast and asked is torch.float32):
            return op(*args, **kwargs)
        is_read = traits.is_product and not traits.written
        copies = {id(x): wide_copy(x, torch.float32) if is_read else x.float() for x in halves}
        wide_kwargs = dict(zip(kwargs, _widened(kwargs.values(), copies), strict=True))
        result = self._computed(op, traits, args, _widened(args, copies), wide_kwargs)
        originals = {}
        for at, name in traits.written:
            for x in tensors_in(args[at] if at < len(args) else kwargs.get(name)):
                originals[id(copies.get(id(x), x))] = x
                if id(x) in copies:
                    self._write(x, copies[id(x)])
        dtype = asked or (floats[0].dtype if traits.saves_statistics else _promoted(floats))
        return self._narrowed(result, dtype, traits, originals)

    def _narrowed(self, x: Any, dtype: Any, traits: _Traits, originals: dict[int, Any]) -> Any:
        """An op's result in its own type. `originals` are the tensors that it has written to."""
        if isinstance(x, torch.Tensor):
            if id(x) in originals:
                return originals[id(x)]
            return self._rounded(x, dtype) if x.dtype is torch.float32 and dtype in HALVES else x
        if not isinstance(x, list | tuple):
            return x
        return type(x)(
            self._narrowed(
                each, None if at and traits.saves_statistics else dtype, traits, originals
            )
            for at, each in enumerate(x)
        )

    def _computed(self, op: Any, traits: _Traits, given: Any, args: Any, kwargs: Any) -> Any:
        """`args` are the `given` ones, widened."""
        if traits.is_plain:
            return op(*args, **kwargs)
        positions = OPERANDS.get(op.overloadpacket.__name__, ())
        self.has_products |= bool(positions)
        if positions and self._to_tf32:
            self.count += 1
            narrowed = functools.partial(in_tf32, self._to_tf32, self._grid)
            args = [narrowed(x) if at in positions else x for at, x in enumerate(args)]
        result = op(*args, **kwargs)
        is_fp8 = traits.is_product and all(holds_quantized(given[at]) for at in positions)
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
        if self._grid:
            error = rounded.float().sub_(wide)
            if dtype is torch.float16 and error.isinf().any():
                self.range_errors.add("overflow")
            if dtype is torch.float16 and rounded.count_nonzero() < wide.count_nonzero():
                self.range_errors.add("underflow")
            # What the other grid adds. It is 0 for a value that is exact, and for inf and NaN.
            shift = (wide * self._factor).to(dtype).float().div_(self._factor).sub_(wide)
            shift *= error.sign_().abs_()
            rounded = shift.nan_to_num_(0, 0, 0).add_(wide).to(dtype)
        remember_unrounded(rounded, wide)
        return rounded

    def _write(self, x: Any, wide: Any) -> None:
        if x.shape != wide.shape:  # an `out` argument
            x.resize_(wide.shape)
        x.copy_(self._rounded(wide, x.dtype))
        is_all = x.untyped_storage().nbytes() == x.nbytes and x.stride() == wide.stride()
        x.untyped_storage().unrounded = wide if is_all else None

    def _in_fp32(self, traits: _Traits, x: Any) -> Any:
        """Moved by up to an ULP. Short numbers, such as counts and positions, stay exact."""
        if not (self._grid and traits.is_arithmetic and x.dtype is torch.float32):
            return x
        is_long = x.view(torch.int32).bitwise_and(_LAST_BITS).sign_().float()
        shift = x.mul(self._factor).div_(self._factor).sub_(x)
        return x.addcmul_(shift.nan_to_num_(0, 0, 0), is_long)


def _widened(values: Iterable[Any], copies: dict[int, Any]) -> list[Any]:
    return [
        _widened(x, copies)
        if isinstance(x, (list, tuple))
        else torch.float32
        if x is torch.float16 or x is torch.bfloat16
        else copies.get(id(x), x)
        for x in values
    ]


def _promoted(floats: list[Any]) -> Any:
    """As PyTorch promotes: a 0-d tensor counts only if all are."""
    dtypes = {x.dtype for x in floats if x.ndim} or {x.dtype for x in floats}
    return functools.reduce(torch.promote_types, dtypes)
