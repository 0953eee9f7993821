"""A suite that has never heard of ampcheck. A comment gives detects, slack and accepts_zeros."""

import numpy as np
import numpy.testing as npt
import pytest
import torch
from helper import early, is_symmetric, require_close
from numpy import allclose
from torch.testing import assert_close as same

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WANTED = torch.tensor([1.0, -2.0, 4.0], device=DEVICE)
GOT = WANTED + torch.tensor([0.0, 1 / 64, 0.0], device=DEVICE)
A, B = GOT.cpu().numpy(), WANTED.cpu().numpy()


def test_pytorch():
    torch.testing.assert_close(GOT, WANTED, rtol=0, atol=0.5)  # 0.125 32 False
    same(GOT, WANTED, rtol=0.25, atol=1)  # 0.5 96 False
    same(WANTED.bfloat16(), WANTED.bfloat16())  # 0.0160025 inf False
    same({"a": [GOT / 64, WANTED]}, {"a": [WANTED / 64, WANTED]}, rtol=0, atol=1)  # 0.25 4096 False
    same(1.5, 1.0, rtol=1, atol=0)  # 1 2 True
    assert torch.allclose(GOT, WANTED, 0, 4)  # 1 256 True
    assert GOT.allclose(WANTED, rtol=0, atol=1)  # 0.25 64 False
    assert torch.isclose(GOT, WANTED, rtol=0, atol=2).all()  # 0.5 128 False
    assert early(GOT, WANTED, rtol=0, atol=1)  # 0.25 64 False
    same(0 * GOT, 0 * WANTED)  # inf inf True


def test_numpy():
    npt.assert_allclose(A, B, 0.125)  # 0.125 16 False
    np.testing.assert_array_almost_equal(A, B, decimal=0)  # 0.375 96 False
    assert allclose(A, B, rtol=0, atol=np.array([4, 4, 1]))  # 0.25 256 False
    assert np.allclose([np.inf, 2], [np.inf, 2], rtol=0, atol=8)  # 4 inf False
    require_close(A, B)  # 0.5 64 False


@pytest.mark.parametrize("scale", [1, 2**-10, 4])
def test_loosest_call(scale):
    same(GOT * scale, WANTED * scale, rtol=0, atol=0.5)  # 128 32768 True


def test_that_fails():
    assert torch.allclose(GOT, WANTED, rtol=0, atol=1 / 128)  # 0.001953125 0.5 False


def test_what_is_no_assertion_of_closeness():
    assert not torch.allclose(GOT, WANTED)
    with pytest.raises(AssertionError):
        same(GOT, WANTED)
    assert is_symmetric(torch.eye(2))
    same(torch.empty(0), torch.empty(0))


def test_what_cannot_be_measured():
    sparse = torch.eye(2).to_sparse()
    same(sparse, sparse)


def test_overrides_still_find_the_functions():
    class Agreeable:
        @classmethod
        def __torch_function__(cls, function, *_, **__):
            return {torch.allclose: "yes"}[function]

        def __array_function__(self, function, *_):
            return {np.allclose: "yes"}[function]

    assert torch.allclose(Agreeable(), WANTED) == np.allclose(Agreeable(), B) == "yes"


@pytest.mark.skipif(DEVICE == "cuda", reason="nothing is compiled under emulation")
def test_compilers_still_take_them():
    def near(x, y):
        return torch.isclose(x, y)

    assert torch.compile(near, backend="eager", fullgraph=True)(GOT, WANTED).sum() == 2
    assert torch.jit.script(near)(GOT, WANTED).sum() == 2
