"""Faults that the interpreter sees whatever the values: each beside a sound kernel."""

import linecache
import pickle
import traceback

import pytest

from ampcheck._triton import KernelFault, Uninterpretable

pytestmark = pytest.mark.needs("triton", "torch")


def test_a_fault_raises_at_the_kernels_line_before_it_does_harm(kernels, launches):
    import torch

    launches.raises, x, out = True, torch.ones(100), torch.zeros(100)
    with pytest.raises(KernelFault, match="square_kernel writes outside out_ptr") as caught:
        kernels.square_kernel[(2,)](x, out, 100, "store", 64)
    fault, last = pickle.loads(pickle.dumps(caught.value)), traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.line) == ("square_kernel", "tl.store(out_ptr + at, y)")
    assert linecache.getline(fault.file, fault.line).strip() == last.line
    assert (fault.reason, out.sum()) == ("wrote_outside", 64)
    kernels.square_kernel[(2,)](x, out, 100, "", 64)
    assert out.sum() == 100


def test_what_cannot_be_interpreted_names_its_cause(kernels, launches):
    import torch

    with pytest.raises(Uninterpretable, match=r"It is at .*triton_kernels\.py:22") as caught:
        kernels.launcher("assembly")(torch.ones(4))
    assert "inline assembly" in pickle.loads(pickle.dumps(caught.value)).cause
