"""An ONNX Runtime binding as source: its graph in ONNX's own text, and a session."""

import onnx

from ampcheck._backends.bindings.ort import GRAPHS, Graph
from ampcheck._explain.script.tensors import variable
from ampcheck._tensors import OUT
from ampcheck._worker.messages import Call


def onnx_call(call: Call, provider: str) -> tuple[list[str], str]:
    """The statements that open a session, and an expression that runs it."""
    graph = Graph(call.format_of(OUT).stored)
    values = {name: graph.input(graph.type_of(x.dtype), x.shape) for name, x in call.inputs.items()}
    given, attrs = {**values, **call.scalars}, dict(call.attrs)
    if call.told_dtype:
        attrs |= {"dtype": call.format_of(OUT).dtype, "device": None}
    built = GRAPHS[call.op](graph, *(given[name] for name in call.input_names), **attrs)
    model = onnx.load_from_string(graph.model(built if isinstance(built, tuple) else (built,)))
    feed = ", ".join(f"{value.name!r}: {variable(name)}" for name, value in values.items())
    statements = [
        f'model = onnx.parser.parse_model("""{onnx.printer.to_text(model)}""")',
        "options = onnxruntime.SessionOptions()",
        "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL",
        f"session = onnxruntime.InferenceSession(model.SerializeToString(), options, [{provider}])",
    ]
    only = "[0]" * (len(call.outputs) == 1)
    return statements, f"session.run_with_ort_values(None, {{{feed}}}){only}"
