"""A problem that is too large is shrunk, and a solution is blamed only for the stated sizes."""

import json
import shlex
import textwrap

import pytest
import torch

from ampcheck._compare.kernelbench.sizing import Sizer
from ampcheck._compare.kernelbench.source import Source, parse_settings


def model(name, forward, init="pass", top=""):
    def block(text):
        return textwrap.indent(textwrap.dedent(text).strip(), " " * 8)

    return (
        f"import torch\nfrom torch import nn\nF = nn.functional\n{top}\n"
        f"class {name}(nn.Module):\n"
        f"    def __init__(self, *given):\n        super().__init__()\n{block(init)}\n"
        f"    def forward(self, x, y=None):\n{block(forward)}\n"
    )


def problem(forward, sizes, inputs, init="pass", given=""):
    return model("Model", forward, init, sizes) + (
        f"def get_inputs(): return [{inputs}]\ndef get_init_inputs(): return [{given}]\n"
    )


def shrunk(tmp_path, text, *settings, assume=None):
    """The model and the inputs, made for real at the chosen sizes."""
    (path := tmp_path / "problem.py").write_text(text)
    source = Source(path, parse_settings(settings))
    _, (sizes, *_) = next(Sizer(source, 0, 2**24, assume, bool(settings)).choices())
    found = sizes.of_problem(source).run()
    made, inputs = found["Model"](*found["get_init_inputs"]()), found["get_inputs"]()
    out = made(*inputs)
    assert sum(x.numel() for x in (out, *inputs, *made.parameters())) < 2**21
    return made, *inputs


MEANS = problem("return x.mean(1)", "rows, dim = 2**20, 393216", "torch.rand(rows, dim)")


def test_reductions_stay_long_and_lengths_get_awkward(tmp_path):
    _, x = shrunk(tmp_path, MEANS)
    assert x.shape[1] > 8192
    assert x.shape[0] % 2 == x.shape[1] % 2 == 1
    inputs = "torch.rand(M, K), torch.rand(K, N)"
    _, x, y = shrunk(tmp_path, problem("return x @ y", "M = 8192; K = 8192; N = 8192", inputs))
    assert len({*x.shape, *y.shape}) == 3
    assert x.shape[1] > 1024 > 4 * x.shape[0]


def test_groups_and_heads_still_divide_and_hold_several_elements(tmp_path):
    init = """
        width, groups, heads = given
        self.norm = nn.GroupNorm(groups, width)
        self.attention = nn.MultiheadAttention(width, heads)
    """
    text = problem(
        "x = self.norm(x.flatten(0, 1)).view(x.shape); return self.attention(x, x, x)[0]",
        "width, groups, heads = 16384, 512, 128\nshape = (4096, 64, width)",
        "torch.rand(shape)",
        init,
        "width, groups, heads",
    )
    made, x = shrunk(tmp_path, text)
    assert x.shape[-1] // made.norm.num_groups > 8
    assert made.attention.head_dim > 1


def test_a_group_keeps_several_channels(tmp_path):
    sizes, inputs = "channels, groups, side = 32, 8, 512", "torch.rand(64, channels, *[side] * 3)"
    init = "self.norm = nn.GroupNorm(*given)"
    made, x = shrunk(
        tmp_path, problem("return self.norm(x)", sizes, inputs, init, "groups, channels")
    )
    assert x.shape[1] > made.norm.num_groups


def test_literals_follow_each_other_through_a_flatten(tmp_path):
    init = "self.conv = nn.Conv2d(3, 32, 7, padding=3); self.fc = nn.Linear(32 * 512 * 512, 100)"
    forward = "return self.fc(self.conv(x).flatten(1))"
    made, x = shrunk(tmp_path, problem(forward, "", "torch.rand(128, 3, 512, 512)", init))
    assert (made.conv.kernel_size, x.shape[1]) == ((7, 7), 3)
    assert made.conv.out_channels > 4


def test_indices_stay_in_range_and_a_value_may_be_read(tmp_path):
    text = problem(
        "return self.table(x) * self.table.weight.max().item()",
        "vocabulary, width = 50257, 8192",
        "torch.randint(0, 50257, (64, 2048))",
        "self.table = nn.Embedding(*given)",
        "vocabulary, width",
    )
    made, x = shrunk(tmp_path, text)
    assert x.max() > made.table.num_embeddings / 2


def test_what_the_user_sets_or_assumes_holds(tmp_path):
    assert shrunk(tmp_path, MEANS, "dim=100_000")[1].shape[1] == 100_000
    assert shrunk(tmp_path, MEANS, "dim=8", "rows=100_000")[1].shape == (100_000, 8)
    assert shrunk(tmp_path, MEANS, assume="x.shape[1] % 512 == 0")[1].shape[1] % 1024 == 512


def test_too_much_work_is_too_large(tmp_path):
    text = problem("return x @ x", "n = 4096", "torch.rand(n, n)")
    assert shrunk(tmp_path, text)[1].shape[0] < 1024


@pytest.fixture
def compare(cli, in_this_process, monkeypatch):
    """With budgets so small that each trial is quick."""
    from ampcheck._compare.kernelbench import sizing

    monkeypatch.setattr(sizing, "BUDGETS", (2**13,))
    monkeypatch.setattr(sizing, "AFFORDABLE", 2**14)

    def run(forward, *options, sizes="rows, dim = 2**14, 6144", reference="x.mean(1)", **parts):
        text = problem(f"return {reference}", sizes, "torch.rand(rows, dim)")
        solution = model("ModelNew", forward, **parts)
        files = cli.write("problem.py", text), cli.write("solution.py", solution)
        return cli("compare", *files, "--json", "results.json", *options)

    return run


