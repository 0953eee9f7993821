"""Which sweeps a command asks for, and how much of each is done already."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from ampcheck._audit.selection import Selection
from ampcheck._errors import InputError, unknown
from ampcheck._formats import FORMATS
from ampcheck._ops import OPS
from ampcheck._sweep.record import Sweep
from ampcheck._usercode import CodeRef, digest_of


def sweeps_for(op: str, selection: Selection, kernel: CodeRef | None) -> list[Sweep]:
    binary = [name for name, each in OPS.items() if each.pointwise and len(each.inputs) == 2]
    if op in OPS and op not in binary:
        hint = "`ampcheck run` is exhaustive for a unary op."
        raise InputError(
            f"sweep takes an elementwise op of two operands: {', '.join(binary)}. {hint}"
        )
    if op not in OPS:
        raise InputError(unknown("binary op", op, binary))
    if wide := [each for each in selection.dtypes if FORMATS[each].bits > 16]:
        raise InputError(f"{wide[0]} has 2⁶⁴ pairs. sweep takes formats of up to 16 bits.")
    dtypes, places = selection.dtypes or ["fp16", "bf16"], selection.places or ["cpu"]
    name, digest = str(kernel) if kernel else None, digest_of([kernel])
    chosen = itertools.product(dtypes, selection.backends_to_run, places)
    return [Sweep(op, dtype, backend, place, name, digest) for dtype, backend, place in chosen]


def resumed(sweep: Sweep, saved: Sequence[Sweep], path: Path) -> Sweep:
    """What an earlier command finished is swept again: the kernel may have changed since."""
    earlier = next((each for each in saved if each.key == sweep.key and each.in_progress), None)
    if earlier is None or not earlier.found.slabs:
        return sweep
    if earlier.digest != sweep.digest:
        raise changed_error("The kernel's file or ampcheck", path)
    return dataclasses.replace(earlier, stopped_by=None)


def changed_error(what: str, path: Path) -> InputError:
    return InputError(
        f"{what} has changed since the sweep in {path} began. Begin anew with --restart."
    )
