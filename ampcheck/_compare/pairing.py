"""Finds which of the kernel's own tensors stands for which of the reference's."""

import enum
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ampcheck._formats import Array, bits_of, format_of, widen

_CANDIDATES = 16  # of equal weights, among which the closest name is looked for


class Role(enum.Enum):
    LEARNED = enum.auto()
    STATE = enum.auto()  # the reference changes it, or it is a norm's running statistic
    BUFFER = enum.auto()  # any other of a module's buffers, such as a table or a mask
    OTHER = enum.auto()


@dataclass(frozen=True)
class Weight:
    """A tensor that a callable holds, in a form that can be sent to another process."""

    name: str
    values: Array
    role: Role
    device: str = "cpu"
    is_trained: bool = False
    is_computed: bool = False  # it may be a table or a constant, and must be right by itself

    @cached_property
    def is_constant(self) -> bool:
        """Then equal values prove little: every norm starts from ones and zeros."""
        return bool((bits_of(self.values) == bits_of(self.values).flat[:1]).all())

    @cached_property
    def digest(self) -> Hashable:
        """Of its values in any shape: a kernel may keep flat what the reference broadcasts."""
        return self._digest(self.values)

    @cached_property
    def transposed_digest(self) -> Hashable:
        return self._digest(self.values.T) if self.values.ndim == 2 else None

    @property
    def outline(self) -> Hashable:
        return self.name, self.values.shape, self.values.dtype, self.device

    def _digest(self, x: Array) -> Hashable:
        return hashlib.sha1(np.ascontiguousarray(bits_of(x)).data).digest(), x.dtype, self.device


@dataclass(frozen=True)
class Pair:
    ours: str
    theirs: str
    transposed: bool = False
    differed: bool = False  # the kernel's had other values


Key = Callable[[Weight], Hashable]  # weights with the same key are a pair. None pairs with nothing


def pair_up(ours: Sequence[Weight], theirs: Sequence[Weight], guess: bool = True) -> list[Pair]:
    """Pairs the weights that have the same values, and learned ones and state also by name.

    Without `guess`, names count only where `load_state_dict` would succeed. With it, positions
    count too. What a kernel computes for itself never gets other values.
    """
    left, right = ({each.name: each for each in side} for side in (ours, theirs))
    learned = {x.outline for x in ours if x.role is Role.LEARNED}
    by_name = guess or learned <= {x.outline for x in theirs}
    found = []

    def take(a: Weight, b: Weight) -> None:
        # One seed fills [in, out] and [out, in] with the same run of numbers.
        is_turned = a.values.ndim == 2 and a.values.T.shape == b.values.shape != a.values.shape
        transposed = is_turned or a.digest != b.digest == a.transposed_digest
        digest = a.transposed_digest if transposed else a.digest
        found.append(Pair(a.name, b.name, transposed, differed=digest != b.digest))
        del left[a.name], right[b.name]

    def pair_by(roles: Sequence[Role], key: Key, their_key: Key | None = None) -> None:
        for role in roles:
            wanted = [x for x in left.values() if x.role is role]
            candidates: dict[Hashable, dict[str, Weight]] = defaultdict(dict)
            for b in right.values() if wanted else ():
                # A copy that is cut off from autograd could not be trained in the weight's place.
                if b.role is not Role.OTHER or role is Role.STATE:
                    candidates[(their_key or key)(b)][b.name] = b
            candidates.pop(None, None)
            for a in wanted:
                if fitting := candidates.get(key(a)):
                    # By name, as `norm2.weight` is to `gamma2`. Of equally close ones, the first.
                    names = itertools.islice(fitting, _CANDIDATES)
                    take(a, fitting.pop(max(names, key=lambda b: len(_words(a.name) & _words(b)))))

    both = Role.LEARNED, Role.STATE
    # The surest first.
    pair_by([*both, Role.BUFFER], lambda x: (x.name, x.digest))
    pair_by(both, lambda x: None if x.is_constant else x.digest)
    pair_by(both, lambda x: None if x.is_constant else x.transposed_digest, lambda x: x.digest)
    pair_by([Role.LEARNED] * by_name, lambda x: None if x.is_computed else x.outline)
    pair_by([Role.STATE], lambda x: (x.name, x.values.size, x.values.dtype, x.device))
    pair_by(both, lambda x: (x.digest, x.role is Role.LEARNED, *re.findall(r"\d+", x.name)))
    pair_by(both, lambda x: (x.digest, x.role is Role.LEARNED))
    if guess:
        free = ((x for x in side.values() if not x.is_computed) for side in (left, right))
        rest = [[x for x in side if x.role is Role.LEARNED] for side in free]
        if [x.values.shape for x in rest[0]] == [x.values.shape for x in rest[1]]:
            for a, b in zip(*rest, strict=True):
                take(a, b)
    return found


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|[0-9]+", name.lower()))


def spare(theirs: Iterable[Weight], pairs: Iterable[Pair]) -> list[Weight]:
    """The kernel's floats that are in no pair, and so may stand for an unpaired weight."""
    taken = {pair.theirs for pair in pairs}
    return [x for x in theirs if x.name not in taken and format_of(x.values)]


def unrelated(ours: Iterable[Weight], theirs: Iterable[Weight], pairs: Sequence[Pair]) -> list[str]:
    """The unpaired parameters, if the kernel has others in their place that lack their values.

    Packing only moves values about, so each of them must occur at least as often in the kernel's.
    """
    paired, others = {pair.ours for pair in pairs}, spare(theirs, pairs)
    learned = (x for x in ours if x.role is Role.LEARNED and format_of(x.values))
    wanted = [x for x in learned if not (x.name in paired or x.is_constant or x.is_computed)]
    if not wanted or sum(x.values.size for x in others) < max(x.values.size for x in wanted):
        return []
    sides = ([widen(x.values, np.float32).ravel() for x in side] for side in (wanted, others))
    own, held = (np.sort(np.hstack(side)) for side in sides)
    needed, found = (
        np.searchsorted(x, own, "right") - np.searchsorted(x, own) for x in (own, held)
    )
    return [x.name for x in wanted] if (found < needed).any() else []
