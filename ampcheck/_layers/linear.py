"""A quick pass for an `nn.Linear`, in which a model has half of its calls and most of its work.

Products of 16-bit values are exact in fp32, and their sum there is thousands of times as exact as
its rounding to 16 bits. So only the elements for which that may not do are computed in float64.
"""

from typing import Any

import numpy as np
import torch

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array
from ampcheck._judge.quick import passed_quickly
from ampcheck._oracle.pytorch.averages import typical_by_row
from ampcheck._oracle.pytorch.weights import linear_in_parts
from ampcheck._results import Verdict
from ampcheck._torch.flags import full_fp32
from ampcheck._torch.modes import no_autocast
from ampcheck._torch.tensors import to_array

_SAMPLE = 32  # elements that are computed both ways in any case, to show fp32's error
_MOST = 1 / 32  # of the elements. For more, a whole product in float64 is as quick
_NEAR = 2**-17  # fp32's largest error in those, as a share of the element and its row's median
_TWINS = 1.5 * thresholds.AFTER_A_SUM  # a turned element's error, over the median of fp32's
_BATCH = 2**16  # terms, so that they stay in the cache


def passed_as_linear(got: Any, x: Any, weight: Any, bias: Any) -> Verdict | None:
    """None says nothing about `got`."""
    with torch.no_grad(), no_autocast(), full_fp32():
        x = x.reshape(-1, x.shape[-1])
        sums = linear_in_parts(torch.float32, x.float(), weight, bias)
        typical = typical_by_row(values := sums.numpy())
        at = _doubtful(got.reshape(sums.shape), sums, typical)
        if len(at) > 2 * _SAMPLE + _MOST * values.size:
            return None
        rows, columns = np.divmod(at, len(weight))
        true, terms = _in_float64(x, weight, bias, rows, columns)
    errors = np.abs(values[rows, columns] - true)
    near = _NEAR * (typical[rows] + np.abs(true))
    if not (errors <= near).all():  # as where all terms cancel
        return None
    values[rows, columns] = true

    def room(turned: Array) -> Array:
        """As in the full measure, a multiple of a twin's error. Tensor cores need that."""
        usual = np.median(errors / np.maximum(terms, np.finfo(float).tiny))
        return np.asarray(np.minimum(_TWINS * usual * terms, 2 * near)[np.searchsorted(at, turned)])

    return passed_quickly(to_array(got), values.reshape(got.shape), room=room)


def _doubtful(got: Any, sums: Any, typical: Array) -> Array:
    """The positions at which `got` is not the rounded sum, or an ULP is as small as its error."""
    found = np.abs(sums.numpy()) < _NEAR / torch.finfo(got.dtype).eps * typical[:, None]
    found |= sums.to(got.dtype).view(torch.int16).numpy() != got.view(torch.int16).numpy()
    found.ravel()[:: found.size // _SAMPLE | 1] = True
    return np.flatnonzero(found)


def _in_float64(x: Any, weight: Any, bias: Any, rows: Array, columns: Array) -> tuple[Array, Array]:
    """These elements, and the L2 norm of each one's terms."""
    batches = (torch.from_numpy(at).split(_BATCH // x.shape[1] + 1) for at in (rows, columns))
    products = (
        x.index_select(0, i).double().mul_(weight.index_select(0, j))
        for i, j in zip(*batches, strict=True)
    )
    sums, norms = map(torch.cat, zip(*((p.sum(1), p.norm(dim=1)) for p in products), strict=True))
    return (sums if bias is None else sums + bias[columns]).numpy(), norms.numpy()
