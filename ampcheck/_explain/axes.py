"""Finds the lengths that a case can vary, without knowing the op, and cuts along them."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ampcheck._explain.judged_call import JudgedCall
from ampcheck._formats import Array, Shape
from ampcheck._ops.registry import result_shape, spans_of
from ampcheck._ops.scaling import block_length
from ampcheck._oracle.evaluate import plain_outputs
from ampcheck._tensors import OUT, cotangent_name

AnyCall = TypeVar("AnyCall", bound=JudgedCall)


@dataclass(frozen=True)
class Axis:
    """Axes of several arrays that must keep one length, such as the inner axis of a product."""

    members: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        name, axis = self.members[0]
        return f"axis {axis} of {name}"

    def length(self, trial: JudgedCall) -> int:
        name, axis = self.members[0]
        return int(trial.arrays[name].shape[axis])

    def cut(self, trial: AnyCall, start: int, stop: int) -> AnyCall | None:
        """The trial with a slice of this axis. None if the op takes no such case."""
        shorter = self.take(trial, np.arange(start, stop))
        if _fits(shorter):
            return shorter
        # Indices into this axis have to follow it.
        indices = ((name, x) for name, x in shorter.arrays.items() if x.dtype.kind in "iu")
        moved = {name: (x - x.dtype.type(start)).clip(0, stop - start - 1) for name, x in indices}
        shorter = shorter.with_arrays(moved)
        return shorter if _fits(shorter) else None

    def take(self, trial: AnyCall, positions: Array) -> AnyCall:
        arrays = dict(trial.arrays)
        for name, axis in self.members:
            arrays[name] = np.take(arrays[name], positions, axis)
        return trial.but(arrays=arrays)


@dataclass(frozen=True)
class Count:
    """An attribute that is the length of the result, as in an op without inputs."""

    name: str

    def length(self, trial: JudgedCall) -> int:
        return int(trial.attrs[self.name])

    def cut(self, trial: AnyCall, start: int, stop: int) -> AnyCall | None:
        shorter = trial.but(attrs={**trial.attrs, self.name: stop})
        return shorter if not start and _fits(shorter) else None


def counts_of(trial: JudgedCall) -> list[Count]:
    counts = (Count(name) for name, value in trial.attrs.items() if type(value) is int)
    return [] if trial.arrays else [each for each in counts if each.length(trial) > 1]


def axes_of(trial: JudgedCall) -> list[Axis]:
    """The case's lengths, longest first: each the fewest axes that the op takes doubled."""
    shapes = _shapes(trial.inputs)
    free = [(name, at) for name, shape in shapes.items() for at, n in enumerate(shape) if n > 1]
    before, found = _result_shapes(trial, shapes), []
    while free and before is not None:
        for members in _groups(free, shapes):
            doubled = {
                name: tuple(n * (1 + ((name, at) in members)) for at, n in enumerate(shape))
                for name, shape in shapes.items()
            }
            after = _result_shapes(trial, doubled)
            if after is not None and _ranks(after) == _ranks(before):
                length = shapes[members[0][0]][members[0][1]]
                incoming = [
                    (cotangent_name(output), at)
                    for output, shape in before.items()
                    for at, n in enumerate(shape)
                    if n == length
                    and after[output][at] == 2 * n
                    and cotangent_name(output) in trial.arrays
                ]
                found.append(Axis((*members, *incoming)))
                break
        else:
            members = (free[0],)
        free = [each for each in free if each not in members]
    return sorted(found, key=lambda axis: -axis.length(trial))


def _ranks(shapes: Mapping[str, Shape]) -> dict[str, int]:
    return {name: len(shape) for name, shape in shapes.items()}


def _groups(
    free: list[tuple[str, int]], shapes: Mapping[str, Shape]
) -> Iterator[tuple[tuple[str, int], ...]]:
    """The first free axis, with ever more of those that are as long."""
    (name, at), *others = free
    alike = [(other, axis) for other, axis in others if shapes[other][axis] == shapes[name][at]]
    groups = (each for size in range(len(shapes)) for each in itertools.combinations(alike, size))
    return (((name, at), *group) for group in itertools.islice(groups, 64))


def _fits(trial: JudgedCall) -> bool:
    return _result_shapes(trial, _shapes(trial.inputs)) is not None


def _shapes(arrays: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: x.shape for name, x in arrays.items()}


def _keeps_blocks(trial: JudgedCall, shapes: Mapping[str, Shape]) -> bool:
    """Whether the blocks keep their length, which a kernel has built in and the op has not."""
    blocks, original = trial.op.blocks, _shapes(trial.original.inputs)
    return not blocks or all(
        new == (1 if count == 1 else -(-length // (block_length(before, count) or 1)))
        for (before, count), (length, new) in zip(blocks(original), blocks(shapes), strict=True)
    )


def _result_shapes(trial: JudgedCall, shapes: Mapping[str, Shape]) -> dict[str, Shape] | None:
    try:
        if not _keeps_blocks(trial, shapes):
            return None
        if trial.op.shape:
            return {OUT: result_shape(trial.op, shapes, trial.attrs, spans_of(trial.inputs))}
        # A user's op has no shape rule, so its formula has to be tried.
        arrays = {name: np.resize(x, shapes[name]) for name, x in trial.inputs.items()}
        if trial.op.in_pytorch:
            return _shapes(trial.but(arrays=arrays, tensor=OUT).own_reference.outputs)
        return _shapes(plain_outputs(trial.op, arrays, trial.original.attrs))
    except Exception:
        return None
