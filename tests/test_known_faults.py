"""Faults of real libraries, each reproduced without ampcheck, must be found by the shipped specs.

They are facts about the versions that .ci/run installs. With another version a row is skipped.
"""

import functools
import json
import re
import shlex
import subprocess
import sys
from math import erf, exp, fmod, hypot, inf, log, nan, sqrt

import mpmath
import numpy as np
import pytest
from helpers import ROOT, audit, results_of

from ampcheck._audit.plan import plan
from ampcheck._audit.selection import Selection

FAIL, WARN, NOT_PASS, PASS = {"fail"}, {"warn"}, {"warn", "fail"}, {"pass"}
UNSUPPORTED = {"unsupported"}

# backend, op/case, dtype, tensor, the right statuses or reasons, the worst (got, expected)
ROWS = [
    ("numpy", "mean/ones", "bf16", "out", FAIL, (0.0625, 1)),
    ("numpy", "sum/ones:axis=0", "fp16", "out", FAIL, (2048, 4096)),
    ("numpy", "var/count", "fp16", "out", FAIL, (inf, 1)),
    ("numpy", "std/big_pair", "fp16", "out", FAIL, (inf, 300)),
    ("numpy", "std/tiny_pair", "fp16", "out", NOT_PASS, (0, 1.00017e-4)),
    ("jax", "std/big_pair", "fp16", "out", FAIL, (inf, 300)),
    ("jax", "std/tiny_pair", "fp16", "out", NOT_PASS, (0, 1.00017e-4)),
    ("torch", "linspace/count", "fp16", "out", FAIL, (0, 0.49999)),
    ("jax", "linspace/count", "fp16", "out", FAIL, None),
    ("torch", "linspace/span", "fp16", "out", FAIL, (nan, -40000)),
    ("torch", "linspace/through_zero", "bf16", "out", NOT_PASS, (0, -0.002)),
    ("torch", "index_select/repeats", "bf16", "grad:x", FAIL, (256, 4096)),
    ("torch", "index_select/repeats_rows", "bf16", "grad:x", PASS, None),
    ("torch", "index_select/repeats_int32", "bf16", "grad:x", FAIL, (256, 4096)),
    ("jax", "index_select/repeats", "bf16", "grad:x", FAIL, (256, 4096)),
    ("paddle", "index_select/repeats", "bf16", "grad:x", FAIL, (256, 4096)),
    ("numpy", "cumsum/ones", "fp16", "out", FAIL, None),
    ("numpy", "matmul/ones", "bf16", "out", FAIL, None),
    ("torch", "layer_norm/bias_sum", "bf16", "grad:bias", FAIL, None),
    ("torch", "log_softmax/zeros70000", "fp16", "out", FAIL, (-inf, -11.156)),
    ("jax", "log_softmax/zeros70000", "fp16", "out", FAIL, (-inf, -11.156)),
    ("torch", "cross_entropy/many_zeros", "fp16", "out", FAIL, (nan, 1.38629)),
    ("torch", "prod/over_and_back", "fp16", "out", FAIL, (inf, 9.00385)),
    ("torch", "group_norm/channels_last_offset", "fp16", "out", FAIL, None),
    ("torch", "group_norm/two_levels", "fp16", "out", PASS, None),
    ("torch", "bce_with_logits/tail", "bf16", "out", NOT_PASS, (0, 0.00247569)),
    ("torch", "sigmoid/patterns_ones", "bf16", "grad:x", WARN, None),
    ("torch", "softplus/flat", "fp16", "out", PASS, (inf, 726818)),
    ("jax", "gelu/tanh.patterns_ones", "fp16", "grad:x", FAIL, (nan, 1)),
    ("jax", "exp2/patterns", "bf16", "out", NOT_PASS, None),
    ("jax", "log/patterns", "bf16", "out", WARN, None),
    ("onnxruntime", "max/lone_nan", "fp16", "out", FAIL, (2, nan)),
    ("onnxruntime", "softmax/normal", "fp16", "out", {"fp32_fallback"}, None),
    ("paddle", "exp/normal", "fp16", "out", {"pass", "warn"}, None),
    ("paddle", "exp/normal", "fp16", "grad:x", {"no_backward"}, None),
    ("torch", "avg_pool3d/normal", "bf16", "out", UNSUPPORTED, None),
    ("paddle", "var/keep", "fp16", "out", UNSUPPORTED, None),
    ("onnxruntime", "mean/matrix", "bf16", "out", UNSUPPORTED, None),
    ("torchao", "quantize/rows.zeros", "bf16", "out", FAIL, (nan, 0)),
    ("torchao", "quantize/mx.subnormal", "bf16", "out", FAIL, None),
    ("torch", "mean/count", "fp16", "out", PASS, (3, 3)),
    ("numpy", "mean/count", "fp16", "out", PASS, (3, 3)),
    *(
        (backend, f"{op}/every_pattern", dtype, "out", PASS, None)
        for backend in ("numpy", "torch", "jax", "paddle")
        for op in ("isnan", "isinf", "isfinite")
        for dtype in ("fp16", "bf16")
    ),
]
# The tests of `explain` take the rows above, and not these.
NARROW_ROWS = [
    ("torchao", "quantize/nvfp4.subnormal", "bf16", "out:scales", {"scale_floor"}, None),
    ("onnxruntime", "cast/to:to=e4m3,saturate=false", "bf16", "out", {"overflow_lost"}, None),
    ("onnxruntime", "cast/to:to=e5m2,saturate=false", "bf16", "out", FAIL, (nan, 61440)),
    ("paddle", "cast/to:to=e4m3,saturate=true", "bf16", "out", FAIL, (nan, 448)),
    ("paddle", "cast/to:to=e4m3fnuz,saturate=true", "bf16", "out", {"no_dtype"}, None),
    ("torch", "cast/to:to=e4m3,saturate=true", "bf16", "out", PASS, None),
    ("torch", "cast/to:to=e4m3,saturate=false", "bf16", "out", UNSUPPORTED, None),
    ("torch", "cast/to_other:to=e8m0", "bf16", "out", FAIL, None),
    ("jax", "cast/to_other:to=e8m0", "bf16", "out", FAIL, None),
    ("numpy", "cast/to_other:to=e8m0", "bf16", "out", PASS, None),
]


