"""Each shortcut that makes an audit quicker gives what the plain way gives."""

import abc
import gc
import math
import types

import numpy as np
import pytest
import torch
from small_models import (
    IDS,
    Model,
    calls_with,
    models,
    rows_of,
    scale_output,
    spoil_backward,
    without_quick_passes,
)
from torch import nn

from ampcheck._judge import pooling
from ampcheck._judge.groups import groups_of
from ampcheck._layers.scenes import Value, leaves, mapped
from ampcheck._oracle.pytorch import exact, weights

X = torch.randn(16, 32, generator=torch.Generator().manual_seed(1)).bfloat16()


def both_ways(monkeypatch, *args, **options):
    """The rows, which must be the same in every figure with the shortcuts and without."""
    monkeypatch.setattr(weights, "_LARGE", 1)
    without_quick_passes(monkeypatch)
    quick = rows_of(*args, **options)
    monkeypatch.setattr(weights, "_LARGE", math.inf)
    monkeypatch.setattr(pooling.Errors, "are_ideal", False)
    assert list(quick) == list(rows_of(*args, **options))
    return quick


@pytest.mark.parametrize(
    ("dtype", "name", "plant"),
    [
        (torch.bfloat16, None, None),
        (torch.float32, None, None),
        (torch.bfloat16, "blocks.0.mlp.act", scale_output),
        (torch.float16, "blocks.0.mlp.down", scale_output),
        (torch.bfloat16, "blocks.0.attention.qkv", spoil_backward),
    ],
)
def test_shortcuts_change_no_row(dtype, name, plant, monkeypatch):
    model, reference = models(dtype, lambda: Model(depth=1))
    if plant:
        plant(model.get_submodule(name))
    rows = both_ways(monkeypatch, model, reference, IDS, grad=plant is spoil_backward)
    assert calls_with(rows, "fail", "error") == [name] * bool(plant)


def test_errors_as_large_as_the_ideal_ones_are_not_taken_for_them(monkeypatch):
    """Each sum is a tie. Half of them round up, and a kernel that rounds all down is biased."""

    class Add(nn.Module):
        def forward(self, x):
            return x + 2**-8

    x, model = (1 + torch.arange(4096) % 128 / 128).bfloat16().view(64, 64), Add()
    model.forward = torch.clone
    seen, real = [], pooling.Errors.are_ideal
    spy = property(lambda self: seen.append(real.__get__(self)) or seen[-1])
    monkeypatch.setattr(pooling.Errors, "are_ideal", spy)
    without_quick_passes(monkeypatch)
    rows_of(Add(), Add(), x)
    assert set(seen) == {True}
    seen.clear()
    (row,) = both_ways(monkeypatch, model, Add(), x)
    assert set(seen) == {False}
    assert row["noise"] == 1
    assert row["gain"] < 0


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_a_weight_is_widened_under_a_transform_too(transform, monkeypatch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(32, 32))

        def forward(self, x):
            return transform(lambda y: (y @ self.weight).sum())(x)

    rows = both_ways(monkeypatch, *models(make=Net), X)
    assert [row["status"] for row in rows] == ["pass"]


@pytest.mark.parametrize("name", [None, "embed", "blocks.0.attention.qkv", "head"])
def test_a_large_weight_is_never_widened_whole(name, monkeypatch):
    model, reference = models(make=lambda: Model(depth=1))
    if name:
        scale_output(model.get_submodule(name))
    without_quick_passes(monkeypatch)
    whole, widened, real = rows_of(model, reference, IDS), [], exact.wide_copy
    monkeypatch.setattr(weights, "_PART", 1)
    monkeypatch.setattr(weights, "_LEAST_ROWS", 1)
    monkeypatch.setattr(exact, "wide_copy", lambda x, to: widened.append(x.ndim) or real(x, to))
    rows = rows_of(model, reference, IDS)
    assert calls_with(rows, "fail", "error") == [name] * bool(name)
    assert name or set(widened) == {1}
    # Sums in another order may round the other way in the reference's own run.
    for figure, margin in (("rel_l2", 1e-12), ("max_abs", 1e-12), ("inherited_error", 1e-3)):
        expected = pytest.approx([x[figure] for x in whole], abs=margin)
        assert [x[figure] for x in rows] == expected


