"""What `compare` meets on a GPU, imitated on the CPU, and run where there is one."""

import copy
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers import audit
from reference_tools import PASS, failing, on_a_gpu, randn, rows_of, statuses
from torch import nn
from torch.nn import functional

from ampcheck._backends import pytorch
from ampcheck._backends.registry import backend_class, to_numpy
from ampcheck._oracle.pytorch import assertions, runs

FP16 = torch.float16
ILLEGAL = torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
NO_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")


def real(test):
    return pytest.mark.gpu(on_a_gpu(test))


@pytest.fixture
def aten():
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield library


def reasons_by_case(*args):
    rows = rows_of(*args, vary=True)
    return {row["case"]: row["reason"] for row in rows if row["tensor"] == "out"}


def test_a_fault_that_spoils_the_device_leaves_no_case_without_a_row():
    def kernel(x):
        faults.extend([ILLEGAL] * (not x.is_contiguous()))
        return reference(x)

    def reference(x):
        if faults:
            raise faults[0]
        return x * 2

    x, faults = randn(8, 32), []
    cases = reasons_by_case(reference, reference, x)
    found = reasons_by_case(kernel, reference, x)
    assert found.keys() == {name for name in cases if "=" not in name}  # and no search
    assert (found["example"], found["transposed"], found["strided"]) == (
        None,
        *["device_fault"] * 2,
    )


def test_the_search_ends_at_a_fault_that_spoils_the_device():
    def kernel(x):
        faults.extend([ILLEGAL] * (x.shape[1] == 33))
        return reference(x)

    def reference(x):
        if faults:
            raise faults[0]
        return x * 2

    faults = []
    *_, last = reasons_by_case(kernel, reference, randn(8, 32)).items()
    assert last == ("x.shape[1]=33", "device_fault")


# Another layout shares the example's run in float64, and other values have their own.
@pytest.mark.parametrize(
    ("run", "case"),
    [(torch.bfloat16, "transposed"), (torch.bfloat16, "large"), (torch.float64, "large")],
)
@pytest.mark.parametrize(
    ("error", "reason"), [(ILLEGAL, "device_fault"), (NO_MEMORY, "out_of_memory")]
)
def test_trouble_on_the_device_in_either_run_of_the_reference_is_an_error(error, reason, run, case):
    def reference(x):
        is_exact = x.untyped_storage().nbytes() >= 8 * x.numel()
        is_varied = not x.is_contiguous() or x.abs().max() > 20
        if is_varied and is_exact == (run is torch.float64):
            raise error
        return x * 2

    (row,) = rows_of(lambda x: x * 2, reference, randn(8, 32), vary=case)
    assert (row["status"], row["reason"]) == ("error", reason)


