"""What programs expect of a CUDA device. Each of these holds on a card, by PyTorch's docs."""

import copy
import io
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

CUDA = torch.device("cuda:0")
F = nn.functional


def ones(*shape, **more):
    return torch.ones(*shape, device="cuda", **more)


def evaluated(code):
    names = {"copy": copy, "pickle": pickle, "causal_lower_right": causal_lower_right}
    return eval(code, globals() | names | {"x": ones(2, 2), "h": torch.ones(2, 2)})


@pytest.mark.parametrize(
    "code",
    [
        "torch.zeros(2, device='cuda')",
        "torch.arange(2, device=0)",
        "torch.randn(2, device=torch.device('cuda', torch.cuda.current_device()))",
        "torch.tensor([1, 2], device='cuda')",
        "torch.tensor(1.5, device=x.device, requires_grad=True)",
        "torch.as_tensor(h.numpy(), device='cuda')",
        "torch.asarray(x)",
        "torch.empty_like(h, device='cuda')",
        "torch.rand_like(x)",
        "h.cuda()",
        "h.to('cuda', torch.half)",
        "h.to(device=0)",
        "h.to(x)",
        "h.type_as(x)",
        "h.type(torch.cuda.HalfTensor)",
        "h.new_ones(2, device='cuda')",
        "h.pin_memory().to('cuda', non_blocking=True)",
        "x.new_tensor([1])",
        "x.new(3)",
        "x.half().T[1:].contiguous().data",
        "x * torch.tensor(2.0)",
        "torch.tensor(2.0) * x",
        "x[torch.tensor([0])]",
        "x[[0, 1]]",
        "x.clone().copy_(h)",
        "x.max(0).indices",
        "torch.where(x > 0, 1.0, 2.0)",
        "F.one_hot(x.long())",
        "F.scaled_dot_product_attention(x, x, x, is_causal=True)",
        "F.cross_entropy(x, x[0].long(), label_smoothing=0.1)",
        "torch.vmap(lambda row: row + torch.ones(2, device=row.device))(x)",
        "torch.func.grad(lambda y: y.sum())(x)",
        "F.scaled_dot_product_attention(x, x, x, causal_lower_right(2, 2))",
        "nn.Linear(2, 2).cuda().weight",
        "nn.Linear(2, 2, device='cuda').half().bias",
        "nn.Linear(2, 2).to(0).weight",
        "nn.Linear(2, 2).to(x).weight",
        "torch.cuda.FloatTensor([1, 2])",
        "nn.utils.rnn.pack_padded_sequence(x, [2, 1]).data",
        "nn.LSTM(2, 2).cuda()(x)[0]",
        "copy.deepcopy(x)",
        "copy.deepcopy(nn.Linear(2, 2).to('cuda')).weight",
        "pickle.loads(pickle.dumps(x))",
        "nn.Linear(2, 2, device='meta').to_empty(device='cuda').weight",
    ],
)
def test_it_is_on_the_device(code):
    x = evaluated(code)
    assert (x.device, x.is_cuda, x.is_cpu, x.get_device()) == (CUDA, True, False, 0)
    assert type(x) in (torch.Tensor, nn.Parameter)


@pytest.mark.parametrize(
    "code",
    [
        "torch.zeros(2)",
        "torch.Tensor(2)",
        "x.cpu()",
        "x.to('cpu')",
        "x.to(h)",
        "x.type_as(h)",
        "x.type(torch.FloatTensor)",
        "x.new_zeros(2, device='cpu')",
        "torch.zeros_like(x, device='cpu')",
        "torch.as_tensor(x, device='cpu')",
        "torch.zeros(2, pin_memory=True)",
        "h.copy_(x)",
        "(h.cuda(), h)[1]",
        "nn.Linear(2, 2).cuda().cpu().weight.detach()",
    ],
)
def test_it_is_on_the_host(code):
    x = evaluated(code)
    assert (x.device, x.is_cuda, x.is_cpu) == (torch.device("cpu"), False, True)
    assert x.numpy().shape == x.shape


