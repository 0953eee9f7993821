"""Each example's kernel passes without a warning, and its planted bug fails where it is."""

import re
import runpy

import pytest
import torch
from helpers import EXAMPLES, ROOT

import ampcheck

pytestmark = pytest.mark.filterwarnings("error::ampcheck.AuditWarning")


def example(name):
    torch.manual_seed(0)
    found = runpy.run_path(str(EXAMPLES / "compare" / f"{name}.py"))
    return found["kernel"], found["faulty"], found["reference"], found["arguments"]()


def failures(*args, **options):
    with pytest.raises(ampcheck.AuditError) as caught:
        ampcheck.compare(*args, **options)
    return {row["tensor"] for row in caught.value.results if row["status"] == "fail"}


@pytest.mark.parametrize(
    ("name", "case", "wrong"),
    [
        ("add_rmsnorm", "example", {"grad:x", "grad:residual"}),
        ("linear_cross_entropy", "example", {"out", "grad:x", "grad:weight"}),
        ("window_attention", "example", {"out", "grad:q", "grad:k", "grad:v"}),
        ("adamw", "transposed", {"out:param"}),
        ("scan", True, {"out", "grad:q", "grad:k", "grad:v", "grad:log_decay"}),
        ("routing", "example", {"out", "grad:x", "grad:router", "grad:experts"}),
    ],
)
@pytest.mark.slow
def test_a_worked_example(name, case, wrong):
    kernel, faulty, reference, args = example(name)
    rows = [row for row in ampcheck.compare(kernel, reference, args) if row["status"] != "skipped"]
    assert {row["status"] for row in rows} == {"pass"}
    assert len({row["case"] for row in rows}) >= 10
    assert failures(faulty, reference, args, vary=case) == wrong


@pytest.mark.slow
def test_a_state_in_bf16_fails_on_the_example_alone():
    _, faulty, reference, args = example("scan")
    assert failures(faulty, reference, args, vary=False) >= {"out", "grad:q", "grad:k", "grad:v"}


@pytest.mark.slow
def test_a_compiled_module():
    kernel, faulty, reference, args = example("compiled_module")
    rows = ampcheck.compare(kernel, reference, args, vary=False)
    assert {row["tensor"]: row["status"] for row in rows} == dict.fromkeys(
        ("out", "grad:x", "grad:weight"), "pass"
    )
    assert failures(faulty, reference, args, vary=False) == {"out", "grad:x", "grad:weight"}


@pytest.mark.slow
def test_the_readmes_example():
    page = (ROOT / "README.md").read_text(encoding="utf-8")
    pattern = r"```python\n(.*?)```\s+```text\nAuditError: (.*?)```"
    code, shown = re.search(pattern, page, re.S).groups()
    code += "test_row_sum()"
    torch.manual_seed(0)
    with pytest.raises(ampcheck.AuditError) as caught:
        exec(code, {"__name__": "readme"})
    lines = [line.removesuffix("...") for line in shown.splitlines()]
    assert [line for line in lines if line not in str(caught.value)] == []
    exec(code.replace("x[:, :whole]", "x"), {"__name__": "readme"})
