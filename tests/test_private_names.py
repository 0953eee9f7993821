"""Only ampcheck/_torch and ampcheck/_triton may break with a release of those libraries."""

import ast
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "ampcheck"
LAYER = (SOURCE / "_torch", SOURCE / "_triton")
# Triton's compiler and runtime have no underscore, and still change with each release.
PRIVATE_PATH = re.compile(
    r"(torch|triton)(\.\w+)*\._(?!_)|triton\.(backends|compiler|knobs|runtime)\b"
)
# Those of other libraries, and of named tuples and enums.
OTHERS = re.compile(r"^(np|os|sys)\.|\._(replace|asdict|fields|name_|value_)$")


def private_names(nodes, ours):
    """What these nodes use of private names, but for the attributes in `ours`."""
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name("triton"), name):
                yield from filter(PRIVATE_PATH.match, [f"triton.{name}"])
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]
            ) if re.match("_[a-zA-Z]", name):
                # A tensor's type cannot be read from the source, so any owner counts.
                path = f"{ast.unparse(owner)}.{name}"
                if PRIVATE_PATH.match(path) or not (name in ours or OTHERS.search(path)):
                    yield path
            case ast.Import(names):
                yield from filter(PRIVATE_PATH.match, (each.name for each in names))
            case ast.ImportFrom(module, names):
                yield from filter(PRIVATE_PATH.match, (f"{module}.{each.name}" for each in names))
            case ast.Constant(str(words)) if PRIVATE_PATH.match(words):
                yield words


def defined_in(nodes):
    """The attributes that these nodes give their own classes."""
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
            case ast.ClassDef(body=body):
                yield from (each.name for each in body if isinstance(each, ast.FunctionDef))
                yield from (each.target.id for each in body if isinstance(each, ast.AnnAssign))


def found_in(texts):
    trees = {name: list(ast.walk(ast.parse(text))) for name, text in texts.items()}
    ours = {name for nodes in trees.values() for name in defined_in(nodes)}
    return {(name, each) for name, nodes in trees.items() for each in private_names(nodes, ours)}


@pytest.mark.slow
def test_no_module_outside_the_layer_uses_a_private_name():
    files = [each for each in SOURCE.rglob("*.py") if not any(map(each.is_relative_to, LAYER))]
    texts = {str(each.relative_to(SOURCE)): each.read_text(encoding="utf-8") for each in files}
    with_tensors = {name: x for name, x in texts.items() if re.search("torch|triton", name + x)}
    assert len(with_tensors) > 30
    assert found_in(with_tensors) == set()


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from triton.runtime import JITFunction",
        "import triton.compiler",
        "torch._C._DisableAutocast()",
        "torch.ops.aten._softmax_backward_data.default",
        "triton.knobs.runtime",
        "x._version",
        "op._schema.arguments",
        "getattr(x, '_base', None)",
        "sys.modules.get('torch._dynamo')",
    ],
)
def test_each_way_to_reach_one_is_seen(line):
    assert found_in({"a.py": line})


def test_public_names_and_our_own_are_not():
    text = "import triton.language as tl\ntorch.__version__\nself._a = 1\nother._a\nsite._replace()"
    assert not found_in({"a.py": text})
