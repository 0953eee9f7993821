"""What the public functions return, raise and warn with."""

from collections.abc import Iterable
from typing import NotRequired, TypedDict


class Row(TypedDict):
    """One output or gradient. It has every key of a row in the results file; these are typed."""

    id: str
    op: str
    case: str
    backend: str
    place: str
    dtype: str
    tensor: str
    status: str
    reason: str | None
    detail: str | None
    max_abs: float | None
    max_rel: float | None
    max_ulp: float | None
    budget_used: float | None
    rel_l2: float | None
    noise: float | None
    gain: float | None
    detects: float | None
    judged: int | None
    unjudged: int | None
    blind: int | None
    deterministic: bool | None
    batch_invariant: bool | None
    quantization_error: NotRequired[float]  # only for a product of quantised operands
    interpreted: NotRequired[bool]  # only where a Triton kernel was launched
    logic: NotRequired[str]  # "right", "wrong" or "unchecked", where an exact run was due
    module: NotRequired[str]  # from `compare_layers`: its name in the reference
    inherited_error: NotRequired[float]  # there, how far its input has drifted


class AuditError(AssertionError):
    """Something failed, or nothing was measured. `results` has every row."""

    def __init__(self, message: str, results: Iterable[Row] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class AuditWarning(UserWarning):
    """The audit passed, but with a `warn`, a blind row or something left unchecked."""
