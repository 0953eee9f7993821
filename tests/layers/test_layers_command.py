"""`ampcheck layers`, its page, and the pytest options."""

import json
import runpy
import shlex

import pytest
import safetensors.torch
import torch
from helpers import EXAMPLES, ROOT

import ampcheck

PROBLEM, SOLUTION = (EXAMPLES / "layers" / name for name in ("problem.py", "solution.py"))
SMALL = "--set", "depth=2", "--set", "width=16"


def solution(cli, line):
    code = f"""
        class ModelNew(Model):
            def __init__(self, *sizes):
                super().__init__(*sizes)
                {line}
    """
    return cli.write("new.py", code)


@pytest.mark.slow
def test_the_example_leads_with_its_fault_and_names_a_command_that_isolates_it(cli):
    ran = cli("layers", PROBLEM, SOLUTION, *SMALL, "--json", "results.json")
    lines = ran.out.splitlines()
    assert (ran.code, lines[3].split()[0]) == (1, "blocks.1.act")
    assert lines[0].startswith("The first faulty module is blocks.1.act.")
    failed = [row for row in ran.rows.values() if row["status"] == "fail"]
    assert [(row["module"], row["tensor"]) for row in failed] == [
        ("blocks.1.act", "out"),
        ("blocks.1.act", "grad:input"),
    ]
    assert failed[0]["command"] in ran.out
    alone = cli(*shlex.split(failed[0]["command"])[1:])
    assert (alone.code, "is off by" in alone.out) == (1, True)


def test_a_solution_gets_the_references_weights(cli):
    new = solution(cli, "print('built'); [x.data.normal_() for x in self.parameters()]")
    ran = cli("layers", PROBLEM, new, *SMALL, "--no-grad", "--dtype", "fp16", "--json", "-")
    rows = json.loads(ran.out)["results"]
    assert (ran.code, {(row["dtype"], row["status"]) for row in rows}) == (0, {("fp16", "pass")})


def test_saved_results_go_through_a_baseline(cli):
    cli("layers", PROBLEM, SOLUTION, *SMALL, "--no-grad", "--json", "a.json")
    new = solution(cli, "self.blocks[0].norm.eps = 0.1")
    cli("layers", PROBLEM, new, *SMALL, "--no-grad", "--json", "b.json")
    gate = "--baseline", "known.yaml"
    assert cli("report", "--from", "a.json", *gate, "--update-baseline").code == 0
    assert cli("report", "--from", "a.json", *gate).code == 0
    worse = cli("report", "--from", "b.json", *gate)
    assert (worse.code, "blocks.0.norm" in worse.out) == (1, True)


def test_the_first_results_of_a_model_still_open(cli):
    ran = cli("report", "--from", ROOT / "tests/samples/layers1/results.json")
    row = ran.rows["Model/blocks.1.act/torch/cpu/bf16/out"]
    assert (ran.code, row["status"], row["module"]) == (1, "fail", "blocks.1.act")
    assert row["inherited_error"] is not None


def test_files_of_tensors(cli):
    problem = runpy.run_path(PROBLEM)
    torch.manual_seed(0)
    model = problem["Model"](3, 64)
    torch.manual_seed(1)
    (x,) = problem["get_inputs"]()
    with ampcheck.record(model, "run.safetensors"):
        model(x)
    assert cli("layers", PROBLEM, "run.safetensors").code == 0
    other = cli("layers", PROBLEM, "run.safetensors", "--seed", 1)
    assert (other.code, "recorded on other inputs" in other.err) == (2, True)
    safetensors.torch.save_file({"h.0": model.blocks[0](x) * 1.02}, "dump.safetensors")
    unnamed = cli("layers", PROBLEM, "dump.safetensors")
    assert (unnamed.code, "unknown name 'h.0'" in unnamed.err) == (2, True)
    named = cli("layers", PROBLEM, "dump.safetensors", "--name", "h=blocks")
    assert (named.code, "faulty module is blocks.0." in named.out) == (1, True)
    assert "blocks.1.norm" in named.out
    assert cli("layers", PROBLEM, "dump.safetensors", "--name", "h=-").code == 3
    assert cli("layers", PROBLEM, "dump.safetensors", "--json", "dump.safetensors").code == 2


def test_a_solution_that_raises(cli):
    ran = cli("layers", PROBLEM, solution(cli, "self.forward = lambda x: 1 / 0"), *SMALL)
    assert (ran.code, "new.py:4" in ran.err, "ZeroDivisionError" in ran.err) == (1, True, True)
    assert cli("layers", PROBLEM, solution(cli, "1 / 0")).code == 2


@pytest.mark.needs("playwright")
@pytest.mark.slow
def test_the_page_plots_both_errors_and_keeps_names_as_text(cli, page):
    name = "<img src=x></script>"
    problem = PROBLEM.read_text().replace("(x)\n\n\ndef", "(self.first(x))\n\n\ndef")
    first = f"        self.add_module({name!r}, first := nn.Tanh()); self.first = first\n"
    cli.write(
        "problem.py", problem.replace("        self.blocks =", f"{first}        self.blocks =")
    )
    new = solution(cli, "self.blocks[0].norm.eps = 0.1")
    assert cli("layers", "problem.py", new, *SMALL, "--no-grad", "--html", "page.html").code == 1
    page.goto((cli.folder / "page.html").as_uri())
    assert page.locator("#state").inner_text() == "red"
    assert page.locator("#calls td").first.inner_text() == name
    assert page.locator("circle").count() == page.locator("#calls tr").count() == 13
    heights = [float(x.get_attribute("cy")) for x in page.locator("circle").all()]
    assert float(page.locator("circle.fail").get_attribute("cy")) == min(heights)
    steps = [float(x.get_attribute("y1")) for x in page.locator("line.inherited").all()[::2]]
    assert steps[0] == steps[1] > steps[2]
    page.check("#only")
    assert page.locator("#calls td:first-child").all_inner_texts() == ["blocks.0.norm"]


SUITE = """
    import copy, os
    import torch
    import ampcheck

    def test_model():
        torch.manual_seed(0)
        reference = torch.nn.Sequential(*(torch.nn.RMSNorm(16, 1e-6) for _ in range(3)))
        model = copy.deepcopy(reference)
        for each in os.environ["WRONG"]:
            model[int(each)].eps = 0.1
        with torch.set_grad_enabled(not os.environ.get("FORWARD")):
            ampcheck.compare_layers(model, reference, torch.randn(8, 16))
"""


@pytest.mark.slow
def test_the_pytest_options(pytester, monkeypatch):
    def run(wrong, *options):
        monkeypatch.setenv("WRONG", wrong)
        return pytester.runpytest_inprocess("--ampcheck-baseline=known.yaml", *options)

    pytester.makepyfile(SUITE)
    assert run("1", "--ampcheck-update-baseline").ret == 0
    assert run("1", "--ampcheck-json=r.json", "--ampcheck-html=r.html").ret == 0
    rows = json.loads((pytester.path / "r.json").read_text())["results"]
    assert {row["module"] for row in rows if row["status"] == "fail"} == {"1"}
    assert "Sequential" in (pytester.path / "r.html").read_text()
    worse = run("12")
    assert (worse.ret, "fail: 2 is " in worse.stdout.str()) == (1, True)
    monkeypatch.setenv("FORWARD", "1")
    less = run("1")
    assert (less.ret, "no longer measures" in less.stdout.str()) == (1, True)
