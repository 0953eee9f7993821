import json
import tracemalloc
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml
from helpers import ROOT

from ampcheck._errors import InputError
from ampcheck._formats import BF16, FP16, widen
from ampcheck._spec.generate import make_cotangent, make_inputs
from ampcheck._spec.load import load_spec
from ampcheck._spec.schema import Limit, json_schema

SAMPLE = ROOT / "tests/samples/format1/spec.yaml"
CLEAN = """\
op: mean
dtypes: [fp16]
tolerance: {forward: {atol: 0.001}}
cases:
  - name: a
    inputs:
      x: {shape: [2, 1000], uniform: [-0.5, 1000.0]}
    attrs: {axis: 0, keepdims: true}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, **options):
        Path("s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec(Path("s.yaml"), **options)

    return load


def one_input(text, op="mean"):
    return f"op: {op}\ncases:\n  - name: a\n    inputs:\n      x: {text}\n"


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.001", "1e-3").replace("1000.0", "1.0e3").replace("-0.5", "-.5"),
        CLEAN.replace("1000]", "1e3]"),
        CLEAN.replace("1000]", "1_000]"),
        CLEAN.replace("[fp16]", "[Float16, half]"),
        CLEAN.replace("[fp16]", "torch.float16"),
        CLEAN.replace("true", "True"),
        CLEAN.replace("true", "yes"),
        CLEAN.replace("0.001", '"0.001"'),
        CLEAN.replace("{axis: 0, ", "{<<: {axis: 1, keepdims: false}, axis: 0, "),
        CLEAN + "---\n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_as_people_type_it(load, typed):
    assert load(typed) == load(CLEAN)


@pytest.mark.parametrize(
    "name", ["no", "007", "1e3", "nan", "2024-13-45", "1:30", "👩\u200d💻", "[red]é[/red]"]
)
def test_names_stay_text(load, name):
    written = f"'{name}'" if name.startswith("[") else name
    assert load(CLEAN.replace("name: a", f"name: {written}")).cases[0].name == name


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("op: mean", "op: maen", 1, "unknown op 'maen'. Did you mean 'mean'?"),
        ("dtypes:", "dtype:", 2, "Did you mean 'dtypes'?"),
        ("[fp16]", "[fp61]", 2, "Did you mean 'fp16'?"),
        ("dtypes: [fp16]", "places: [gpu]", 2, "Did you mean 'cuda'?"),
        ("dtypes: [fp16]", "op: sum", 2, "duplicate key 'op', first used on line 1"),
        ("dtypes: [fp16]", "format: 2", 2, "Upgrade ampcheck"),
        ("atol", "atoll", 3, "Did you mean 'atol'?"),
        ("0.001", "inf", 3, "finite"),
        ("0.001", "0,001", 3, "decimals with a point"),
        ("{atol: 0.001}", "exakt", 3, "Did you mean 'exact'?"),
        ("{atol: 0.001}", "1e-3", 3, "a tolerance is auto, exact"),
        ("{forward: {atol: 0.001}}", "{atol: 0.001}", 3, "say what atol is for"),
        ("      x:", "      y:", 7, "unknown mean input 'y'"),
        ("      x:", "\tx:", 7, "spaces, not tabs"),
        ("op: mean", "op:\u00a0mean", 2, "no-break space"),
        ("uniform", "unifrom", 7, "Did you mean 'uniform'?"),
        ("[2, 1000]", "(2, 1000)", 7, "square brackets"),
        ("[2, 1000]", "[2, -1]", 7, "must not be negative"),
        ("[2, 1000]", "[2, 1.5]", 7, "must be a whole number"),
        ("[2, 1000]", "[2, true]", 7, "must be a whole number"),
        ("shape: [2, 1000], ", "", 7, "shape is missing"),
        ("[-0.5, 1000.0]", "[1, 0]", 7, "low <= high"),
        ("[-0.5, 1000.0]", "[0, 1], constant: 0", 7, "one source of values"),
        ("[-0.5, 1000.0]", "[0, 1], layout: transpose", 7, "Did you mean 'transposed'?"),
        ("[-0.5, 1000.0]", "[0, 1], dtype: int32", 7, "x must be of a float dtype"),
        ("uniform: [-0.5, 1000.0]", "file: gone.npy", 7, "cannot read gone.npy"),
        ("uniform: [-0.5, 1000.0]", "exhaustive: true", 7, "cannot hold all 65,536"),
        ("axis: 0", "axis: 2", 8, "axis 2 does not exist in x of shape [2, 1000]"),
        ("axis: 0", "axis: [1, -1]", 8, "same axis twice"),
        ("axis: 0", "axis: true", 8, "axis must be a whole number"),
        ("axis: 0", "axis:0", 8, "a space must follow the colon"),
        ("axis: 0", "dim: 0", 8, "Did you mean 'axis'?"),
        ("keepdims", "keepdim", 8, "Did you mean 'keepdims'?"),
        ("true}", "true}\n    sweep: {axis: [0]}", 9, "both attrs and sweep"),
        ("true}", "true}\n  - {name: a, inputs: {x: {shape: []}}}", 9, "duplicate case 'a'"),
        ("name: a", 'name: "a\\e[2J"', 5, "printable"),
        ("name: a", "name: !!python/name:os.system a", 5, "has no meaning"),
    ],
)
def test_mistakes_name_their_line_and_cause(load, old, new, line, words):
    with pytest.raises(InputError) as caught:
        load(CLEAN.replace(old, new))
    assert str(caught.value).startswith(f"s.yaml:{line}: ")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ("{shape: [3], integers: [0, 5]}", "can hold 4, which is outside an axis of length 4"),
        ("{values: [0, -5]}", "can hold -5"),
        ("{values: [0.5]}", "whole numbers"),
        ("{shape: [3]}", "give it integers"),
        ("{shape: [3, 1], constant: 0}", "one axis"),
    ],
)
def test_impossible_indices(load, index, words):
    with pytest.raises(InputError, match=f"s.yaml:6: .*{words}"):
        load(one_input("{shape: [4]}", "index_select") + f"      index: {index}\n")


BOMB = "_0: &a0 [x, x]\n" + "".join(f"_{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))
WIDE = str(list(range(300)))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        ("- 1", "must be a mapping"),
        (CLEAN + "---\n" + CLEAN, "second YAML document"),
        ("# é\n".encode("latin-1") + CLEAN.encode(), "Save the file as UTF-8"),
        (b"#" * (8 * 2**20 + 1), "limit of 8 MiB"),
        (BOMB, "limit of 1,000,000 values"),
        ("a: &a [*a]", "no finished anchor"),
        ("a: " + "[" * 100_000, "limit of 32 levels"),
        (
            one_input("{shape: [2]}", "var") + f"    sweep: {{axis: {WIDE}, correction: {WIDE}}}",
            "50,000",
        ),
        (one_input("{shape: [100000, 100000]}"), "--max-elements"),
        (one_input("{shape: [0, 1e18]}"), "--max-elements"),
        (one_input(f"{{shape: [{'9' * 5000}]}}"), "whole number"),
        (
            "op: linspace\ncases: [{name: a, attrs: {start: 0, stop: 1, num: 1e12}}]",
            "--max-elements",
        ),
        (
            one_input("{shape: [2, 1e6]}", "index_select")
            + "      index: {shape: [1e6], constant: 0}",
            "the result has 1,000,000,000,000 elements",
        ),
    ],
    ids=lambda value: value if len(value) < 40 and isinstance(value, str) else "",
)
def test_refused_before_anything_is_allocated(load, content, words):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"s\.yaml:\d+: ") as caught:
            load(content)
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()
    assert words in str(caught.value)


def test_the_size_limit_can_be_raised(load):
    assert load(one_input("{shape: [100000, 100000]}"), max_elements=10**10).cases


def test_the_format_1_sample_opens_whole():
    spec = load_spec(SAMPLE)
    cases = {case.name: case for case in spec.cases}
    assert (spec.op, spec.dtypes, spec.places) == ("mean", ["fp16", "bf16"], ["cpu", "cuda:0"])
    assert cases["axes:axis=[-2,-1],keepdims=true"].attrs == {"axis": (-2, -1), "keepdims": True}
    assert sum(case.group == "axes" for case in spec.cases) == 6
    long, own = cases["long_axis"], cases["own_tolerance"]
    assert long.tolerance("bf16", "grad:x") == Limit(ulp=2)
    assert long.tolerance("fp16", "grad:x") == long.tolerance("bf16", "out") == "auto"
    assert own.tolerance("bf16", "grad:x") == "exact"
    assert own.tolerance("bf16", "out") == Limit(atol=1e-3, rtol=1e-2)
    assert (own.out_dtypes["out"], own.dtypes, own.inputs["x"].layout) == (
        "fp32",
        ["bf16"],
        "offset",
    )

    def x(name):
        return make_inputs(cases[name], FP16, 0)["x"]

    assert x("repeating").tolist() == [[1, -1, 1], [-1, 1, np.inf]]
    assert x("nested").tolist() == [[1, 2], [3, 4]]
    assert x("from_file").tolist() == [0.5, 1.5, 2.5]
    assert x("wide").dtype == np.float32
    assert set(x("wide").tolist()) == {0, 1, 2}
    assert len(set(x("patterns").view(np.uint16).tolist())) == 65536
    assert (np.isnan(x("planted")).sum(), np.isinf(x("planted")).sum()) == (1, 2)
    assert 0 <= x("long_axis").min() < 0.01 < 0.99 < x("long_axis").max() <= 1
    assert make_cotangent(cases["axes:axis=0,keepdims=true"], (2,), FP16, 0).tolist() == [1, 1]


def test_inputs_depend_on_seed_op_and_case_alone(load):
    def drawn(text, seed=0):
        return make_inputs(load(text).cases[-1], FP16, seed)["x"].tobytes()

    with_another = CLEAN.replace("cases:\n", "cases:\n  - {name: b, inputs: {x: {shape: [9]}}}\n")
    assert drawn(CLEAN) == drawn(with_another)
    others = [
        drawn(CLEAN, 1),
        drawn(CLEAN.replace("mean", "sum")),
        drawn(CLEAN.replace(": a", ": c")),
    ]
    assert len({drawn(CLEAN), *others}) == 4


def test_npy_files(load):
    np.save("bf16.npy", np.asfortranarray(BF16.round([[1.5, -2], [3, 4]])))
    (case,) = load(one_input("{file: bf16.npy}")).cases
    assert widen(make_inputs(case, BF16, 0)["x"]).tolist() == [[1.5, -2], [3, 4]]
    np.save("pickled.npy", np.array([{}]))
    with pytest.raises(InputError, match="real numbers"):
        load(one_input("{file: pickled.npy}"))


@pytest.mark.slow
def test_the_published_schema_is_current_and_takes_our_specs():
    schema = json.loads((ROOT / "docs/spec.schema.json").read_text())
    assert schema == json_schema(), "run: ampcheck schema > docs/spec.schema.json"
    validator = jsonschema.Draft202012Validator(schema)
    for path in [SAMPLE, *(ROOT / "specs").glob("*.yaml"), *(ROOT / "docs").rglob("*.yaml")]:
        validator.validate(yaml.safe_load(path.read_bytes()))
    assert not validator.is_valid(yaml.safe_load(CLEAN.replace("uniform", "unifrom")))
