"""The search keeps to what the reference shows to be valid, and reaches what is."""

import functools

import pytest
import torch
from contracts import CONTRACTS
from score import judged


@pytest.mark.slow
@pytest.mark.parametrize("op", CONTRACTS)
def test_each_input_is_valid_and_the_telling_ones_are_reached(op):
    torch.manual_seed(0)
    reference, example, holds, telling = op()
    calls = []

    @functools.wraps(getattr(reference, "forward", reference))
    def kernel(*args, **kwargs):
        shown = str([getattr(x, "shape", x) for x in (*args, kwargs)])
        calls.append((shown, *(bool(each(*args, **kwargs)) for each in (holds, *telling))))
        return reference(*args, **kwargs)

    judged(kernel, reference, example, effort=0)
    before_the_search = 2 * len(calls)
    assert not judged(kernel, reference, example)[1]
    assert [shown for shown, is_valid, *_ in calls[before_the_search:] if not is_valid] == []
    reached = [any(each) for each in zip(*calls, strict=True)][2:]
    assert reached == [True] * len(telling)
