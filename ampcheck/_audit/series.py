"""How often a check calls its kernel, and on which values."""

import math
import os
from dataclasses import dataclass

from ampcheck._audit.plan import Check
from ampcheck._backends.registry import traits_of
from ampcheck._errors import InputError
from ampcheck._oracle.reference import Reference
from ampcheck._results import BATCH_INVARIANT, DETERMINISTIC
from ampcheck._worker.messages import Step

OWN, PERTURBED, INTERLEAVED = Step.OWN, Step.PERTURBED, Step.INTERLEAVED

# A library's own op is called again only on cases of up to this many elements.
_SMALL = 2**17
_MEDIUM = 2**19  # from here on, a user's kernel is called less often
_REQUIRED_CALLS, _REQUIRED_ROWS = 8, 32

# Estimated seconds that Triton's interpreter may spend on a case's forward calls, and again on its
# backward ones. The example of a comparison gets more, since all else varies it.
_SECONDS, _SECONDS_IF_EXAMPLE = 2.0, 20.0
_EFFORT = "AMPCHECK_TRITON_EFFORT"


@dataclass(frozen=True)
class Series:
    forward: tuple[Step, ...] = (OWN,)
    backward: tuple[Step, ...] = (OWN,)
    rows: int = 0  # that are run alone, forward
    gradient_rows: int = 0  # how many of them are also run backward
    freezes: bool = False  # whether backward also runs with some of the inputs frozen


# Perturbed inputs come first, so that a result left over from them is the one that is judged.
# They come again last, which shows whether the first call of all was right: twice, so that a fault
# in every nth call cannot hide in them.
_USERS = Series(
    (PERTURBED, OWN, OWN, PERTURBED, PERTURBED),
    (PERTURBED, OWN, INTERLEAVED, PERTURBED, PERTURBED),
    4,
    1,
    freezes=True,
)
_USERS_IF_MEDIUM = Series(
    (PERTURBED, OWN, PERTURBED), (PERTURBED, INTERLEAVED, PERTURBED), 1, freezes=True
)
_USERS_IF_LARGE = Series((PERTURBED, OWN, PERTURBED), (INTERLEAVED,))
_LIBRARIES = Series((OWN, OWN), (OWN, OWN), 1)


def is_users_code(check: Check, backend: str) -> bool:
    """A plugin's ops and a PyTorch reference that stands in for a kernel count too."""
    stands_in = check.case.op.in_pytorch and not check.case.origin
    return bool(check.kernel or check.kernel_grad or stands_in or not traits_of(backend).transport)


def interpreted_seconds(check: Check) -> float:
    if check.spec.command and not (check.case.is_variation or check.case.seconds):
        return seconds_for_an_example()
    return _effort() * (check.case.seconds or _SECONDS)


def seconds_for_an_example() -> float:
    return _effort() * _SECONDS_IF_EXAMPLE


def _effort() -> float:
    try:
        effort = float(text := os.environ.get(_EFFORT) or "1")
    except ValueError:
        effort = math.nan
    if not effort > 0:
        raise InputError(f"{_EFFORT} must be a positive number, and is {text!r}")
    return effort


def series_for(check: Check, reference: Reference, backend: str) -> Series:
    if not is_users_code(check, backend):
        is_cheap = reference.size <= _SMALL and not traits_of(backend).compiles
        usual = _LIBRARIES if is_cheap else Series()
    elif check.case.is_variation:  # its example shows what one call leaves to the next
        usual = Series()
    elif reference.is_large:
        usual = _USERS_IF_LARGE
    else:
        usual = _USERS if reference.size <= _MEDIUM else _USERS_IF_MEDIUM
    again = (OWN,) * _REQUIRED_CALLS if DETERMINISTIC in check.required else ()
    rows = (_REQUIRED_ROWS, _REQUIRED_ROWS // 4) if BATCH_INVARIANT in check.required else None
    rows = rows or (usual.rows, usual.gradient_rows)
    return Series(usual.forward + again, usual.backward + again, *rows, usual.freezes)
