"""Lines on each backend and place: how its kernels ran, and whether they repeat their bits."""

from collections.abc import Sequence

from ampcheck._results import PROPERTIES, Result, grouped
from ampcheck._results.wording import listed


def interpreted_lines(results: Sequence[Result]) -> list[str]:
    interpreted = (result for result in results if result.verdict.interpreted)
    return [
        f"{backend} on {place}: the kernels were interpreted, which cannot show most races, "
        "approximate intrinsics or compiler faults."
        for backend, place in grouped(interpreted, lambda r: (r.backend, r.place))
    ]


def property_lines(results: Sequence[Result]) -> list[str]:
    return [
        f"{backend} on {place}: " + ", ".join(_summary(name, rows) for name in PROPERTIES) + "."
        for (backend, place), rows in grouped(results, lambda r: (r.backend, r.place)).items()
        if any(getattr(row.verdict, name) is not None for row in rows for name in PROPERTIES)
    ]


def _summary(name: str, rows: Sequence[Result]) -> str:
    by_answer = grouped(rows, lambda row: getattr(row.verdict, name))
    holds, broken = by_answer[True], by_answer[False]
    if not broken:
        return f"{name} in {len(holds):,} of {len(holds):,}" if holds else f"{name} not measured"
    has_one_op = len({row.op for row in rows}) == 1
    names = listed((row.case if has_one_op else row.op for row in broken), 3)
    return f"NOT {name} in {len(broken):,} of {len(holds) + len(broken):,} ({names})"
