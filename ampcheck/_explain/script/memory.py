"""The part of a reproducer that puts tensors in a larger memory, and fills fresh memory."""

from dataclasses import dataclass

import numpy as np

from ampcheck._explain.experiments.memory import depends_on, strides_in
from ampcheck._explain.trial import Trial
from ampcheck._formats import format_of
from ampcheck._layouts import INT32_RANGE, extent, far_rows
from ampcheck._results import Reason
from ampcheck._worker.guards import guard_size
from ampcheck._worker.messages import ALLOCATIONS

_SPELLED_BY_DIALECTS = ("contiguous", "transposed", "strided", "channels_last", "offset")
_RESERVED = "mmap.mmap(-1, {bytes}, mmap.MAP_PRIVATE | getattr(mmap, 'MAP_NORESERVE', 0x4000))"
_EMPTY_ARRAYS = """\
def with_nan(empty):
    def filled(*args, **keywords):
        array = empty(*args, **keywords)
        if not array.dtype.hasobject:
            array.ravel("K").view("u1")[...] = 255
        return array

    return filled


{0}.empty, {0}.empty_like = with_nan({0}.empty), with_nan({0}.empty_like)"""


@dataclass(frozen=True)
class _Spelling:
    full: str  # {size} elements like those of {x} that hold {fill}
    view: str  # of {memory}, with a {shape}, {strides} and a {start}; the last two also in bytes
    reserved: str = ""  # elements like those of {x} in the buffer `reserved`
    nan_when_empty: str = ""


def _array_spelling(library: str) -> _Spelling:
    return _Spelling(
        library + ".full({size}, {fill}, {x}.dtype)",
        library + ".lib.stride_tricks.as_strided(\n"
        "    {memory}[{start}:].view('u{itemsize}'), {shape}, {byte_strides}\n).view({x}.dtype)",
        "numpy.frombuffer(reserved, {x}.dtype)",
        _EMPTY_ARRAYS.format(library),
    )


_SPELLINGS = {
    "numpy": _array_spelling("numpy"),
    "cupy": _array_spelling("cupy"),
    "torch": _Spelling(
        "{x}.new_full([{size}], {fill})",
        "{memory}.as_strided({shape}, {strides}, {start}).detach()",
        "torch.frombuffer(reserved, dtype={x}.dtype)",
        "torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then gives NaN",
    ),
    "paddle": _Spelling(
        "paddle.full([{size}], {fill}, {x}.dtype)",
        "paddle.as_strided({memory}, {shape}, {strides}, {byte_start})",
    ),
}


def nan_when_empty(trial: Trial, library: str) -> list[str]:
    """Statements for a fault that needs them. They come before the kernel is imported."""
    needed = library in _SPELLINGS and depends_on(trial, [ALLOCATIONS])
    return [_SPELLINGS[library].nan_when_empty] if needed else []


def placed(trial: Trial, key: str, variable: str, library: str) -> str | None:
    """Statements that move a tensor into a larger memory. None if the fault needs none."""
    x, layout, strides = trial.arrays[key], trial.layouts.get(key), strides_in(trial, key)
    if library not in _SPELLINGS or not x.size:
        return None
    spelling, memory, span = _SPELLINGS[library], f"{variable}_memory", extent(x.shape, strides)
    is_far, is_watched = (
        bool(far_rows(x.shape, strides)),
        trial.verdict.reason == Reason.WROTE_OUTSIDE,
    )
    has_own_spelling = not isinstance(layout, str) or layout in _SPELLED_BY_DIALECTS
    if has_own_spelling and not (is_far or is_watched or depends_on(trial, [key])):
        return None
    guard = guard_size(x.shape, strides)
    start = (INT32_RANGE if is_far else guard) + (layout == "offset")
    size, fill = start + span + guard, _fill(trial, key)
    if is_far:
        buffer = _RESERVED.format(bytes=size * x.itemsize)
        made = f"reserved = {buffer}\n{memory} = {spelling.reserved.format(x=variable)}"
    else:
        made = f"{memory} = {spelling.full.format(size=size, fill=fill, x=variable)}"
    view = spelling.view.format(
        x=variable,
        memory=memory,
        shape=list(x.shape),
        strides=list(strides),
        start=start,
        itemsize=x.itemsize,
        byte_strides=[each * x.itemsize for each in strides],
        byte_start=start * x.itemsize,
    )
    if span == 1:
        return f"{made}\n{memory}[{start}] = {variable}.flatten()[0]\n{variable} = {view}"
    return f"{made}\nview = {view}\nview[...] = {variable}\n{variable} = view"


def count_written_outside(trial: Trial, variables: dict[str, str], library: str) -> str:
    """An expression for how many elements around the tensors have changed."""
    terms = []
    for key, name in variables.items():
        if (x := trial.arrays[key]).size and library in _SPELLINGS:
            strides = strides_in(trial, key)
            own = f"{name}.flatten()[:1]" if extent(x.shape, strides) == 1 else name
            shift = "" if far_rows(x.shape, strides) else f" != {_fill(trial, key)}"
            counts = (
                f"int({library}.count_nonzero({each}{shift}))" for each in (f"{name}_memory", own)
            )
            terms.append(" - ".join(counts))
    return "sum([\n" + "".join(f"    {term},\n" for term in terms) + "])"


def _fill(trial: Trial, key: str) -> str:
    x = trial.arrays[key]
    if not format_of(x):
        return repr(np.array(-3).astype(x.dtype).item())
    # A NaN would hide most writes, since it stays NaN under arithmetic.
    is_watched = trial.verdict.reason == Reason.WROTE_OUTSIDE
    return str(7 + list(trial.arrays).index(key)) if is_watched else "nan"