def on_the_page(backend):
    """The library's section of the page, and its rows: expression, value, right value, command."""
    page = (ROOT / "docs/examples/library_faults.md").read_text(encoding="utf-8")
    (section,) = (each for each in page.split("\n## ") if f"--backend {backend} " in each)
    return section, re.findall(r"\| `(.+?)` \| (\S+) \| (\S+) \| `(ampcheck .+?)` \|", section)


@functools.cache
def audited(backend):
    """Verdicts by id, from one run of the checks that the rows or the page name."""
    keys = {(*row[1].split("/"), row[2]) for row in ROWS + NARROW_ROWS if row[0] == backend}
    commands = (shlex.split(command)[2::2] for *_, command in on_the_page(backend)[1])
    keys |= {(op, case, dtype) for op, _, case, dtype in commands}
    ops, _, dtypes = (sorted(set(column)) for column in zip(*keys, strict=True))
    checks = plan(Selection(ops, dtypes, backends=[backend], places=["cpu"]))
    return {each.id: each.verdict for each in results_of([c for c in checks if c.key in keys])}


@pytest.mark.slow
def test_known_rows(backend):
    rows = [row[1:] for row in ROWS + NARROW_ROWS if row[0] == backend]
    found = audited(backend)
    for name, dtype, tensor, statuses, worst in rows:
        key = f"{name}/{backend}/cpu/{dtype}/{tensor}"
        assert {found[key].status, found[key].reason} & statuses, key
        if worst:
            seen = found[key].worst.got, found[key].worst.expected
            assert seen == pytest.approx(worst, rel=1e-4, nan_ok=True), key
    assert rows


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_gelu_of_inf_fails_wherever_pytorch_has_that_fault():
    """It is in the vector code of some processors only."""
    import torch

    faulty = torch.nn.functional.gelu(torch.full((335,), inf, dtype=torch.bfloat16)).isnan().any()
    found = audit(backends=["torch"], places=["cpu"], dtypes=["bf16"], only={"gelu/inf"})
    assert (found["gelu/inf/torch/cpu/bf16/out"].status == "fail") == bool(faulty)


def test_a_sort_of_masked_logits_fails_wherever_numpy_has_that_fault():
    """It is in the vector code of some processors only."""
    second_largest = np.sort(np.float16([-inf] * 1000 + [-1, -2]))[-2]
    assert second_largest in (-2, -inf)
    found = audit(backends=["numpy"], places=["cpu"], dtypes=["fp16"], only={"sort/masked"})
    assert (found["sort/masked/numpy/cpu/fp16/out"].status == "fail") == (second_largest != -2)


