"""How each library makes, lays out, differentiates and reads a tensor, as source templates."""

from dataclasses import dataclass, replace

from ampcheck._backends.registry import DEFAULT_BACKEND
from ampcheck._errors import InputError


@dataclass(frozen=True)
class Templates:
    library: str
    imports: tuple[str, ...]
    bindings: str | None  # the module with the library's ops
    dtype: str  # {name}
    tensor: str  # {values}, {shape}, {dtype}, {device}
    devices: tuple[str, str]  # for cpu, and for cuda with an {index}
    setup: str = ""  # statements that come before the tensors, with the {device} or its {index}
    readable: str = "{}"  # a tensor as something that can be indexed
    # {size} elements like those of {x} that hold {fill}. None: the library has no layouts.
    full: str | None = None
    reserved: str = ""  # elements like those of {x} in the buffer `reserved`
    view: str = ""  # of {memory}, with a {shape}, {strides} and a {start}, also given in bytes
    nan_when_empty: str = ""  # statements after which `empty` gives NaN
    # Statements that set `gradients`, from {floats}, a {call} on them and the {cotangent}.
    # With several outputs, the last two are lists.
    gradients: str | None = None
    compiled: bool = False
    # A statement that sets `launches`, from the {place}, the {tuning} and the {tensors}.
    launches: str | None = None
    # What the audit does before it runs the library's own op on cuda: above all, TF32 is off.
    on_cuda: tuple[str, ...] = ()


_EMPTY_ARRAYS = """\
def with_nan(empty):
    def filled(*args, **keywords):
        array = empty(*args, **keywords)
        if not array.dtype.hasobject:
            array.ravel("K").view("u1")[...] = 255
        return array

    return filled


{0}.empty, {0}.empty_like = with_nan({0}.empty), with_nan({0}.empty_like)"""


def _arrays(library: str) -> Templates:
    """The templates of NumPy or CuPy."""
    return Templates(
        library,
        tuple(dict.fromkeys([f"import {library}", "import numpy"])),
        "numpy_like",
        "numpy.{name}",
        "numpy.array({values}, {dtype}).reshape({shape})",
        ("'cpu'", "'cuda:{index}'"),
        full=library + ".full({size}, {fill}, {x}.dtype)",
        reserved="numpy.frombuffer(reserved, {x}.dtype)",
        view=library + ".lib.stride_tricks.as_strided(\n"
        "    {memory}[{start}:].view('u{itemsize}'), {shape}, {byte_strides}\n).view({x}.dtype)",
        nan_when_empty=_EMPTY_ARRAYS.format(library),
    )


_NUMPY = _arrays("numpy")
_JAX = Templates(
    "jax",
    ("import jax",),
    "jax_",
    "jax.numpy.{name}",
    "jax.numpy.array({values}, {dtype}, device={device}).reshape({shape})",
    ("jax.devices('cpu')[0]", "jax.devices('cuda')[{index}]"),
    gradients=(
        "output, pullback = jax.vjp(lambda {floats}: {call}, {floats})\n"
        "gradients = pullback(jax.tree.map(lambda g, y: g.astype(y.dtype), {cotangent}, output))"
    ),
    on_cuda=('jax.config.update("jax_default_matmul_precision", "highest")',),
)
_TORCH = Templates(
    "torch",
    ("import torch",),
    "pytorch",
    "torch.{name}",
    "torch.tensor({values}, dtype={dtype}, device={device}).reshape({shape})",
    ('"cpu"', '"cuda:{index}"'),
    full="{x}.new_full([{size}], {fill})",
    reserved="torch.frombuffer(reserved, dtype={x}.dtype)",
    view="{memory}.as_strided({shape}, {strides}, {start}).detach()",
    nan_when_empty="torch.use_deterministic_algorithms(True, warn_only=True)  # `empty` gives NaN",
    gradients=(
        "leaves = [each.requires_grad_() for each in [{floats}]]\n"
        "gradients = torch.autograd.grad({call}, leaves, {cotangent}, materialize_grads=True)"
    ),
    on_cuda=("torch.backends.cudnn.allow_tf32 = False",),
)
_ORT_VALUES = """
def ort_value(array):
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    bits = array.view("u" + str(array.itemsize))
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, kind)


def to_numpy(value):
    bits = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    kind = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    return numpy.frombuffer(bits, kind).reshape(value.shape())

"""

_TEMPLATES = {
    "numpy": _NUMPY,
    "cupy": replace(
        _arrays("cupy"),
        tensor=f"cupy.asarray({_NUMPY.tensor})",
        setup="cupy.cuda.Device({index}).use()",
    ),
    "jax": _JAX,
    "jax-jit": replace(_JAX, compiled=True),
    "torch": _TORCH,
    "paddle": Templates(
        "paddle",
        ("import paddle",),
        "paddle_",
        "paddle.{name}",
        "paddle.to_tensor({values}, {dtype}, {device}).reshape({shape})",
        ("'cpu'", "'gpu:{index}'"),
        setup="paddle.set_device({device})",
        full="paddle.full([{size}], {fill}, {x}.dtype)",
        view="paddle.as_strided({memory}, {shape}, {strides}, {byte_start})",
        gradients=(
            "for each in [{floats}]:\n    each.stop_gradient = False\n"
            "gradients = paddle.grad({call}, [{floats}], {cotangent}, allow_unused=True)"
        ),
        on_cuda=(
            "paddle.base.core.set_cudnn_switch(False)",
            "paddle.base.core.set_cublas_switch(False)",
        ),
    ),
    "onnxruntime": Templates(
        "onnxruntime",
        ("import numpy", "import onnx", "import onnxruntime"),
        None,
        _NUMPY.dtype,
        f"ort_value({_NUMPY.tensor})",
        (
            "'CPUExecutionProvider'",
            "('CUDAExecutionProvider', {{'device_id': {index}, 'use_tf32': 0}})",
        ),
        setup=_ORT_VALUES,
        readable="to_numpy({})",
        on_cuda=("onnxruntime.preload_dlls()",),
    ),
    "triton": replace(
        _TORCH,
        imports=("import torch", "from ampcheck._backends.triton_.script import launch_as_audited"),
        launches=(
            "# Without this line, Triton needs a GPU and picks its own autotune configuration.\n"
            "launches = launch_as_audited({place!r}, {tuning}, [{tensors}])"
        ),
    ),
    "torchao": replace(
        _TORCH,
        imports=(
            "import torch",
            "import torchao.prototype.mx_formats.mx_tensor",
            "import torchao.prototype.mx_formats.nvfp4_tensor",
        ),
        bindings="torchao_",
        setup='print("torchao", torchao.__version__)',
    ),
}


def templates_for(backend: str, place: str, has_kernel: bool) -> Templates:
    if backend == DEFAULT_BACKEND and has_kernel:
        backend = "numpy" if place == "cpu" else "cupy"
    if backend not in _TEMPLATES:
        known = f"--kernel and {', '.join(_TEMPLATES)}"
        raise InputError(f"--script cannot spell a call to {backend}. It knows {known}.")
    return _TEMPLATES[backend]
