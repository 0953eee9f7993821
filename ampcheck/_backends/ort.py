"""ONNX Runtime's transport. It has no backward."""

import ctypes
import functools
import tempfile
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime

from ampcheck._backends import Bundled, Context, switched
from ampcheck._backends.bindings.ort import GRAPHS, Graph
from ampcheck._formats import FORMATS, FP32, SPELLINGS, Array
from ampcheck._machine import threads_in_environment
from ampcheck._results import Reason
from ampcheck.backend import Fallback, Unavailable

_CUDA = "CUDAExecutionProvider"

# ONNX Runtime has no current device, and a tensor on the host does not tell the place.
SELECTED: ContextVar[Any] = ContextVar("selected", default=None)


class OnnxRuntime(Bundled):
    """A backend whose tensors stay on the host. A CUDA session copies them, as in ordinary use."""

    dtypes = tuple(fmt.numpy_name for fmt in FORMATS.values() if fmt.bits >= 8)
    no_kernel = (
        r"Could not find an implementation for (\w+)"
        r"|Type Error: Type '.*?' .* of operator \((\w+)\)"
        r"|data type is not supported with (\w+)|fallback to CPU EP has been explicitly disabled"
    )

    def __init__(self, place: str) -> None:
        super().__init__(place)
        onnxruntime.set_default_logger_severity(4)  # errors arrive as exceptions
        self.ops = {
            name: functools.partial(self.run_graph, build) for name, build in GRAPHS.items()
        }
        self._tf32 = False
        if self.kind == "cuda":
            self._require_cuda()

    def _require_cuda(self) -> None:
        onnxruntime.preload_dlls()  # or it misses a CUDA and a cuDNN that pip installed
        if _CUDA not in onnxruntime.get_available_providers():
            detail = "This ONNX Runtime has no CUDA provider. Install onnxruntime-gpu instead."
            raise Unavailable(Reason.CPU_ONLY_BUILD, detail)
        try:
            self.run_graph(lambda g, x: g.Neg(x), self.upload(np.ones(1, np.float32)))
        except Exception as error:
            detail = f"ONNX Runtime cannot open {self.place}; see nvidia-smi. {error}"
            raise Unavailable(Reason.CUDA_UNUSABLE, detail) from None

    def describe(self) -> dict[str, Any]:
        return {"onnxruntime": onnxruntime.__version__, "onnx": onnx.__version__}

    def selected(self) -> Context:
        return switched(SELECTED.get, SELECTED.set, self)

    def with_tf32(self) -> Context:
        return patch.object(self, "_tf32", True)

    def upload(self, array: Array) -> Any:
        return self.borrow(array.copy(order="C"))  # it would misread any other order

    def borrow(self, array: Array) -> Any:
        bits = array.view(f"u{array.itemsize}")
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element_type)

    def download(self, tensor: Any) -> Array:
        if tensor.device_name() != "cpu":
            return np.asarray(tensor.numpy())
        size = tensor.tensor_size_in_bytes()
        bits = ctypes.string_at(tensor.data_ptr(), size) if size else b""
        return np.frombuffer(bits, _dtype(tensor)).reshape(tensor.shape())

    def place_of(self, tensor: Any) -> str:
        if not isinstance(tensor, onnxruntime.OrtValue):
            raise TypeError(f"the kernel returned {type(tensor).__name__}, not an OrtValue")
        return self.place  # `_session` lets no node run anywhere else

    def run_graph(self, build: Callable[..., Any], *inputs: Any, **attrs: Any) -> Any:
        tensors = [each for each in inputs if not isinstance(each, float | None)]
        dtypes = map(_dtype, tensors)
        graph = Graph(next(SPELLINGS[each.name] for each in dtypes if each.name in SPELLINGS))
        values = [graph.input(each.element_type(), tuple(each.shape())) for each in tensors]
        unused = iter(values)
        built = build(
            graph, *(x if isinstance(x, float | None) else next(unused) for x in inputs), **attrs
        )
        session = self._session(graph, built if isinstance(built, tuple) else (built,))
        feed = {value.name: tensor for value, tensor in zip(values, tensors, strict=True)}
        return session.run_with_ort_values(None, feed)

    def _session(self, graph: Graph, outputs: Any) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads_in_environment() or 0  # it reads no variable itself
        providers: list[Any] = ["CPUExecutionProvider"]
        if self.kind == "cuda":
            providers = [(_CUDA, {"device_id": self.index, "use_tf32": int(self._tf32)})]
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder, "as_run.onnx"))
            session = onnxruntime.InferenceSession(
                graph.model(outputs), options, providers, enable_fallback=False
            )
            as_run = onnx.load(options.optimized_model_filepath).graph.node
        if self.kind == "cuda" and _CUDA not in session.get_providers():
            raise RuntimeError("ONNX Runtime dropped the CUDA provider and would run on the CPU")
        if graph.format is not FP32 and _widenings(as_run) > _widenings(graph.nodes):
            detail = f"No {graph.format.name} kernel ran: ONNX Runtime cast to fp32 and back."
            warnings.warn(Fallback(Reason.FP32_FALLBACK, detail), stacklevel=1)
        return session


def _dtype(tensor: Any) -> Any:
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.element_type())


def _widenings(nodes: Any) -> int:
    casts = (node.attribute for node in nodes if node.op_type == "Cast")
    return sum(a.name == "to" and a.i == onnx.TensorProto.FLOAT for each in casts for a in each)
