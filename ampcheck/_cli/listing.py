"""The tables of `ampcheck list`."""

from collections.abc import Sequence

from rich.console import Console

from ampcheck._errors import shown_path
from ampcheck._layouts import described_layout
from ampcheck._reports.text import new_table, plain, print_wrapped
from ampcheck._spec.cases import Spec, Tensor
from ampcheck._spec.find import is_bundled
from ampcheck._spec.sets import case_sets, members


def print_specs(console: Console, specs: Sequence[Spec]) -> None:
    table = new_table("op", "cases", "spec", "what it is", numbers=1)
    for spec in sorted(specs, key=lambda spec: spec.op):
        where = "bundled" if is_bundled(spec.path) else shown_path(spec.path)
        summary = spec.cases[0].op.summary
        table.add_row(plain(spec.op), str(len(spec.cases)), plain(where), plain(summary))
    console.print(table)


def print_cases(console: Console, specs: Sequence[Spec]) -> None:
    for spec in specs:
        console.print(plain(f"{spec.op}: {shown_path(spec.path)}", "bold"), soft_wrap=True)
        table = new_table("case", "inputs", "attributes")
        for case in spec.cases:
            inputs = [f"{name} {_described(tensor)}" for name, tensor in case.inputs.items()]
            defaults = {key: parameter.default for key, parameter in case.op.attrs.items()}
            changed = {k: v for k, v in case.attrs.items() if k not in defaults or v != defaults[k]}
            attrs = [f"{key}={value}" for key, value in changed.items()]
            table.add_row(plain(case.name), plain("\n".join(inputs)), plain(" ".join(attrs)))
        console.print(table)
        console.print()


def _described(tensor: Tensor) -> str:
    layout = None if tensor.layout == "contiguous" else described_layout(tensor.layout)
    words = [str(list(tensor.shape)), tensor.dtype, tensor.values.source, layout]
    return " ".join(filter(None, words))


def print_sets(console: Console) -> None:
    for name, each in case_sets().items():
        console.print(name, style="bold")
        print_wrapped(console, each.about)
        parts = ", ".join(each.sets or members([name]))
        print_wrapped(console, f"{'Sets' if each.sets else 'Cases'}: {parts}")
