"""Verdicts at the sizes of models: known kinds of kernel, and the published figures."""

import os

import pytest
from helpers import ROOT

pytestmark = pytest.mark.needs("torch")

FAIL, PASS, NOT_FAIL = {"fail"}, {"pass"}, {"pass", "warn"}
ADAMW = {"fp32": PASS, "never changes the weights": FAIL, "eps inside the root": FAIL}

# problem, dtype, the right statuses or reasons by kernel
KINDS = [
    (
        "matmul_long",
        "fp16",
        {"sequential": PASS, "64 partial sums added in 16 bits": FAIL, "0.2% too large": FAIL},
    ),
    ("matmul_fp32", "fp32", {"sequential": PASS, "bf16 operands": FAIL, "TF32 operands": {"tf32"}}),
    ("rms_norm", "bf16", {"sequential": PASS, "parameter gradients 2% too large": FAIL}),
    ("rms_norm_tiny_scale", "bf16", {"fp32": NOT_FAIL, "fp32, dividing": PASS}),
    ("attention", "bf16", {"flash": PASS, "1% too large": FAIL, "last key dropped": FAIL}),
    ("window_64", "fp16", {"flash": PASS, "one key too wide": FAIL}),
    ("window_1024", "bf16", {"flash": PASS, "one key too wide": FAIL}),
    ("adamw", "bf16", ADAMW),
    ("adamw_unit_weights", "bf16", ADAMW),
    ("adamw_fp32_state", "bf16", ADAMW | {"state rounded to bf16": FAIL}),
    (
        "rope",
        "bf16",
        {"fp32": PASS}
        | dict.fromkeys(["positions in bf16", "frequencies in bf16", "positions off by one"], FAIL),
    ),
    ("recurrence", "bf16", {"chunks of 64": NOT_FAIL}),
]


@pytest.mark.parametrize(("name", "dtype", "right"), KINDS, ids=[each[0] for each in KINDS])
@pytest.mark.slow
def test_known_kinds_of_kernel(name, dtype, right):
    from model_sizes import trials
    from tuning_problems import PROBLEMS

    (problem,) = (each for each in PROBLEMS if each.name == name)
    kernels = {key: {**problem.sound, **problem.faulty}[key] for key in right}
    for trial in trials(problem, problem.model_sizes[0], dtype, 0, kernels, with_rules=False):
        worst = max(trial.rows.values(), key=lambda row: row.badness)
        assert {worst.status, worst.reason} & right[trial.kernel], (trial.kernel, worst)


@pytest.mark.skipif(not os.environ.get("AMPCHECK_TEST_EVERYTHING"), reason="takes minutes")
@pytest.mark.longest
@pytest.mark.slow
def test_the_published_figures_hold():
    from held_out_problems import PROBLEMS
    from model_sizes import at_model_sizes, table

    found = [trial for problem in PROBLEMS for trial in at_model_sizes(problem, with_rules=False)]
    head, _, *rows = table(found)
    page = (ROOT / "docs/calibration.md").read_text(encoding="utf-8").partition(head)[2]
    for measured, published in zip(rows[:2], page.splitlines()[2:4], strict=True):
        ours, theirs = ([int(x) for x in row.split("|")[2:5]] for row in (measured, published))
        # A slight fault at the edge of a limit may fall either way on another processor.
        assert (ours[0] >= theirs[0], ours[1] >= theirs[1] - 1, ours[2]) == (True, True, theirs[2])
