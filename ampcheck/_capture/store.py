"""Turns a tensor into a spec's source of values: the real ones if they fit, else statistics."""

import hashlib
import io
import math
from typing import Any

import numpy as np
import torch

from ampcheck._capture.folder import TENSORS
from ampcheck._capture.record import Options
from ampcheck._formats import widen
from ampcheck._torch.tensors import to_array

_INLINE = 8  # elements; these are written into the spec
_QUANTILES = 32
_SAMPLE = 2**16


class Store:
    def __init__(self, files: dict[str, bytes], options: Options) -> None:
        self._files, self._options = files, options
        self._used = 0

    def real(self, x: Any) -> dict[str, Any] | None:
        """A source of the tensor's own values, or None if there is no room for them."""
        if x.numel() <= _INLINE:
            return {"values": x.flatten().tolist()}
        # Random indices and masks are poor substitutes, so only the disk limit applies to them.
        limit = self._options.tensor_bytes if x.is_floating_point() else self._options.disk_bytes
        if x.numel() * x.element_size() > limit:
            return None
        buffer = io.BytesIO()
        np.save(buffer, to_array(x.contiguous()), allow_pickle=False)
        content = buffer.getvalue()
        # One op's result is the next one's input, and is stored once.
        name = f"{TENSORS}/{hashlib.sha256(content).hexdigest()[:16]}.npy"
        if name not in self._files:
            if self._used + len(content) > self._options.disk_bytes:
                return None
            self._files[name] = content
            self._used += len(content)
        return {"file": name}

    def statistics(self, x: Any) -> dict[str, Any]:
        """A source of random values that stay within the tensor's range, and hold its extremes."""
        flat = x.flatten()
        if not x.is_floating_point() and x.dtype != torch.bool and flat.min() >= 0:
            return {"integers": [int(flat.min()), int(flat.max()) + 1]}
        if len(flat) > _SAMPLE:
            at = np.random.default_rng(0).integers(len(flat), size=_SAMPLE)
            flat = flat[torch.from_numpy(at).to(flat.device)]
        sample = np.sort(widen(to_array(flat)))
        sample = sample[~np.isnan(sample)]
        if not len(sample):
            return {"constant": math.nan}
        count = min(_QUANTILES, len(sample))
        quantiles = sample[(2 * np.arange(count) + 1) * len(sample) // (2 * count)]
        if not x.is_floating_point():  # a mask, or classes among which one is -100
            return {"values": quantiles.astype(int).tolist(), "shuffle": True}
        special = _extremes(x, float(quantiles[0]), float(quantiles[-1]))[: x.numel()]
        # Rounded to the dtype again, these digits give the same numbers.
        digits = 9 if x.dtype == torch.float32 else 5
        found = {"quantiles": quantiles.tolist(), "special": special}
        return {k: [float(f"{each:.{digits}g}") for each in v] for k, v in found.items() if v}

    def scale(self, x: Any) -> dict[str, Any]:
        """Normal values of the tensor's size, which fill any shape."""
        square = x.double().nan_to_num(0, 0, 0).square().sum() / max(x.numel(), 1)
        return {"normal": [0, float(f"{square.sqrt():.5g}")]}


def _extremes(x: Any, low: float, high: float) -> list[float]:
    """What lies beyond the outer quantiles: the finite extremes, the infinities and NaN."""
    finite = x.isfinite()
    odd = [] if finite.all() else [-math.inf, math.inf]
    ends = [each for each in odd if (x == each).any()]
    if finite.any():
        ends += map(float, (x[finite] if odd else x).aminmax())
    nans = [math.nan] if odd and x.isnan().any() else []
    return sorted({each for each in ends if not low <= each <= high}) + nans
