import gc
import json
import os
import subprocess
import sys

import pytest
from helpers import EXAMPLES, ROOT

pytestmark = pytest.mark.needs("torch")

SAMPLE = ROOT / "tests/samples/ranges1"
OVERFLOW = "Norm()(x.half() * 300)"
HOSTILE = "<img src=x onerror=alert(1)></script>[bold]$css:smile:"


def command(*words):
    words = [sys.executable, "-m", "ampcheck", "ranges", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("ending", "clean", "overflowed"),
    [
        ("raise ValueError('boom')", 3, 1),
        ("raise SystemExit", 0, 1),
        ("raise SystemExit(7)", 3, 1),
        ("raise KeyboardInterrupt", 130, 130),
        ("import signal; signal.raise_signal(signal.SIGTERM)", 143, 143),
    ],
)
def test_a_script_that_ends_early_gets_its_report(ranges, ending, clean, overflowed):
    ran = ranges("Norm()(x.half())", ending)
    assert (ran.code, ran.first, ran.document["complete"]) == (clean, None, not clean)
    ran = ranges(OVERFLOW, ending)
    assert (ran.code, ran.first[:2]) == (overflowed, ("Norm", "pow"))
    assert "First overflow: pow (forward) in Norm at train.py:8" in ran.said


def test_an_interrupt_inside_backward(ranges):
    ran = ranges(
        """
        def interrupt(_):
            raise KeyboardInterrupt
        x.requires_grad_().register_hook(interrupt)
        Net()(x).sum().backward()
        """
    )
    assert (ran.code, ran.row("down", "backward")["max_abs"] > 0) == (130, True)


def test_the_script_gets_its_arguments_and_may_change_folder(ranges, cli):
    script = "import os, sys; given = sys.argv; os.mkdir('run'); os.chdir('run')"
    ran = ranges(script, OVERFLOW, arguments=["--dtype", "mine", "a b"])
    assert ran.variables["given"] == ["train.py", "--dtype", "mine", "a b"]
    assert ran.document["first_overflow"]["file"] == "train.py"
    assert list((cli.folder / "run").iterdir()) == []


def test_a_script_without_torch(cli):
    ran = command(cli.write("plain.py", "print('mine')"), "--json", "r.json")
    assert (ran.returncode, ran.stdout) == (3, "mine\n")
    assert "no float tensor" in ran.stderr
    assert json.loads((cli.folder / "r.json").read_text())["modules"] == []


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--dtype", "fp61"], "fp16"),
        (["--html", "train.py"], "would be overwritten"),
        (["--html", "config.yaml"], "would be overwritten"),
        (["--html", "ranges.json"], "named twice"),
        (["--html", "config.yaml/r.html"], "cannot write"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(ranges, cli, options, complaint):
    cli.write("config.yaml", "mine")
    ran = ranges("open('ran', 'w').close()", options=options, arguments=["--config=config.yaml"])
    assert (ran.code, complaint in ran.said) == (2, True)
    assert not (cli.folder / "ran").exists()
    assert (cli.folder / "config.yaml").read_text() == "mine"


def test_an_output_that_fails_does_not_cost_the_others(ranges):
    ran = ranges("import os; os.rmdir('out')", OVERFLOW, options=["--html", "out/r.html"])
    assert (ran.code, ran.first[1]) == (2, "pow")
    assert "First overflow" in ran.said
    assert "cannot write" in ran.said


def test_an_op_that_ampcheck_fails_on_is_no_pass(ranges, monkeypatch):
    monkeypatch.setattr("ampcheck._ranges.histogram.Histogram.add", lambda *_: 1 / 0)
    ran = ranges("total = x.sum()")
    assert (ran.code, ran.document["complete"]) == (3, False)
    assert "total" in ran.variables
    assert "ZeroDivisionError" in ran.said


def test_the_json_keeps_all_that_format_1_has(ranges, request):
    # Autograd copies a gradient only while something refers to it, and that copy counts as an op.
    gc.disable()
    request.addfinalizer(gc.enable)

    def check(old, new):
        if isinstance(old, dict):
            for key in old:
                check(old[key], new[key])
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                check(*pair)
        else:
            assert new == pytest.approx(old)

    old = json.loads((SAMPLE / "ranges.json").read_text())
    script = (SAMPLE / "train.py").read_text()
    new = ranges(script, prelude="").document
    assert old["first_overflow"]["line"] == script.splitlines().index("        return x * 256") + 1
    check({key: old[key] for key in old.keys() - {"advice", "notes"}}, new)


@pytest.mark.needs("playwright")
@pytest.mark.slow
def test_the_page_in_a_browser(ranges, cli, page):
    ran = ranges(
        f"""
        model = nn.Sequential()
        model.add_module("first", nn.Linear(8, 8))
        model.add_module({HOSTILE!r}, Norm())
        model.add_module("last", nn.Linear(8, 8))
        (model(x * 300).sum() * 1e-9).backward()
        """,
        options=["--html", "r.html", "--dtype", "fp16"],
    )
    assert ran.first[0] == HOSTILE
    assert f"in {HOSTILE} at train.py" in ran.said
    page.goto((cli.folder / "r.html").as_uri())
    names = page.locator("tbody th")
    assert names.all_inner_texts() == ["(no module)", "first", HOSTILE, "last"]
    assert (page.inner_text("#state"), page.locator("img").count()) == ("overflow", 0)
    assert HOSTILE in page.inner_text("#advice")

    plot = page.locator("td.first")
    fits, bar = (
        plot.locator(".range").bounding_box(),
        plot.locator("rect.over").first.bounding_box(),
    )
    assert bar["x"] == pytest.approx(fits["x"] + fits["width"], abs=1)
    assert page.locator("tbody tr").last.locator("rect.lost").count() > 0

    page.fill("[name=module]", "IMG")
    assert names.all_inner_texts() == [HOSTILE]
    page.fill("[name=module]", "")
    page.select_option("[name=passes]", "weights optimizer")
    assert names.all_inner_texts() == ["first", "last"]
    page.check("[name=trouble]")
    assert page.inner_text("#modules") == "No module matches."


@pytest.mark.skipif(
    not os.environ.get("AMPCHECK_TEST_MODELS"),
    reason="downloads models: set AMPCHECK_TEST_MODELS=1",
)
@pytest.mark.parametrize(
    ("arguments", "code", "advice"),
    [
        ("--scale 65536", 0, "The values fit fp16"),
        ("--scale 16777216", 1, "Gradients overflow"),
        ("--scale 1e-4", 0, "Gradients are lost"),
        ("--scale 65536 --own-norm float16", 1, "No loss scale helps: run transformer.h.3.ln_1 "),
    ],
)
def test_pretrained_distilgpt2(cli, arguments, code, advice):
    ran = command(EXAMPLES / "ranges/distilgpt2.py", "--json", "r.json", "--", *arguments.split())
    found = json.loads((cli.folder / "r.json").read_text())
    assert (ran.returncode, found["advice"][: len(advice)]) == (code, advice)
