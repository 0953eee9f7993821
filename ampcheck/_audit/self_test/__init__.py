"""`doctor --self-test`: audits kernels whose verdicts are known, just as a user's are audited."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck._audit.plan import Check, Target, plan
from ampcheck._audit.selection import Selection
from ampcheck._machine import LIBRARY_DEFAULT
from ampcheck._results import Reason, Result
from ampcheck._results.self_test import Trial
from ampcheck._tensors import OUT, gradient_name

_SPEC = str(Path(__file__).with_name("softmax.yaml"))
_GRADIENT = gradient_name("x")
_BOTH_DTYPES = ("long", "short")


@dataclass(frozen=True)
class _Known:
    """A kernel, by the name of its function, and the verdict that it must get."""

    function: str
    about: str
    cases: tuple[str, ...]
    # By tensor: None for a pass, or the reason for which it must fail.
    verdicts: Mapping[str, str | None]


_SOUND = _Known("sound", "a sound kernel", (*_BOTH_DTYPES, "transposed", "large"), {OUT: None})
_DROPS_LAST = _Known(
    "drops_last", "a dropped element", (*_BOTH_DTYPES, "large"), {OUT: Reason.OVER_BUDGET}
)
_FORWARD = (_SOUND, _DROPS_LAST)
_BACKWARD = (
    replace(_SOUND, verdicts={OUT: None, _GRADIENT: None}),
    _DROPS_LAST,
    _Known(
        "wrong_backward", "a wrong backward", ("long",), {OUT: None, _GRADIENT: Reason.OVER_BUDGET}
    ),
)
_WRITES_OUTSIDE = _Known(
    "writes_outside", "a write outside", ("short",), {OUT: Reason.WROTE_OUTSIDE}
)
_MEMORY = (
    _WRITES_OUTSIDE,
    _Known("reads_unwritten", "a read of unwritten memory", ("short",), {OUT: Reason.NOT_FINITE}),
    _Known("caches_by_shape", "a stale cache", ("short",), {OUT: Reason.OVER_BUDGET}),
)

# By backend: its module in `kernels/`, and the functions there. Others have no self-test.
_KERNELS = {
    "builtin": ("arrays", _FORWARD + _MEMORY),
    "numpy": ("arrays", _FORWARD + _MEMORY),
    "cupy": ("arrays", _FORWARD + _MEMORY),
    "torch": ("pytorch", _BACKWARD + _MEMORY),
    "torchao": ("pytorch", _FORWARD),
    "triton": ("triton_", (*_FORWARD, _WRITES_OUTSIDE)),
    "jax": ("jax_", _BACKWARD),
    "jax-jit": ("jax_", _BACKWARD),
    "paddle": ("pytorch", _BACKWARD),
    "onnxruntime": ("ort", _FORWARD),
}


def checks_for(targets: Sequence[Target], timeout: float) -> list[Check]:
    """A backend's places share each check, and so its reference."""
    checks = []
    for backend in dict(targets):
        places = [place for name, place in targets if name == backend]
        where = Selection([_SPEC], (), places, [backend], threads=LIBRARY_DEFAULT, timeout=timeout)
        for kernel, known in _kernels_of(backend):
            checks += plan(replace(where, kernel=kernel, cases=known.cases))
    return checks


def trials_of(target: Target, results: Collection[Result]) -> list[Trial]:
    """Each verdict that is due, with the result that should hold it. Empty without a self-test."""
    own = {(r.kernel, r.case, r.tensor): r for r in results if (r.backend, r.place) == target}
    return [
        Trial(known.about, reason, own.get(key))
        for kernel, known in _kernels_of(target[0])
        for case in known.cases
        for tensor, reason in known.verdicts.items()
        if (key := (kernel, case, tensor)) != (kernel, "large", _GRADIENT)  # it is forward only
    ]


def _kernels_of(backend: str) -> Iterator[tuple[str, _Known]]:
    module, kernels = _KERNELS.get(backend, ("", ()))
    return ((f"{__name__}.kernels.{module}:{known.function}", known) for known in kernels)
