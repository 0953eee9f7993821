"""`--ampcheck-tolerances`. The figures that are due stand in inside/own_assertions.py."""

import json
import re

import pytest
from suites import INSIDE, run_pytest

pytestmark = [pytest.mark.slow, pytest.mark.needs("torch")]

SOURCE = (INSIDE / "own_assertions.py").read_text(encoding="utf-8")
HELPER = """
    import numpy as np
    import torch
    from torch import allclose as early

    def require_close(a, b):
        np.testing.assert_allclose(a, b, rtol=0.5)

    def is_symmetric(x):
        return torch.allclose(x, x.T)
"""
DUE = {
    number: (pytest.approx(float(found[1])), pytest.approx(float(found[2])), found[3] == "True")
    for number, line in enumerate(SOURCE.splitlines(), 1)
    if (found := re.search(r"  # (\S+) (\S+) (True|False)$", line))
}


@pytest.mark.parametrize(
    ("options", "python"),
    [
        (["-o", "pythonpath=.", "-p", "helper"], None),
        (["-n1", "-k", "not compilers"], ["-m", "ampcheck", "emulate"]),
    ],
    ids=["imported_by_a_plugin", "emulated_under_xdist"],
)
def test_each_line_gets_its_figures(cli, options, python):
    cli.write("test_own.py", SOURCE)
    cli.write("helper.py", HELPER)
    ran = run_pytest(cli.folder, "--ampcheck-tolerances=t.json", *options, python=python)
    assert {name for name, x in ran.outcomes.items() if x != "passed"} == {"test_that_fails"}, (
        ran.said
    )
    assert ran.code == 1
    report = json.loads((cli.folder / "t.json").read_text())
    lines = report["assertions"]
    found = {x["line"]: (float(x["detects"]), float(x["slack"]), x["accepts_zeros"]) for x in lines}
    assert found == DUE
    assert (report["format"], report["unmeasured"] > 0) == (1, True)
    assert {(x["file"], x["calls"]) for x in lines} == {("test_own.py", 1), ("test_own.py", 3)}
    order = [(zeros, detects) for detects, _, zeros in found.values()]
    assert order == sorted(order, reverse=True)
    table = ran.said.partition("loosest first")[2]
    assert re.findall(r"  test_own\.py:(\d+)", table) == list(map(str, found))


def test_the_word_after_the_bare_option_is_a_path_of_tests(cli):
    text = "import numpy as np\n\ndef test_it():\n    assert np.allclose(1, 1)\n"
    cli.write("test_a.py", text)
    cli.write("test_b.py", "assert False")
    ran = run_pytest(cli.folder, "--ampcheck-tolerances", "test_a.py", python=[])
    assert (ran.code, "test_a.py:4" in ran.said) == (0, True)
    assert (cli.folder / "test_a.py").read_text() == text