@real
@pytest.mark.parametrize("side", ["faulty, sound", "sound, faulty"])
def test_a_real_assertion_on_the_device_is_an_error(side):
    script = f"""if True:
        import ampcheck, pytest, torch
        def sound(x):
            return x * 2
        def faulty(x):
            index = torch.arange(8, device="cuda") + 99 * (not x.is_contiguous())
            return x.index_select(0, index) * 2
        with pytest.raises(ampcheck.AuditError, match="device_fault"):
            ampcheck.compare({side}, [torch.randn(8, 32, device="cuda").half()])
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def check_probabilities(device):
    """The loss ruins itself in bf16, so it is tried with random signs. Then it gets a NaN."""

    def reference(p, target):
        return (functional.binary_cross_entropy(p, target, reduction="none") + 512) - 512

    def kernel(p, target):
        p, target = p.double(), target.double()
        return -(target * p.log() + (1 - target) * (-p).log1p()).bfloat16()

    p, target = (torch.rand(8, 32, device=device).clamp(0.1, 0.9).bfloat16() for _ in "pt")
    assert not failing(kernel, reference, p, target)
    assert failing(lambda *x: kernel(*x) + 8, reference, p, target) == {"out"}

    def from_logits(loss):
        return lambda x: loss(x.sigmoid(), target)

    with pytest.raises(ValueError, match="the reference raises"):
        rows_of(*map(from_logits, (kernel, reference)), randn(8, 32, device=device), vary="nan")


def test_values_that_we_made_up_meet_an_ops_checks_on_the_host_first(monkeypatch, aten):
    def loss(p, target, weight=None, reduction=0):
        if not (p >= 0).all():
            place = "host" if any(p is each for each in copies) else "device"
            refused.add((place, p.dtype))
            raise RuntimeError("all elements of input should be between 0 and 1")
        return -(target * p.log() + (1 - target) * (-p).log1p())

    def on_host(x):
        copies.append(x.clone())
        return copies[-1]

    def on_a_device(self):
        return guards(replace(self, formula=replace(self.formula, pytorch_device="cuda:0")))

    copies, refused, guards = [], set(), runs.Problem._guards
    aten.impl("binary_cross_entropy", loss, "CPU")
    monkeypatch.setattr(assertions, "_on_host", on_host)
    monkeypatch.setattr(runs.Problem, "_guards", on_a_device)
    check_probabilities("cpu")
    assert refused == {("host", torch.float32), ("host", torch.float64)}


@real
def test_a_real_device_survives_probabilities_that_we_made_up():
    check_probabilities("cuda")
    torch.cuda.synchronize()


@pytest.fixture
def _half_to_float(aten):
    """As on CUDA, a softmax from fp16 to fp32 is one op, which takes nothing but fp16."""

    def install(name, formula, gradient):
        def composite(x, dim, dtype=None):
            fuses = (x.dtype, dtype) == (FP16, torch.float32)
            return getattr(torch, f"_{name}")(x if fuses else x.to(dtype or x.dtype), dim, fuses)

        def forward(x, dim, half_to_float):
            assert x.dtype is FP16 or not half_to_float, "conversion is supported for Half only"
            wide = x.float() if half_to_float else x
            return formula(wide - wide.logsumexp(dim, True))

        def backward(incoming, out, dim, dtype):
            return gradient(incoming, out, dim).to(dtype)

        aten.impl(f"{name}.int", composite, "CompositeImplicitAutograd")
        aten.impl(f"_{name}", forward, "CPU")
        aten.impl(f"_{name}_backward_data", backward, "CPU")

    install("softmax", torch.exp, lambda g, y, dim: y * (g - (g * y).sum(dim, True)))
    install("log_softmax", torch.clone, lambda g, y, dim: g - y.exp() * g.sum(dim, True))


def check_a_softmax_to_fp32(name, device):
    def reference(x):
        return getattr(x, name)(-1, dtype=torch.float32)

    def kernel(x):
        wide = x.double()
        logs = wide - wide.exp().sum(-1, True).log()
        return (logs.exp() if name == "softmax" else logs).float()

    x = randn(8, 64, dtype=FP16, grad=True, device=device)
    assert statuses(kernel, reference, x) == PASS
    assert failing(lambda x: kernel(x) * 1.01, reference, x) == {"out", "grad:x"}


@pytest.mark.usefixtures("_half_to_float")
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmax_from_fp16_to_fp32(name):
    check_a_softmax_to_fp32(name, "cpu")


@real
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_real_softmax_from_fp16_to_fp32(name):
    check_a_softmax_to_fp32(name, "cuda")


def check_a_fused_optimizer(device):
    def reference(p, grad, mean, square, step):
        options = {"weight_decay": 0, "eps": 1e-8, "amsgrad": False, "maximize": False}
        tensors = [p], [grad], [mean], [square], [], [step]
        torch._fused_adamw_(*tensors, lr=0.1, beta1=0.9, beta2=0.99, **options)

    args = [randn(64, dtype=torch.float32, device=device).abs() for _ in range(4)]
    args.append(torch.tensor(3.0, device=device))
    assert statuses(adam, reference, *args) == PASS
    assert failing(lambda *x: adam(*x[:4], x[4] + 1), reference, *args) == {"out:p"}


def adam(p, grad, mean, square, step):
    mean.lerp_(grad, 0.1)
    square.lerp_(grad**2, 0.01)
    step = float(step)
    p -= 0.1 * mean / (1 - 0.9**step) / ((square / (1 - 0.99**step)).sqrt() + 1e-8)


def test_a_fused_optimizer_that_reads_its_step_counts_as_fp32(aten):
    def fused(p, grad, mean, square, _, step, **options):
        adam(p[0], grad[0], mean[0], square[0], step[0].reshape(1).view(torch.float32)[0])

    aten.impl("_fused_adamw_", fused, "CPU")
    check_a_fused_optimizer("cpu")


@real
def test_a_real_fused_optimizer():
    check_a_fused_optimizer("cuda")


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(4, 4)

    def forward(self, x):
        self.layer.flatten_parameters()
        return self.layer(x)[0]


class Reversed(Recurrent):
    def forward(self, x):
        return super().forward(x.flip(0)).flip(0)


def check_a_recurrent_layer(kind, device):
    reference, faulty = Recurrent(kind).to(device), Reversed(kind).to(device)
    x = randn(5, 3, 4, dtype=torch.float32, device=device)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert statuses(copy.deepcopy(reference), reference, x, dtype="tf32") == PASS
        assert "out" in failing(faulty, reference, x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_that_cudnn_would_take(monkeypatch, kind):
    """PyTorch's own `flatten_parameters` runs, up to the call of cuDNN."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(is_asked_by_a_layer), raising=False)
    monkeypatch.setattr(torch.backends.cudnn.m, "is_acceptable", lambda _: True)
    monkeypatch.setattr(torch.cuda, "device_of", device_of := mock.MagicMock())
    check_a_recurrent_layer(kind, "cpu")
    assert device_of.called


