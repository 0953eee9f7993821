"""Faults of real libraries, each reproduced without ampcheck, must be found by the shipped specs.

They are facts about the versions that .ci/run installs. With another version a row is skipped.
"""

import json
import re
import shlex
import subprocess
import sys
from math import inf, nan

import pytest
from helpers import ROOT, audit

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
    ("torch", "mean/count", "fp16", "out", PASS, (3, 3)),
    ("numpy", "mean/count", "fp16", "out", PASS, (3, 3)),
    *(
        (backend, f"{op}/every_pattern", dtype, "out", PASS, None)
        for backend in ("numpy", "torch", "jax", "paddle")
        for op in ("isnan", "isinf", "isfinite")
        for dtype in ("fp16", "bf16")
    ),
]


def test_known_rows(backend):
    rows = [row[1:] for row in ROWS if row[0] == backend]
    found = audit(backends=[backend], places=["cpu"], only={row[0] for row in rows})
    for name, dtype, tensor, statuses, worst in rows:
        key = f"{name}/{backend}/cpu/{dtype}/{tensor}"
        assert {found[key].status, found[key].reason} & statuses, key
        if worst:
            seen = found[key].worst.got, found[key].worst.expected
            assert seen == pytest.approx(worst, rel=1e-4, nan_ok=True), key
    assert rows


@pytest.mark.needs("torch")
def test_gelu_of_inf_fails_wherever_pytorch_has_that_fault():
    """It is in the vector code of some processors only."""
    import torch

    faulty = torch.nn.functional.gelu(torch.full((335,), inf, dtype=torch.bfloat16)).isnan().any()
    found = audit(backends=["torch"], places=["cpu"], dtypes=["bf16"], only={"gelu/inf"})
    assert (found["gelu/inf/torch/cpu/bf16/out"].status == "fail") == bool(faulty)


def test_the_findings_page(backend):
    """Each expression shows its fault without ampcheck, and each command finds it."""
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    (section,) = (each for each in page.split("\n## ") if f"--backend {backend} " in each)
    rows = re.findall(r"\| `(.+?)` \| \S+ \| (\S+) \| `(ampcheck .+?)` \|", section)
    assert len(rows) == section.count("`ampcheck run") > 0
    expressions = ", ".join(expression for expression, _, _ in rows)
    program = section.split("```")[1].removeprefix("python") + (
        f"import json\nvalues = [{expressions}]\n"
        "print(json.dumps([float(v.item() if hasattr(v, 'item') else v) for v in values]))"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    for (expression, right, _), got in zip(rows, json.loads(ran.stdout), strict=True):
        assert got != pytest.approx(float(right.replace("False", "0")), rel=0.02, nan_ok=True), (
            expression
        )

    commands = [shlex.split(command)[2::2] for _, _, command in rows]
    found = audit(
        backends=[backend], places=["cpu"], only={f"{op}/{case}" for op, _, case, _ in commands}
    )
    for op, _, case, dtype in commands:
        prefix = f"{op}/{case}/{backend}/cpu/{dtype}/"
        assert "fail" in {v.status for key, v in found.items() if key.startswith(prefix)}, prefix
