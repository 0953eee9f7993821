"""Compares results with a baseline."""

from dataclasses import replace

from ampcheck._errors import InputError
from ampcheck._gate.coverage import absent, check_of, is_added, lost
from ampcheck._gate.record import Baseline, Entry
from ampcheck._gate.worsening import is_unchanged, worsening
from ampcheck._results import Reason, Result, Run, Status
from ampcheck._results.review import Review, kernel_of


def review(run: Run, baseline: Baseline | None = None, strict: bool = False) -> Review:
    if baseline is None:
        red = {Status.FAIL, Status.ERROR} | ({Status.WARN, Status.UNSUPPORTED} if strict else set())
        return Review(run, red={r.id: "" for r in run.results if r.verdict.status in red})
    if run.results:
        require_seed(run.seeds, baseline)
    less, varying = lost(run, baseline), varying_kernels(baseline)
    gone = [key for key in stale(run, baseline) if check_of(key) not in less]
    lacks_checks = bool(baseline.measured) and not baseline.checks
    found = Review(run, True, stale=gone, lost=less, lacks_checks=lacks_checks)
    for result in run.present:
        entry, varies = baseline.findings.get(result.id), kernel_of(result.id) in varying
        verdict, (kernel, direction) = result.verdict, kernel_of(result.id)
        is_unpooled = direction in baseline.unpooled.get(kernel, []) and not (entry and entry.noise)
        change = _gap_change(result, entry, baseline, strict)
        if verdict.is_finding and not change:
            comparable = replace(verdict, noise=None) if is_unpooled else verdict
            change = worsening(comparable, entry, varies)
        said = f"{verdict.status}. {verdict.detail}"
        if change and is_added(result, run, baseline):
            found.added[result.id] = said
        elif change and is_unpooled and not verdict.is_gap and is_unchanged(verdict, entry):
            found.sharper[result.id] = said
        elif change:
            found.red[result.id] = change
        elif verdict.is_finding or (entry and verdict.is_gap):
            found.known[result.id] = (entry and entry.note) or ""
        elif entry and not varies and verdict.measured and check_of(result.id) not in less:
            found.fixed.append(result.id)
    return found


def require_seed(seeds: set[int | None], baseline: Baseline) -> None:
    if (seed := only_seed(seeds)) != baseline.seed:
        raise InputError(f"the baseline is for --seed {baseline.seed}, and the results for {seed}")


def only_seed(seeds: set[int | None]) -> int:
    known = sorted(seed for seed in seeds if seed is not None)
    used = " and ".join(map(str, known))
    if len(seeds) > 1 or not known:
        theirs = "do not say which is theirs" if None in seeds else f"are for {used}"
        raise InputError(f"a baseline is for one --seed, and these results {theirs}")
    return known[0]


def varying_kernels(baseline: Baseline) -> set[tuple[str, str]]:
    return {kernel_of(key) for key, entry in baseline.findings.items() if entry.varies}


def _gap_change(
    result: Result, entry: Entry | None, baseline: Baseline, strict: bool
) -> str | None:
    """What makes a missing kernel red, if anything does."""
    verdict, (kernel, direction) = result.verdict, kernel_of(result.id)
    if not verdict.is_gap:
        return None
    was_gap = bool(entry and (entry.status is Status.UNSUPPORTED or entry.reason == verdict.reason))
    # Only a run with the kernel's other cases can tell that its gradient is lost here.
    was_gap |= bool(entry and entry.reason == Reason.GRADIENT_LOST and verdict.is_forward_only)
    if direction in baseline.measured.get(kernel, []) and not was_gap:
        return "was measured, and now has no kernel"
    if verdict.status is not Status.UNSUPPORTED or was_gap:
        return None
    before = baseline.checks.get(check_of(result.id))
    if before and result.tensor in before.tensors:  # it raised, or ran through fp32
        return "ran, and now has no kernel"
    is_recorded = direction in baseline.unsupported.get(kernel, [])
    return "newly unsupported" if strict and not is_recorded else None


def stale(run: Run, baseline: Baseline) -> list[str]:
    """Entries that the run was asked for, and that their spec no longer has."""
    ids, gone = {result.id for result in run.results}, set(absent(run, baseline))
    gone |= {check_of(result.id) for result in run.present}
    # For entries whose checks are not on record.
    whole = run.present if run.complete and run.has_every_case else []
    ran = {(kernel_of(result.id)[0], result.spec_file) for result in whole}
    return [
        key
        for key, entry in baseline.findings.items()
        if key not in ids and (check_of(key) in gone or (kernel_of(key)[0], entry.spec) in ran)
    ]
