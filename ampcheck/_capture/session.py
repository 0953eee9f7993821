"""One capture: refuse what can be refused, run the script, write, and say what was found."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ampcheck._capture import folder
from ampcheck._capture.record import Options, Record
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
    status = run_watched(script, arguments, "ampcheck._capture.watch", record, options)
    own = _finish(record, target, out, overwrite)
    return status or own


def _finish(record: Record, target: Path, shown: Path, overwrite: bool) -> int:
    from ampcheck._capture.specs import spec_texts
    from ampcheck._capture.summary import print_summary, to_json
    from ampcheck._reports.text import counted, plain

    specs = spec_texts(record)
    if specs:
        folder.write(target, specs | {folder.SUMMARY: to_json(record)}, record.files, overwrite)
    console = report_console()
    print_summary(console, record)
    if not specs:
        console.print(
            "Nothing was captured: the script made no PyTorch call that a case can replay."
        )
        return Exit.NOT_MEASURED
    size = sum(map(len, record.files.values())) / 2**20
    cases = counted(len(record.entries), "case")
    command = shlex.join(["ampcheck", "run", f"{shown}{os.sep}", "--backend", "torch"])
    files = counted(len(specs.keys() - {folder.CALLS}), "spec")
    wrote = f"Wrote {cases} in {files}, with {size:.1f} MiB of tensors."
    console.print(plain(f"{wrote} Audit them:\n  {command}"), soft_wrap=True)
    return Exit.OK
