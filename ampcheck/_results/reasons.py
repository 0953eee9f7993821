"""Why a tensor's values are not a plain `pass`."""

import enum
from collections.abc import Mapping
from typing import TypeVar

from ampcheck._results import Status

Value = TypeVar("Value")


class Reason(enum.Enum):
    """Each has its stable code, its status and a sentence. Among warnings, later is graver."""

    FLUSHED = "flushed_subnormals", Status.WARN, "Subnormal values are treated as zero."
    SCALE_FLOOR = "scale_floor", Status.WARN, "Tiny blocks get a larger scale than they need."
    SCALAR_ROUNDED = "scalar_rounded", Status.WARN, "A Python scalar is rounded to 16 bits."
    OUT_OF_RANGE = "fp32_overflow", Status.WARN, "The usual formula leaves the range even of fp32."
    SEQUENTIAL = "sequential_sum", Status.WARN, "As inexact as one fp32 accumulator."
    STEPWISE = "stepwise_rounding", Status.WARN, "As inexact as rounding after each step."
    NOISIER = "noisier", Status.WARN, "Up to twice as inexact as the reference in its own types."
    INEXACT_REFERENCE = (
        "inexact_reference",
        Status.WARN,
        "Far off, but so is the reference in its own types. Have it compute in fp32.",
    )
    CANCELLATION = "cancellation", Status.WARN, "Results near 0 keep a trace of larger terms."
    BIASED = "biased", Status.WARN, "A systematic error, of less than two roundings."

    OVER_BUDGET = "over_budget", Status.FAIL, "More error than rounding explains."
    TF32 = "tf32", Status.FAIL, "The operands of a matrix product are rounded to TF32."
    OVER_TOLERANCE = "over_tolerance", Status.FAIL, "Beyond the spec's tolerance."
    NOT_EXACT = "not_exact", Status.FAIL, "The result must be exact."
    WRONG_INDEX = (
        "wrong_index",
        Status.FAIL,
        "An index is out of range, repeated, or selects another value than is shown.",
    )
    NOT_FINITE = "not_finite", Status.FAIL, "NaN or inf where the result fits {format}."
    NAN_LOST = "nan_lost", Status.FAIL, "The result must be NaN."
    INF_LOST = "inf_lost", Status.FAIL, "The result must be infinite."
    OVERFLOW_LOST = "overflow_lost", Status.FAIL, "The result is too large for {format}."

    def __init__(self, code: str, status: Status, sentence: str) -> None:
        self.code, self.status, self.sentence = code, status, sentence


def status_of(reason: Reason | None) -> Status:
    return reason.status if reason else Status.PASS


def severity_of(reason: Reason | None) -> tuple[int, int]:
    """For sorting. All failures are equally severe."""
    is_warning = status_of(reason) is Status.WARN
    return status_of(reason).severity, list(Reason).index(reason) if reason and is_warning else 0


def in_order(excuses: Mapping[Reason, Value]) -> list[tuple[Reason, Value]]:
    """Excuses are tried from the mildest, so that a convention is named and not lost in a bound."""
    return [(reason, excuses[reason]) for reason in Reason if reason in excuses]


def codes(*reasons: Reason) -> frozenset[str]:
    return frozenset(reason.code for reason in reasons)
