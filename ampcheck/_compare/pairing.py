"""Finds which of the kernel's parameters and buffers stands for which of the reference's."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ampcheck._backends.registry import to_numpy
from ampcheck._formats import Array, widen


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer, in a form that can be sent to another process."""

    name: str
    values: Array
    is_parameter: bool
    type: str = ""  # its dtype and device
    identity: tuple[int, int] | None = None  # of the process, and of the tensor in it

    @property
    def is_constant(self) -> bool:
        """Then equal values prove little: every norm starts from ones and zeros."""
        return bool((self.values == self.values.flat[:1]).all())


@dataclass(frozen=True)
class Pair:
    ours: str
    theirs: str
    transposed: bool = False
    differed: bool = False  # the kernel's had other values


def weights_of(tensors: Mapping[str, Any]) -> list[Weight]:
    """Those that NumPy can hold, which a sparse tensor or one of torchao's is not."""
    return [
        Weight(
            name,
            widen(to_numpy(x), np.float32) if x.is_floating_point() else x.numpy(force=True),
            isinstance(x, torch.nn.Parameter),
            f"{x.dtype} {x.device}",
            (os.getpid(), id(x)),
        )
        for name, x in tensors.items()
        if x.layout is torch.strided and not x.is_meta
        if type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    ]


def _equal(a: Weight, b: Weight) -> bool:
    """In any shape: a kernel may keep a bias flat that the reference broadcasts."""
    return a.type == b.type and np.array_equal(a.values.ravel(), b.values.ravel())


def _transposed(a: Weight, b: Weight) -> bool:
    return a.type == b.type and a.values.ndim == 2 and np.array_equal(a.values.T, b.values)


def pair_up(ours: Sequence[Weight], theirs: Sequence[Weight], guess: bool = True) -> list[Pair]:
    """Pairs the weights that have the same values, and with `guess` others by name or position."""
    left, right = ({each.name: each for each in side} for side in (ours, theirs))
    # The surest first.
    rules: list[Callable[[Weight, Weight], bool]] = [
        lambda a, b: a.identity is not None and a.identity == b.identity,
        lambda a, b: a.name == b.name and _equal(a, b),
        lambda a, b: (_equal(a, b) or _transposed(a, b)) and not a.is_constant,
        lambda a, b: guess and a.name == b.name and a.values.shape == b.values.shape,
        lambda a, b: a.is_parameter == b.is_parameter and _equal(a, b),
    ]
    found = []

    def take(a: Weight, b: Weight) -> None:
        # One seed fills [in, out] and [out, in] with the same run of numbers.
        is_turned = a.values.ndim == 2 and a.values.T.shape == b.values.shape != a.values.shape
        transposed = is_turned or (not _equal(a, b) and _transposed(a, b))
        is_same = _transposed(a, b) if transposed else _equal(a, b)
        found.append(Pair(a.name, b.name, transposed, differed=not is_same))
        del left[a.name], right[b.name]

    for rule in rules:
        for a in list(left.values()):
            sized = (b for b in right.values() if b.values.size == a.values.size)
            if fitting := [b for b in sized if rule(a, b)]:
                # By name, as `norm2.weight` is to `gamma2`. Of equally close ones, the first.
                take(a, max(fitting, key=lambda b: len(_words(a.name) & _words(b.name))))
    for kind in (True, False) if guess else ():
        rest = [[x for x in side.values() if x.is_parameter == kind] for side in (left, right)]
        if [x.values.shape for x in rest[0]] == [x.values.shape for x in rest[1]]:
            for a, b in zip(*rest, strict=True):
                take(a, b)
    return found


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|[0-9]+", name.lower()))


def spare(theirs: Iterable[Weight], pairs: Iterable[Pair]) -> list[Weight]:
    """The kernel's floats that are in no pair, and so may stand for an unpaired weight."""
    taken = {pair.theirs for pair in pairs}
    return [x for x in theirs if x.name not in taken and x.values.dtype.kind == "f"]


def unrelated(ours: Iterable[Weight], theirs: Iterable[Weight], pairs: Sequence[Pair]) -> list[str]:
    """The unpaired parameters, if the kernel has others in their place that lack their values.

    Packing only moves values about, so each of them must occur at least as often in the kernel's.
    """
    paired, others = {pair.ours for pair in pairs}, spare(theirs, pairs)
    wanted = [x for x in ours if x.name not in paired and x.is_parameter and not x.is_constant]
    if not wanted or sum(x.values.size for x in others) < max(x.values.size for x in wanted):
        return []
    own, held = (np.sort(np.hstack([x.values.ravel() for x in side])) for side in (wanted, others))
    needed, found = (
        np.searchsorted(x, own, "right") - np.searchsorted(x, own) for x in (own, held)
    )
    return [x.name for x in wanted] if (found < needed).any() else []
