"""Checks what some of PyTorch's ops take on trust, and then read or write out of bounds.

The search learns what is valid by trying, so it would hand them just such arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ampcheck._torch.tensors import pytree


def require_safe(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises if the function of that name must not be called with these."""
    given = (*args, *kwargs.values())
    for part, is_safe in _CHECKS.items():
        if part in name and not is_safe(*given, **kwargs):
            raise ValueError(f"{name} does not take these arguments")


def _has_channels(x: Any, /, *others: Any, **_: Any) -> bool:
    vectors = (each for each in others if isinstance(each, torch.Tensor) and each.ndim == 1)
    return bool(x.numel()) and all(len(each) == x.shape[1] for each in vectors)


def _has_labels(scores: Any, labels: Any, frames: Any, lengths: Any, /, *_: Any, **kw: Any) -> bool:
    """A label is no blank, but the padding behind a row's labels may be."""
    frames, lengths = (torch.as_tensor(x, device=labels.device) for x in (frames, lengths))
    if labels.ndim == 2:
        labels = labels[torch.arange(labels.shape[1], device=labels.device) < lengths.view(-1, 1)]
    is_label = (labels >= 0) & (labels < scores.shape[-1]) & (labels != kw.get("blank", -1))
    return bool(scores.numel() and is_label.all() and frames.min() > 0 and lengths.min() >= 0)


def _has_entries(indices: Any, _: Any = None, size: Any = None, /, *__: Any, **___: Any) -> bool:
    indices = torch.as_tensor(indices)
    if not isinstance(size, tuple | list):
        return bool((indices >= 0).all())
    return all(((row >= 0) & (row < n)).all() for row, n in zip(indices, size, strict=False))


def _has_gates(gates: int, states: int) -> Callable[..., bool]:
    """A recurrent layer's weights have rows for each gate, but for an LSTM's projection."""

    def check(_: Any, /, *others: Any, **__: Any) -> bool:
        floats = [x for x in pytree.tree_leaves(others) if torch.is_tensor(x)]
        floats = [x for x in floats if x.is_floating_point()]
        width, hidden = floats[0].shape[-1], floats[states - 1].shape[-1]
        projection = (width, hidden) if width != hidden else None
        return all(len(x) == gates * hidden or x.shape == projection for x in floats[states:])

    return check


_CHECKS: dict[str, Callable[..., bool]] = {
    "batch_norm": _has_channels,
    "ctc_loss": _has_labels,
    "gru": _has_gates(3, states=1),
    "lstm": _has_gates(4, states=2),
    "sparse_coo_tensor": _has_entries,
}
