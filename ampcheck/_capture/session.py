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
from ampcheck._emulation import WAS_EMULATED, NeedsCuda, is_emulating
from ampcheck._errors import InputError, printable
from ampcheck._reports.tables import NO_WITNESS, WITNESS_MARK
from ampcheck._reports.text import counted, new_table, plain, print_wrapped
from ampcheck._results import grouped
from ampcheck._results.review import Exit
from ampcheck._script.signals import SIGNALLED
from ampcheck._script.watched import Watch, has_pytorch, report_console, run_watched
from ampcheck._spec.captures import CALLS, SUMMARY


def capture(
    script: Path, arguments: Sequence[str], out: Path, overwrite: bool, options: Options
) -> int:
    """Returns the exit code, which is the script's own if that is not 0."""
    if not has_pytorch("capture"):
        return Exit.NOT_MEASURED
    target = out.absolute()  # the script may change the working folder
    folder.require_outside(target, script)
    folder.prepare(target, overwrite)
    record, has_marked = Record(), folder.mark_unfinished(target)

    def conclude(status: int) -> int:
        # Only now, so that the script finds none of its libraries loaded.
        from ampcheck._capture.specs import spec_texts

        record.script_status, console = status, report_console()
        specs = spec_texts(record)
        code = status or (Exit.OK if specs and not record.gaps else Exit.NOT_MEASURED)
        said = "Nothing was captured: the script made no PyTorch call that a case can replay."
        try:
            if specs:
                summary = {SUMMARY: _to_json(record)}
                folder.write(target, specs | summary, record.files, overwrite)
                said = _written(record, specs, out)
        except InputError as error:
            said, code = f"{error}. No capture was written.", Exit.BAD_USAGE
        if has_marked and status not in SIGNALLED:  # it has ended by itself, and says how
            folder.unmark(target)
        _print_summary(console, record)
        console.print(plain(printable(said)), soft_wrap=True)
        return code

    watch = Watch("ampcheck._capture.recorder", (record, options), record.gaps)
    record.notes.update([WAS_EMULATED] * is_emulating())
    try:
        return run_watched(script, arguments, watch, conclude)
    except NeedsCuda:
        if has_marked:
            folder.unmark(target)
        raise


def _written(record: Record, specs: dict[str, str], out: Path) -> str:
    size = sum(map(len, record.files.values())) / 2**20
    cases = counted(len(record.entries), "case")
    command = shlex.join(["ampcheck", "run", f"{out}{os.sep}", "--backend", "torch"])
    files = counted(len(specs.keys() - {CALLS}), "spec")
    wrote = f"Wrote {cases} in {files}, with {size:.1f} MiB of tensors."
    partial = " They are marked as partial, so their audit will not be green." * record.is_partial
    return f"{wrote}{partial} Audit them:\n  {command}"


def _to_json(record: Record) -> str:
    summary = {
        "format": 1,
        "complete": not record.is_partial,
        "script_status": record.script_status,
        "gaps": sorted(record.gaps),
        "calls": record.calls,
        "covered": record.covered,
        "no_witness": record.self_referenced,
        "optimizer_calls": record.optimizer_calls,
        "not_covered": [
            {"function": name, "reason": reason, "calls": calls}
            for (name, reason), calls in (record.missed + record.not_kept).most_common()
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
    if others := record.not_kept.total():
        lines.append(
            f"Not kept: the values of {counted(others, 'call')}. Their cases have statistics, or "
            "the values of a like call. --per-module and --max-tensor-mb keep more."
        )
    if record.calls:
        share = math.floor(1000 * record.covered / record.calls) / 10  # never rounded up to 100%
        total = counted(record.calls, "floating-point compute call")
        lines.append(f"Covered {record.covered:,} of {total} ({share:g}%).")
    if record.self_referenced:
        own = counted(record.self_referenced, "call")
        note = f"{own} had no bundled formula, and so no independent witness."
        lines.append(f"{WITNESS_MARK.strip()}: {note} {NO_WITNESS}")
    if record.script_status:
        lines.append(f"The script ended with status {record.script_status}. This has what ran.")
    for line in [*lines, *sorted(record.gaps)]:
        print_wrapped(console, line, indent="")


def _print_covered(console: Console, record: Record) -> None:
    table = new_table("op", "dtype", "calls", "covered", "cases", "from statistics", numbers=5)
    kinds = grouped(record.entries, lambda entry: (entry.op, entry.dtype))
    calls = Counter({kind: sum(entry.calls for entry in cases) for kind, cases in kinds.items()})
    for (op, dtype), count in calls.most_common():
        cases = kinds[op, dtype]
        drawn = sum(bool(entry.statistics) for entry in cases)
        marked = plain(op + WITNESS_MARK * bool(cases[0].expression))
        counts = count, sum(entry.covered for entry in cases), len(cases), drawn
        table.add_row(marked, dtype, *(f"{each:,}" for each in counts))
    console.print(table, "")
