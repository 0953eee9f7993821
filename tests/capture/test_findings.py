"""The faults that docs/examples/library_faults.md lists for captured calls."""

import math
import re

import pytest
from helpers import ROOT, results_of

# The value of each expression, worked out without PyTorch, by the first op in its row.
RIGHT = {
    "matrix_exp": math.e,
    "grid_sample": (1.5 * 1024 - 1) / 2 % 1,  # between two pixels, of which one is 1
    "linear": 256 - 512 * 500 / 999,
    "div": 386 // 129,
    "addbmm": 512,
    "bilinear": 512,
    "avg_pool2d": 32**2 / 32**2,
    "index_put": 4096,
    "index_reduce": 3,
    "soft_margin_loss": math.log1p(math.exp(12)),
}


@pytest.mark.parametrize(
    "backend", [pytest.param("torch", marks=pytest.mark.needs("torch"))], indirect=True
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_each_expression_gives_its_value_and_fails_when_captured(capturing, backend):
    page = (ROOT / "docs/examples/library_faults.md").read_text(encoding="utf-8")
    section = page.partition("from captured calls\n")[2].partition("\n## ")[0]
    rows = re.findall(r"\| (\w+)[^|]* \| `(.+?)` \| (\S+) \| (\S+) \|\n", section)
    assert [op for op, *_ in rows] == list(RIGHT)
    names, checks = {}, []
    exec(page.split("```")[1].removeprefix("python").replace("torch.set_num_threads(1)", ""), names)
    for op, expression, gives, right in rows:
        with capturing() as found:
            got = float(eval(expression, names))
        assert got == pytest.approx(float(gives), rel=1e-5), expression
        assert RIGHT[op] == pytest.approx(float(right), rel=1e-5), expression
        assert got != pytest.approx(RIGHT[op], rel=0.02), expression
        checks += [each.with_settings(backends=[backend]) for each in found.checks]
    failed = {
        each.source.split("/")[-2] for each in results_of(checks) if each.verdict.status == "fail"
    }
    assert failed == {check.spec.path.parent.name for check in checks}
