"""Whether a run measured all that the baseline did, in the same way."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from ampcheck._audit.plan import Check, matches
from ampcheck._gate.record import Baseline, Measured
from ampcheck._results import BUNDLED_MARK, Reason, Result, Run, Scope, Status, Verdict, grouped
from ampcheck._results.review import kernel_of
from ampcheck._tensors import OUT, is_gradient

_NAMEABLE = ("backend", "place", "dtype")


def check_of(result_id: str) -> str:
    """`op/case/backend/place/dtype`."""
    return result_id.rpartition("/")[0]


def by_check(results: Iterable[Result]) -> dict[str, list[Result]]:
    return grouped(results, lambda result: check_of(result.id))


def record_of(rows: list[Result]) -> Measured:
    """Of one check. Results from before there were setups tell less."""
    first, setup = rows[0], rows[0].setup
    return Measured.model_construct(
        tensors=[row.tensor for row in rows if row.verdict.measured or row.verdict.is_finding],
        digest=setup and setup.digest,
        spec=first.spec_file,
        kernel=setup.kernel if setup else first.kernel,
        kernel_grad=setup and setup.kernel_grad,
        named=setup.named if setup else _NAMEABLE,
        required=first.required,
        one_cotangent=any(Reason.ONE_COTANGENT in row.verdict.caveats for row in rows),
    )


def is_outdated(kernel: str, run: Run, baseline: Baseline) -> bool:
    """Whether the baseline knows this kernel from other bundled specs than the run's."""
    return baseline.catalogue != run.catalogue or kernel in baseline.outdated


def is_added(result: Result, run: Run, baseline: Baseline) -> bool:
    """Whether a release has added this bundled case, or changed it, since the baseline."""
    if result.spec_file or not result.setup or result.setup.digest in _first_cases():
        return False
    before = baseline.checks.get(check_of(result.id))
    is_recorded = before is not None and (before.spec or before.digest == result.setup.digest)
    return not is_recorded and is_outdated(kernel_of(result.id)[0], run, baseline)


@functools.cache
def _first_cases() -> frozenset[str]:
    lines = (files(__package__) / "first_cases.txt").read_text("utf-8").splitlines()
    return frozenset(word for line in lines if not line.startswith("#") for word in line.split())


def lost(run: Run, baseline: Baseline) -> dict[str, str]:
    """By check, how the run measured less than the baseline did, or something else."""
    found = {}
    for key, rows in by_check(run.results).items():
        before, is_here = baseline.checks.get(key), not rows[0].verdict.is_absent
        if before and is_here and (change := _change(before, rows, run, baseline)):
            found[key] = change
    return found | _not_run(run, baseline) | dict(_without_gradients(run, baseline))


def unplanned(checks: Sequence[Check], run: Run, baseline: Baseline) -> dict[str, str]:
    """The part of `lost` that shows before the checks are made. `run` has their scopes."""
    rows = [
        Result(op, case, *target, dtype, OUT, Verdict(), source=check.source)
        for check in checks
        for op, case, dtype in [check.key]
        for target in check.targets
    ]
    return _not_run(dataclasses.replace(run, results=rows), baseline)


def _not_run(run: Run, baseline: Baseline) -> dict[str, str]:
    found = {}
    own_ops = {result.op for result in run.results if result.spec_file}
    for key in absent(run, baseline):
        # A release may drop a bundled case. A spec of one's own must not push it out unnoticed.
        is_bundled = not baseline.checks[key].spec and key.partition("/")[0] not in own_ops
        if not (is_bundled and is_outdated(kernel_of(f"{key}/")[0], run, baseline)):
            found[key] = "did not run: its spec, its case, its dtype or its place is gone"
    return found | dict(_on_another_backend(run, baseline))


def _change(before: Measured, rows: list[Result], run: Run, baseline: Baseline) -> str | None:
    now = record_of(rows)
    pairs = [(before.kernel, now.kernel), (before.kernel_grad, now.kernel_grad)]
    if not (before.digest and now.digest):
        pairs = [(before.kernel or before.kernel_grad, now.kernel or now.kernel_grad)]
    for (old, new), other in zip(pairs, ("op", "autodiff"), strict=False):
        # A backward of one's own adds to what is measured, unless it replaces another.
        is_more = other == "autodiff" and not old and not any(map(is_gradient, before.tensors))
        if not (_is_same_code(old, new) or is_more):
            old, new = (each or f"the backend's {other}" for each in (old, new))
            return f"was measured with {old}, and now with {new}"
    if before.digest and now.digest and before.digest != now.digest:
        if not (before.spec or now.spec) and is_outdated(kernel_of(rows[0].id)[0], run, baseline):
            return None
        return "has another shape, value, layout, attribute, tolerance or reference"
    # A missing kernel is red in its own row.
    told = [r.tensor for r in rows if r.verdict.status is Status.UNSUPPORTED or r.verdict.is_absent]
    if missing := [name for name in before.tensors if name not in (*now.tensors, *told)]:
        return f"no longer measures {', '.join(missing)}"
    if dropped := [name for name in before.required if name not in now.required]:
        return f"is no longer required to be {dropped[0]}"
    if now.one_cotangent and not before.one_cotangent:
        return "now checks the gradient through its first output only"
    return None


