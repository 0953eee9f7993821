"""What gets judged: a tensor of the right shape and dtype."""

import numpy as np

from ampcheck._formats import Array, Format, format_of, widen
from ampcheck._oracle.evidence import Evidence
from ampcheck._oracle.reference import Reference
from ampcheck._results import Reason, Verdict


def wrong_shape(got: tuple[int, ...], expected: tuple[int, ...]) -> Verdict | None:
    if got == expected:
        return None
    return Verdict.of(Reason.WRONG_SHAPE, got=list(got), expected=list(expected))


def in_due_format(got: Array, reference: Reference, tensor: str) -> Array:
    """Scales may come in any format that holds them exactly, such as powers of two in fp32."""
    if tensor not in reference.op.scales or not format_of(got):
        return got
    converted = reference.format_of(tensor).round(got)
    return converted if np.array_equal(widen(converted), widen(got), equal_nan=True) else got


def in_bytes(got: Array, reference: Reference, tensor: str) -> Verdict | None:
    """Kernels often return a narrow format's bits, two to a byte if it is fp4."""
    fmt = reference.precision.outputs.get(tensor)
    if got.dtype != np.uint8 or not (fmt and fmt.is_quantized):
        return None
    hint = "If these are its bits, .view() them as that."
    hint += f" PyTorch's name for pairs of them is {fmt.dtype}_x2." * (fmt.bits < 8)
    return Verdict.of(Reason.WRONG_DTYPE, got="uint8", expected=str(fmt.dtype), hint=hint)


def wrong_dtype(got: Array, expected: Array, fmt: Format) -> Verdict | None:
    """`expected` is the reference's result, and `fmt` the format that it is due in if a float."""
    wanted = fmt.dtype if expected.dtype.kind == "f" else expected.dtype
    # Frameworks differ on the width of an index.
    if got.dtype != wanted and not (got.dtype.kind in "iu" and wanted.kind in "iu"):
        return Verdict.of(Reason.WRONG_DTYPE, got=str(got.dtype), expected=str(wanted))
    return None


def as_judged(got: Array, evidence: Evidence) -> Array:
    """`got`, with inf where a narrow format had to store a true overflow as something else.

    That is NaN if it has no inf, and the largest value if the kernel is free to saturate.
    """
    reference, true, fmt = evidence.reference, evidence.estimate, evidence.format
    if not (evidence.is_float and fmt.is_quantized):
        return got
    got, size = widen(got), np.abs(true.value)
    overflows = np.isnan(got) & (size + true.error >= fmt.overflow_edge) & (not fmt.has_inf)
    if reference.op.may_saturate(reference.attrs) or not fmt.has_nan:
        overflows |= (got == np.copysign(fmt.largest, true.value)) & np.isinf(fmt.nearest(size))
    return np.where(overflows, np.copysign(np.inf, true.value), got)