def is_asked_by_a_layer(_):
    return sys._getframe(1).f_code.co_name == "flatten_parameters"


@real
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_real_recurrent_layer(kind):
    check_a_recurrent_layer(kind, "cuda")


@pytest.fixture
def side_stream(monkeypatch):
    """Work that is done only when the whole device is waited for."""

    def wait_for(_):
        while pending:
            pending.pop(0)()

    pending = []
    for module in (pytorch, runs):
        monkeypatch.setattr(module, "wait_for", wait_for)
    return pending


def check_a_side_stream(later, device):
    def doubled(x, factor=2, then=lambda x: None):
        out = torch.empty_like(x)
        later(lambda: (torch.mul(x, factor, out=out), then(x)))
        return out

    def reasons(kernel, reference=lambda x: x * 2):
        return [row["reason"] for row in rows_of(kernel, reference, randn(8, 32, device=device))]

    def overrun(x):
        x.as_strided([x.numel() + 1], [1])[-1] = 0

    assert reasons(doubled) == reasons(lambda x: x * 2, lambda x: doubled(x)) == [None]
    assert reasons(lambda x: doubled(x, 3)) == ["wrong_logic"]
    assert reasons(lambda x: doubled(x, then=torch.zero_)) == ["input_modified"]
    assert reasons(lambda x: doubled(x, then=overrun)) == ["wrote_outside"]


def test_work_on_a_side_stream_is_judged_when_it_is_done(side_stream):
    check_a_side_stream(side_stream.append, "cpu")


@real
def test_work_on_a_real_side_stream_is_judged_when_it_is_done():
    def later(work):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            work()

    stream = torch.cuda.Stream()
    check_a_side_stream(later, "cuda")


def test_pytorch_waits_for_the_card_that_a_tensor_is_on(monkeypatch):
    monkeypatch.setattr(pytorch.Torch, "place_of", lambda *_: "cuda:1")
    monkeypatch.setattr(pytorch.Torch, "_cuda_device", lambda self: torch.device(self.place))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: x.fill_(device.index))
    x = torch.zeros(2)
    assert to_numpy(x).tolist() == [1, 1]


@pytest.mark.slow
@pytest.mark.needs("paddle")
def test_paddle_waits_for_its_card(monkeypatch):
    import paddle

    waiting = mock.create_autospec(paddle.device.synchronize)
    monkeypatch.setattr(paddle.device, "synchronize", waiting)
    backend = backend_class("paddle")("cpu")
    backend.synchronize()
    backend.kind, backend.device = "cuda", "gpu:1"
    backend.synchronize()
    waiting.assert_called_once_with("gpu:1")


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or "
            "8.9, or ROCm MI300+"
        ),
        ValueError(
            "torch._scaled_grouped_mm is only supported on CUDA devices with compute capability = "
            "[9.0, 10.0], or ROCm MI300+"
        ),
        RuntimeError("Rowwise scaling is not currently supported on your device"),
        NotImplementedError(
            "DeepSeek style (1x128, 128x128) scaling only supported in CUDA for SM90"
        ),
        NotImplementedError("DeepSeek style (1x128, 128x128) scaling requires cublasLt >= 12.9"),
    ],
)
def test_a_card_of_another_generation_has_no_scaled_product(monkeypatch, error):
    monkeypatch.setattr(
        "ampcheck._backends.bindings.pytorch.scaled_mm", mock.Mock(side_effect=error)
    )
    chosen = {"backends": ["torch"], "places": ["cpu"], "dtypes": ["e4m3"], "cases": ["tensor"]}
    found = audit(names=["scaled_matmul"], **chosen).values()
    assert {(each.status, each.reason) for each in found} == {("unsupported", "no_kernel")}


@real
def test_no_real_card_errs_on_a_scaled_product():
    found = audit(names=["scaled_matmul"], backends=["torch"], places=["cuda"], dtypes=["e4m3"])
    assert [key for key, each in found.items() if each.status == "error"] == []
