"""Real libraries' faults are explained, and their reproducers show them without ampcheck."""

import json
import subprocess
import sys

import numpy as np
import pytest
from cause_labels import LABELS
from test_known_faults import PASS, ROWS

from ampcheck._audit.plan import plan
from ampcheck._audit.selection import Selection
from ampcheck._audit.survey import probes
from ampcheck._explain.explanation import explain_finding
from ampcheck._explain.script import script_for
from ampcheck._explain.trial import Trial
from ampcheck._worker import own_workers

# test_known_faults.py finds the same faults with XLA's usual settings.
pytestmark = pytest.mark.usefixtures("quick_xla")

# By backend and op/case, from what is known of each library's source.
CAUSES = {
    "numpy mean/ones": "accumulator",
    "numpy sum/ones:axis=0": "accumulator",
    "numpy cumsum/ones": "accumulator",
    "numpy var/count": "range",
    "numpy std/big_pair": "range",
    "numpy std/tiny_pair": "range",
    "jax std/big_pair": "range",
    "jax std/tiny_pair": "range",
    "jax linspace/count": "range",
    "jax index_select/repeats": "accumulator",
    "jax log_softmax/zeros70000": "range",
    "jax gelu/tanh.patterns_ones": "range",
    "jax exp2/patterns": "rounding",
    "torch linspace/count": "range",
    "torch linspace/span": "range",
    "torch index_select/repeats": "accumulator",
    "torch index_select/repeats_int32": "accumulator",
    "torch layer_norm/bias_sum": "accumulator",
    "torch log_softmax/zeros70000": "range",
    "torch cross_entropy/many_zeros": "range",
    "torch prod/over_and_back": "range",
    "torch group_norm/channels_last_offset": "layout",
    "torch bce_with_logits/tail": "cancellation",
    "torch sigmoid/patterns_ones": "rounded_output",
    "jax log/patterns": "flush",
    "paddle index_select/repeats": "accumulator",
    "onnxruntime max/lone_nan": "layout",
}

# One interpreter runs them all, with ampcheck out of reach.
RUNNER = """
import contextlib, io, json, runpy, sys
sys.modules["ampcheck"], ends = None, []
for path in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            end = runpy.run_path(path, run_name="__main__") and 0
        except SystemExit as exit:
            end = exit.code
        except Exception as error:
            end = repr(error)
    ends.append([end, out.getvalue().splitlines()])
print(json.dumps(ends))
"""


def ends_of(scripts, folder):
    paths = [folder / f"script{number}.py" for number in range(len(scripts))]
    for path, text in zip(paths, scripts.values(), strict=True):
        path.write_text(text, encoding="utf-8")
    ran = subprocess.run([sys.executable, "-c", RUNNER, *paths], capture_output=True, check=True)
    return dict(zip(scripts, json.loads(ran.stdout), strict=True))


@pytest.mark.slow
def test_known_faults_are_explained_and_reproduced(backend, tmp_path):
    scripts, found = {}, {}
    with own_workers():
        for library, name, dtype, tensor, statuses, _ in ROWS:
            if library != backend or statuses & {*PASS, "fp32_fallback"}:
                continue
            op, case = name.split("/")
            checks = plan(Selection([op], [dtype], cases=[case]))
            key = f"{backend} {name}"
            found[key] = explain_finding(Trial.of(checks[0], backend, "cpu", tensor))
            scripts[key] = script_for(found[key].smallest, key, tmp_path / "script.py")
    for key, (end, lines) in ends_of(scripts, tmp_path).items():
        if found[key].finding.verdict.measured:
            assert (end, lines[-1][:4]) == (1, "got "), key
        else:
            assert any(said in end for said in ("not implemented", "NOT_IMPL", "registered")), key
        assert len(scripts[key].splitlines()) < 60, key
    named = {key: [LABELS.get(cause.title) for cause in each.causes] for key, each in found.items()}
    assert {key: named[key] for key in named.keys() & CAUSES if CAUSES[key] not in named[key]} == {}
    if backend == "torch":
        (threshold,) = found["torch log_softmax/zeros70000"].thresholds
        assert (threshold.good, threshold.bad, threshold.verdict.status) == (65519, 65520, "pass")


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(name, marks=pytest.mark.needs(name))
        for name in ("numpy", "torch", "jax", "paddle", "onnxruntime")
    ],
    indirect=True,
)
@pytest.mark.slow
def test_every_binding_is_spelled_as_the_backend_calls_it(backend, tmp_path):
    """Whatever the verdict, the script must get the very number that the worker got."""
    scripts, numbers = {}, {}
    with own_workers(), np.errstate(all="ignore"):
        checks = probes(Selection(dtypes=["fp32"], backends=[backend]))
        for check in checks[:: 4 if backend == "jax" else 1]:  # JAX compiles each
            trial = Trial.of(check, backend, "cpu", "out")
            if trial.verdict.worst:
                scripts[check.spec.op] = script_for(trial, "id", tmp_path / "script.py")
                numbers[check.spec.op] = float(trial.got[trial.verdict.worst.index])
    ends = ends_of(scripts, tmp_path)
    assert {op: end for op, (end, _) in ends.items() if end not in (0, 1)} == {}
    got = {op: float(lines[-1].split()[1]) for op, (_, lines) in ends.items()}
    assert got == pytest.approx(numbers, rel=1e-6, nan_ok=True)
    assert len(got) > 15
