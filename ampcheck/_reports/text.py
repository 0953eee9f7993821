"""Pieces that all terminal reports share."""

import math
import textwrap

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ampcheck._errors import printable
from ampcheck._results import Reason, Status, Verdict

STYLES = {
    Status.PASS: "green",
    Status.WARN: "yellow",
    Status.FAIL: "bold red",
    Status.ERROR: "bold magenta",
    Status.UNSUPPORTED: "cyan",
    Status.SKIPPED: "dim",
}
# A pass with one of these reasons says less than a plain one, and never looks like one.
_PASS_LABELS: dict[Reason | None, str] = {
    Reason.BLIND: "blind",
    Reason.NOTHING_JUDGED: "unjudged",
    Reason.FP32_FALLBACK: "via fp32",
}


def make_console(stderr: bool = False) -> Console:
    """A console that prints strings as they are: no markup, emoji codes or highlighting."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_wrapped(console: Console, text: str, indent: str = "  ") -> None:
    """Wraps between words only, so that a path or an option stays whole."""
    lines = textwrap.wrap(
        printable(text),
        max(console.width, 20),
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    console.print("\n".join(lines), soft_wrap=True)


def new_table(first: str, *others: str, numbers: int = 0) -> Table:
    """The first column folds when space is short. The next `numbers` ones are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(plain(first), overflow="fold")
    for position, header in enumerate(others):
        justify = "right" if position < numbers else "left"
        table.add_column(plain(header), justify=justify, overflow="fold")  # type: ignore[arg-type]
    return table


def print_table(console: Console, title: str, table: Table) -> None:
    console.print(plain(title, "bold"))
    console.print(table)
    console.print()


def is_qualified(verdict: Verdict) -> bool:
    return verdict.status is Status.PASS and bool(verdict.reason or verdict.unjudged)


def label(verdict: Verdict) -> str:
    if is_qualified(verdict):
        return _PASS_LABELS.get(verdict.reason, "pass*")
    return verdict.status.value


def styled(verdict: Verdict, text: str | None = None) -> Text:
    return Text(text or label(verdict), "blue" if is_qualified(verdict) else STYLES[verdict.status])


def scientific(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1e}" if value and math.isfinite(value) else f"{value:g}"


def times(noise: float | None) -> str:
    """A noise, in at most five characters."""
    if noise is None or math.isinf(noise):
        return scientific(noise)
    return f"{noise:.1f}" if noise < 99.95 else f"{noise:.0f}" if noise < 9999.5 else ">9999"


def pooled_figures(verdict: Verdict) -> str:
    own = verdict.quantization_error
    return (
        f"max error {scientific(verdict.max_abs)}, rel L2 {scientific(verdict.rel_l2)}, "
        f"noise {times(verdict.noise)}, gain {scientific(verdict.gain)}"
    ) + f", quantisation error {scientific(own)}" * (own is not None)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
