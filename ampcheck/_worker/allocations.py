"""Makes the memory that a kernel allocates uninitialised hold NaN."""

import contextlib
import math
from collections.abc import Iterator

from ampcheck._layouts import INT32_RANGE, far_rows, strides_of
from ampcheck._numpy_memory import filled_numpy_arrays
from ampcheck._worker.messages import ALLOCATIONS, Call
from ampcheck.backend import Backend

_ALL_ONES = 0xFF  # NaN in every float format, and -1 as an integer


@contextlib.contextmanager
def filled_allocations(backend: Backend, call: Call) -> Iterator[None]:
    """Only for the user's code: a library's own ops are spared the extra pass over each result."""
    byte = 0 if ALLOCATIONS in call.zeroed else _ALL_ONES
    # A kernel that copies all the memory under huge strides is stopped before it fills the machine.
    most = INT32_RANGE - 1 if has_huge_strides(call) else math.inf
    with contextlib.ExitStack() as stack:
        # An exact run fills the memory itself, with its wide values.
        if (call.kernel or call.kernel_grad or call.in_pytorch) and not call.exact:
            stack.enter_context(filled_numpy_arrays(byte))
            stack.enter_context(backend.filled_allocations(byte, most))
        yield


def has_huge_strides(call: Call) -> bool:
    return any(
        far_rows(x.shape, strides_of(x.shape, call.layouts[name]))
        for name, x in call.values.items()
        if x.size and call.layouts.get(name, "contiguous") != "contiguous"
    )
