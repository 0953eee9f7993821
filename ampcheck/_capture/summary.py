"""Says what a capture covers, and what it does not."""

import json
import math
from collections import Counter

from rich.console import Console

from ampcheck._capture.record import Record
from ampcheck._reports.tables import NO_WITNESS, WITNESS_MARK
from ampcheck._reports.text import counted, new_table, plain, print_wrapped


def to_json(record: Record) -> str:
    summary = {
        "format": 1,
        "calls": record.calls,
        "covered": record.covered,
        "no_witness": record.self_referenced,
        "optimizer_calls": record.optimizer_calls,
        "not_covered": [
            {"function": name, "reason": reason, "calls": calls}
            for (name, reason), calls in record.missed.most_common()
        ],
        "notes": sorted(record.notes),
    }
    return json.dumps(summary, indent=1) + "\n"


def print_summary(console: Console, record: Record) -> None:
    if record.entries:
        _print_covered(console, record)
    if record.missed:
        table = new_table("not covered", "calls", "why", numbers=1)
        for (name, reason), calls in record.missed.most_common():
            table.add_row(plain(name), f"{calls:,}", plain(reason))
        console.print(table, "")
    lines = sorted(record.notes)
    if record.optimizer_calls:
        lines.append(f"Left out: {counted(record.optimizer_calls, 'call')} in optimizer steps.")
    if record.entries and not any(entry.gradients for entry in record.entries):
        lines.append("No backward reached these calls, so no gradient will be audited.")
    if record.calls:
        share = math.floor(1000 * record.covered / record.calls) / 10  # never rounded up to 100%
        total = counted(record.calls, "floating-point compute call")
        lines.append(f"Covered {record.covered:,} of {total} ({share:g}%).")
    if record.self_referenced:
        own = counted(record.self_referenced, "call")
        note = f"{own} had no bundled formula, and so no independent witness."
        lines.append(f"{WITNESS_MARK.strip()}: {note} {NO_WITNESS}")
    for line in lines:
        print_wrapped(console, line, indent="")


def _print_covered(console: Console, record: Record) -> None:
    table = new_table("op", "dtype", "calls", "cases", "from statistics", numbers=4)
    calls: Counter[tuple[str, str]] = Counter()
    for entry in record.entries:
        calls[entry.op, entry.dtype] += entry.calls
    for kind, count in calls.most_common():
        cases = [entry for entry in record.entries if (entry.op, entry.dtype) == kind]
        drawn = sum(bool(entry.statistics) for entry in cases)
        op = plain(kind[0] + WITNESS_MARK * bool(cases[0].expression))
        table.add_row(op, kind[1], f"{count:,}", f"{len(cases):,}", f"{drawn:,}")
    console.print(table, "")
