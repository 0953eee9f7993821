"""A cast of NaN or inf to an integer has no true value."""

import pytest
import torch
from comparing import rows_of

CASTS = [
    lambda x: x.to(torch.int8),
    lambda x: x.short(),
    lambda x: x.type(torch.int32).clamp(-127, 127),
    lambda x: x.to(torch.zeros(1, dtype=torch.int64)),
    lambda x: x.int().clamp(-127, 127).float() / 4,
]


def example(special):
    x = torch.arange(-32.0, 32).reshape(4, 16)
    x[1, 2] = special
    return x


@pytest.mark.parametrize("special", [torch.nan, -torch.inf])
@pytest.mark.parametrize("cast", CASTS)
def test_any_integer_will_do_there(cast, special):
    (row,) = rows_of(lambda x: cast(x.nan_to_num(-9, -9, -9)), cast, (example(special),))
    assert (row["status"], row["judged"], row["unjudged"]) == ("pass", 63, 1)


def test_the_other_elements_are_judged():
    (row,) = rows_of(lambda x: x.abs().char(), CASTS[0], (example(torch.nan),))
    assert (row["status"], row["unjudged"]) == ("fail", 1)


@pytest.mark.parametrize(
    ("reference", "special"),
    [
        (lambda x: x.nan_to_num(0).char(), torch.nan),
        (lambda x: x.char().masked_fill(x.isnan(), 0), torch.nan),
        (lambda x: x.clamp(-127, 127).char(), torch.inf),
    ],
)
def test_a_reference_that_defines_it_is_held_to(reference, special):
    (row,) = rows_of(lambda x: x.nan_to_num(-9, -9, -9).char(), reference, (example(special),))
    assert row["status"] == "fail"


def test_a_scale_that_loses_the_nan_still_fails():
    def quantised(x):
        scale = x.abs().amax(1, keepdim=True) / 127
        return (x / scale).round().to(torch.int8), scale

    torch.manual_seed(0)
    (x := torch.randn(8, 16))[0, 0] = torch.nan
    values, scale = rows_of(lambda x: quantised(x.nan_to_num(0)), quantised, (x,))
    assert (values["status"], values["unjudged"], scale["reason"]) == ("pass", 16, "nan_lost")
