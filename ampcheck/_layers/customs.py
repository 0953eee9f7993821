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
from ampcheck._oracle.pytorch.attention import ATTENTION, eager_attention
from ampcheck._oracle.pytorch.reference import TorchReference
from ampcheck._oracle.pytorch.runs import tensors_for
from ampcheck._results import Finding, Reason, Status, Verdict
from ampcheck._tensors import gradient_name, named_outputs
from ampcheck._torch.compiler import eagerly
from ampcheck._torch.flags import full_fp32
from ampcheck._torch.tensors import to_array


def customary(
    formula: Formula,
    reference: TorchReference,
    got: Mapping[str, Array],
    failed: dict[str, Verdict],
) -> Iterator[tuple[str, Finding]]:
    """Each of the `failed` tensors that a custom explains, with the finding that says so."""
    watch = _Attention(is_eager=False)
    try:
        with watch:
            own = _as_pytorch_runs_it(formula, reference)
    except NotImplementedError:  # PyTorch has no kernel for this dtype here
        own = {}
    if watch.is_used:
        eager = formula.reference(reference.wrt or (), lambda: _Attention(is_eager=True))
        for name, verdict in judged(eager, {name: got[name] for name in failed}).items():
            if verdict.status is not Status.FAIL:
                yield name, Finding.of(Reason.EAGER_ATTENTION)
    for name, theirs in judged(reference, {x: own[x] for x in failed if x in own}).items():
        if theirs.reason is failed[name].reason and _is_no_worse(failed[name], theirs):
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
    """Notes whether the code uses fused attention, and may write that out step by step."""

    def __init__(self, is_eager: bool) -> None:
        super().__init__()
        self.is_used, self._is_eager = False, is_eager

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is ATTENTION:
            self.is_used = True
            function = eager_attention if self._is_eager else function
        return function(*args, **kwargs or {})
