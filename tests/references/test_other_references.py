"""Control flow, precision flags, and ops that trust the dtypes that they are given."""

import pytest
import torch
from reference_tools import BF16, PASS, failing, randn, rows_of, statuses
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as mapped
from torch._higher_order_ops.scan import scan
from torch.backends import cuda, cudnn
from torch.utils.checkpoint import checkpoint


def cubed(x):
    start = torch.tensor(1), x.float()
    return torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * x), start)[1]


def running_sum(x):
    return scan(lambda total, row: (total + row, total + row), torch.zeros(32), x.float())[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "formula"),
    [
        (lambda x: torch.cond(x.sum() < 1e3, torch.sin, torch.cos, (x,)), torch.sin),
        (cubed, lambda x: x**3),
        (running_sum, lambda x: x.cumsum(0)),
        (lambda x: associative_scan(torch.add, x, 0, False, "generic"), lambda x: x.cumsum(0)),
        (lambda x: mapped(lambda row: row.softmax(0), x), lambda x: x.softmax(1)),
        (torch.vmap(lambda row: row.relu() * row.amax()), lambda x: x.relu() * x.amax(1, True)),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), torch.sin),
        (lambda x: (x.to(torch.complex64) * x.cfloat() * 1j).imag, torch.square),
    ],
    ids=["cond", "while_loop", "scan", "associative_scan", "map", "vmap", "checkpoint", "complex"],
)
def test_steps_that_are_no_plain_ops_on_real_numbers(reference, formula):
    def rounded(function):
        return lambda x: function(x).to(BF16)

    x, reference = randn(8, 32, grad=True), rounded(reference)
    assert statuses(rounded(lambda x: formula(x.double())), reference, x) == PASS
    faulty = rounded(lambda x: formula(x.double()) * 1.03)
    assert failing(faulty, reference, x) == {"out", "grad:x"}


def precisions():
    owners = torch.backends, cuda.matmul, cudnn, cudnn.conv, torch.backends.mkldnn.matmul
    older = cudnn.allow_tf32, cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()
    return [each.fp32_precision for each in owners], older


def without_cudnn(x):
    with cudnn.flags(enabled=False):
        return x @ x


def with_flags_put_back(x):
    before = cudnn.allow_tf32, cuda.matmul.allow_tf32
    cudnn.allow_tf32 = cuda.matmul.allow_tf32 = False
    out = x @ x
    cudnn.allow_tf32, cuda.matmul.allow_tf32 = before
    return out


def with_flags_left_on(x):
    torch.set_float32_matmul_precision("medium")
    torch.backends.fp32_precision = "tf32"
    assert (torch.get_float32_matmul_precision(), cudnn.conv.fp32_precision) == ("highest", "ieee")
    return x @ x


@pytest.fixture(params=[False, True])
def _with_and_without_tf32(request):
    cuda.matmul.allow_tf32 = request.param
    yield
    cuda.matmul.allow_tf32, cuda.matmul.fp32_precision = False, "none"


@pytest.mark.usefixtures("_with_and_without_tf32")
@pytest.mark.parametrize("reference", [without_cudnn, with_flags_put_back, with_flags_left_on])
def test_a_reference_may_use_the_older_tf32_flags(reference):
    def in_tf32(x):
        cut = (x.view(torch.int32) & -(1 << 13)).view(torch.float32)
        return cut @ cut

    x, before = randn(32, 32, dtype=torch.float32), precisions()
    assert statuses(lambda x: (x.double() @ x.double()).float(), reference, x) == PASS
    assert failing(in_tf32, reference, x) == {"out"}
    assert precisions() == before


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize(
    "norm",
    [
        lambda *x: torch.native_batch_norm(*x, True, 0.1, 1e-5),
        lambda *x: torch.ops.aten.native_batch_norm.default(*x, True, 0.1, 1e-5),
        lambda *x: torch.ops.aten._native_batch_norm_legit(*x, True, 0.1, 1e-5),
        lambda *x: torch.ops.aten._batch_norm_with_update(*x, 0.1, 1e-5)[:3],
    ],
)
def test_batch_norms_that_return_their_statistics(norm, dtype):
    def faulty(x, *rest):
        return norm(x.flip(0), *rest)

    vectors = randn(5, dtype=dtype, grad=True), *(randn(5, dtype=dtype).abs() for _ in range(3))
    args = randn(5, 5, 5, grad=True), *vectors
    assert statuses(norm, norm, *args) == PASS
    assert "out" in failing(faulty, norm, *args)


def test_a_norms_backward_with_statistics_in_fp32():
    def reference(incoming, x, weight):
        mean, rstd = x.float().mean(-1, True), x.float().var(-1, False, True).rsqrt()
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(incoming, x, [32], mean, rstd, weight, None, [True, True, False])[:2]

    def kernel(incoming, x, weight, correction=0):
        with torch.enable_grad():
            x, weight = (each.double().requires_grad_() for each in (x, weight))
            out = (x - x.mean(-1, True)) / x.std(-1, correction=correction, keepdim=True) * weight
            of_x, of_weight = torch.autograd.grad(out, (x, weight), incoming.double())
        return of_x.to(BF16), of_weight.float()

    args = randn(8, 32), randn(8, 32), randn(32, dtype=torch.float32)
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda *x: kernel(*x, 1), reference, *args) == {"out", "out:1"}


def test_a_wider_tensor_scattered_into_a_narrow_one():
    def kernel(cache, new, at=2):
        return torch.cat([cache[:at], new.to(BF16), cache[at + 2 :]])

    def reference(cache, new):
        return cache.slice_scatter(new, 0, 2, 4)

    args = randn(8, 32), randn(2, 32, dtype=torch.float32)
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda *x: kernel(*x, 3), reference, *args) == {"out"}


def test_a_gradient_of_zeros_without_memory():
    def function(x, y):
        return x.sgn() * y

    assert statuses(function, function, randn(8, 32, grad=True), randn(8, 32)) == PASS


def test_a_sparse_step_inside():
    def reference(x, y):
        return torch.sparse.mm((x.to_sparse() * 2).float(), y.float()).to(BF16)

    args = randn(8, 32).relu(), randn(32, 8)
    assert statuses(lambda x, y: 2 * x @ y, reference, *args) == PASS
    assert failing(torch.mm, reference, *args) == {"out"}


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: x.view(dtype=torch.int16).sum(), "reinterprets a float's bits"),
        (lambda x: torch.from_dlpack(x) * 2, "leaves PyTorch"),
    ],
)
def test_no_way_to_the_bits_of_the_float64_run_is_open(reference, words):
    with pytest.raises(ValueError, match=words):
        rows_of(reference, reference, randn(8, 32))
