"""The gate is red when a run measures less than its baseline did, or something else."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import ampcheck
from ampcheck._audit.plan import plan
from ampcheck._audit.selection import Selection
from ampcheck._gate import coverage
from ampcheck._gate.baseline import read_baseline

pytestmark = pytest.mark.filterwarnings("ignore::ampcheck.AuditWarning")

SPEC = """\
op: sum
dtypes: [fp16, fp32]
places: [cpu]
cases:
  - {name: long, inputs: {x: {shape: [4, 64], uniform: [0, 1]}}, attrs: {axis: 1}}
  - {name: stored, inputs: {x: {file: x.npy}}}
"""
STORED = "  - {name: stored, inputs: {x: {file: x.npy}}}\n"
KNOWN = ("--baseline", "b.yaml")


def total(x, axis, keepdims):
    return x.astype(np.float64).sum(axis, keepdims=keepdims).astype(x.dtype)


def total_grad(g, x, axis, keepdims):
    return np.broadcast_to(g if axis is None else np.expand_dims(g, axis), x.shape).copy()


def twin(x, axis, keepdims):
    return total(x, axis, keepdims)


def complaint(kernel=total, grad=total_grad, op="specs/s.yaml", **options):
    try:
        ampcheck.check(kernel, op, grad=grad, baseline="b.yaml", **options)
    except ampcheck.AuditError as error:
        return str(error)
    return None


@pytest.fixture(scope="module")
def recordings():
    return {}


@pytest.fixture
def recorded(cli, recordings):
    """A spec, and its baseline for `total` and `total_grad`."""
    cli.write("specs/s.yaml", SPEC)
    np.save("specs/x.npy", np.arange(8.0))
    if not recordings:
        code = ("--kernel", f"{__file__}:total", "--kernel-grad", f"{__file__}:total_grad")
        assert cli("report", "specs/s.yaml", *code, *KNOWN, "--update-baseline").code == 0
        recordings["text"] = Path("b.yaml").read_text()
    cli.write("b.yaml", recordings["text"])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (STORED, "", "sum/stored/builtin/cpu/fp16 (and 1 more) did not run"),
        ("name: long", "name: other", "did not run"),
        ("fp16, fp32", "fp32", "cpu/fp16 (and 1 more) did not run"),
        ("{name: long,", "{name: long, dtypes: fp32,", "long/builtin/cpu/fp16 did not run"),
        ("{name: long,", "{name: long, gradients: [],", "no longer measures grad:x"),
        ("[4, 64]", "[4, 2]", "another shape"),
        ("uniform: [0, 1]", "constant: 0", "another shape"),
        ("{name: long,", "{name: long, cotangent: {constant: 0},", "another shape"),
        ("cases:", "tolerance: {grad: {atol: 9}}\ncases:", "another shape"),
        ("cases:", "# Why.\ntolerance: {forward: auto}\ncases:", None),
        ("{axis: 1}", "{keepdims: false, axis: 1}", None),
        (STORED, STORED + "  - {name: more, inputs: {x: {shape: [3]}}}", None),
    ],
)
def test_an_edit_of_the_spec(cli, recorded, old, new, words):
    cli.write("specs/s.yaml", SPEC.replace(old, new))
    said = complaint()
    assert words in said if words else said is None


def test_other_values_in_a_file(recorded):
    np.save("specs/x.npy", np.zeros(8))
    assert "sum/stored/builtin/cpu/fp16 (and 1 more) has another" in complaint()


def test_a_requirement_that_is_dropped(cli, recorded):
    cli.write("b.yaml", Path("b.yaml").read_text().replace("],", "], required: [deterministic],"))
    assert complaint(require="deterministic") is None
    assert "no longer required to be deterministic" in complaint()


def test_format_2_misses_gradients_too(cli, recorded):
    measured = "measured:\n  sum/builtin/cpu/fp16: [forward, grad]\nunsupported:"
    cli.write("b.yaml", f"format: 2\nseed: 0\nfindings:\n{measured}")
    assert complaint() is None
    cli.write("specs/s.yaml", SPEC.replace("{name", "{gradients: [], name"))
    assert "no longer measures any gradient" in complaint()


def test_another_kernel(recorded):
    assert "total, and now with" in complaint(twin)
    assert "now with the backend's op" in complaint(None)
    assert "now with the backend's autodiff" in complaint(grad=None)


def test_a_narrower_selection_is_green_until_its_own_case_goes(cli, recorded):
    assert [complaint(cases="long"), complaint(dtypes="fp16"), complaint(op="sum")] == [None] * 3
    cli.write("specs/s.yaml", SPEC.replace(STORED, ""))
    assert complaint(cases="l*") is None
    assert all("did not run" in complaint(**each) for each in ({"cases": "*"}, {"op": "s"}))


def test_a_spec_is_known_from_another_folder(cli, recorded, monkeypatch):
    monkeypatch.chdir("specs")
    shutil.copy("../b.yaml", ".b.yaml")
    ampcheck.check(total, "s.yaml", grad=total_grad, baseline=".b.yaml")
    cli.write("specs/s.yaml", SPEC.replace(STORED, ""))
    with pytest.raises(ampcheck.AuditError, match="did not run"):
        ampcheck.check(total, "s.yaml", grad=total_grad, baseline=".b.yaml")


@pytest.mark.slow
def test_a_deleted_spec_in_every_output_and_after_an_update(cli, recorded):
    Path("specs/s.yaml").unlink()
    cli.write("specs/t.yaml", "op: exp\nplaces: cpu\ncases: [{name: a, inputs: {x: {shape: [3]}}}]")
    ran = cli("report", "specs", *KNOWN, "--junit", "j.xml", "--markdown", "m.md", "--json", "r")
    assert (ran.code, "4 not measured as before" in ran.said) == (1, True)
    assert 'failures="4"' in Path("j.xml").read_text()
    assert "did not run" in Path("m.md").read_text()
    assert cli("report", "exp", "--from", "r", *KNOWN).code == 0
    assert cli("report", "--from", "r", *KNOWN).code == 1
    ran = cli("report", "--from", "r", *KNOWN, "--update-baseline")
    assert (ran.code, "which the baseline now accepts" in ran.said) == (0, True)
    assert "sum/" not in Path("b.yaml").read_text()


@pytest.mark.slow
def test_jobs_with_other_options_share_a_baseline(cli):
    spec = cli.write("s.yaml", "op: exp\ndtypes: fp16\ncases: [{name: a, inputs: {x: {shape: 3}}}]")
    numpy = ("report", spec, "--backend", "numpy", *KNOWN)
    assert cli(*numpy, "--dtype", "fp32", "--update-baseline").code == 0
    assert cli(*numpy, "--update-baseline").code == 0
    assert len(read_baseline(Path("b.yaml")).checks) == 2
    assert "was measured on numpy" in complaint(None, None, spec)


def test_a_baseline_that_is_cut_anywhere_is_refused(cli, recorded):
    whole = Path("b.yaml").read_text().splitlines(keepends=True)
    old = (ROOT / "tests/samples/baseline2/baseline.yaml").read_text()
    cuts = ["".join(whole[:count]) for count in range(len(whole))]
    for text in (*cuts, old.partition("measured:")[0], old.partition("unsupported:")[0]):
        with pytest.raises(ValueError, match=r"cut off|is empty|not an ampcheck baseline"):
            read_baseline(Path(cli.write("cut.yaml", text)))


@pytest.mark.slow
def test_the_plugin_misses_cases_too(pytester):
    spec = "op: exp\ndtypes: fp16\nplaces: cpu\ncases:\n- {name: a, inputs: {x: {shape: 3}}}\n"
    checks = "".join(
        f"  exp/{case}/builtin/cpu/fp16: {{tensors: [out], spec: {file}.yaml, digest: other}}\n"
        for case, file in ("as", "bs", "ct")
    )
    pytester.makefile(".yaml", s=spec)
    pytester.makefile(".yml", known=f"format: 3\nseed: 0\nfindings:\nchecks:\n{checks}end: true")
    ran = pytester.runpytest_subprocess("--ampcheck", "--ampcheck-baseline=known.yml")
    ran.assert_outcomes(failed=3)
    ran.stdout.fnmatch_lines_random(
        ["*exp/a/* has another*", "exp/b/* did not*", "exp/c/* did not*"]
    )


# A release that adds bundled cases


@pytest.fixture
def new_and_old():
    checks = plan(Selection(["sum"], ["fp16"]))
    return [
        next(each for each in checks if (each.case_digest in coverage._first_cases()) == is_old)
        for is_old in (False, True)
    ]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_only_cases_that_a_release_added_are_excused(cli, new_and_old, version):
    more = "catalogue: earlier\nchecks:\nend: true" * (version == 3)
    measured = "measured:\n  sum/builtin/cpu/fp16: [forward]\nunsupported:\n"
    cli.write("b.yaml", f"format: {version}\nseed: 0\nfindings:\n{measured}{more}")
    new, old = ({"cases": x.case.name, "dtypes": "fp16", "places": "cpu"} for x in new_and_old)

    def wrong(x, **attrs):
        return 3 * total(x, **attrs) + 1

    with pytest.warns(ampcheck.AuditWarning, match="newer than the baseline"):
        assert complaint(wrong, None, "sum", **new) is None
    assert "new finding" in complaint(wrong, None, "sum", **old)
    # The very same case, in a spec of one's own.
    Path("specs").mkdir()
    shutil.copy(ROOT / "specs/sum.yaml", "specs")
    assert "new finding" in complaint(wrong, None, "sum", **new)


@pytest.mark.slow
def test_an_update_ends_the_excuse_for_the_kernels_that_it_ran(cli, new_and_old):
    chosen = ("sum", "--case", new_and_old[0].case.name, "--dtype", "fp16,bf16", "--place", "cpu")
    document = cli("report", *chosen).document | {"all_cases": True, "scopes": []}
    cli.write("good.json", json.dumps(document))
    for row in document["results"]:
        row |= {"status": "error", "reason": "timeout"}
    cli.write("bad.json", json.dumps(document))
    kernels = "".join(f"  sum/builtin/cpu/{dtype}: [forward]\n" for dtype in ("fp16", "bf16"))
    cli.write("b.yaml", f"format: 2\nseed: 0\nfindings:\nmeasured:\n{kernels}unsupported:")

    def excused():
        gate = ("report", "--from", "bad.json", "--from", "good.json", *KNOWN)
        return [cli(*gate, "--dtype", dtype).said.count("newer than") for dtype in ("fp16", "bf16")]

    assert excused() == [1, 1]
    cli("report", "--from", "good.json", "--dtype", "fp16", *KNOWN, "--update-baseline")
    assert excused() == [0, 1]


def test_a_spec_of_ones_own_does_not_push_out_the_bundled_one_unnoticed(cli):
    cases = "checks:\n  sum/gone/builtin/cpu/fp16: {tensors: [out]}\nend: true"
    cli.write("b.yaml", f"format: 3\nseed: 0\ncatalogue: earlier\nfindings:\n{cases}")
    narrow = {"cases": "*one*", "dtypes": "fp16"}
    assert complaint(op="sum", **narrow) is None  # a release has dropped it
    cli.write("specs/s.yaml", "op: sum\ncases: [{name: one, inputs: {x: {shape: 3}}}]")
    assert "sum/gone/builtin/cpu/fp16 did not run" in complaint(op="sum", **narrow)


@pytest.mark.slow
def test_the_digests_of_the_first_bundled_cases_have_not_moved():
    """Or baselines of formats 1 and 2 would take them for new, and excuse their findings."""
    now = {check.case_digest for check in plan(Selection(dtypes=["fp16", "bf16"]))}
    assert len(coverage._first_cases() - now) == 0