HUNDREDTH = float(np.float16(0.01))
STANDARDISED = 0.5 / sqrt(0.25 + 1e-5)  # 201, among as many 200s
# The value of each expression in docs/examples/library_faults.md, worked out without the library.
# The key is the op and case of the row's command, after the backend where the expressions differ.
RIGHT = {
    "adaptive_avg_pool2d/huge_window": 3,
    "adaptive_avg_pool3d/big_window:output_size=2": 1,
    "add/broadcast.normal": 256 + 1 - 256,
    "arange/span": -6e4 + 6 * 1e4,
    "asinh/patterns_ones": 1 / hypot(300, 1),
    "avg_pool2d/big_window": 256 + 1 - 256,
    "batch_norm/two_levels": -STANDARDISED,
    "cast/from_bf16": float(np.float16(6.6e-24)),
    "conv2d/batch4099": 4096,
    "cosine_similarity/own_eps": 1 / 0.5,
    "cross_entropy/many_zeros": log(4),
    "cross_entropy/massive_channel": 100 + log(1 + exp(-100)),
    "cumprod/over_and_back": 300 * 300 * HUNDREDTH,
    "cumsum/ones": 4096,
    "cumsum/outlier": 256 + 1 - 256,
    "digamma/patterns_ones": float(mpmath.psi(1, -9.9375)),
    "divide/big_scalar": 1000 / 1e5,
    "equal/pattern_pairs": False,
    "erf/patterns": erf(2**-30),
    "exp2/patterns": 2**15,
    "gelu/tanh.patterns_ones": 1,
    "group_norm/channels_last_offset": STANDARDISED,
    "group_norm/groups.channels_last_offset": (1 / 3) / sqrt(2 / 9 + 1e-5),
    "index_select/repeats": 4096,
    "layer_norm/bias_sum": 4096,
    "layer_norm/massive_channel": 1,
    "layer_norm/padding": (1 - 1 / 2) / sqrt(1e-5),
    "layer_norm/two_levels": -STANDARDISED,
    "jax linspace/count": 35000 / 69999,
    "torch linspace/count": 34999 / 69999,
    "linspace/span": -40000,
    "log_softmax/zeros70000": -log(70000),
    "logaddexp/close_pairs": 1 / 2,
    "logsumexp/exact_offset": 1 / 2,
    "matmul/ones": 2,  # bytes
    "max/lone_nan": nan,
    "max_pool2d/nan": nan,
    "mean/ones": 1,
    "median/normal": 2,  # bytes
    "mse_loss/outlier": 300**2 / 2,
    "nanmean/len70000": 0.5,
    "nansum/axes:axis=[1,3]": 4096 * 3,
    "nansum/nan": 1,
    "nll_loss/unaligned": 256 + 14,
    "normalize/zeros": 0,
    "pad/long_edge": 4095 + 1,
    "pow/edge_pairs": 300 * (-1) ** 299,
    "pow/pattern_pairs": 2 ** (130 * 0.0625),
    "pow/whole_pairs": 0,
    "prod/over_and_back": (300 * HUNDREDTH) ** 2,
    "quantize/mx.subnormal": 2.0**-120,
    "quantize/rows.zeros": 0,
    "remainder/pattern_pairs": fmod(2.0**100, 2.0**-100),
    "rsqrt/patterns_ones": -0.5 * (2**-11) ** -1.5,
    "sign/nan": nan,
    "silu/patterns": -11.5 / (1 + exp(11.5)),
    "std/big_pair": 300,
    "trace/comes_back": 6e4 + 6e4 - 6e4,
}


def printed(cell):
    """Equal to the values that the page's five or six digits stand for."""
    value = float({"True": 1, "False": 0}.get(cell, cell))
    return pytest.approx(value, rel=1e-5, abs=0, nan_ok=True)


@pytest.mark.slow
def test_the_findings_page(backend):
    """Each expression gives the faulty value shown, without ampcheck. Each command finds it."""
    section, rows = on_the_page(backend)
    assert len(rows) == section.count("| `ampcheck run") > 0
    expressions = ", ".join(expression for expression, *_ in rows)
    program = section.split("```")[1].removeprefix("python") + (
        f"import json\nvalues = [{expressions}]\n"
        "print(json.dumps([float(v.item() if hasattr(v, 'item') else v) for v in values]))"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    for (expression, gives, right, command), got in zip(rows, json.loads(ran.stdout), strict=True):
        op, _, case, _ = shlex.split(command)[2::2]
        name = f"{op}/{case}"
        exact = float(RIGHT[name] if name in RIGHT else RIGHT[f"{backend} {name}"])
        assert got == printed(gives), expression
        assert exact == printed(right), expression
        assert got != pytest.approx(exact, rel=0.02, abs=0, nan_ok=True), expression

    found = audited(backend)
    for op, _, case, dtype in (shlex.split(command)[2::2] for *_, command in rows):
        prefix = f"{op}/{case}/{backend}/cpu/{dtype}/"
        assert "fail" in {v.status for key, v in found.items() if key.startswith(prefix)}, prefix
