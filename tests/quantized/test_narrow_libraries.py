"""The real libraries' narrow formats."""

import math
import re

import numpy as np
import pytest
from helpers import GPU, ROOT, audit

from ampcheck._backends.registry import backend_class
from ampcheck._formats import FORMATS

NARROW = [fmt for fmt in FORMATS.values() if fmt.is_quantized]


@pytest.mark.slow
def test_every_bit_pattern_survives_the_transport(backend):
    opened = backend_class(backend)("cpu")
    carried = [fmt for fmt in NARROW if fmt.numpy_name in opened.dtypes]
    assert len(carried) >= 2
    for fmt in carried:
        back = opened.download(opened.upload(fmt.patterns().reshape(4, -1)))
        assert (back.dtype, back.tobytes()) == (fmt.dtype, bytes(range(2**fmt.bits)))


# By backend and op, the least number of bundled cases that its kernels take.
TAKEN = {
    "torch": {"scaled_matmul": 9, "weight_only_matmul": 8},
    "torchao": {"scaled_matmul": 1, "quantize": 30},
    "jax": {"scaled_matmul": 10},
    "onnxruntime": {"scaled_matmul": 10, "weight_only_matmul": 8, "quantize": 12},
}
KNOWN = re.compile(r"quantize/(\w+\.(zeros|all_zeros)|mx\.subnormal)/torchao/")


@pytest.mark.parametrize("place", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.needs(x)) for x in TAKEN])
@pytest.mark.usefixtures("in_this_process")
@pytest.mark.slow
def test_real_kernels_are_witnesses_of_the_formulas(name, place):
    half = "fp16" if name == "onnxruntime" else "bf16"
    for op, least in TAKEN[name].items():
        dtype = "e4m3" if op == "scaled_matmul" else half
        found = audit(names=[op], backends=[name], places=[place], dtypes=[dtype])
        if {each.reason for each in found.values()} == {"cpu_only_build"}:
            pytest.skip(f"{name} was built without CUDA")
        wrong = [key for key, each in found.items() if each.status in ("fail", "error")]
        assert [key for key in wrong if not KNOWN.match(key)] == []
        passed = [key for key, each in found.items() if each.status == "pass"]
        assert sum(key.endswith("/out") for key in passed) >= (least if place == "cpu" else 0)


@pytest.mark.needs("torch", "jax", "paddle", "onnxruntime")
@pytest.mark.slow
def test_the_table_of_casts():
    import jax.numpy as jnp
    import onnx.parser
    import onnxruntime
    import paddle
    import torch

    def in_onnx(x, dtype, saturate):
        to = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        ties = ', round_mode="nearest"' * ("e8m0" in dtype.name)
        model = onnx.parser.parse_model(f"""
            <ir_version: 11, opset_import: ["": 24]> there_and_back (float[1] x) => (float[1] z) {{
                y = Cast<to={to}, saturate={saturate}{ties}>(x)
                z = Cast<to=1>(y)
            }}""")
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]

    casts = [
        lambda x, dtype: torch.tensor(x).to(getattr(torch, dtype.name)).float(),
        lambda x, dtype: x.astype(dtype),
        lambda x, dtype: jnp.array(x).astype(dtype),
        lambda x, dtype: paddle.to_tensor(x).astype(dtype.name).astype("float32"),
        lambda x, dtype: in_onnx(x, dtype, 0),
        lambda x, dtype: in_onnx(x, dtype, 1),
    ]
    page = (ROOT / "docs/examples/library_faults.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (e\dm\d\w*) \| `(.+?)` \|(.+)\|$", page, re.M)
    assert len(rows) > 10
    for name, value, cells in rows:
        x = np.float32([eval(value, vars(math).copy())])
        for cast, cell in zip(casts, cells.replace("*", "").split("|"), strict=True):
            if cell.strip():
                got = float(cast(x, FORMATS[name].dtype)[0])
                assert got == pytest.approx(float(cell), 1e-5, 0, nan_ok=True), (name, value)


@pytest.mark.usefixtures("in_this_process")
def test_a_sweep_of_all_fp8_pairs(cli):
    sweep = "sweep", "add", "--dtype", "float8_e5m2", "--backend", "numpy", "--jobs", 1
    sound = cli(*sweep, "--json", "a.json")
    assert (sound.code, "all 65,536 pairs" in sound.said) == (0, True)
    cli.write("k.py", "def up(x, y): return ((x.astype('f4') + y) * 1.1).astype(x.dtype)")
    assert cli(*sweep, "--json", "b.json", "--kernel", "k.py:up").code == 1


def test_only_formats_and_backends_know_a_narrow_formats_name():
    names = re.compile("|".join(fmt.name for fmt in NARROW), re.I)
    knowing = {
        path.relative_to(ROOT / "ampcheck").parts[0]
        for path in (ROOT / "ampcheck").rglob("*.py")
        if names.search(path.read_text(encoding="utf-8"))
    }
    assert knowing == {"_formats.py", "_backends", "_triton"}
