"""ampcheck from Python. Numerics are imported on first use, so that `import ampcheck` is free."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ampcheck._api.types import Row
from ampcheck._errors import InputError

if TYPE_CHECKING:  # it imports PyTorch
    from ampcheck._compare.in_process import Options

Kernel = Callable[..., Any] | str
StrPath = str | os.PathLike[str]

_USE_COMPARE = "For a reference in PyTorch, call ampcheck.compare(kernel, reference, args)."


def compare(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    keep: str | Iterable[str] = (),
    assume: Callable[..., Any] | None = None,
    effort: float = 1,
    vary: bool | str = True,
    strict: bool = False,
    seed: int = 0,
    require: str | Iterable[str] = (),
    dtype: str | None = None,
    may_overwrite: str | Iterable[str] = (),
    max_elements: int | None = None,
) -> list[Row]:
    """Asserts that `kernel` is as accurate as `reference` is when run soundly in its own types.

    Both are PyTorch functions or modules, and are called with `*args, **kwargs`. It judges every
    output, all that the reference changes or stores, and every gradient. It then searches other
    values, layouts, sizes, indices and options for an input on which the kernel is wrong.

    `keep` names the arguments that stay as they are. `assume` takes the arguments, and says whether
    the kernel must take them. `effort=4` searches four times as long. `vary=False` runs the example
    alone, and the name of a case runs that case. `may_overwrite` names the arguments that the
    kernel may destroy, and "cotangents" for a backward that works in place. `require` may name
    "deterministic" and "batch_invariant". With `dtype="tf32"`, products of fp32 tensors may round
    their operands. `max_elements` raises the limit on the example's size. It raises and warns as
    `assert_accurate` does.
    """
    __tracebackhide__ = True
    from ampcheck._api.settings import as_they_were

    with as_they_were():  # to import some libraries draws random numbers
        from ampcheck._api.conclusion import conclude
        from ampcheck._compare.in_process import compare_in_process

        given = vary, seed, require, dtype, may_overwrite, max_elements, keep, assume, effort
        found = compare_in_process(kernel, reference, args, kwargs or {}, _options(*given))
    return conclude(found, strict)


def prepare(
    reference: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    keep: str | Iterable[str] = (),
    assume: Callable[..., Any] | None = None,
    effort: float = 1,
    vary: bool | str = True,
    strict: bool = False,
    seed: int = 0,
    require: str | Iterable[str] = (),
    dtype: str | None = None,
    may_overwrite: str | Iterable[str] = (),
    max_elements: int | None = None,
) -> Callable[[Callable[..., Any]], list[Row]]:
    """`compare` with all but the kernel given. Each of the reference's runs is made once.

    The function that it returns takes a kernel, and raises, warns and returns as `compare` does.
    Every kernel is judged by the reference, the example and PyTorch as they are now.
    """
    from ampcheck._api.settings import as_they_were

    with as_they_were():
        from ampcheck._api.conclusion import conclude
        from ampcheck._compare.prepared import Prepared

        given = vary, seed, require, dtype, may_overwrite, max_elements, keep, assume, effort
        prepared = Prepared(reference, args, kwargs or {}, _options(*given))

    def compare_with(kernel: Callable[..., Any]) -> list[Row]:
        __tracebackhide__ = True
        with as_they_were():
            found = prepared.compared(kernel)
        return conclude(found, strict)

    return compare_with


def explain(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    script: StrPath | None = None,
    keep: str | Iterable[str] = (),
    assume: Callable[..., Any] | None = None,
    effort: float = 1,
    vary: bool | str = True,
    strict: bool = False,
    seed: int = 0,
    require: str | Iterable[str] = (),
    dtype: str | None = None,
    may_overwrite: str | Iterable[str] = (),
    max_elements: int | None = None,
) -> str:
    """The worst finding of that comparison, with its likely cause and its smallest input.

    It takes all that `compare` does, but a finding does not raise. `script` is the path for a
    reproducer, which needs only PyTorch and your code, and fails until the kernel is mended.
    """
    from ampcheck._api.settings import as_they_were

    with as_they_were():
        from ampcheck._compare.in_process import compare_in_process
        from ampcheck._explain.comparison.report import explained
        from ampcheck._files import require_reproducer

        if not isinstance(script, str | os.PathLike | None):
            raise InputError(f"`script` must be a path, and is {script!r}")
        path, texts = None if script is None else Path(script), []
        if path:
            require_reproducer(path)
        given = vary, seed, require, dtype, may_overwrite, max_elements, keep, assume, effort
        options = dataclasses.replace(
            _options(*given),
            then=lambda run, plan: texts.append(explained(run, [plan], path, strict).text),
        )
        compare_in_process(kernel, reference, args, kwargs or {}, options)
    return texts[-1]


def _options(
    vary: bool | str,
    seed: int,
    require: str | Iterable[str],
    dtype: str | None,
    may_overwrite: str | Iterable[str],
    max_elements: int | None,
    keep: str | Iterable[str],
    assume: Callable[..., Any] | None,
    effort: float,
) -> "Options":
    from ampcheck._compare.in_process import Options
    from ampcheck._results.properties import property_names
    from ampcheck._spec.limits import EXAMPLE_ELEMENTS

    if not (isinstance(effort, int | float) and 0 <= effort <= 1e6):
        raise InputError(f"`effort` must be a number from 0 up, and is {effort!r}")
    given = property_names(require), dtype, _names(may_overwrite), max_elements or EXAMPLE_ELEMENTS
    return Options(vary, seed, *given, _names(keep), assume, effort)


def _names(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))


def check(
    kernel: Kernel | None,
    op: StrPath,
    *,
    backend: str | None = None,
    grad: Kernel | None = None,
    dtypes: str | Iterable[str] = (),
    places: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
    seed: int = 0,
    strict: bool = False,
    baseline: StrPath | None = None,
    require: str | Iterable[str] = (),
) -> list[Row]:
    """Audits a kernel on an op's spec. Raises AuditError where `ampcheck report` would be red.

    `kernel` and `grad` are called as `--kernel` and `--kernel-grad` are. A function runs in this
    process, a `FILE.py:FUNC` string in a worker, and None is the backend's own op. `op` is an op's
    name or a spec's path. Bad arguments and bad specs raise ValueError.
    """
    __tracebackhide__ = True
    from ampcheck._api.conclusion import conclude
    from ampcheck._api.settings import as_they_were
    from ampcheck._audit.executors import InlineExecutor
    from ampcheck._audit.plan import plan
    from ampcheck._audit.run import gather, run
    from ampcheck._audit.selection import Selection, names_of
    from ampcheck._emulate import virtual_device
    from ampcheck._gate.baseline import as_recorded, read_baseline
    from ampcheck._results import Run
    from ampcheck._results.properties import property_names
    from ampcheck._worker import own_workers

    if callable(op):
        raise InputError(f"`op` is an op's name or a spec's path. {_USE_COMPARE}")
    named = names_of("dtype", dtypes), names_of("place", places), names_of("backend", backend or [])
    patterns = [cases] if isinstance(cases, str) else list(cases or ())
    chosen = Selection(
        [os.fspath(op)], *named, patterns, kernel, grad, seed=seed, require=property_names(require)
    )
    known = read_baseline(Path(baseline)) if baseline else None
    chosen = as_recorded(chosen, known)

    def audited() -> Run:
        with as_they_were(), own_workers():
            return gather(chosen, run(plan(chosen), InlineExecutor()))

    found = audited()
    may_use_gpu = not chosen.places and any(result.place == "cuda" for result in found.results)
    if found.needs_cuda and may_use_gpu:
        with virtual_device():
            found = audited()
    return conclude(found, strict, known, chosen.backends, chosen.places)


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
    input names to the kernel's gradients. With `dtype="tf32"`, products of fp32 arrays may round
    their operands. Raises AuditError on a `fail`, if nothing could be judged, and with `strict` on
    a `warn`.
    """
    __tracebackhide__ = True
    from ampcheck._api.conclusion import conclude
    from ampcheck._api.settings import as_they_were
    from ampcheck._audit.arrays import run_of_arrays

    if not (isinstance(op, str) or callable(op)):
        raise InputError(
            "assert_accurate(got, op, *inputs) takes the op and its inputs in place of an expected "
            f"result, whose own error would be unknown. {_USE_COMPARE}"
        )
    with as_they_were():
        run = run_of_arrays(got, op, inputs, attrs, cotangent, gradients or {}, out_dtype)
    return conclude(run, strict)
