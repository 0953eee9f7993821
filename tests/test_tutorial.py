"""docs/tutorial.md, run as it is written."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import EXAMPLES, ROOT
from suites import run_pytest

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
COMPARE, SPEC, TRITON = re.split(r"^## [57]\. ", PAGE, flags=re.M)


def blocks(language, text=PAGE):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)


def in_order(shown):
    """A pattern for the shown output, however it is wrapped. A line of `...` stands for more."""
    parts = re.split(r"^\.\.\.$", shown, flags=re.M)
    return ".*".join(re.escape(" ".join(part.split())) for part in parts)


def run_as_shown(cli, block):
    command, shown, code = re.fullmatch(
        r"\$ (?:ampcheck|pytest) (.+?)\n(.*)\$ echo \$\?\n(\d+)\n", block, re.S
    ).groups()
    ran = cli(*shlex.split(command))
    assert re.search(in_order(shown), " ".join(ran.out.split())), f"{command}\n{ran.out}"
    assert ran.code == int(code), command
    return ran.code


def copied(text, folder):
    ((source, copy),) = re.findall(r"^cp -r (\S+) (\S+)\ncd \2$", text, re.M)
    return shutil.copytree(ROOT / source, folder / copy)


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_pytest_prints_and_exits_as_shown(tmp_path):
    def pytest_in_the_copy(*args):
        ran = run_pytest(folder, *args)
        return SimpleNamespace(code=ran.code, out=ran.said)

    folder, (*before, after) = copied(COMPARE, tmp_path), blocks("console", COMPARE)
    codes = [run_as_shown(pytest_in_the_copy, block) for block in before]
    subprocess.run(shlex.split(re.search(r"`(sed .*?)`", COMPARE)[1]), cwd=folder, check=True)
    # The bug, the baseline, the green gate, and a regression.
    assert [*codes, run_as_shown(pytest_in_the_copy, after)] == [1, 0, 0, 1]


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_each_command_prints_and_exits_as_shown(cli, monkeypatch):
    monkeypatch.chdir(copied(SPEC, cli.folder))
    codes = [run_as_shown(cli, block) for block in blocks("console", SPEC)]
    assert codes == [1, 0, 0]  # the bug, its cause and the fix
    assert "import ampcheck" not in Path("bug.py").read_text(encoding="utf-8")


@pytest.mark.needs("triton", "torch")
@pytest.mark.usefixtures("in_this_process")
def test_the_triton_kernel_fails_as_shown_and_its_fix_passes(cli, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "triton", cli.folder / "triton_example"))
    (block,) = blocks("console", TRITON)
    assert run_as_shown(cli, block) == 1
    fixed = cli(*shlex.split(block.splitlines()[0].replace(":faulty", ":fixed"))[2:])
    assert (fixed.code, "2 results: 2 pass" in fixed.said) == (0, True)


def test_the_code_shown_is_the_examples():
    files = [x for name in ("row_sum", "rmsnorm", "triton") for x in EXAMPLES.glob(f"{name}/*.*")]
    lines = {line for path in files for line in path.read_text(encoding="utf-8").splitlines()}
    shown = [line for block in blocks("python") + blocks("yaml") for line in block.splitlines()]
    assert shown
    assert [line for line in shown if line not in lines] == []
