import json

import junitparser
import pytest
from helpers import ROOT, saved, verdict_of
from markdown_it import MarkdownIt

from ampcheck._results import Element, Status

HOSTILE = "</script><img src=x onerror=alert(1)> | `` [a](b) @team $data ]]> &amp;"
MESSAGE = f"\x1b[2J\x00\ud800{HOSTILE}\n::error::forged"
PASSED = verdict_of(Status.PASS, max_ulp=0.5, budget_used=0.9)
FAILED = verdict_of(
    Status.FAIL, "over_budget", "Much.", budget_used=9, elements=(Element((3,), 1, 2),)
)
MIXED = {
    "fine": PASSED,
    HOSTILE: verdict_of(Status.ERROR, "exception", MESSAGE),
    "wrong": FAILED,
    "sum:absent": verdict_of(Status.UNSUPPORTED, "no_kernel", "None."),
}


def test_merging(cli):
    skipped = verdict_of(Status.SKIPPED, "no_driver", "None.")
    one = saved(cli, {"a": skipped, "b": FAILED}, name="1.json")
    two = saved(cli, {"a": PASSED, "b": PASSED, "sum:c": PASSED}, name="2.json")
    for first, second in ((one, two), (two, one)):
        ran = cli("report", "--from", first, "--from", second)
        assert {key: status for key, (status, _) in ran.outcomes.items()} == {
            "a/out": "pass",
            "b/out": "fail",
            "c/out": "pass",
        }
    assert cli("report", "sum", "--from", one, "--from", two).code == 0
    assert cli("report", "--from", two, "--place", "cuda").code == 3
    assert cli("report", "--from", two, "--dtype", "fp16,bf16").code == 2


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:-30], "cut off"),
        (lambda text: "", "cut off"),
        (lambda text: "[1]", "not an ampcheck results file"),
        (lambda text: '{"format": 1, "tests": []}', "not an ampcheck results file"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade ampcheck"),
        (lambda text: text.replace('"pass"', '"fine"'), "damaged at results.0.status"),
    ],
)
def test_a_bad_results_file_is_refused(cli, spoil, words):
    cli.write("bad.json", spoil((cli.folder / saved(cli, {"a": PASSED})).read_text()))
    ran = cli("report", "--from", "bad.json", "--html", "r.html")
    assert (ran.code, words in ran.err, (cli.folder / "r.html").exists()) == (2, True, False)


def test_results_as_powershell_saves_them(cli):
    path = cli.folder / saved(cli, {"a": PASSED})
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert cli("report", "--from", path).code == 0


def test_an_input_is_never_overwritten(cli):
    file = saved(cli, {"a": PASSED})
    assert "named twice" in cli("report", "--from", file, "--html", file).said
    assert json.loads((cli.folder / file).read_text())["format"] == 1


def test_one_fault_is_one_entry_and_the_worst_comes_first(cli):
    ran = cli("report", "--from", saved(cli, {f"c{n}": FAILED for n in range(40)} | MIXED))
    assert ran.out.count("over_budget") == 1
    assert "(41 results in bf16)" in ran.out
    assert ran.out.index("error mean/") < ran.out.index("fail mean/")
    assert "\x1b" not in ran.out


def test_junit(cli):
    cli("report", "--from", saved(cli, MIXED), "--junit", "out/r.xml")
    report = junitparser.JUnitXml.fromfile("out/r.xml")
    assert (report.tests, report.failures, report.errors, report.skipped) == (4, 1, 1, 1)
    cases = {case.name: case for suite in report for case in suite}
    assert HOSTILE in cases[f"{HOSTILE}/out"].result[0].message
    assert "at [3]: got 1, expected 2" in cases["wrong/out"].result[0].text
    assert cases["fine/out"].is_passed


@pytest.mark.slow
def test_junit_is_not_green_without_the_gpu(cli):
    assert cli("report", "isnan", "--place", "cuda:99", "--junit", "r.xml").code == 3
    assert junitparser.JUnitXml.fromfile("r.xml").errors == 1


