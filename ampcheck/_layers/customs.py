"""Ways in which people run the reference itself. To be as inexact as one is a `warn`.

`compare` fails a kernel for what PyTorch's own gets wrong too. Here the question is where two
models part, and a model must not fail against itself.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array
from ampcheck._layers.formula import Formula, judged
from ampcheck._layers.gradients import backward
from ampcheck._oracle.pytorch.attention import (
    ATTENTION,
    eager_attention,
    hidden_rows,
    with_plain_mask,
)
from ampcheck._oracle.pytorch.reference import TorchReference
from ampcheck._oracle.pytorch.runs import tensors_for
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._tensors import gradient_name, named_outputs
from ampcheck._torch.compiler import eagerly
from ampcheck._torch.flags import full_fp32
from ampcheck._torch.tensors import to_array

_SOFTMAXES = (torch.softmax, torch.Tensor.softmax, torch.nn.functional.softmax)


def customary(
    formula: Formula,
    reference: TorchReference,
    got: Mapping[str, Array],
    failed: dict[str, Verdict],
) -> Iterator[tuple[str, Finding]]:
    """Each of the `failed` tensors that a custom explains, with the finding that says so."""
    watch = _Attention(swaps=False)
    try:
        with watch:
            own = _as_pytorch_runs_it(formula, reference)
    except NotImplementedError:  # PyTorch has no kernel for this dtype here
        own = {}
    gross = {name: got[name] for name, x in failed.items() if x.status is Status.FAIL}
    if gross and (watch.is_fused or watch.hides_a_row):
        reason = Reason.MASKED_ROW if watch.hides_a_row else Reason.EAGER_ATTENTION
        other = formula.reference(reference.wrt or (), lambda: _Attention(swaps=True))
        for name, verdict in judged(other, gross).items():
            if verdict.status is not Status.FAIL:
                yield name, Finding.of(reason)
    for name, theirs in judged(reference, {x: own[x] for x in failed if x in own}).items():
        if theirs.reason is failed[name].reason and _is_no_worse(failed[name], theirs):
            yield name, Finding.of(Reason.AS_IN_PYTORCH)


def in_pytorchs_backward(
    reference: TorchReference, found: Mapping[str, Array], failed: Mapping[str, Verdict]
) -> Iterator[tuple[str, Finding]]:
    """The `failed` gradients whose error is in PyTorch's own backward, and in no code of the model.

    `found` has the model's gradients with each of PyTorch's ops computed in fp32.
    """
    for name, verdict in judged(reference, {x: found[x] for x in failed if x in found}).items():
        if verdict.status.severity < failed[name].status.severity:
            yield name, Finding.of(Reason.AS_IN_PYTORCH)


def _is_no_worse(one: Verdict, other: Verdict) -> bool:
    limits = (thresholds.PASS_NOISE[0], one.rel_l2, other.rel_l2), (1.0, one.max_abs, other.max_abs)
    return all(
        x is not None and y is not None and x <= most * y < torch.inf for most, x, y in limits
    )


def _as_pytorch_runs_it(formula: Formula, reference: TorchReference) -> dict[str, Array]:
    inputs, wrt = tensors_for(reference.inputs, {}, formula.device), reference.wrt or ()
    leaves = [inputs[name].requires_grad_() for name in wrt]
    with full_fp32(), eagerly():
        found = named_outputs(reference.op.formula(**inputs))
        pairs = [(found[name], x) for name, x in reference.cotangents.items()]
        found |= zip(map(gradient_name, wrt), backward(pairs, leaves), strict=True)
    return {name: to_array(x.to_dense()) for name, x in found.items() if x is not None}


class _Attention(TorchFunctionMode):  # type: ignore[misc]
    """Notes how the code attends. With `swaps`, fused attention acts as eager, and the reverse."""

    def __init__(self, swaps: bool) -> None:
        super().__init__()
        self.is_fused = self.hides_a_row = False
        self._swaps = swaps

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is ATTENTION:
            args, kwargs = with_plain_mask(args, kwargs)
            mask, self.is_fused = args[3] if args[3:] else kwargs.get("attn_mask"), True
            if mask is not None:
                hidden = hidden_rows(mask) if mask.is_floating_point() else ~mask.any(-1)
                self.hides_a_row |= bool(hidden.any())
            return (eager_attention if self._swaps else function)(*args, **kwargs)
        result = function(*args, **kwargs)
        if function in _SOFTMAXES and args:
            dim = args[1] if args[1:] else kwargs.get("dim")
            hidden = hidden_rows(args[0], -1 if dim is None else dim)
            self.hides_a_row |= bool(hidden.any())
            return result.masked_fill(hidden, 0) if self._swaps else result
        return result
