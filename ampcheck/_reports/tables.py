"""The tables of `ampcheck run`: one line per case, and a captured model's ops by their error."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ampcheck._reports.text import (
    is_qualified,
    label,
    new_table,
    plain,
    print_table,
    print_wrapped,
    scientific,
    styled,
    times,
)
from ampcheck._results import Reason, Result, Status, grouped, worst_of
from ampcheck._tensors import is_gradient

_DRAWN_MARK = " [stats]"
WITNESS_MARK = " [self]"
_PARTIAL_MARK = " [partial]"
NO_WITNESS = (
    "The reference is the same call in float64. That shows rounding error, and not a formula "
    "that is wrong in every dtype."
)
_LEGEND = {
    WITNESS_MARK: "{} cases have no independent witness. " + NO_WITNESS,
    _DRAWN_MARK: "In {} cases, tensors are drawn from statistics and are not the model's data.",
    _PARTIAL_MARK: "{} cases are from a capture that is not of the whole script, or not the last.",
}
_BACKENDS_PER_TABLE = 3  # what fits 80 columns


def print_tables(console: Console, results: Sequence[Result]) -> None:
    shown = [result for result in results if is_about_the_op(result)]
    for (op, dtype, place), group in grouped(shown, lambda r: (r.op, r.dtype, r.place)).items():
        backends = list(grouped(group, lambda r: r.backend))
        if len(backends) == 1:
            if all(result.verdict.status is Status.UNSUPPORTED for result in group):
                continue  # the diagnostics say it in one line
            kernel = f"{group[0].kernel} with " if group[0].kernel else ""
            title = f"{op}, {dtype}, {kernel}{backends[0]} on {place}"
            title += ", interpreted" if any(result.verdict.interpreted for result in group) else ""
            print_table(console, title, _in_full(group))
            continue
        for start in range(0, len(backends), _BACKENDS_PER_TABLE):
            table = _side_by_side(group, backends[start : start + _BACKENDS_PER_TABLE])
            print_table(console, f"{op}, {dtype}, on {place}: noise (out, grad) and verdict", table)
    if any(result.coverage == "exhaustive" and result.verdict.measured for result in shown):
        console.print("[all]: exhaustive, over every input. The rest is sampled.\n")
    if _largest(shown, "quantization_error") and len({result.backend for result in shown}) == 1:
        console.print("quant error: the rel L2 that quantising the inputs costs. Not judged.\n")


def print_ranking(console: Console, results: Sequence[Result]) -> None:
    captured = [result for result in results if result.captured and is_about_the_op(result)]
    for (backend, place), group in grouped(captured, lambda r: (r.backend, r.place)).items():
        print_table(console, f"Captured ops, worst first: {backend} on {place}", _ranking(group))
    marks = {(result.op, result.case): _marks_of(result) for result in captured}
    for mark, words in _LEGEND.items():
        if count := sum(mark in each for each in marks.values()):
            share = f"{count:,} of {len(marks):,}"
            print_wrapped(console, f"{mark.strip()}: {words.format(share)}", "")
            console.print()


def _ranking(results: Sequence[Result]) -> Table:
    table = new_table("op", "dtype", "calls", "noise", "verdict", "worst case", numbers=3)
    for column in table.columns[:-1]:
        column.no_wrap = True
    ops = grouped(results, lambda r: (r.op, r.dtype)).values()
    for rows in sorted(ops, key=lambda rows: worst_of(rows).verdict.badness, reverse=True):
        # An op that ran in some cases shows its figures for those.
        worst = worst_of([row for row in rows if row.verdict.status != "unsupported"] or rows)
        calls = {row.case: row.captured.calls for row in rows if row.captured}
        table.add_row(
            plain(worst.op),
            worst.dtype,
            f"{sum(calls.values()):,}",
            times(worst.verdict.noise),
            _verdict_of(sorted(rows, key=lambda row: row is not worst)),
            plain(worst.case) + plain(_marks_of(worst), "bold"),
        )
    return table


def is_about_the_op(result: Result) -> bool:
    """False for a missing place or backward, or a case left out. The diagnostics state those."""
    verdict = result.verdict
    lacks_backward = verdict.reason == Reason.NO_AUTODIFF or verdict.is_forward_only
    return not (verdict.is_absent or verdict.is_left_out or lacks_backward)


def _marks_of(result: Result) -> str:
    """For a captured case: if it has statistics for data, is its own reference, or is partial."""
    if not (origin := result.captured):
        return ""
    marks = _DRAWN_MARK * bool(origin.statistics) + WITNESS_MARK * (not origin.witness)
    return marks + _PARTIAL_MARK * origin.partial


def _in_full(results: Sequence[Result]) -> Table:
    # Ops with a quantisation error have no gradients, so it takes their column.
    is_quantized = _largest(results, "quantization_error") is not None
    last = "quant error" if is_quantized else "grad error"
    table = new_table("case", "max error", "rel L2", "noise", last, "verdict", numbers=4)
    for column in table.columns[1:]:
        column.no_wrap = True
    for case, rows in grouped(results, lambda r: r.case).items():
        outputs, gradients = _split(rows)
        table.add_row(
            _name(case, rows),
            scientific(_largest(outputs, "max_abs")),
            scientific(_largest(outputs, "rel_l2")),
            times(_largest(outputs, "noise")),
            scientific(_largest(outputs, "quantization_error") or _largest(gradients, "rel_l2")),
            _verdict_of(rows),
        )
    return table


def _side_by_side(results: Sequence[Result], backends: Sequence[str]) -> Table:
    table = new_table("case", *backends)
    for case, rows in grouped(results, lambda r: r.case).items():
        cells = []
        for own in map(grouped(rows, lambda r: r.backend).__getitem__, backends):
            noise = [_largest(part, "noise") for part in _split(own)]
            figures = "".join(f"{times(each):>4} " for each in noise if noise != [None, None])
            cells.append(Text(figures) + _verdict_of(own) if own else Text("-"))
        table.add_row(_name(case, rows), *cells)
    return table


def _name(case: str, rows: Sequence[Result]) -> Text:
    mark = " [all]" if rows[0].coverage == "exhaustive" else ""
    return plain(case) + Text(mark + _marks_of(rows[0]), "bold")


def _split(rows: Sequence[Result]) -> tuple[list[Result], list[Result]]:
    gradients = [row for row in rows if is_gradient(row.tensor)]
    return [row for row in rows if not is_gradient(row.tensor)], gradients


def _largest(rows: Sequence[Result], figure: str) -> float | None:
    figures = [getattr(row.verdict, figure) for row in rows]
    return max((each for each in figures if each is not None), default=None)


def _verdict_of(rows: Sequence[Result]) -> Text:
    """The worst verdict, marked `grad` if the outputs do not share it."""
    worst = max(rows, key=lambda r: (r.verdict.status.severity, is_qualified(r.verdict)))
    if worst.verdict.status is Status.PASS:  # it must not stand for what was skipped
        worst = next((row for row in rows if row.verdict.status is Status.SKIPPED), worst)
    word = label(worst.verdict)
    if not is_gradient(worst.tensor) or word == "pass":
        return styled(worst.verdict)
    return styled(worst.verdict, "no grad" if word == "unsupported" else f"{word} grad")
