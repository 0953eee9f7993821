"""The tables of `ampcheck run`: one line per case."""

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
    scientific,
    styled,
    times,
)
from ampcheck._results import Reason, Result, Status, grouped
from ampcheck._tensors import is_gradient

STATISTICS_MARK = " [stats]"
WITNESS_MARK = " [self]"
NO_WITNESS = (
    "The reference is the same call in float64. That shows rounding error, and not a formula "
    "that is wrong in every dtype."
)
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
    if largest(shown, "quantization_error") and len({result.backend for result in shown}) == 1:
        console.print("quant error: the rel L2 that quantising the inputs costs. Not judged.\n")


def is_about_the_op(result: Result) -> bool:
    """False for a missing place or backward, or a case left out. The diagnostics state those."""
    verdict = result.verdict
    lacks_backward = verdict.reason == Reason.NO_AUTODIFF or verdict.is_forward_only
    return not (verdict.is_absent or verdict.is_left_out or lacks_backward)


def marks_of(result: Result) -> str:
    """For a captured case: if it has statistics in place of data, or is its own reference."""
    if not (origin := result.captured):
        return ""
    return STATISTICS_MARK * bool(origin.statistics) + WITNESS_MARK * (not origin.witness)


def _in_full(results: Sequence[Result]) -> Table:
    # Ops with a quantisation error have no gradients, so it takes their column.
    is_quantized = largest(results, "quantization_error") is not None
    last = "quant error" if is_quantized else "grad error"
    table = new_table("case", "max error", "rel L2", "noise", last, "verdict", numbers=4)
    for column in table.columns[1:]:
        column.no_wrap = True
    for case, rows in grouped(results, lambda r: r.case).items():
        outputs, gradients = _split(rows)
        table.add_row(
            _name(case, rows),
            scientific(largest(outputs, "max_abs")),
            scientific(largest(outputs, "rel_l2")),
            times(largest(outputs, "noise")),
            scientific(largest(outputs, "quantization_error") or largest(gradients, "rel_l2")),
            verdict_of(rows),
        )
    return table


def _side_by_side(results: Sequence[Result], backends: Sequence[str]) -> Table:
    table = new_table("case", *backends)
    for case, rows in grouped(results, lambda r: r.case).items():
        cells = []
        for own in map(grouped(rows, lambda r: r.backend).__getitem__, backends):
            noise = [largest(part, "noise") for part in _split(own)]
            figures = "".join(f"{times(each):>4} " for each in noise if noise != [None, None])
            cells.append(Text(figures) + verdict_of(own) if own else Text("-"))
        table.add_row(_name(case, rows), *cells)
    return table


def _name(case: str, rows: Sequence[Result]) -> Text:
    mark = " [all]" if rows[0].coverage == "exhaustive" else ""
    return plain(case) + Text(mark + marks_of(rows[0]), "bold")


def _split(rows: Sequence[Result]) -> tuple[list[Result], list[Result]]:
    gradients = [row for row in rows if is_gradient(row.tensor)]
    return [row for row in rows if not is_gradient(row.tensor)], gradients


def largest(rows: Sequence[Result], figure: str) -> float | None:
    figures = [getattr(row.verdict, figure) for row in rows]
    return max((each for each in figures if each is not None), default=None)


def verdict_of(rows: Sequence[Result]) -> Text:
    """The worst verdict, marked `grad` if the outputs do not share it."""
    worst = max(rows, key=lambda r: (r.verdict.status.severity, is_qualified(r.verdict)))
    if worst.verdict.status is Status.PASS:  # it must not stand for what was skipped
        worst = next((row for row in rows if row.verdict.status is Status.SKIPPED), worst)
    word = label(worst.verdict)
    if not is_gradient(worst.tensor) or word == "pass":
        return styled(worst.verdict)
    return styled(worst.verdict, "no grad" if word == "unsupported" else f"{word} grad")
