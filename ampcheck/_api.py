"""ampcheck from Python. Numerics are imported on first use, so that `import ampcheck` is free."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

Kernel = Callable[..., Any] | str
StrPath = str | os.PathLike[str]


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


class AuditError(AssertionError):
    """Something failed, or nothing was measured. `results` has every row."""

    def __init__(self, message: str, results: Iterable[Row] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class AuditWarning(UserWarning):
    """The audit passed, but with a `warn`, a blind row or something left unchecked."""


def check(
    kernel: Kernel | None,
    op: StrPath,
    *,
    backend: str = "builtin",
    grad: Kernel | None = None,
    dtypes: str | Iterable[str] = (),
    places: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
    seed: int = 0,
    strict: bool = False,
    baseline: StrPath | None = None,
) -> list[Row]:
    """Audits a kernel on an op's spec. Raises AuditError where `ampcheck report` would be red.

    `kernel` and `grad` are called as `--kernel` and `--kernel-grad` are. A function runs in this
    process, a `FILE.py:FUNC` string in a worker, and None is the backend's own op. `op` is an op's
    name or a spec's path. Bad arguments and bad specs raise ValueError.
    """
    __tracebackhide__ = True
    from ampcheck._audit.embedded import concluded, selection_of, whole_run
    from ampcheck._audit.plan import as_recorded
    from ampcheck._gate.baseline import read_baseline

    selection = selection_of([os.fspath(op)], [backend], dtypes, places, cases, seed)
    known = read_baseline(Path(baseline)) if baseline else None
    return concluded(
        whole_run(as_recorded(selection, known), kernel, grad), selection, known, strict
    )


def assert_accurate(
    got: Any,
    op: str | Callable[..., Any],
    /,
    *inputs: Any,
    cotangent: Any = None,
    gradients: Mapping[str, Any] | None = None,
    out_dtype: str | Mapping[str | int, str] | None = None,
    strict: bool = False,
    **attrs: Any,
) -> list[Row]:
    """Asserts that `got` is `op(*inputs, **attrs)` to within the derived budgets.

    `op` is an op's name or a plain-NumPy function. Arrays may be NumPy's, CuPy's, PyTorch's, JAX's
    or Paddle's, and `inputs` are those that the kernel got. With a `cotangent`, `gradients` maps
    input names to the kernel's gradients. Raises AuditError on a `fail`, if nothing could be
    judged, and with `strict` on a `warn`.
    """
    __tracebackhide__ = True
    from ampcheck._audit.arrays import run_of_arrays
    from ampcheck._audit.embedded import concluded
    from ampcheck._audit.plan import Selection

    run = run_of_arrays(got, op, inputs, attrs, cotangent, gradients or {}, out_dtype)
    return concluded(run, Selection(), None, strict)
