"""One capture: refuse what can be refused, run the script, write, and say what was found."""

import json
import math
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from ampcheck._capture import folder
from ampcheck._capture.record import Options, Record
from ampcheck._reports.tables import NO_WITNESS, WITNESS_MARK
from ampcheck._reports.text import counted, new_table, plain, print_wrapped
from ampcheck._results import grouped
from ampcheck._results.review import Exit
from ampcheck._script.watched import has_pytorch, report_console, run_watched


def capture(
    script: Path, arguments: Sequence[str], out: Path, overwrite: bool, options: Options
) -> int:
    """Returns the exit code, which is the script's own if that is not 0."""
    if not has_pytorch("capture"):
        return Exit.NOT_MEASURED
    target = out.absolute()  # the script may change the working folder
    folder.require_outside(target, script)
    folder.prepare(target, overwrite)
    record = Record()
    status = run_watched(script, arguments, "ampcheck._capture.recorder", record, options)
    # Only now, so that the script finds none of its libraries loaded.
    from ampcheck._capture.specs import spec_texts

    specs = spec_texts(record)
    if specs:
        folder.write(target, specs | {folder.SUMMARY: _to_json(record)}, record.files, overwrite)
    console = report_console()
    _print_summary(console, record)
    if not specs:
        console.print(
            "Nothing was captured: the script made no PyTorch call that a case can replay."
        )
        return status or Exit.NOT_MEASURED
    size = sum(map(len, record.files.values())) / 2**20
    cases = counted(len(record.entries), "case")
    command = shlex.join(["ampcheck", "run", f"{out}{os.sep}", "--backend", "torch"])
    files = counted(len(specs.keys() - {folder.CALLS}), "spec")
    wrote = f"Wrote {cases} in {files}, with {size:.1f} MiB of tensors."
    console.print(plain(f"{wrote} Audit them:\n  {command}"), soft_wrap=True)
    return status


def _to_json(record: Record) -> str:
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


def _print_summary(console: Console, record: Record) -> None:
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
    kinds = grouped(record.entries, lambda entry: (entry.op, entry.dtype))
    calls = Counter({kind: sum(entry.calls for entry in cases) for kind, cases in kinds.items()})
    for (op, dtype), count in calls.most_common():
        cases = kinds[op, dtype]
        drawn = sum(bool(entry.statistics) for entry in cases)
        marked = plain(op + WITNESS_MARK * bool(cases[0].expression))
        table.add_row(marked, dtype, f"{count:,}", f"{len(cases):,}", f"{drawn:,}")
    console.print(table, "")
