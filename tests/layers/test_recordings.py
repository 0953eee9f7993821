"""`compare_layers` on what a model computed elsewhere."""

import json
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from small_models import (
    IDS,
    calls_with,
    faulty,
    models,
    outputs_of,
    rows_of,
    scale_output,
)
from torch import nn

import ampcheck


@pytest.fixture
def recorded(tmp_path):
    """The file of a model with a wrong scale, and the two models."""
    model, reference = models()
    model.blocks[0].attention.scale = 0.3
    with ampcheck.record(model, path := tmp_path / "run.safetensors"), torch.no_grad():
        model(IDS)
    return path, model, reference


@pytest.mark.slow
def test_a_recording_gets_the_verdicts_of_the_model_itself(recorded):
    path, model, reference = recorded
    rows, live = rows_of(path, reference, IDS), rows_of(model, reference, IDS)
    assert calls_with(rows, "fail") == ["blocks.0.attention"]
    for key in ("id", "status", "rel_l2", "inherited_error"):
        assert [row[key] for row in rows] == [row[key] for row in live]
    assert faulty(str(path), models(torch.float32)[0], IDS) == ["blocks.0.attention"]
    stored = safetensors.torch.load_file(path)
    assert torch.equal(stored["blocks.1.mlp.up"], outputs_of(model, IDS)["blocks.1.mlp.up"])


def test_recording_changes_no_result_and_no_gradient(tmp_path):
    model, twin = models()
    with ampcheck.record(model, tmp_path / "run.safetensors"):
        model(IDS).logits.sum().backward()
    twin(IDS).logits.sum().backward()
    for one, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(one.grad, other.grad)
    assert [set(vars(x)) for x in model.modules()] == [set(vars(x)) for x in twin.modules()]


def test_each_step_of_a_generation_can_be_judged(tmp_path):
    model, reference = models()
    scale_output(model.blocks[0].norm1)
    with ampcheck.record(model, path := tmp_path / "run.safetensors"), torch.no_grad():
        model(IDS[:, :1], model(IDS).cache)
    with torch.no_grad():
        cache = reference(IDS).cache  # which has not drifted as the model's has
    assert faulty(path, reference, IDS) == ["blocks.0.norm1"]
    assert faulty(path, reference, (IDS[:, :1], cache)) == ["blocks.0.norm1"]


def test_other_inputs_or_weights_are_refused(recorded):
    path, _, reference = recorded
    with pytest.raises(ValueError, match="recorded on other inputs: its ids had other values"):
        rows_of(path, reference, IDS.flip(0))
    with pytest.raises(ValueError, match=r"its ids had the shape \[2, 12\], not \[1, 12\]"):
        rows_of(path, reference, IDS[:1])
    reference.blocks[1].norm2.weight.data[0] += 1
    with pytest.raises(ValueError, match=r"the weights differ .*blocks\.1\.norm2\.weight"):
        rows_of(path, reference, IDS)