@pytest.mark.parametrize(
    "code",
    ["x + h", "h @ x", "torch.cat([x, h])", "h[x.long()]", "h.sum().add_(x.sum())", "h.add_(x)"],
)
def test_the_two_do_not_mix(code):
    with pytest.raises(RuntimeError, match="same device"):
        evaluated(code)


def test_a_move_copies_and_staying_does_not():
    host = torch.ones(2)
    x = host.cuda()
    x += 1
    x.cpu().zero_()
    assert (host.tolist(), x.tolist()) == ([1, 1], [2, 2])
    assert x.cuda() is x.to("cuda") is x.to(x) is torch.as_tensor(x, device="cuda") is x
    assert (repr(x), x.type()) == ("tensor([2., 2.], device='cuda:0')", "torch.cuda.FloatTensor")
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        x.numpy()


def test_a_bad_index_is_an_assertion_on_the_device():
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        ones(2)[ones(1).long() + 1]
    with pytest.raises(IndexError):
        ones(2).index_select(1, ones(1).long())


def test_attention_by_a_kernel_that_only_cuda_has():
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(F.scaled_dot_product_attention(*[x := ones(1, 1, 2, 8)] * 3), x)


def test_a_loader_pins_its_batches():
    (batch,) = torch.utils.data.DataLoader(torch.ones(2), 2, num_workers=1, pin_memory=True)
    assert (batch.is_pinned(), batch.cuda(non_blocking=True).device) == (True, CUDA)


def test_a_default_device():
    with torch.device("cuda"):
        made = torch.ones(1), torch.tensor([1]), nn.Linear(1, 1).weight
        assert torch.ones(1, device="cpu").is_cpu
    assert all(x.is_cuda for x in made)


def test_gradients_return_to_their_side():
    host, x = torch.ones(3, requires_grad=True), ones(3, requires_grad=True)
    (host.cuda()[[0, 2]].sum() * 2 + (x.cpu() * host).sum()).backward()
    assert (host.grad.is_cuda, x.grad.is_cuda) == (False, True)
    assert (host.grad.tolist(), x.grad.tolist()) == ([3, 1, 3], [1, 1, 1])


def test_a_custom_backward_gets_device_tensors_even_for_an_unused_output():
    seen = []

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 1, x * 2

        @staticmethod
        def backward(ctx, used, unused):
            seen.extend([used, unused, *ctx.saved_tensors, torch.ones(1, device="cuda")])
            assert torch.ones(1).is_cpu
            return used + unused

    Twice.apply(ones(4, requires_grad=True))[0][1:].sum().backward()
    assert [x.device for x in seen] == [CUDA] * 4


