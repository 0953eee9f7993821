"""Float formats as data: rounding, ULPs and bit patterns."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

_FLOAT64_EXPONENT_BITS = np.uint64(0x7FF << 52)

# bf16 for a process that only moves it about, and so need not wait for ml_dtypes to import.
BF16_BITS = np.dtype([("bfloat16", np.uint16)])


@dataclass(frozen=True)
class Format:
    name: str
    numpy_name: str  # of the dtype that stores it
    bits: int
    precision: int  # significand bits, the hidden one included
    min_exponent: int  # of a normal number
    max_exponent: int
    has_inf: bool = True
    has_nan: bool = True
    nan_on_top: bool = False  # a NaN takes the place of the last number of the top binade
    signed: bool = True  # if not, it has no zero either

    @property
    def dtype(self) -> np.dtype[Any]:
        if not hasattr(np, self.numpy_name):
            import ml_dtypes  # noqa: F401  (registers the name, and is slow to import)
        return np.dtype(self.numpy_name)

    @property
    def stored(self) -> "Format":
        """The format of its arrays. That is another one only for TF32."""
        return SPELLINGS[self.numpy_name]

    @property
    def rounds_operands(self) -> bool:
        """Whether, as the dtype under test, it holds only the operands of matrix products."""
        return self.stored is not self

    @property
    def is_quantized(self) -> bool:
        """Whether it only stores numbers. Kernels widen such a format before they compute."""
        return self.bits <= 8

    @property
    def unit_roundoff(self) -> float:
        return 2.0**-self.precision

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest(self) -> float:
        return 2 * self.unit_roundoff * self.smallest_normal

    @property
    def largest(self) -> float:
        return (1 - (1 + self.nan_on_top) * self.unit_roundoff) * 2.0 ** (self.max_exponent + 1)

    @property
    def past_largest(self) -> float:
        """The number that would come after the largest."""
        return self.largest + self.unit_roundoff * 2.0 ** (self.max_exponent + 1)

    @property
    def overflow_edge(self) -> float:
        """The magnitude from which a value overflows: halfway from the largest to the next."""
        return (self.largest + self.past_largest) / 2

    def ulp(self, values: ArrayLike) -> Array:
        """The gap from each magnitude to the next larger one; the widest gap for inf and NaN."""
        ulp = binade_of(wide := widen(values), np.empty_like(wide))
        ulp.clip(self.smallest_normal, 2.0**self.max_exponent, out=ulp)
        ulp *= 2 * self.unit_roundoff
        return ulp

    def nearest(self, values: ArrayLike, ulp: Array | None = None) -> Array:
        """The nearest value of this format, as float64. Ties go to even.

        An overflow is inf here, even if the format has to store it as something else.
        `ulp` is that of the values, for a caller that has it.
        """
        wide = widen(values)
        ulp = self.ulp(wide) if ulp is None else ulp
        with np.errstate(all="ignore"):
            rounded = np.asarray(wide / ulp)
            np.rint(rounded, out=rounded)
            rounded *= ulp  # scaling by a power of two is exact
            if ulp.max(initial=0) == self.past_largest - self.largest:  # in the top binade
                rounded[np.abs(rounded) > self.largest] *= np.inf
        return rounded

    def round(self, values: ArrayLike, saturate: bool = False) -> Array:
        """`nearest`, in this format's dtype. A bare cast rounds twice before ml_dtypes 0.7.

        An overflow becomes inf, or else NaN, or else the largest value. With `saturate` it
        always becomes that, and so does inf. A format without NaN stores 0 for it.
        """
        rounded = self.nearest(values)
        if saturate or not self.has_nan:
            rounded = np.asarray(rounded.clip(-self.largest, self.largest))
        if not self.has_nan:
            rounded = np.nan_to_num(rounded)
        if not self.signed:
            rounded = np.where(widen(values) > 0, np.maximum(rounded, self.smallest), np.nan)
        return rounded.astype(np.float32).astype(self.dtype)

    def as_input(self, values: ArrayLike) -> Array:
        """`round`, for test data. That is to have no NaN just because the format is narrow."""
        values = values if self.signed else np.maximum(np.abs(widen(values)), self.smallest)
        return self.round(values, saturate=not self.has_inf)

    def has_rounding_for(self, values: Array, error: ArrayLike = 0.0) -> Array:
        """False where the format has nothing near the value, and so each library picks its own."""
        if not self.signed:
            return np.asarray(~(values < self.smallest + np.asarray(error)))
        return np.ones((), bool) if self.has_nan else ~np.isnan(values)

    def is_subnormal(self, values: ArrayLike) -> Array:
        magnitude = np.abs(widen(values))
        return np.asarray((magnitude > 0) & (magnitude < self.smallest_normal))

    def patterns(self) -> Array:
        """Every bit pattern of a format of up to 16 bits, in order. Else every upper half."""
        upper = np.arange(2 ** min(self.bits, 16), dtype=np.uint32)
        if self.bits <= 16:
            return upper.astype(f"u{self.dtype.itemsize}").view(self.dtype)
        # A scrambled lower half, except where it would spoil zeros, infinities and powers of two.
        lower = np.where(upper & 0x7F, upper * np.uint32(40503) & 0xFFFF, np.uint32(0))
        unused = 32 - self.bits
        return np.asarray((upper << 16 | lower) >> unused << unused).view(self.dtype)


FP16 = Format("fp16", "float16", 16, 11, -14, 15)
BF16 = Format("bf16", "bfloat16", 16, 8, -126, 127)
FP32 = Format("fp32", "float32", 32, 24, -126, 127)
TF32 = Format("tf32", "float32", 19, 11, -126, 127)
_E4M3 = Format("e4m3", "float8_e4m3fn", 8, 4, -6, 8, has_inf=False, nan_on_top=True)
_E8M0 = Format("e8m0", "float8_e8m0fnu", 8, 1, -127, 127, has_inf=False, signed=False)

USUAL = (FP16, BF16, FP32)  # every backend carries these
MX_SCALE, NVFP4_SCALE = _E8M0, _E4M3
FORMATS = {
    fmt.name: fmt
    for fmt in (
        *USUAL,
        TF32,
        _E4M3,
        Format("e5m2", "float8_e5m2", 8, 3, -14, 15),
        Format("e4m3fnuz", "float8_e4m3fnuz", 8, 4, -7, 7, has_inf=False),
        Format("e5m2fnuz", "float8_e5m2fnuz", 8, 3, -15, 15, has_inf=False),
        Format("e2m1", "float4_e2m1fn", 4, 2, 0, 2, has_inf=False, has_nan=False),
        _E8M0,
    )
}
EVERY_DTYPE = tuple(dict.fromkeys(fmt.numpy_name for fmt in FORMATS.values()))

# Triton's, ONNX's, XLA's and CUDA's names, and what people type. NumPy's are there anyway.
_OTHER_NAMES = {
    "fp16": "half f16",
    "fp32": "single float f32",
    "tf32": "tensorfloat32",
    "e4m3": "e4m3fn fp8_e4m3 fp8_e4m3fn fp8e4nv float8e4nv float8e4m3fn f8e4m3fn",
    "e5m2": "fp8_e5m2 fp8e5 float8e5 float8e5m2 f8e5m2",
    "e4m3fnuz": "fp8_e4m3fnuz fp8e4b8 float8e4b8 float8e4m3fnuz f8e4m3fnuz",
    "e5m2fnuz": "fp8_e5m2fnuz fp8e5b16 float8e5b16 float8e5m2fnuz f8e5m2fnuz",
    "e2m1": "e2m1fn fp4 fp4_e2m1 float4_e2m1fn_x2 float4e2m1 f4e2m1fn",
    "e8m0": "e8m0fnu ue8m0 fp8_e8m0 float8e8m0 f8e8m0fnu",
}
SPELLINGS = {
    **FORMATS,
    **{fmt.numpy_name: fmt for fmt in reversed(FORMATS.values())},
    **{other: FORMATS[name] for name, others in _OTHER_NAMES.items() for other in others.split()},
}


def format_of(array: Array) -> Format | None:
    """The array's format, or None for bool, integers and float64."""
    return _format_of(array.dtype)