def test_record_loses_no_file(recorded, tmp_path):
    path, model, _ = recorded
    before = path.read_bytes()
    with pytest.raises(ZeroDivisionError), ampcheck.record(model, path):
        model(IDS + 1 // 0)
    with pytest.raises(ValueError, match="did not call the model"), ampcheck.record(model, path):
        pass
    assert path.read_bytes() == before
    safetensors.torch.save_model(model, weights := tmp_path / "model.safetensors")
    for target, words in ((weights, "may hold weights"), (tmp_path / "run.pt", "must end in")):
        with pytest.raises(ValueError, match=words), ampcheck.record(model, target):
            pytest.fail("the block ran")


DAMAGES = {
    "cut off": lambda x: x[: len(x) // 2],
    "empty": lambda _: b"",
    "one bit": lambda x: x[:-1] + bytes([x[-1] ^ 1]),
    "header": lambda x: x.replace(b"passes", b"posses"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_recording_is_refused(recorded, damage):
    path, _, reference = recorded
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    with pytest.raises(ValueError, match=r"run\.safetensors.* is damaged"):
        rows_of(path, reference, IDS)


def test_a_newer_recording_asks_for_an_upgrade(tmp_path):
    path = tmp_path / "run.safetensors"
    safetensors.torch.save_file({}, path, {"ampcheck": json.dumps({"format": 2})})
    with pytest.raises(ValueError, match="format 2, newer than 1"):
        rows_of(path, models()[0], IDS)


def test_the_first_format_still_opens():
    """It is of this model, with a SiLU in place of the Tanh."""
    reference = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Softmax(-1))
    reference[0].weight.data = (torch.arange(64.0).reshape(8, 8) % 7 - 3) / 8
    x = (torch.arange(32.0).reshape(4, 8) % 5 - 2) / 2
    sample = Path(__file__).parents[1] / "samples/layers1/run.safetensors"
    rows = rows_of(sample, reference, x)
    assert [(row["module"], row["dtype"], row["status"]) for row in rows] == [
        ("0", "bf16", "pass"),
        ("1", "bf16", "fail"),
        ("2", "bf16", "pass"),
        ("", "bf16", "pass"),
    ]


@pytest.mark.slow
def test_without_inputs_a_parents_fault_shows_at_the_next_child(recorded):
    _, model, reference = recorded
    rows = rows_of(outputs_of(model, IDS), reference, IDS)
    (row,) = (
        row
        for row in rows
        if row["status"] == "fail"
        and row["tensor"] == "out"
        and row["module"] != "blocks.0.attention"
    )
    assert row["module"] == "blocks.0.attention.out"
    assert "may come from the code that leads to it" in row["detail"]
    assert not faulty(outputs_of(reference, IDS), reference, IDS)


def _first(outputs):
    return {name: x[0] if isinstance(x, tuple) else x for name, x in outputs.items() if name}


def _in_numpy(outputs, dtype):
    return {name: x.float().numpy().astype(dtype) for name, x in outputs.items()}


SAVERS = {
    "a.safetensors": lambda x, path: safetensors.torch.save_file(x, path),
    "a.pt": torch.save,
    "fp32.npz": lambda x, path: np.savez(path, **_in_numpy(x, np.float32)),
    "fp64.npz": lambda x, path: np.savez(path, **_in_numpy(x, np.float64)),
    "bf16.npz": lambda x, path: np.savez(path, **_in_numpy(x, ml_dtypes.bfloat16)),
}


@pytest.mark.parametrize("file", SAVERS)
def test_some_layers_of_another_engine(file, tmp_path):
    model, reference = models(make=lambda: type(models()[0])(depth=3))
    model.blocks[1].mlp.act = nn.GELU()
    outputs = outputs_of(model, IDS, only=lambda name: name.count(".") == 1)
    dumped = {name.replace("blocks", "h"): x.flatten(0, 1) for name, x in outputs.items()}
    SAVERS[file](dumped, tmp_path / file)
    rows = rows_of(tmp_path / file, reference, IDS, names={"h": "blocks"})
    assert (calls_with(rows, "pass"), calls_with(rows, "fail", "warn")) == (
        ["blocks.0", "blocks.2"],
        ["blocks.1"],
    )
    assert {"embed", "blocks.1.mlp", "head", "(model)"} < {*calls_with(rows, "skipped")}


def test_only_the_first_of_each_tuple_and_a_wider_reference():
    model, _ = models()
    scale_output(model.blocks[0].norm2)
    outputs = _in_numpy(_first(outputs_of(model, IDS)), ml_dtypes.bfloat16)
    assert faulty(outputs, models(torch.float32)[0], IDS) == ["blocks.0.norm2"]


def test_an_engine_that_keeps_more_digits_does_not_fail():
    engine, reference = models()
    assert not faulty(outputs_of(engine.float(), IDS), reference, IDS)


def test_only_one_modules_weights_are_in_float64_at_a_time():
    """With only the last output known, one run goes through all the layers."""
    model, reference = models(make=lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))))
    x, widened, most = torch.ones(4, 8).bfloat16(), weakref.WeakSet(), []

    def note(module, _):
        if (weight := module.weight.contiguous()).untyped_storage().nbytes() == 8 * 64:
            widened.add(weight.untyped_storage())
            most.append(len(widened))

    for layer in reference:
        layer.register_forward_pre_hook(note)
    assert not faulty({"": model(x)}, reference, x)
    assert most == [1] * 5


def test_the_calls_of_one_module():
    act, x = nn.Tanh(), torch.linspace(-2, 2, 64)
    reference = nn.Sequential(act, act)
    first, second = x.tanh(), x.tanh().tanh() * 1.01
    assert faulty({"0": [first, second]}, reference, x) == ["0#2"]
    assert faulty({"0#1": first, "0#2": second}, reference, x) == ["0#2"]
    with pytest.raises(ampcheck.AuditError, match=r"(?s)Nothing was measured.*keys such as 0#1"):
        ampcheck.compare_layers({"0": second}, reference, x)


def test_mistakes_in_a_mapping():
    model, reference = models()
    x = outputs_of(model, IDS)["embed"]
    mistakes = [
        ({"embedd": x, "other": x}, "Did you mean 'embed'. Nor has it 'other'"),
        ({"embed": x[:, 1:]}, r"embed returns \[2, 11, 32\], and the reference's \[2, 12, 32\]"),
        ({"embed": x.transpose(0, 1)}, "the shapes differ"),
        ({"embed": "x"}, "'embed' holds no tensor"),
        ({"embed": np.array(["x"])}, "holds no numbers"),
        ({3: x}, "the key 3 is no module's name"),
    ]
    for outputs, words in mistakes:
        with pytest.raises(ValueError, match=words):
            rows_of(outputs, reference, IDS)
    with pytest.raises(ValueError, match="maps both 'a' and 'b' to 'embed'"):
        rows_of({"a": x, "b": x}, reference, IDS, names=lambda _: "embed")
    for outputs, names in (({}, None), ({"embed": x}, {"embed": None}), ({"blocks": x}, None)):
        with pytest.raises(ampcheck.AuditError, match="Nothing was measured"):
            ampcheck.compare_layers(outputs, reference, IDS, names=names)


class _Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_file_runs_code_and_each_bad_one_is_named(tmp_path):
    touching = _Touching(tmp_path / "touched")
    torch.save({"embed": touching}, tmp_path / "code.pt")
    np.savez(tmp_path / "code.npz", embed=np.array([touching]))
    torch.save([IDS], tmp_path / "list.pt")
    for name in ("junk.pt", "junk.npz", "junk.safetensors", "junk.txt"):
        (tmp_path / name).write_text("junk")
    for path in [*tmp_path.iterdir(), tmp_path / "missing.pt"]:
        with pytest.raises(ValueError, match=path.name):
            rows_of(path, models()[1], IDS)
    assert not touching.path.exists()
