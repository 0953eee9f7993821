"""Which NaN and inf in an output are the right answer, and what else is right in their place.

A NaN that follows from a NaN among the inputs must be kept. Any other is an accident of how the
reference is written, as in the softmax of a fully masked row, and kernels commonly answer 0.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ampcheck._formats import Array
from ampcheck._oracle.reference import Reference
from ampcheck._tensors import output_label

_STAND_INS = (-300.0, 0.5, 200.0)  # for a NaN: below, within and above any usual clamp
_ALMOST_INFINITE, _SMALLER = 1e30, 2.0**-10


@dataclass(frozen=True)
class Special:
    """In the tensor's shape."""

    where: Array  # the elements that have other right answers
    answers: list[Array]
    unknown: Array  # those in which even float64 overflows, so that their true value is not known


@np.errstate(all="ignore")
def special_values(reference: Reference, tensor: str) -> Special | None:
    op, exact = reference.op, reference.tight[tensor].value
    inputs = [x for x in reference.wide_inputs.values() if x.dtype.kind == "f"]
    nans = np.isnan(exact) & (op.in_pytorch or not op.defines_nan)
    # PyTorch code runs in its own types too, so it is not written to overflow float64.
    infs = np.isinf(exact) & (not (op.in_pytorch or op.defines_inf))
    # One order of steps carries an infinite input through, and another takes inf - inf on the way.
    # That is no fault on inputs that the user did not give, unless the inf stays where it was,
    # as a mask's does. No mask is in a state that is updated in place.
    planted = sum(int(np.isinf(x).sum()) for x in inputs) * reference.extreme
    is_state = output_label(tensor) in reference.mutated
    must_stay = 0 if is_state else planted
    spreads = planted > 0 and np.count_nonzero(~np.isfinite(exact)) > must_stay
    if not (nans.any() or infs.any() or spreads):
        return None

    def rerun(change: Callable[[Array], Array]) -> Array:
        wide = reference.wide_inputs
        given = {name: change(x) if x.dtype.kind == "f" else x for name, x in wide.items()}
        with contextlib.suppress(Exception):  # it may refuse them
            if (found := reference.outputs_for(given)[tensor]).shape == exact.shape:
                return found
        return exact

    def without_nans(number: float, random: np.random.Generator | None = None) -> Array:
        def change(x: Array) -> Array:
            large = np.sign(x) * _ALMOST_INFINITE * random.uniform(1, 2, x.shape) if random else x
            return np.where(np.isnan(x), number, np.where(np.isinf(x), large, x))

        return rerun(change)

    def without_zeros(size: float) -> Array:
        return rerun(lambda x: np.where(x == 0, size * shares.uniform(1, 2, x.shape), x))

    shares = np.random.default_rng(0)
    answers = [np.zeros(exact.shape), np.full(exact.shape, np.nan)]
    if any((x == 0).any() for x in inputs):
        # 0 log 0 has a limit, which is then right in place of 0. 0 / 0 and `mask == 0` have none.
        near, one, other, below = map(without_zeros, (1e-3, 1e-100, 1e-90, -1e-100))
        agree = np.isclose(one, [other, np.where(np.isnan(below), one, below)], 1e-9, 1e-20)
        answers[0] = np.where(agree.all(axis=0) & (near != one), one, 0)
    plain = exact
    if any(np.isnan(x).any() for x in inputs):
        plain, *others = map(without_nans, _STAND_INS)
        # 0 times NaN is NaN too, but a kernel may leave that term out.
        follows = np.any([(plain != x) & ~(np.isnan(plain) & np.isnan(x)) for x in others], axis=0)
        nans &= ~follows
        answers.append(plain)
    if any(np.isinf(x).any() for x in inputs):
        one, other = (without_nans(0.5, np.random.default_rng(seed)) for seed in range(2))
        most = _ALMOST_INFINITE**0.5
        one, other = (np.where(np.abs(x) > most, np.copysign(np.inf, x), x) for x in (one, other))
        answers.append(np.where(np.isclose(one, other, 1e-9, 1e-20), one, np.nan))  # the limit
    if spreads or op.pointwise:  # as at a pole
        answers += [np.full(exact.shape, side * np.inf) for side in (1, -1)]
    elif not (exact > 0).any() and (exact < 0).any():
        answers.append(np.full(exact.shape, -np.inf))  # the logarithm of that 0
    unknown = (nans | infs) & ~np.isfinite(plain)
    if unknown.any():
        smaller = rerun(lambda x: np.where(np.isnan(x), 0.5, x * _SMALLER))
        unknown &= np.isfinite(smaller)
    answers = [np.where(nans, x, np.nan) for x in answers]
    return Special(np.asarray(nans | (np.isinf(exact) & spreads)), answers, np.asarray(unknown))