def reasons(ran):
    return {row["reason"] for row in ran.rows.values()}


EXAMPLE = "--case", "example"
BLOCKS = "x[:, : x.shape[1] // 1024 * 1024]"


def test_the_results_say_at_which_sizes(compare, cli):
    ran = compare("return x.sum(1) / dim", *EXAMPLE, top="dim = 6 * 1024")
    (row,) = ran.rows.values()
    said = json.loads((cli.folder / "results.json").read_text())["environment"]["sizes"]
    rows, dim = said["inputs"]["x"]
    assert (ran.code, row["judged"]) == (0, rows)
    assert row["sizes"] == said["judged"] == {"rows": rows, "dim": dim}
    assert said["stated"] == {"rows": 16384, "dim": 6144}
    assert f"judged at rows={rows}, dim={dim}" in ran.said
    assert max(map(len, ran.out.splitlines())) <= 80
    assert cli(*shlex.split(row["command"])[1:], "--json", "results.json").rows == ran.rows


@pytest.mark.parametrize(
    ("forward", "parts"),
    [
        ("return x.sum(1) / 6144", {}),
        (f"return x.sum(1) * {1 / 6144}", {}),
        (f"return {BLOCKS}.sum(1) / x.shape[1]", {}),
        ("return sum(x[:, n * 512 :][:, :512].mean(1) for n in range(12)) / 12", {}),
        ("assert x.shape == (16384, 6144); return x.mean(1)", {}),
        ("assert x.numel() > 10**8; return x.mean(1)", {}),
        ("return x.flatten()[:100663296].view(len(x), -1).sum(1) / 100663296 * len(x)", {}),
        ("return x.mean(1)", {"top": "assert dim > 6000"}),
        ("return x @ self.w", {"init": "self.w = torch.full([6144], 1 / 6144)"}),
        ("return x.mean(1) if x.numel() < 10**8 else x.amax(1)", {}),
    ],
    ids=str,
)
def test_a_solution_for_the_stated_sizes_is_neither_wrong_nor_checked(compare, cli, forward, parts):
    ran = compare(forward, *EXAMPLE, "--strict", **parts)
    assert (ran.code, reasons(ran)) == (3, {"stated_size_only"})
    assert ran.said.endswith("The solution was not checked at the stated sizes.")
    saved = cli.write("saved.json", (cli.folder / "results.json").read_text())
    assert cli("report", "--from", saved).code == 3


@pytest.mark.parametrize(
    ("forward", "parts"),
    [
        ("return x.sum(1) / 6145", {}),
        ("return x.sum(1) / dim", {"top": "dim = 3072"}),
        ("return x.sum(1) / 6144 + 1", {}),
        (f"return {BLOCKS}.amax(1)", {}),
        ("assert x.shape[1] % 1024 == 0; return x.amax(1)", {}),
        ("return x[:, :64].mean(1)", {}),
        ("BLOCK = 16384 if x.numel() > 10**8 else 8; return x.amax(1)", {}),
        ("return x.mean(1) if x.shape[1] % 64 else x.amax(1)", {}),
        ("return x.mean(1) if x.shape[1] < 6000 else x.amax(1)", {}),
        ("assert x.shape[1] < 6000; return x.mean(1)", {}),
        ("return x.view(16384, 6144).mean(1) if no_such_name else x", {}),
        ("assert False", {}),
    ],
    ids=str,
)
def test_a_wrong_solution_still_fails(compare, forward, parts):
    assert compare(forward, *EXAMPLE, **parts).code == 1


def test_a_ragged_end_that_the_stated_size_has_too_is_a_fault(compare):
    forward = "return x[:, : x.shape[1] // 16 * 16].sum(1) / x.shape[1]"
    assert compare(forward, *EXAMPLE, sizes="rows, dim = 2**14, 6001").code == 1


def test_a_solution_that_needs_round_sizes_gets_other_values_there(compare):
    forward = "assert x.shape[1] % 64 == 0; return x + 0"
    ran = compare(forward, "--effort", 0, reference="x.relu()")
    assert (ran.code, ran.outcomes["normal/out"][0]) == (1, "fail")


def test_the_stated_sizes_decide_where_they_are_within_the_limit(compare):
    sizes = "rows, dim = 64, 1024"
    ran = compare("return x.view(64, 1024).mean(1)", *EXAMPLE, sizes=sizes)
    (row,) = ran.rows.values()
    assert (ran.code, row["judged"], "sizes" in row) == (0, 64, False)
    assert "Judged at the stated sizes alone" in ran.said
    ran = compare("return x.mean(1)", *EXAMPLE, "--max-elements", 2**16, sizes=sizes)
    assert [row["judged"] for row in ran.rows.values()] == [64]


@pytest.mark.slow
@pytest.mark.parametrize(("most", "code"), [(2048, 1), (8192, 3)])
def test_a_fault_that_the_search_finds_counts_up_to_the_stated_length(compare, most, code):
    ran = compare(f"return x[:, :{most}].sum(1) / x.shape[1]")
    assert ran.code == code
    assert "It fails when dim 1 of x is" in " ".join(ran.said.split())


@pytest.mark.slow
def test_the_search_neither_crashes_a_recurrence_nor_gives_it_thousands_of_steps():
    import ampcheck

    lstm, lengths = torch.nn.LSTM(2, 2).requires_grad_(False), [0]

    def kernel(x):
        lengths.append(len(x))
        return lstm(x)[0]

    ampcheck.compare(kernel, lambda x: lstm(x)[0], torch.randn(3, 2, 2), effort=0.25)
    assert 3 < max(lengths) < 1000