@functools.cache  # a dtype works out its name anew each time
def _format_of(dtype: np.dtype[Any]) -> Format | None:
    return BF16 if dtype == BF16_BITS else SPELLINGS.get(dtype.name)


def bits_of(array: Array) -> Array:
    return array.view(f"u{array.itemsize}") if format_of(array) else array


def same_bits(one: Array, other: Array | None) -> bool:
    """Whether they are equal bit for bit. Integers may differ in width, since JAX narrows int64."""
    if other is None or format_of(one) is not format_of(other):
        return False
    return np.array_equal(bits_of(one), bits_of(other), equal_nan=one.dtype == np.float64)


def binade_of(wide: Array, out: Array) -> Array:
    """The power of two at or below each magnitude, written to `out`. It is inf for NaN."""
    np.bitwise_and(wide.view(np.uint64), _FLOAT64_EXPONENT_BITS, out=out.view(np.uint64))
    return out


def widen(values: ArrayLike, dtype: type = np.float64) -> Array:
    if isinstance(values, np.ndarray) and values.dtype == dtype:
        return values
    if isinstance(values, np.ndarray) and values.itemsize == 1 and format_of(values):
        # A table is several times as quick as the cast of ml_dtypes.
        return np.asarray(_every_byte(values.dtype, dtype)[values.view(np.uint8)])
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.asarray(values, dtype=dtype)


@functools.cache
def _every_byte(stored: np.dtype[Any], wide: type) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(stored).astype(wide)
