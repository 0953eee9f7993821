"""`ampcheck ranges`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from ampcheck._cli import options
from ampcheck._cli.stale import superseding
from ampcheck._emulation import WAS_EMULATED, is_emulating
from ampcheck._errors import printable
from ampcheck._files import require_apart


@options.parsed_by
def _format(name: str) -> Any:
    from ampcheck._formats import FORMATS
    from ampcheck._spec.scalars import dtype_name

    return FORMATS[dtype_name(name)]


@click.command()
@options.script_arguments
@click.option(
    "--dtype",
    "target",
    metavar="DTYPE",
    callback=_format,
    help="Predict for this format, such as fp16 or an fp8 format. Default: the script's own.",
)
@options.json_path
@click.option(
    "--html",
    "html_path",
    type=options.FILE,
    help="Draw each module's histogram, in one page that works offline.",
)
def ranges(
    script: Path,
    arguments: tuple[str, ...],
    target: Any,
    json_path: Path | None,
    html_path: Path | None,
) -> None:
    """Find where a PyTorch script overflows or underflows.

    The script runs as under `python SCRIPT ARGS`. The report names the first op that made an inf or
    a NaN, and the loss scales that work. The exit code is 1 if a value overflowed. Otherwise it is
    3 if the script failed, made no float tensor, or ran code that could not be watched.
    """
    # A file that the script is handed, as `FILE` or `--config=FILE`, is an input too.
    # Path.is_file would raise on an argument that is too long for a name, such as a prompt.
    handed = [Path(each.rpartition("=")[2]) for each in arguments]
    require_apart([json_path, html_path], [script, *filter(os.path.isfile, handed)])
    folder, stdout = Path.cwd(), sys.stdout  # the script may change both
    files = [folder / path for path in (json_path, html_path) if path and path != Path("-")]
    click.get_current_context().with_resource(superseding(files))
    from ampcheck._cli.output import STDOUT, require_outputs, save
    from ampcheck._ranges.output import print_report, to_html, to_json
    from ampcheck._ranges.record import Record
    from ampcheck._ranges.report import Report
    from ampcheck._results.review import Exit
    from ampcheck._script.watched import Watch, has_pytorch, report_console, run_watched

    if not has_pytorch("ranges"):
        sys.exit(Exit.NOT_MEASURED)
    require_outputs([json_path, html_path])
    record = Record(notes={WAS_EMULATED} if is_emulating() else set())

    def conclude(status: int) -> int:
        report = Report(record, target, status)
        console = report_console()
        sys.stdout = stdout
        failures = [
            save(path if path == STDOUT else folder / path, text(report, folder), text is to_json)
            for path, text in ((json_path, to_json), (html_path, to_html))
            if path
        ]
        print_report(console, report, folder)
        for failure in filter(None, failures):
            console.print(printable(str(failure.message)), soft_wrap=True)
        return Exit.BAD_USAGE if any(failures) else report.exit_code

    watch = Watch("ampcheck._ranges.watch", (record, target), record.gaps)
    sys.exit(run_watched(script, arguments, watch, conclude))
