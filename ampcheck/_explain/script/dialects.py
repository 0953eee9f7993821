"""How each library makes, lays out, differentiates and reads a tensor, as source templates."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    library: str
    imports: tuple[str, ...]
    bindings: str | None  # the module with the library's ops
    dtype: str  # {name}
    tensor: str  # {values}, {shape}, {dtype}, {device}
    devices: tuple[str, str]  # for cpu, and for cuda with an {index}
    version: str
    # {x} with its axes in {order}, fastest last, made contiguous and put {back}. None: no layouts.
    reordered: str | None = None
    # {x} as every second element, and one element into its storage.
    strided: str = "{library}.stack([{x}, {x} * nan], -1)[..., 0]"
    offset: str = "{library}.concatenate([{x}.ravel()[:1], {x}.ravel()])[1:].reshape({x}.shape)"
    # Statements that give {x} these {shape} and {strides}, in a storage of {size} elements.
    with_strides: str = (
        "storage = {library}.full({size}, -1, f'i{{{x}.itemsize}}')\n"
        "steps = [{x}.itemsize * each for each in {strides}]\n"
        "view = {library}.lib.stride_tricks.as_strided(storage, {shape}, steps).view({x}.dtype)\n"
        "view[...] = {x}\n{x} = view"
    )
    # Statements that set `gradients`, from {floats}, a {call} on them and the {cotangent}.
    # With several outputs, the last two are lists.
    gradients: str | None = None
    compiled: bool = False
    # A statement that sets `launches`, from the {place}, the {tuning} and the {tensors}.
    launches: str | None = None
    # What the audit does before it runs the library's own op on cuda: above all, TF32 is off.
    on_cuda: tuple[str, ...] = ()


_NUMPY = Dialect(
    "numpy",
    ("import numpy",),
    "numpy_like",
    "numpy.{name}",
    "numpy.array({values}, {dtype}).reshape({shape})",
    ("'cpu'", ""),
    "numpy.__version__",
    "{x}.transpose({order}).copy().transpose({back})",
)
_CUPY = dataclasses.replace(
    _NUMPY,
    library="cupy",
    imports=("import cupy", "import numpy"),
    tensor=f"cupy.asarray({_NUMPY.tensor})",
    devices=("", "'cuda:{index}'"),
    version="cupy.__version__",
)
_JAX = Dialect(
    "jax",
    ("import jax",),
    "jax_",
    "jax.numpy.{name}",
    "jax.numpy.array({values}, {dtype}, device={device}).reshape({shape})",
    ("jax.devices('cpu')[0]", "jax.devices('cuda')[{index}]"),
    "jax.__version__",
    gradients=(
        "output, pullback = jax.vjp(lambda {floats}: {call}, {floats})\n"
        "gradients = pullback(jax.tree.map(lambda g, y: g.astype(y.dtype), {cotangent}, output))"
    ),
    on_cuda=('jax.config.update("jax_default_matmul_precision", "highest")',),
)

DIALECTS = {
    "numpy": _NUMPY,
    "cupy": _CUPY,
    "jax": _JAX,
    "jax-jit": dataclasses.replace(_JAX, compiled=True),
    "torch": Dialect(
        "torch",
        ("import torch",),
        "pytorch",
        "torch.{name}",
        "torch.tensor({values}, dtype={dtype}, device={device}).reshape({shape})",
        ('"cpu"', '"cuda:{index}"'),
        "torch.__version__",
        # contiguous() would leave an axis of length 1 its stride, which kernels look at.
        "{x}.permute({order}).clone(memory_format=torch.contiguous_format).permute({back})",
        with_strides="{x} = {x}.new_empty_strided({shape}, {strides}).copy_({x})",
        gradients=(
            "leaves = [each.requires_grad_() for each in [{floats}]]\n"
            "gradients = torch.autograd.grad({call}, leaves, {cotangent}, materialize_grads=True)"
        ),
        on_cuda=("torch.backends.cudnn.allow_tf32 = False",),
    ),
    "paddle": Dialect(
        "paddle",
        ("import paddle",),
        "paddle_",
        "paddle.{name}",
        "paddle.to_tensor({values}, {dtype}, {device}).reshape({shape})",
        ("'cpu'", "'gpu:{index}'"),
        "paddle.__version__",
        "{x}.transpose({order}).contiguous().transpose({back})",
        with_strides=(
            "view = paddle.as_strided(paddle.zeros([{size}], {x}.dtype), {shape}, {strides})\n"
            "view[...] = {x}\n{x} = view"
        ),
        offset="paddle.concat([{x}.flatten()[:1], {x}.flatten()])[1:].reshape({x}.shape)",
        gradients=(
            "for each in [{floats}]:\n    each.stop_gradient = False\n"
            "gradients = paddle.grad({call}, [{floats}], {cotangent}, allow_unused=True)"
        ),
        on_cuda=(
            "paddle.base.core.set_cudnn_switch(False)",
            "paddle.base.core.set_cublas_switch(False)",
        ),
    ),
    "onnxruntime": dataclasses.replace(
        _NUMPY,
        library="onnxruntime",
        imports=("import numpy", "import onnx", "import onnxruntime"),
        bindings=None,
        devices=(
            "'CPUExecutionProvider'",
            "('CUDAExecutionProvider', {{'device_id': {index}, 'use_tf32': 0}})",
        ),
        version="onnxruntime.__version__",
        reordered=None,
        on_cuda=("onnxruntime.preload_dlls()",),
    ),
}
DIALECTS["triton"] = dataclasses.replace(
    DIALECTS["torch"],
    imports=("import torch", "from ampcheck._backends.triton_.script import launch_as_audited"),
    launches=(
        "# Without this line, Triton needs a GPU and picks its own autotune configuration.\n"
        "launches = launch_as_audited({place!r}, {tuning}, [{tensors}])"
    ),
)

ONNX_SESSION = """\
def ort_value(array):
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    bits = array.view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, kind)


def to_numpy(value):
    bits = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    kind = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    return numpy.frombuffer(bits, kind).reshape(value.shape())"""
DIALECTS["torchao"] = dataclasses.replace(
    DIALECTS["torch"],
    imports=(
        "import torch",
        "import torchao.prototype.mx_formats.mx_tensor",
        "import torchao.prototype.mx_formats.nvfp4_tensor",
    ),
    bindings="torchao_",
    version='torch.__version__, "torchao", torchao.__version__',
)
