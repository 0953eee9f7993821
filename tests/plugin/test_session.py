"""What stops a run of pytest before its first test, and what keeps it from updating a baseline."""

import json

import pytest
import yaml
from suites import run_pytest

pytestmark = pytest.mark.slow

UPDATE = "--ampcheck-baseline=known.yaml", "--ampcheck-update-baseline"
SUITE = """
    import os, signal
    import numpy as np
    import pytest
    import ampcheck

    def test_wrong():
        x = np.ones(4096, np.float16)
        ampcheck.assert_accurate(np.cumsum(x)[-1], "sum", x)

    def test_ending():
        x = np.zeros(8, np.float16)
        exec(os.environ.get("ENDING", ""))

    def test_last():
        pass
"""
EMPTY = "format: 4\nseed: 0\nfindings:\nend: true\n"


def test_bad_files_stop_the_run_before_its_first_test(cli, capsys):
    cli.write("known.yaml", EMPTY)
    cli.write("cut.yaml", EMPTY.removesuffix("end: true\n"))
    cli.write("gap.yaml", EMPTY.replace("end", "calls:\n  'a.py::t#2': {}\nend"))
    cli.write("folder/kernel.py", "x = 1")
    for *options, named in [
        ("--ampcheck-baseline=missing.yaml", "--ampcheck-update-baseline"),
        ("--ampcheck-baseline=cut.yaml", "cut.yaml:3"),
        ("--ampcheck-baseline=cut.yaml", "--ampcheck-update-baseline", "cut.yaml:3"),
        ("--ampcheck-baseline=gap.yaml", "gap.yaml:5"),
        ("--ampcheck-baseline=known.yaml/new.yaml", "--ampcheck-update-baseline", "new.yaml"),
        ("--ampcheck-baseline=known.yaml", "--ampcheck-json=known.yaml", "known.yaml"),
        ("--ampcheck-baseline=", "--ampcheck-baseline"),
        ("--ampcheck-json=known.yaml/r.json", "r.json"),
        ("--ampcheck-json=a", "--ampcheck-json=b", "--ampcheck-json"),
        ("--ampcheck-json=folder/kernel.py", "kernel.py"),
        ("--ampcheck-html=folder", "folder"),
        ("--ampcheck-tolerances=folder", "folder"),
        ("--ampcheck-tolerances=folder/kernel.py", "kernel.py"),
    ]:
        assert pytest.main(options) == pytest.ExitCode.USAGE_ERROR, options
        assert named in capsys.readouterr().err
    assert (cli.folder / "known.yaml").read_text() == EMPTY


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("raise KeyboardInterrupt", []),
        ("pytest.exit('enough', returncode=0)", []),
        ("assert False", ["-x"]),
        ("os._exit(1)", ["-n1"]),
        ("os.kill(os.getpid(), signal.SIGTERM)", []),
        ("ampcheck.assert_accurate(x, 'relu', x)", []),  # it is blind
    ],
)
def test_a_run_that_is_cut_short_updates_nothing(cli, ending, options):
    cli.write("test_it.py", SUITE)
    cli.write("known.yaml", EMPTY)
    cli.write("r.json", '{"format": 1, "complete": true, "all_cases": true}')
    ran = run_pytest(cli.folder, *UPDATE, "--ampcheck-json=r.json", *options, ENDING=ending)
    assert ran.code
    assert (cli.folder / "known.yaml").read_text() == EMPTY
    assert json.loads((cli.folder / "r.json").read_text())["complete"] == ("relu" in ending)


def test_specs_and_calls_share_a_baseline_and_the_outputs(cli):
    cli.write("test_it.py", SUITE)
    case = "{name: long, inputs: {x: {shape: [4096], constant: 1}}}"
    cli.write("mean.yaml", f"op: mean\ndtypes: bf16\nplaces: cpu\ncases: [{case}]")
    both = "--ampcheck", "--ampcheck-backend=numpy"
    plain = run_pytest(cli.folder, *both, "--ampcheck-json=r.json")
    assert (plain.code, [*plain.outcomes.values()].count("failure")) == (1, 2)
    rows = json.loads((cli.folder / "r.json").read_text())["results"]
    assert {(x["op"], x.get("call"), x["source"]) for x in rows if x["status"] == "fail"} == {
        ("mean", None, "mean.yaml:4"),
        ("sum", "test_it.py::test_wrong", "test_it.py:8"),
    }

    assert run_pytest(cli.folder, *both, *UPDATE).code == 0
    recorded = yaml.safe_load((cli.folder / "known.yaml").read_text())
    assert len(recorded["findings"]) == 2
    report = "report", "mean.yaml", "--backend", "numpy", "--baseline", "known.yaml"
    assert [cli(*report).code, cli(*report, "--update-baseline").code] == [0, 0]
    assert yaml.safe_load((cli.folder / "known.yaml").read_text())["calls"] == recorded["calls"]
    gated = run_pytest(cli.folder, *both, UPDATE[0])
    assert (gated.code, [*gated.outcomes.values()].count("xfail")) == (0, 2)
