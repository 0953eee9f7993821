"""For each threshold, two kernels that it separates."""

from collections.abc import Callable
from typing import NamedTuple

import kernel_families as kernels
import pytest
from judging import BF16, FP32, status
from kernel_families import gain, in_one_row, jitter, noise, outlier, projected, small_sum, waves

from ampcheck import _thresholds as thresholds

SEVERITY = {"pass": 0, "warn": 1, "fail": 2}


class Pair(NamedTuple):
    family: Callable
    better: float
    worse: float
    looser: float  # the factor that loosens the threshold. Its inverse tightens it


PAIRS = {
    "GROSS_ERROR": Pair(kernels.offset_everywhere, 12, 48, 4),
    "GROSS_GRADIENT": Pair(kernels.gradient_at_a_position, 100, 150, 8),
    "GROSS_LOCALLY": Pair(kernels.offset_in_one_row, 200, 10_000, 4),
    "TINY_GRADIENT": Pair(kernels.saturated_gradient, 2, 4, 4),
    "MIN_ELEMENTS": Pair(lambda rows: small_sum(rows=rows), 32, 8, 1 / 4),
    "PASS_NOISE": Pair(projected("fp32", jitter), 0.12, 0.3, 1.5),
    "WARN_NOISE": Pair(projected("formula", noise), 1.9, 2.9, 2),
    "WARN_NOISE_WITH_LUCK": Pair(projected("formula", noise, 4, 4), 4, 6.5, 2),
    "PASS_LUCK": Pair(projected("bf16", noise, 8, 16), 1.5, 2.2, 4),
    "WARN_LUCK": Pair(projected("formula", noise, 4, 4), 4, 6.5, 4),
    "PASS_PEAK": Pair(projected("bf16", outlier), 2, 3.2, 2),
    "WARN_PEAK": Pair(projected("formula", outlier, 128, 128, 1024), 4.5, 7.2, 2),
    "PASS_GAIN": Pair(projected("fp32", gain, 128, 128), 0.08, 0.18, 4),
    "WARN_GAIN": Pair(waves(1024), 1.5, 3.5, 4),
    "PASS_GAIN_LUCK": Pair(projected("bf16", gain, 16, 16), 0.3, 0.55, 4),
    "WARN_GAIN_LUCK": Pair(waves(64), 3, 5, 4),
    "SPARE_BITS": Pair(kernels.fast_exp, 26, 40, 2),
    "AFTER_A_SUM": Pair(kernels.reordered_sum, 60, 160, 4),
    "FEW_STEPS": Pair(kernels.powers, 24, 8, 1 / 4),
    "FP32_FLOOR": Pair(kernels.fast_tanh, 6, 20, 4),
    "FP32_GAIN": Pair(kernels.short_constant, 20, 64, 4),
    "NOISIER": Pair(projected("bf16", noise), 1.8, 3.2, 2),
    "ROUNDED_OPERANDS": Pair(projected("fp32", noise), 4, 9, 2),
    "LOOPED_TERMS": Pair(kernels.looped_products, 6, 3, 1 / 2),
    "EXTREME_FACTOR": Pair(kernels.noisy_when_large, 2, 5, 3),
    "EXTREME_OUTPUT": Pair(kernels.output_when_large, 2**-15, 2**-13, 4),
    "EXTREME_GRADIENT": Pair(kernels.gradient_when_large, 0.01, 0.04, 4),
    "LOGIC": Pair(kernels.scaled_exp, 1.5e-6, 6e-6, 4),
    "LOGIC_DOUBT": Pair(kernels.with_a_stored_constant, 2e-4, 7e-4, 4),
    "NEAR_TIE": Pair(kernels.runner_up(BF16), 2**-8, 2**-6, 4),
    "NEAR_TIE_IN_FP32": Pair(kernels.runner_up(FP32), 2**-17, 2**-15, 4),
    "ALTERNATIVE_ROUNDINGS": Pair(kernels.other_expert, 4, 16, 4),
    "LEAST_ROUNDING": Pair(kernels.other_expert_in_fp32, 3e-5, 2e-4, 8),
    "CANCELS": Pair(kernels.left_of_pairs, 0.25, 0.7, 1 / 8),
    "NEAR_ZERO": Pair(lambda share: small_sum(share=share), 1 / 32, 1 / 8, 4),
    "TRACE": Pair(lambda trace: small_sum(trace=trace), 2**-14, 2**-12, 4),
    "UNBOUNDED": Pair(kernels.near_a_pole, 2, 6, 4),
    "HIGHEST_SCALE_FLOOR": Pair(kernels.floored_scale, 2**-16, 2**-14, 4),
}
# For the second of two numbers, which is the limit for a part of the tensor.
IN_ONE_ROW = {
    "PASS_NOISE": Pair(projected("fp32", in_one_row(jitter), 16, 256), 0.15, 0.4, 1.5),
    "WARN_NOISE": Pair(projected("formula", in_one_row(noise), 8, 1024), 3, 4.2, 2),
    "WARN_NOISE_WITH_LUCK": Pair(projected("formula", in_one_row(noise), 64, 16), 5, 6.5, 2),
    "PASS_GAIN": Pair(kernels.gain_in_one_long_row, 0.18, 0.38, 4),
    "WARN_GAIN": Pair(waves(4, 1024, fault=in_one_row(gain)), 3, 3.7, 4),
    "PASS_GAIN_LUCK": Pair(projected("bf16", in_one_row(gain), 16, 128), 0.5, 0.85, 4),
    "WARN_GAIN_LUCK": Pair(waves(8, 64, fault=in_one_row(gain)), 3.5, 5, 4),
}
# With this one loosened, the limit on the largest error still fails the worse kernel.
ONLY_TIGHTENED = {"UNBOUNDED"}


def test_every_threshold_has_a_pair():
    table = {name: value for name, value in vars(thresholds).items() if name.isupper()}
    assert PAIRS.keys() == table.keys()
    assert IN_ONE_ROW.keys() == {name for name in table if isinstance(table[name], tuple)}


@pytest.mark.parametrize(
    ("name", "in_a_part"),
    [*((name, False) for name in PAIRS), *((name, True) for name in IN_ONE_ROW)],
)
def test_a_threshold_separates_its_pair(name, in_a_part, monkeypatch):
    family, better, worse, looser = (IN_ONE_ROW if in_a_part else PAIRS)[name]
    value = getattr(thresholds, name)

    def times(factor):
        if isinstance(value, tuple):
            return value[0] * (1 if in_a_part else factor), value[1] * factor
        return type(value)(value * factor)

    def severity(size, factor=1):
        monkeypatch.setattr(thresholds, name, times(factor))
        return SEVERITY[status(family(size))]

    of_better, of_worse = severity(better), severity(worse)
    assert of_better < of_worse
    assert 1 / 8 <= looser <= 8
    assert severity(better, 1 / looser) > of_better
    assert name in ONLY_TIGHTENED or severity(worse, looser) < of_worse
