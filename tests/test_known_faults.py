"""Faults of real libraries, each reproduced without ampcheck, must be found by the shipped specs.

They are facts about the versions that .ci/run installs. With another version a row is skipped.
"""

from importlib.metadata import version

import pytest
from helpers import audit

VERSIONS = {
    "numpy": ("numpy", "2.4."),
    "torch": ("torch", "2.13."),
    "jax": ("jax", "0.10."),
    "paddle": ("paddlepaddle", "3.3."),
    "onnxruntime": ("onnxruntime", "1.32."),
}
FAIL, WARN, NOT_PASS, PASS = {"fail"}, {"warn"}, {"warn", "fail"}, {"pass"}
UNSUPPORTED = {"unsupported"}

# backend, op/case, dtype, tensor, the statuses that are right, (got, expected) at the worst element
ROWS = [
    ("numpy", "mean/ones", "bf16", "out", FAIL, (0.0625, 1)),
    ("numpy", "sum/ones:axis=0", "fp16", "out", FAIL, (2048, 4096)),
    ("numpy", "var/count", "fp16", "out", FAIL, (float("inf"), 1)),
    ("numpy", "std/big_pair", "fp16", "out", FAIL, (float("inf"), 300)),
    ("numpy", "std/tiny_pair", "fp16", "out", NOT_PASS, (0, 1.00017e-4)),
    ("jax", "std/big_pair", "fp16", "out", FAIL, (float("inf"), 300)),
    ("jax", "std/tiny_pair", "fp16", "out", NOT_PASS, (0, 1.00017e-4)),
    ("torch", "linspace/count", "fp16", "out", FAIL, (0, 0.49999)),
    ("jax", "linspace/count", "fp16", "out", FAIL, None),
    ("torch", "linspace/span", "fp16", "out", FAIL, (float("nan"), -40000)),
    ("torch", "linspace/through_zero", "bf16", "out", NOT_PASS, (0, -0.002)),
    ("torch", "index_select/repeats", "bf16", "grad:x", FAIL, (256, 4096)),
    ("torch", "index_select/repeats_rows", "bf16", "grad:x", PASS, None),
    ("torch", "index_select/repeats_int32", "bf16", "grad:x", FAIL, (256, 4096)),
    ("jax", "index_select/repeats", "bf16", "grad:x", FAIL, (256, 4096)),
    ("paddle", "index_select/repeats", "bf16", "grad:x", FAIL, (256, 4096)),
    ("paddle", "var/keep", "fp16", "out", UNSUPPORTED, None),
    ("onnxruntime", "mean/matrix", "bf16", "out", UNSUPPORTED, None),
    ("torch", "mean/count", "fp16", "out", PASS, (3, 3)),
    ("numpy", "mean/count", "fp16", "out", PASS, (3, 3)),
    *(
        (backend, f"{op}/every_pattern", dtype, "out", PASS, None)
        for backend in ("numpy", "torch", "jax", "paddle")
        for op in ("isnan", "isinf", "isfinite")
        for dtype in ("fp16", "bf16")
    ),
]


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.needs(name)) for name in VERSIONS]
)
def test_known_rows(backend):
    package, series = VERSIONS[backend]
    if not version(package).startswith(series):
        pytest.skip(f"the faults are those of {package} {series}x")
    rows = [row[1:] for row in ROWS if row[0] == backend]
    found = audit(backends=[backend], places=["cpu"], only={row[0] for row in rows})
    for name, dtype, tensor, statuses, worst in rows:
        key = f"{name}/{backend}/cpu/{dtype}/{tensor}"
        assert found[key].status in statuses, key
        if worst:
            seen = found[key].worst.got, found[key].worst.expected
            assert seen == pytest.approx(worst, rel=1e-4, nan_ok=True), key
    assert rows