def test_a_write_to_a_large_weight_reaches_its_layer(monkeypatch):
    class Net(nn.Linear):
        def forward(self, x):
            self.weight.neg_()
            found = super().forward(x)
            self.weight.neg_()
            return found

    monkeypatch.setattr(weights, "_PART", 1)
    assert [row["status"] for row in rows_of(*models(make=lambda: Net(32, 8)), X)] == ["pass"]


def test_a_write_to_one_of_two_equal_inputs_leaves_the_other():
    class Child(nn.Module):
        def forward(self, a, b):
            return a.mul_(2) * b

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.second, self.child = torch.clone, Child()

        def forward(self, x):
            return self.child(x, self.second(x))

    model = Parent()
    model.second, model.child.forward = lambda x: x, lambda a, b: b.clone() * a.mul_(2)
    rows = rows_of(model, Parent(), X)
    assert [x["status"] for x in rows if (x["case"], x["tensor"]) == ("child", "out")] == ["pass"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "view",
    [lambda x: x, torch.t, lambda x: x[1:], lambda x: x[:, ::2], lambda x: x[:1].expand_as(x)],
)
def test_a_wide_copy_is_pytorchs_own_cast(view, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    x = view(every.repeat(33).view(-1, 1024))
    got, expected = weights.wide_copy(x, dtype), x.to(dtype)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert got.data_ptr() % 64 == 0


@pytest.mark.parametrize(
    "rows", [(0, 43), (42, 85), (8, 24), (3, 7), (6, 10), (5, 16), (120, 128)], ids=str
)
@pytest.mark.parametrize("columns", [(0, 200), (7, 150)], ids=str)
def test_boxes_that_a_block_cuts_have_the_sums_of_their_elements(rows, columns):
    (top, bottom), (left, right) = rows, columns
    corner, shape = (1, top, left), (2, bottom - top, right - left)
    terms = np.random.default_rng(0).integers(-99, 99, (2, *shape)).astype(np.float32)
    for each in groups_of((3, 128, 200)).partitions:
        along = zip(np.indices(shape), corner, each.widths, strict=True)
        boxes = np.ravel_multi_index([(at + start) // n for at, start, n in along], each.counts)
        expected = [[x[boxes == box].sum() for box in np.unique(boxes)] for x in terms]
        assert each.sums(terms, corner).tolist() == expected


class Plain(abc.ABC):  # noqa: B024  (as the caches of transformers are)
    def __setattr__(self, name, value):
        raise AttributeError("it is frozen")


class Slotted(Plain):
    __slots__ = ("keys",)
    __setattr__ = object.__setattr__


class Shared(Plain):
    def __copy__(self):
        return self


@pytest.mark.parametrize("kind", [Plain, Slotted, Shared, types.SimpleNamespace])
def test_an_object_is_copied_in_the_way_that_its_class_asks_for(kind):
    value = kind()
    object.__setattr__(value, "keys", X)
    object.__setattr__(value, "owner", [value])
    new = mapped(value, torch.neg)
    assert type(new) is kind
    assert new.owner[0] is new
    assert value.keys is X
    assert torch.equal(new.keys, X if kind is Shared else -X)
    assert [(label, inside) for label, _, inside in leaves(new, "cache")] == [("cache.keys", True)]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_an_audit_frees_its_tensors_and_leaves_the_collector_as_it_was(is_enabled, request):
    gc.collect()
    request.addfinalizer(gc.enable)
    gc.enable() if is_enabled else gc.disable()
    rows_of(*models(make=lambda: Model(depth=1)), IDS)
    assert gc.isenabled() == is_enabled
    assert not [x for x in gc.get_objects() if type(x) is Value]
