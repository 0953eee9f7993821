"""A suite before and after a change. Each test's name says what the gate must make of that."""

import os
import unittest

import numpy as np
import pytest
import torch

import ampcheck

LATER = os.environ["WHEN"] != "before"  # only what must not matter has changed
CHANGED = os.environ["WHEN"] == "changed"


def example(*shape, grad=False):
    """It has no seed."""
    return torch.randn(shape or (8, 64), dtype=torch.float16, requires_grad=grad)


def sine(x):
    return x.sin()


def total(x):
    return x.sum(1)


def off_by(error):
    def kernel(x):
        return (x.float().sin() * (1 + error)).to(x.dtype)

    return kernel


def quick(kernel, reference=sine, x=None, **options):
    x = example() if x is None else x
    return ampcheck.compare(kernel, reference, x, **{"vary": False} | options)


def summing(drops_tail=False, at_five_rows=1.0, refuses=False):
    """Each fault needs another input than the example."""

    def kernel(x):
        assert not (refuses and x.shape[1] % 2)
        kept = x[:, : max(x.shape[1] // 8, 1) * 8] if drops_tail else x
        factor = at_five_rows if len(x) == 5 else 1.0
        return (kept.float().sum(1) * factor).to(x.dtype)

    return kernel


def searched(kernel, **options):
    return ampcheck.compare(kernel, total, example(4, 16), **{"effort": 0.15} | options)


def test_green_pass():
    assert [row["id"] for row in quick(off_by(0))] == ["sine/example/torch/cpu/fp16/out"]


def test_known_failure():
    quick(off_by(0.01))


def test_known_failure_that_has_shrunk():
    quick(off_by(0.005 if CHANGED else 0.01))


def test_known_exception():
    quick(lambda x: x[100])


def test_green_known_warning_under_strict():
    x = np.linspace(1, 2, 512).astype(np.float16)
    ampcheck.assert_accurate(x * x * x * x, lambda x: x * x * x * x, x, strict=True)


def test_green_when_fixed():
    quick(off_by(0 if CHANGED else 0.01))


def test_red_new_failure():
    quick(off_by(0.01 * CHANGED))


def test_red_new_warning():
    x = np.linspace(1, 2, 512).astype(np.float16)
    got = x * x * x * x if CHANGED else (x.astype(float) ** 4).astype(x.dtype)
    ampcheck.assert_accurate(got, lambda x: x * x * x * x, x)


def test_red_worse_failure():
    quick(off_by(0.03 if CHANGED else 0.01))


def test_red_noisier_within_its_budget():
    """An fp32 sum has room for more error than the exact one has."""
    x = np.random.default_rng(0).normal(size=(512, 64)).astype(np.float32)
    got = x.sum(1) if CHANGED else x.sum(1, dtype=float).astype(x.dtype)
    assert ampcheck.assert_accurate(got, "sum", x, axis=1)[0]["status"] == "pass"


def test_red_behind_a_known_failure():
    quick(off_by(0.01))
    assert not CHANGED


def test_red_though_the_test_swallows_errors():
    try:  # noqa: SIM105
        quick(off_by(0.01 * CHANGED))
    except AssertionError:
        pass


def test_red_though_the_test_then_skips():
    quick(off_by(0.01 * CHANGED))
    if CHANGED:
        pytest.skip()


def test_green_expected_to_raise():
    with pytest.raises(ampcheck.AuditError):
        quick(off_by(0.5 if CHANGED else 0.1))


def test_known_calls_in_another_order():
    x = example()
    for error in (0.01, 0, 0.1)[:: -1 if LATER else 1]:
        quick(off_by(error), x=x)


def test_known_with_a_call_added_before():
    x = example()
    if CHANGED:
        quick(off_by(0), x=example(4, 4))
    quick(off_by(0.01), x=x)


def test_red_only_call_deleted():
    if not CHANGED:
        quick(off_by(0))


def test_red_one_of_two_calls_deleted():
    for _ in range(1 if CHANGED else 2):
        quick(off_by(0))


def test_red_smaller_example():
    quick(off_by(0), x=example(8, 32 if CHANGED else 64))


def test_red_no_gradient():
    quick(off_by(0), x=example(grad=not CHANGED))


def test_red_reference_as_the_kernel():
    quick(sine if CHANGED else off_by(0))


def test_red_other_attribute():
    x = example()
    ampcheck.assert_accurate(x.softmax(axis := int(CHANGED)), "softmax", x, axis=axis)


WEAKER = {
    "vary": ({"vary": True, "effort": 0}, {"vary": False, "effort": 0}),
    "effort": ({}, {"effort": 0}),
    "keep": ({}, {"keep": "x"}),
    "assume": ({}, {"assume": lambda x: x.shape[1] % 2 == 0}),
    "other_assume": ({"assume": lambda x: len(x) > 1}, {"assume": lambda x: len(x) > 2}),
    "may_overwrite": ({}, {"may_overwrite": "x"}),
    "require": ({"require": "deterministic"}, {}),
    "strict": ({"strict": True}, {}),
}


@pytest.mark.parametrize("name", WEAKER)
def test_red_weaker(name):
    quick(off_by(0), **WEAKER[name][CHANGED])


@pytest.mark.parametrize("name", [name for name in WEAKER if name != "other_assume"])
def test_green_stronger(name):
    quick(off_by(0), **WEAKER[name][not CHANGED])


def test_red_logic_is_no_longer_checked():
    def kernel(x):
        wide = x.float()
        return (torch.from_numpy(wide.numpy()) if CHANGED else wide).sin().to(x.dtype)

    quick(kernel)


def test_red_check_with_fewer_cases():
    cases = ["normal"] if CHANGED else ["normal", "len1"]
    ampcheck.check(np.negative, "negative", backend="numpy", dtypes="fp16", cases=cases)


def test_known_finding_of_the_search():
    searched(summing(drops_tail=True))


def test_known_finding_beside_a_fixed_one():
    searched(summing(drops_tail=True, at_five_rows=1 if CHANGED else 2))


def test_green_fix_lets_the_search_begin():
    """It then meets refusals, which are no news."""
    kernel = summing(refuses=True)
    searched(lambda x: kernel(x) * (1 if CHANGED else 2))


def test_red_second_finding_of_the_search():
    searched(summing(drops_tail=True, at_five_rows=2 if CHANGED else 1))


def test_red_new_refusal():
    searched(summing(refuses=CHANGED))


def test_known_finding_of_the_search_with_other_values():
    torch.manual_seed(CHANGED)
    searched(summing(drops_tail=True))


def test_red_worse_with_other_values():
    torch.manual_seed(CHANGED)
    quick(off_by(0.03 if CHANGED else 0.01))


@pytest.fixture(scope="module")
def shared():
    quick(off_by(0.01))
    return example()


@pytest.mark.parametrize("error", [0.01, 0.02])
def test_known_with_a_shared_fixture(shared, error):
    quick(off_by(error), x=shared)


@pytest.mark.xfail(strict=True, reason="from before there was a baseline")
def test_known_and_marked():
    quick(off_by(0.01))


@pytest.mark.parametrize("name", [0], ids=["</script><img src=x> a/b::c #2 `|` é" + "x" * 2000])
def test_known_with_an_odd_name(name):
    quick(off_by(0.01))


@pytest.mark.skipif(CHANGED, reason="not on this machine")
def test_skipped():
    quick(off_by(0.01))


if not CHANGED:

    def test_gone():
        quick(off_by(0.01))


class TestInUnittest(unittest.TestCase):
    def test_red_worse(self):
        with self.assertRaises(ampcheck.AuditError):  # noqa: PT027
            quick(off_by(0.5))
        quick(off_by(0.03 if CHANGED else 0.01))