def test_markdown_keeps_text_as_text(cli):
    cli("report", "--from", saved(cli, MIXED | {"<b>|x:a": PASSED}), "--markdown", "r.md")
    parser = MarkdownIt("commonmark").enable("table")
    tokens = parser.parse((cli.folder / "r.md").read_text(encoding="utf-8"))
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} <= {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    spans = [child.content for child in inline if child.type == "code_inline"]
    assert f"mean/{HOSTILE}/torch/cpu/bf16/out" in spans
    assert "<b>|x" in spans


@pytest.mark.slow
def test_markdown_fits_a_job_summary(cli):
    wordy = verdict_of(Status.ERROR, "exception", "é" * 600)
    cli(
        "report",
        "--from",
        saved(cli, {f"op{n}:a": wordy for n in range(1200)}),
        "--markdown",
        "r.md",
    )
    written = (cli.folder / "r.md").read_bytes()
    assert 900_000 < len(written) < 2**20
    assert b"does not fit" in written[-100:]


def test_annotations(cli, monkeypatch):
    file = saved(cli, MIXED, spec="specs/a,b.yaml")
    assert "::error " not in cli("report", "--from", file).out
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(cli.folder))
    lines = cli("report", "--from", file).out.splitlines()
    resumed = lines.index(f"::{lines[0].removeprefix('::stop-commands::')}::")
    assert [line.partition(",title=")[0] for line in lines[resumed + 1 :]] == [
        "::error file=specs/a%2Cb.yaml,line=7"
    ] * 2


def test_no_annotation_is_dropped_in_silence(cli, monkeypatch):
    """GitHub keeps 10 errors and 10 warnings of a step."""
    verdicts = {f"bad{n}:a": verdict_of(Status.FAIL, "over_budget", "") for n in range(60)}
    verdicts |= {f"mild{n}:a": verdict_of(Status.WARN, "biased", "") for n in range(10)}
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    lines = cli("report", "--from", saved(cli, verdicts)).out.splitlines()
    errors, warnings = ([x for x in lines if x.startswith(k)] for k in ("::error ", "::warning "))
    assert (len(errors), len(warnings)) == (10, 10)
    assert errors[-1].endswith("::51 more faults are in this step's log.")
    assert all("mild" in each for each in warnings)


@pytest.mark.needs("playwright")
@pytest.mark.slow
def test_the_html_report_in_a_browser(cli, page):
    cli("report", "mean", "exp", "--backend", "numpy,builtin", "--place", "cpu", "--json", "r.json")
    cli("report", "--from", "r.json", "--html", "r.html")
    page.goto((cli.folder / "r.html").as_uri())
    assert (page.locator("#map a").count(), page.inner_text("#state")) == (8, "red")
    page.select_option("[name=show]", "red")
    page.select_option("[name=backend]", "numpy")
    page.select_option("[name=dtype]", "bf16")
    page.click("#map a")
    page.wait_for_selector("text=Noise against length")
    finding = page.locator("details", has_text="--case ones ")
    if finding.get_attribute("open") is None:
        finding.locator("summary").click()
    assert "0.0625" in finding.inner_text()
    page.select_option("[name=show]", "all")
    page.fill("[name=op]", "ex")
    page.click("#map a")
    plot = page.locator("figure", has_text="against input: patterns, out")
    plot.wait_for()
    assert plot.locator("circle").count() == 64


@pytest.mark.needs("playwright")
@pytest.mark.slow
def test_the_html_report_keeps_text_as_text(cli, page):
    cli("report", "--from", saved(cli, MIXED), "--html", "r.html")
    page.goto((cli.folder / "r.html").as_uri() + "#0")
    assert page.inner_text("#detail").count(HOSTILE) == 3  # its finding, its message and its row
    assert page.locator("img").count() == 0

    quantized = {"a": verdict_of(Status.PASS, judged=1, quantization_error=0.0375)}
    cli("report", "--from", saved(cli, quantized), "--html", "q.html")
    page.goto((cli.folder / "q.html").as_uri() + "#0")
    columns = (page.locator(f"#detail {tag}").all_inner_texts() for tag in ("th", "td"))
    assert dict(zip(*columns, strict=True))["quant error"] == "0.0375"


def test_the_ci_page_uses_real_options(cli):
    page, helped = (ROOT / "docs/ci.md").read_text(encoding="utf-8"), cli("report", "--help").out
    lines = [line for line in page.splitlines() if "ampcheck report" in line]
    options = {
        word.strip("`,.") for line in lines for word in line.split() if word.startswith("--")
    }
    assert len(options) > 6
    assert [option for option in options if f"{option} " not in helped] == []
