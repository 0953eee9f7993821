"""A batch's two files. A stand-in gives each solution the verdict that is written in it."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT

from ampcheck._batch.verdicts import Ruling
from ampcheck._files import locked

pytestmark = pytest.mark.needs("torch")
BATCH = "compare", "--batch", "pairs.jsonl", "--out", "out.jsonl"


@pytest.fixture
def judged(monkeypatch):
    """The ids that were judged."""

    def stand_in(_, pair):
        if (said := pair.solution.read_text()) == "interrupt":
            raise KeyboardInterrupt
        found.append(pair.id)
        verdict, _, reason = said.partition(" ")
        return Ruling(verdict, reason or None, "two\nlines \u2028 é")

    found = []
    monkeypatch.setattr("ampcheck._cli.batch.command.judged", stand_in)
    return found


def pairs(cli, folder=".", **solutions):
    cli.write(f"{folder}/p.py", "")
    for name, text in solutions.items():
        cli.write(f"{folder}/{name}.py", text)
    lines = ({"id": x, "problem": "p.py", "solution": f"{x}.py"} for x in solutions)
    cli.write(f"{folder}/pairs.jsonl", "".join(f"{json.dumps(each)}\n" for each in lines))
    return cli.folder / "out.jsonl"


def verdicts(out):
    return [(x["id"], x["verdict"]) for x in map(json.loads, out.read_text().splitlines())]


def test_a_bom_crlf_blank_lines_numbers_and_further_keys(cli, judged):
    out = pairs(cli, a="pass")
    line = b'{"id": %s, "problem": "p.py", "solution": "a.py", "model": "m"}'
    text = b"\xef\xbb\xbf" + line % b"7" + b"\r\n\r\n  \n" + line % '"é\u2028"'.encode()
    (cli.folder / "pairs.jsonl").write_bytes(text)
    assert (cli(*BATCH).code, cli(*BATCH).code) == (0, 0)
    assert (judged, verdicts(out)) == ([7, "é\u2028"], [(7, "pass"), ("é\u2028", "pass")])


def test_each_bad_line_is_named_before_any_work(cli, judged):
    out = pairs(cli, a="pass")
    files = b'"problem": "p.py", "solution": "a.py"'
    bad = {
        b'{"id": "7", %s}' % files: "the id '7' is that of line 1 too",
        b'{"id": "b", ': "it is not JSON",
        b'["b"]': "it is not a JSON object",
        b"{%s}" % files: 'it needs an "id"',
        b'{"id": true, %s}' % files: 'it needs an "id"',
        b'{"id": "c", "problem": "p.py"}': 'it needs a "solution"',
        b'{"id": "d", "problem": "\\u0000", "solution": "a.py"}': 'it needs a "problem"',
        b'{"id": "\xff", %s}' % files: "it is not in UTF-8",
    }
    (cli.folder / "pairs.jsonl").write_bytes(b"\n".join([b'{"id": 7, %s}' % files, b"", *bad]))
    ran = cli(*BATCH)
    assert (ran.code, judged, out.exists()) == (2, [], False)
    for number, said in enumerate(bad.values(), 3):
        assert f"pairs.jsonl, line {number}: {said}" in ran.err


@pytest.mark.parametrize(("text", "said"), [(b"\n", "has no line"), (b"\xff\xfe{\0", "UTF-16")])
def test_a_file_without_pairs(cli, text, said):
    (cli.folder / "pairs.jsonl").write_bytes(text)
    ran = cli(*BATCH)
    assert (ran.code, said in ran.err) == (2, True)


def test_paths_lie_beside_the_list_unless_none_does(cli, judged):
    out = pairs(cli, a="fail")
    pairs(cli, "set", a="pass")
    cli("compare", "--batch", "set/pairs.jsonl", "--out", out)
    assert verdicts(out) == [("a", "pass")]
    listed = cli.write("lists/pairs.jsonl", (cli.folder / "pairs.jsonl").read_text())
    cli("compare", "--batch", listed, "--out", out)
    assert verdicts(out) == [("a", "fail")]


def test_a_missing_file_is_a_verdict_until_it_is_there(cli, request):
    out = pairs(cli, a="pass")
    (cli.folder / "a.py").unlink()
    assert cli(*BATCH).code == 1
    entry = json.loads(out.read_text())
    assert (entry["verdict"], entry["reason"]) == ("error", "missing_file")
    assert "pairs.jsonl, line 1: there is no file a.py" in entry["message"]
    request.getfixturevalue("judged")
    cli.write("a.py", "pass")
    assert (cli(*BATCH).code, verdicts(out)) == (0, [("a", "pass")])


@pytest.mark.parametrize(
    ("given", "options", "code"),
    [
        ("pass warn", (), 0),
        ("pass warn", ("--strict",), 1),
        ("pass unchecked", (), 3),
        ("unchecked fail", (), 1),
        ("error pass", (), 1),
    ],
)
def test_the_exit_code_counts_earlier_verdicts_too(cli, judged, given, options, code):
    pairs(cli, **dict(zip("ab", given.split(), strict=True)))
    assert [cli(*BATCH, *options).code for _ in range(2)] == [code, code]
    assert judged == ["a", "b"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_no_success(cli, judged):
    pairs(cli, a="pass")
    ran = cli(*BATCH[:-1], "/dev/full")
    assert (ran.code, "No space left" in ran.err) == (2, True)


def test_it_resumes_after_ctrl_c(cli, judged):
    out = pairs(cli, a="pass", b="interrupt", c="fail")
    ran = cli(*BATCH)
    assert (ran.code, verdicts(out)) == (130, [("a", "pass")])
    assert "1 of 3 verdicts in out.jsonl: 1 pass. The same command goes on" in ran.err
    cli.write("b.py", "warn")
    assert (cli(*BATCH).code, judged) == (1, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("cut", "padding", "again"),
    [(1, b"", []), (2, b"", ["b"]), (-3, b"", ["b"]), (-30, b"\0" * 9, ["b"]), (0, b"\0", [])],
)
def test_a_torn_last_line(cli, judged, cut, padding, again):
    out = pairs(cli, a="pass", b="fail")
    cli(*BATCH)
    first, last = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(first + last[: -cut or None] + padding)
    cli(*BATCH)
    assert (judged[2:], out.read_bytes()) == (again, first + last)


def test_the_progress_of_a_resumed_batch_counts_this_run(cli, judged, monkeypatch):
    pairs(cli, a="pass", b="fail")
    cli(*BATCH)
    pairs(cli, a="pass", b="fail", c="pass", d="warn")
    monkeypatch.setattr("ampcheck._cli.progress._LOG_SECONDS", -1)
    assert cli(*BATCH).err.splitlines()[1:] == [
        "1/2 candidates done: 1 pass",
        "2/2 candidates done: 1 pass, 1 warn",
        "4 of 4 verdicts in out.jsonl: 2 pass, 1 warn, 1 fail.",
    ]


def test_only_what_has_changed_or_was_lost_is_judged_again(cli, judged):
    out = pairs(cli, a="pass", b="pass", c="unchecked lost", d="fail", e="warn")
    cli(*BATCH)
    pairs(cli, a="pass", b="fail", c="pass", d="fail")
    (cli.folder / "d.py").unlink()
    assert "2 candidates to judge, 2 of them again; 2 done before." in cli(*BATCH).err
    assert judged[5:] == ["b", "c"]
    expected = [("a", "pass"), ("d", "fail"), ("e", "warn"), ("b", "fail"), ("c", "pass")]
    assert verdicts(out) == expected
    cli.write("d.py", "fail")
    cli.write("p.py", "# another problem")
    cli(*BATCH)
    assert judged[7:] == ["a", "b", "c", "d"]


def test_other_options_are_refused_unless_nothing_was_checked(cli, judged):
    out = pairs(cli, a="unchecked refused")
    cli(*BATCH, "--case", "exampel")
    cli.write("a.py", "pass")
    cli(*BATCH, "--dtype", "bf16,fp16", "--grad")
    before = out.read_bytes()
    assert cli(*BATCH, "--grad", "--dtype", "half", "--dtype", "bf16", "--seed", 0).code == 0
    ran = cli(*BATCH, "--seed", 1)
    assert (ran.code, judged, out.read_bytes()) == (2, ["a", "a"], before)
    assert "with --grad --dtype bf16 --dtype fp16, and this run has --seed 1." in ran.err


@pytest.mark.parametrize(
    "text",
    [
        "notes",
        '{"id": "a", "label": 1}',
        '{"id": "a", "verd\n{"id": "b", "verdict": "pass"}\n',
        '{"id": "a", "verdict": "pass", "format": 2}\n',
        '{"id": "a", "verdict": "pass"}\n{"id": "a", "verdict": "fail"}\n',
    ],
)
def test_any_other_file_is_left_as_it_is(cli, judged, text):
    (out := pairs(cli, a="pass")).write_text(text)
    ran = cli(*BATCH)
    assert (ran.code, judged, out.read_text()) == (2, [], text)
    assert "out.jsonl, line " in ran.err


def test_a_second_run_on_one_file_is_refused(cli, judged):
    with locked(pairs(cli, a="pass")):
        ran = cli(*BATCH)
    assert (ran.code, ran.err, judged) == (2, "another run is writing out.jsonl\n", [])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--batch pairs.jsonl", "--out"),
        ("--batch pairs.jsonl --out pairs.jsonl", "would be overwritten"),
        ("--batch pairs.jsonl --out a.py", "would be overwritten"),
        ("--batch pairs.jsonl --out o --json j", "no --json"),
        ("--batch pairs.jsonl --out o p.py", "Leave out"),
        ("--batch pairs.jsonl --out o --jobs 2 --scheduler s", "--jobs or --scheduler"),
        ("p.py a.py --jobs 2", "--jobs is for --batch"),
        ("p.py", "Name two files"),
    ],
)
def test_a_mistake_on_the_command_line(cli, judged, words, said):
    pairs(cli, a="pass")
    ran = cli("compare", *words.split())
    assert (ran.code, said in ran.err, judged) == (2, True, [])


def test_the_stored_sample_resumes_whole(cli, judged):
    shutil.copytree(ROOT / "tests/samples/verdicts1", cli.folder, dirs_exist_ok=True)
    before = (out := cli.folder / "verdicts.jsonl").read_bytes()
    ran = cli(*BATCH[:-1], out, "--set", "dim=64", "--dtype", "bf16")
    assert (ran.code, judged, out.read_bytes()) == (1, [], before)
    assert "1 pass, 1 fail, 1 error, 1 unchecked." in ran.err
