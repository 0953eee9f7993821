"""The commands about specs: `list`, `validate`, `new` and `schema`."""

import contextlib
import json
from pathlib import Path

import click

from ampcheck._cli import options
from ampcheck._errors import InputError, shown_path


@click.command("list")
@options.specs
@click.option("--sets", is_flag=True, help="List the case sets that a spec can pull in.")
def list_(names: tuple[str, ...], specs_dir: Path | None, max_elements: int, sets: bool) -> None:
    """List the specs, or the cases of those you name."""
    from ampcheck._cli.listing import print_cases, print_sets, print_specs
    from ampcheck._reports.text import make_console
    from ampcheck._spec.find import find_specs
    from ampcheck._spec.load import load_specs

    if sets:
        print_sets(make_console())
        return
    specs = load_specs(find_specs(names, specs_dir), max_elements)
    (print_cases if names else print_specs)(make_console(), specs)


@click.command()
@options.specs
def validate(names: tuple[str, ...], specs_dir: Path | None, max_elements: int) -> None:
    """Check specs without running a kernel.

    A spec's `reference` is Python code, and does run, to see that it can be traced.
    """
    from ampcheck._audit.plan import plan
    from ampcheck._audit.selection import Selection
    from ampcheck._reports.text import counted

    checks = plan(Selection(names, specs_dir=specs_dir, max_elements=max_elements))
    if own := [check for check in checks if check.spec.reference]:
        from ampcheck._audit.references import validate_references

        validate_references(own)
    cases = {(check.spec.path, check.case.name) for check in checks}
    specs = {path for path, _ in cases}
    click.echo(f"Valid: {counted(len(specs), 'spec')}, {counted(len(cases), 'case')}.")


@click.command()
@click.argument("op")
@click.option(
    "-o",
    "--out",
    type=options.FILE_OR_STDOUT,
    help="Where to write it; - is standard output. Default: specs/OP.yaml",
)
@click.option("--own", is_flag=True, help="OP is your own op: write a NumPy reference beside it.")
def new(op: str, out: Path | None, own: bool) -> None:
    """Write a commented starter spec for OP."""
    from ampcheck._files import require_writable, write_whole
    from ampcheck._spec.starter import starter_files

    path = out or Path("specs", f"{op}.yaml")
    files = starter_files(op, path, own)
    if path == Path("-"):
        click.echo(files[path], nl=False)
        return
    for each in files:
        if each.exists():
            raise InputError(f"{each} exists already, and is left as it is. Try --out FILE.")
        require_writable(each)
    # One file without the other is of no use, and would block the next try.
    with contextlib.ExitStack() as undo:
        for each, text in reversed(files.items()):
            write_whole(each, text)
            undo.callback(each.unlink)
        undo.pop_all()
    click.echo(f"Wrote {' and '.join(map(str, files))}. Run it: ampcheck run {shown_path(path)}")


@click.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from ampcheck._spec.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=1))