def _is_same_code(old: str | None, new: str | None) -> bool:
    """The file may have moved, or be seen from another folder."""
    if old == new or not (old and new):
        return old == new
    (was, _, function), (now, _, other) = old.rpartition(":"), new.rpartition(":")
    if function != other:
        return False
    if Path(was).exists():
        return Path(was).resolve() == Path(now).resolve()
    return Path(was).name == Path(now).name


def absent(run: Run, baseline: Baseline) -> list[str]:
    """The baseline's checks that the run was asked for, and did not make."""
    scopes = run.scopes or _scopes_shown_by(run)
    if not scopes or not run.complete or run.missing_shards:
        return []
    ran = by_check(run.results)
    # A spec that has moved is known by the cases that it still has.
    specs = {_spec_of(key, baseline.checks[key].spec) for key in ran if key in baseline.checks}
    specs |= {_spec_of(key, rows[0].spec_file) for key, rows in ran.items()}
    groups = {result.case.partition(".")[0] for result in run.results if "." in result.case}
    return [
        key
        for key, each in baseline.checks.items()
        if key not in ran
        and any(_asks(s, key, each, _spec_of(key, each.spec) in specs, groups) for s in scopes)
    ]


def _spec_of(check: str, spec: str | None) -> tuple[str, str, str | None]:
    op, *_, backend, _, _ = check.split("/")
    return op, backend, spec


def _scopes_shown_by(run: Run) -> list[Scope]:
    """For results that do not say what was asked for."""
    kernels = {(r.op, r.backend, r.place, r.dtype) for r in run.results if run.all_cases}
    return [Scope((), *((part,) for part in kernel)) for kernel in kernels]


def _asks(scope: Scope, check: str, before: Measured, spec_ran: bool, groups: set[str]) -> bool:
    name, *values = check.rsplit("/", 3)
    op, _, case = name.partition("/")
    chosen = zip(_NAMEABLE, values, (scope.backends, scope.places, scope.dtypes), strict=True)
    group = case.partition(".")[0]
    return (
        (not scope.ops or op in scope.ops or Path(before.spec or op).stem in scope.ops)
        and all(x in names if names else kind not in before.named for kind, x, names in chosen)
        and matches(case, group if group in groups else case, scope.cases)
        and (spec_ran or any(_holds(path, before.spec) for path in scope.paths))
    )


def _holds(path: str, spec: str | None) -> bool:
    if spec is None or path == BUNDLED_MARK:
        return spec is None and path == BUNDLED_MARK
    return Path(spec).resolve().is_relative_to(Path(path).resolve())


def _without_gradients(run: Run, baseline: Baseline) -> Iterator[tuple[str, str]]:
    """Kernels with no checks on record, whose gradients were measured, and now are not."""
    if not (run.complete and run.has_every_case):
        return
    has_more = {kernel_of(f"{key}/")[0] for key in baseline.checks}
    has_more |= {kernel_of(result.id)[0] for result in run.results if result.direction == "grad"}
    for result in run.results:
        kernel = kernel_of(result.id)[0]
        had_them = "grad" in baseline.measured.get(kernel, []) and kernel not in has_more
        if had_them and result.verdict.measured:
            yield check_of(result.id), "no longer measures any gradient"


def _on_another_backend(run: Run, baseline: Baseline) -> Iterator[tuple[str, str]]:
    """Without --backend, ampcheck audits its own kernels, and those pass."""
    if not run.scopes or any(scope.backends for scope in run.scopes):
        return
    known = defaultdict(set)
    for kernel in (*baseline.measured, *baseline.unsupported):
        op, _, rest = kernel.partition("/")
        known[op].add(rest.partition("/")[0])
    for result in run.results:
        if known[result.op] and result.backend not in known[result.op]:
            names = " and ".join(sorted(known[result.op]))
            if result.verdict.status is not Status.SKIPPED:
                yield check_of(result.id), f"was measured on {names}. Name that with --backend"
