"""Scaled, grouped and widening products as references. The kernels multiply in float64."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from reference_tools import BF16, E4M3, PASS, failing, on_a_gpu, randn, rows_of, statuses
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
SWIZZLED = SwizzleType.SWIZZLE_32_4_4
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def operand(*shape, dtype=E4M3):
    if dtype is not FP4:
        return randn(*shape, dtype=dtype)
    return torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8).view(FP4)


def scales(*shape, dtype=torch.float32):
    return (2 ** (4 * torch.rand(shape) - 2)).to(dtype)


def dequantized(x, scale, tile=(1, 1)):
    if x.dtype is FP4:
        pairs = x.view(torch.uint8).cpu().numpy()
        codes = np.stack([pairs % 16, pairs // 16], -1).reshape(len(x), -1)
        x = torch.tensor(codes.view(ml_dtypes.float4_e2m1fn).astype(float), device=x.device)
    rows, columns = (torch.arange(n) // each for n, each in zip(x.shape, tile, strict=True))
    return x.double() * scale.double()[rows][:, columns]


def swizzled(scale):
    from torchao.prototype.mx_formats.utils import to_blocked

    return to_blocked(scale.view(torch.uint8)).view(scale.dtype)


def column_major(x):
    return x.T.contiguous().T


def by_tiles(scale):
    """128 by 128 scales as `F.scaled_mm` takes them, with garbage in the padding."""
    return functional.pad(scale, (0, -scale.shape[1] % 4), value=77).T


def accepted_by_pytorch(reference, *args):
    """Its shape functions hold the arguments to what CUDA takes."""
    return reference(*(x.to("meta") for x in args)).dtype is BF16


@pytest.mark.parametrize("rowwise", [False, True])
def test_the_public_scaled_mm(rowwise):
    def reference(x, y, a, b, bias):
        kind = ScalingType.RowWise if rowwise else ScalingType.TensorWise
        return functional.scaled_mm(x, y, a, kind, b, kind, bias=bias)

    def kernel(x, y, a, b, bias, late=False):
        product = x.double() @ y.double()
        return ((product + bias) * a * b if late else product * a * b + bias).to(BF16)

    given = (scales(16, 1), scales(1, 24)) if rowwise else (scales(), scales())
    args = operand(16, 32), operand(24, 32).T, *given, randn(24)
    assert statuses(kernel, reference, *args) == statuses(reference, reference, *args) == PASS
    assert failing(lambda *x: kernel(*x, late=True), reference, *args) == {"out"}


def block_scaled(left, right, public):
    def reference(x, y, a, b):
        if not public:
            a, b = (
                column_major(each) if height == 1 else each
                for each, height in ((a, left), (b, right))
            )
            return torch._scaled_mm(x, y.T, a, b.T, out_dtype=BF16)
        given = [
            (column_major(each), ScalingType.BlockWise1x128)
            if height == 1
            else (by_tiles(each), ScalingType.BlockWise128x128)
            for each, height in ((a, left), (b, right))
        ]
        return functional.scaled_mm(x, y.T, *given[0], *given[1])

    def kernel(x, y, a, b):
        return (dequantized(x, a, (left, 128)) @ dequantized(y, b, (right, 128)).T).to(BF16)

    rows, columns = (16 if each == 1 else 256 for each in (left, right))
    x, y = operand(rows, 384), operand(columns, 384)
    return kernel, reference, (x, y, scales(rows // left, 3), scales(columns // right, 3))


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize(("left", "right"), [(1, 128), (128, 1), (1, 1)])
def test_blocks_of_128(left, right, public):
    kernel, reference, args = block_scaled(left, right, public)
    assert accepted_by_pytorch(reference, *args)
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda x, y, a, b: kernel(x, y, a, b.roll(1, 1)), reference, *args) == {"out"}


@pytest.mark.slow
def test_block_scales_allow_for_fp8_tensor_cores_if_the_operands_have_one_shape():
    from held_out_quantized import tensor_core

    def on_h100(x, y, a, b):
        parts = zip(x.float().split(128, 1), y.float().split(128, 1), a.T, b.T, strict=True)
        return sum(tensor_core(u, v.T, promote=128) * s.outer(t) for u, v, s, t in parts)

    def reference(x, y, a, b):
        return torch._scaled_mm(x, y.T, a, b.T, out_dtype=torch.float32)

    x, y = (randn(32, 512).abs().to(E4M3) for _ in "xy")
    assert statuses(on_h100, reference, x, y, scales(32, 4), scales(32, 4)) == PASS


def microscaled(dtype, scale_dtype, block, form):
    def reference(x, y, a, b, whole):
        kind = ScalingType.BlockWise1x16 if block == 16 else ScalingType.BlockWise1x32
        if form == "plain":
            return functional.scaled_mm(x, y.T, a, kind, b, kind)
        a, b = swizzled(a), swizzled(b)
        if form == "older":
            return torch._scaled_mm(x, y.T, a, b, out_dtype=BF16)
        if form == "two levels":
            a, b, kind = [a, whole], [b, whole], [kind, ScalingType.TensorWise]
        return functional.scaled_mm(x, y.T, a, kind, b, kind, SWIZZLED, SWIZZLED)

    def kernel(x, y, a, b, whole):
        product = dequantized(x, a, (1, block)) @ dequantized(y, b, (1, block)).T
        return (product * (whole**2 if form == "two levels" else 1)).to(BF16)

    x, y = operand(144, 192, dtype=dtype), operand(48, 192, dtype=dtype)
    a, b = (scales(len(each), 192 // block, dtype=scale_dtype) for each in (x, y))
    return kernel, reference, (x, y, a, b, torch.tensor(0.3))


MICROSCALED = [
    (E4M3, E8M0, 32, "older"),
    (E4M3, E8M0, 32, "public"),
    (E4M3, E8M0, 32, "plain"),
    (FP4, E8M0, 32, "public"),
    (FP4, E4M3, 16, "older"),
    (FP4, E4M3, 16, "two levels"),
]


@pytest.mark.slow
@pytest.mark.needs("torchao")
@pytest.mark.parametrize("recipe", MICROSCALED, ids=str)
def test_mx_and_nvfp4(recipe):
    def faulty(x, y, a, *rest):
        return kernel(x, y, torch.cat([a[:-1].float(), a[:1].float()]), *rest)

    kernel, reference, args = microscaled(*recipe)
    assert statuses(kernel, reference, *args) == PASS
    assert failing(faulty, reference, *args) == {"out"}


def test_scales_that_do_not_fit_are_named():
    def reference(x, y, a, b):
        return torch._scaled_mm(x, y.T, a, b.T, out_dtype=BF16)

    x = operand(16, 512)
    with pytest.raises(ValueError, match=r"\[16, 3\] scales, which do not fit .* 512 terms"):
        rows_of(reference, reference, x, x.clone(), scales(16, 3), scales(16, 4))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, on_a_gpu])])
@pytest.mark.parametrize("dtype", [E4M3, BF16, None])
def test_scale_result_means_what_pytorch_does_with_it(device, dtype):
    def reference(x, y, one, scale):
        return torch._scaled_mm(x, y.T, one, one, scale_result=scale, out_dtype=dtype)

    def faulty(*args):
        return (reference(*args).float() * 4).to(dtype or E4M3)

    args = [x.to(device) for x in (operand(16, 32), operand(16, 32), *torch.tensor([1.0, 4.0]))]
    assert statuses(reference, reference, *args) <= {"pass", "unsupported"}
    assert failing(faulty, reference, *args) == {"out"}


def test_the_aten_form_and_out():
    def reference(x, y, a, out):
        torch.ops.aten._scaled_mm.out(x, y.T, a, a, out_dtype=BF16, out=out)

    def kernel(x, y, a, out, power=2):
        out.copy_(x.double() @ y.double().T * a**power)

    args = operand(16, 32), operand(16, 32), torch.tensor(0.3), randn(16, 16)
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda *x: kernel(*x, power=1), reference, *args) == {"out:out"}


def test_int8_weights():
    def kernel(x, weight, scale):
        return (x.double() @ weight.double().T * scale).to(BF16)

    weight = torch.randint(-128, 128, (16, 64), dtype=torch.int8)
    args, reference = (randn(8, 64), weight, scales(16).to(BF16)), torch._weight_int8pack_mm
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda x, w, s: kernel(x, w.byte(), s), reference, *args) == {"out"}


def in_groups(x, y, offs):
    """By masks, where the reference cuts."""
    x, y = x.double(), y.double()
    if offs is None:
        return (x @ y).to(BF16)
    length = {(2, 3): len(x), (3, 2): y.shape[1], (2, 2): len(y)}[x.ndim, y.ndim]
    group = torch.bucketize(torch.arange(length), offs, right=True)
    member = (group == torch.arange(len(offs))[:, None]).double()
    spelling = {(2, 3): "gm,mk,gkn->mn", (3, 2): "gn,gmk,kn->mn", (2, 2): "gk,mk,kn->gmn"}
    return torch.einsum(spelling[x.ndim, y.ndim], member, x, y).to(BF16)


def grouped(x, y, offs):
    return functional.grouped_mm(x, y, offs=offs)


GROUPED = [((32, 16), (3, 16, 24)), ((3, 24, 16), (16, 32)), ((16, 32), (32, 24))]


@pytest.mark.parametrize(("left", "right"), GROUPED)
def test_grouped_products_and_their_gradients(left, right):
    x, y = randn(*left, grad=True), randn(*right, grad=True)
    args = x, y, torch.tensor([8, 8, 32], dtype=torch.int32)
    assert statuses(in_groups, grouped, *args) == statuses(grouped, grouped, *args) == PASS
    found = failing(lambda x, y, offs: in_groups(x, y, offs + 1), grouped, *args)
    assert found == {"out", "grad:x", "grad:y"}


def test_groups_of_one_size():
    args = randn(2, 8, 16), randn(2, 16, 8), None
    assert statuses(in_groups, torch._grouped_mm, *args) == PASS
    assert failing(lambda x, y, _: x @ y[0], torch._grouped_mm, *args) == {"out"}


def test_rows_past_the_last_group_may_be_left_alone_or_zero():
    args = randn(32, 16), randn(2, 16, 24), torch.tensor([8, 24], dtype=torch.int32)
    assert statuses(grouped, grouped, *args) == statuses(in_groups, grouped, *args) == PASS
    assert failing(lambda x, y, offs: in_groups(x, y, offs - 1), grouped, *args) == {"out"}


def test_offsets_that_fall_are_refused():
    with pytest.raises(ValueError, match="`offs` of its grouped product do not rise"):
        rows_of(in_groups, grouped, randn(32, 16), randn(2, 16, 24), torch.tensor([9, 8]).int())


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize(("left", "right"), GROUPED)
def test_grouped_products_with_scales_per_row(left, right, public):
    def reference(x, y, a, b, offs):
        if not public:
            return torch._scaled_grouped_mm(x, y, a, b, offs, out_dtype=BF16)
        kind = ScalingType.RowWise
        return functional.scaled_grouped_mm(x, y, a, kind, b, kind, offs=offs)

    def kernel(x, y, a, b, offs):
        if x.ndim == y.ndim:
            masks = torch.bucketize(torch.arange(len(y)), offs, right=True) == groups[:, None]
            product = (x.double() * masks[:, None]) @ y.double()
            return (product * a.view(3, -1, 1) * b.view(3, 1, -1)).to(BF16)
        return in_groups(x.double() * a[..., None], y.double() * b[..., None, :], offs)

    x, y, groups = operand(*left), operand(*right).mT.contiguous().mT, torch.arange(3)
    a, b = scales(*x.shape[:-1]), scales(*y.mT.shape[:-1])
    if x.ndim == y.ndim:
        a, b = scales(3 * len(a)), scales(3 * len(b))
    args = x, y, a, b, torch.tensor([16, 16, 32], dtype=torch.int32)
    assert public or accepted_by_pytorch(reference, *args)
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda x, y, a, *z: kernel(x, y, a.roll(1), *z), reference, *args) == {"out"}


@pytest.mark.slow
@pytest.mark.needs("torchao")
@pytest.mark.parametrize("along", ["rows", "depth"])
def test_grouped_products_with_mx_scales(along):
    from torchao.prototype.moe_training.kernels.mxfp8 import quant

    x, a = operand(160, 256), scales(160, 8, dtype=E8M0)
    if along == "rows":
        y, b, edges = operand(2, 48, 256), scales(2, 48, 8, dtype=E8M0), [0, 16, 160]
        offs = torch.tensor(edges[1:], dtype=torch.int32)
        stored = quant.torch_to_blocked_2d_M_groups(a, offs)[0]
        stored = stored, quant.torch_to_blocked_per_group_3d(b)
        rows, weights = dequantized(x, a, (1, 32)), map(dequantized, y, b, [(1, 32)] * 2)
        pairs = zip(itertools.pairwise(edges), weights, strict=True)
        expected = torch.cat([rows[start:end] @ w.T for (start, end), w in pairs])
    else:
        y, b, edges = operand(48, 256), scales(48, 8, dtype=E8M0), [0, 96, 256]
        offs = torch.tensor(edges[1:], dtype=torch.int32)
        stored = [quant.torch_to_blocked_2d_K_groups(each, offs // 32)[0] for each in (a, b)]
        u, v = dequantized(x, a, (1, 32)), dequantized(y, b, (1, 32))
        expected = torch.stack([u[:, i:j] @ v[:, i:j].T for i, j in itertools.pairwise(edges)])

    def reference(x, y, a, b):
        return torch._scaled_grouped_mm(x, y.mT, a, b, offs, out_dtype=BF16)

    assert statuses(lambda *_: expected.to(BF16), reference, x, y, *stored) == PASS
    assert failing(lambda *_: (expected * 1.02).to(BF16), reference, x, y, *stored) == {"out"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, on_a_gpu])])
@pytest.mark.parametrize(
    ("reference", "formula"),
    [
        (lambda c, a, b: torch.mm(a, b, out_dtype=torch.float32), lambda c, a, b: a @ b),
        (lambda c, a, b: torch.bmm(a[None], b[None], torch.float32)[0], lambda c, a, b: a @ b),
        (
            lambda c, a, b: torch.addmm(c, a, mat2=b, out_dtype=torch.float32, beta=2),
            lambda c, a, b: 2 * c + a @ b,
        ),
        (
            lambda c, a, b: torch.ops.aten.baddbmm.dtype(c, a[None], b[None], torch.float32)[0],
            lambda c, a, b: c + a @ b,
        ),
    ],
)
def test_products_that_return_fp32(reference, formula, device):
    def kernel(*args):
        return formula(*(x.float() for x in args))

    shapes = (16, 24), (16, 64), (64, 24)
    args = [randn(*shape, dtype=torch.float16, device=device) for shape in shapes]
    assert statuses(kernel, reference, *args) == PASS
    assert failing(lambda *x: kernel(*x) * 1.002, reference, *args) == {"out"}
    assert [row["reason"] for row in rows_of(formula, reference, *args)] == ["wrong_dtype"]


@pytest.mark.gpu
@on_a_gpu
@pytest.mark.parametrize(
    ("make", "recipe"),
    [(block_scaled, (*tiles, public)) for tiles in ((1, 128), (1, 1)) for public in (False, True)]
    + [(microscaled, recipe) for recipe in MICROSCALED if "plain" not in recipe],
)
def test_a_card_reads_block_scales_as_the_reference_does(make, recipe):
    _, reference, args = make(*recipe)
    args = [x.cuda() for x in args]
    try:
        reference(*args)
    except (RuntimeError, ValueError) as error:
        pytest.skip(f"this card lacks the recipe: {error}")
    assert statuses(reference, reference, *args) == PASS