@pytest.mark.parametrize("how", [{}, {"fused": True}])
def test_a_training_step_in_mixed_precision(how):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(), nn.Linear(4, 2)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **how)
    scaler, before = torch.amp.GradScaler(init_scale=4), model[0].weight.clone()
    with torch.autocast("cuda"):
        out = checkpoint(model, torch.randn(8, 4, device="cuda"), use_reentrant=False)
        loss = F.cross_entropy(out, ones(8).long())
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    assert (out.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert not torch.equal(model[0].weight, before)
    assert all(each.is_cuda and each.grad.is_cuda for each in model.parameters())


def test_autocast_follows_cudas_lists_and_spares_the_host():
    x, narrow = ones(2, 2), ones(2, 2).bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        low = x @ x, F.linear(x, x), torch.addcmul(narrow, narrow, narrow), narrow.relu()
        wide = narrow.softmax(0), narrow.sum(), narrow.exp(), F.layer_norm(narrow, [2])
        wide += torch.addcmul(narrow, x, narrow), x.cpu() @ x.cpu(), narrow.norm()
        with torch.autocast("cuda", enabled=False):
            wide += (x @ x,)
    assert {each.dtype for each in low} == {torch.bfloat16}
    assert {each.dtype for each in wide} == {torch.float32}


def test_products_sum_in_fp32():
    a = ones(1, 4097).half()
    assert torch.mm(a, a.T, out_dtype=torch.float32).item() == 4097
    assert torch.addmm(ones(1, 1), a, a.T, out_dtype=torch.float32, beta=2).item() == 4099
    assert (a @ a.T).item() == 4096
    with pytest.raises(RuntimeError, match="same dtype"):
        a @ a.T.float()


def test_the_device_has_its_own_random_numbers():
    torch.manual_seed(1)
    host, first = torch.rand(4), torch.rand(4, device="cuda")
    torch.manual_seed(1)
    state = torch.cuda.get_rng_state()
    assert torch.equal(torch.rand(4, device="cuda"), first)
    assert not torch.equal(torch.rand(4, device="cuda"), first)
    assert torch.equal(torch.rand(4), host)
    torch.cuda.set_rng_state(state)
    own = torch.Generator("cuda").manual_seed(1)
    assert torch.equal(torch.rand(4, device="cuda", generator=own), torch.rand(4, device="cuda"))
    assert own.device.type == "cuda"
    assert isinstance(own, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(4, device="cuda", generator=torch.Generator())


@pytest.mark.parametrize("zipped", [True, False])
def test_saving_keeps_the_device(zipped):
    file = io.BytesIO()
    torch.save([ones(2), torch.ones(2)], file, _use_new_zipfile_serialization=zipped)
    for where, expected in [(None, [True, False]), ("cpu", [False] * 2), ("cuda", [True] * 2)]:
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=where)
        assert [x.is_cuda for x in loaded] == expected
        assert [x.tolist() for x in loaded] == [[1, 1]] * 2


def test_streams_events_and_properties():
    side, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in "12")
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.device(CUDA), torch.cuda.stream(side), torch.cuda.nvtx.range("step"):
        assert torch.cuda.current_stream() == side
        ones(2).record_stream(side)
    end.record()
    torch.cuda.synchronize()
    torch.accelerator.synchronize()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != side
    assert start.elapsed_time(end) > 0
    assert torch.cuda.is_available()
    assert torch.cuda.is_bf16_supported()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 1
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.cuda.get_device_properties(CUDA).multi_processor_count > 0
    assert torch.cuda.get_device_capability() >= (8, 0)


def test_memory_is_counted():
    torch.cuda.reset_peak_memory_stats()
    before, x = torch.cuda.memory_allocated(), ones(1024)
    view = (x + x)[1:]
    del x
    assert torch.cuda.memory_allocated() == before + 4096
    del view
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() == before + 8192
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_another_thread_has_the_device():
    found, x = [], ones(2)
    (thread := threading.Thread(target=lambda: found.extend([x + 1, ones(1)]))).start()
    thread.join()
    assert [each.device for each in found] == [CUDA] * 2


def test_modes_see_the_device_and_may_use_it():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            with self:
                return redispatch_function(function, types, args, kwargs)

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs)
            return (
                out + torch.tensor([1], device=out.device)
                if op is torch.ops.aten.neg.default
                else out
            )

    with Functions(), Ops():
        x = -torch.ones(2).to("cuda").to(torch.half).cuda()
        y = x.cpu()
    assert (x.device, x.tolist(), y.is_cpu) == (CUDA, [0, 0], True)
    assert {torch.ones, torch.Tensor.to} <= set(seen)


def test_a_custom_op_runs_its_cuda_kernel():
    @torch.library.custom_op("emulated::which", mutates_args=())
    def which(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    which.register_kernel("cuda")(lambda x: x * 3)
    on_device = which(ones(1))
    assert (on_device.item(), on_device.is_cuda, which(torch.ones(1)).item()) == (3, True, 2)
    which.register_fake(torch.empty_like)
    torch.library.opcheck(which, (ones(1),))


def test_a_compiled_module_runs():
    compiled = torch.compile(model := nn.Linear(2, 2).cuda(), fullgraph=True)
    torch.testing.assert_close(compiled(ones(2)), model(ones(2)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_traces_its_backward():
    q, bias = torch.randn(1, 1, 4, 16, device="cuda", requires_grad=True), ones(4, 4).tril()
    out = flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[i, j])
    expected = F.scaled_dot_product_attention(q, q, q, bias)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), q) for x in (out, expected)))


def test_a_scripted_function_runs():
    def padded(x):
        return torch.cat([x, torch.zeros(1, device=x.device)])

    with pytest.warns(Warning, match="deprecated"):
        assert torch.jit.script(padded)(ones(1)).is_cuda
