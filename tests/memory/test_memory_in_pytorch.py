"""The memory checks on PyTorch tensors, through `compare` and `check`."""

import ctypes

import pytest
import torch
from torch import empty_like

import ampcheck

pytestmark = pytest.mark.needs("torch")


def example(*shape, grad=True):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).half().requires_grad_(grad) for _ in "xy"]


def product(x, y):
    return x * y


def findings(kernel, args, vary=False, reference=product):
    try:
        rows = ampcheck.compare(kernel, reference, args, vary=vary, strict=True)
    except ampcheck.AuditError as error:
        rows = error.results
    found = (r for r in rows if r["status"] not in ("pass", "skipped"))
    return {f"{r['case']}/{r['tensor']}": r["reason"] for r in found}


def raw(x, count, start=0):
    """The memory from `start` elements after x's first one, as a compiled kernel sees it."""
    size = x.element_size()
    memory = (ctypes.c_char * (count * size)).from_address(x.data_ptr() + start * size)
    return torch.frombuffer(memory, dtype=x.dtype)


def as_dense(x):
    return raw(x, x.numel()).view(x.shape)


def multiply(forward=torch.mul, backward=torch.mul):
    """With a backward of its own."""

    class Multiply(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return forward(x, y)

        @staticmethod
        def backward(ctx, incoming):
            x, y = ctx.saved_tensors
            return backward(incoming, y), incoming * x

    return lambda x, y: Multiply.apply(x, y)


def test_a_guarded_tensor_is_like_any_other():
    def kernel(x, y):
        for each in (x, y):
            assert (each.storage_offset(), each.data_ptr() % 256, each._base) == (0, 0, None)
            assert each.is_leaf
        assert not torch.are_deterministic_algorithms_enabled()
        return (x.view(-1) * y.as_strided([20], [1], 0)).view_as(x)

    assert findings(kernel, example(4, 5)) == {}


def test_reads_and_writes_outside():
    def reads(x, y):
        return x * y + 0 * raw(y, 1, y.numel())

    def writes(x, y):
        raw(x, 1, -1).zero_()
        return x * y

    assert findings(multiply(reads), example(4, 5)) == {"example/out": "not_finite"}
    assert findings(multiply(backward=reads), example(4, 5)) == {"example/grad:x": "not_finite"}
    assert findings(writes, example(4, 5, grad=False)) == {"example/out": "wrote_outside"}


def test_the_parameters_of_a_module_have_guards():
    class Overrun(torch.nn.PReLU):
        def forward(self, x):
            return super().forward(x) + 0 * raw(self.weight, 1, 5)

    sound, x = torch.nn.PReLU(5).half(), example(4, 5)[:1]
    assert findings(sound, x, reference=sound) == {}
    assert findings(Overrun(5).half(), x, reference=sound) == {"example/out": "not_finite"}


@pytest.mark.parametrize(
    "allocate",
    [
        empty_like,
        lambda x: x.new_empty(x.shape),
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype),
    ],
)
def test_uninitialised_memory_holds_nan_only_inside_the_call(allocate):
    def partly(x, y):
        out = allocate(x)
        out[:-1] = (x * y)[:-1]
        return out

    def wholly(x, y):
        return allocate(x).copy_(x * y)

    keys = torch._C._dispatch_tls_local_include_set()
    assert findings(multiply(wholly, wholly), example(4, 5)) == {}
    assert findings(multiply(partly), example(4, 5)) == {"example/out": "not_finite"}
    assert findings(multiply(backward=partly), example(4, 5)) == {"example/grad:x": "not_finite"}
    assert torch._C._dispatch_tls_local_include_set() == keys


def test_autograd_hands_the_strided_cotangent_to_a_backward(cli):
    seen = set()

    def backward(incoming, y):
        seen.add(incoming.stride())
        return incoming * y

    inputs = "{x: {shape: [2, 3]}, y: {shape: [2, 3]}}"
    layouts = ("transposed", "sliced", "expanded")
    cases = ", ".join(
        f"{{name: {n}, inputs: {inputs}, cotangent: {{layout: {n}}}}}" for n in layouts
    )
    spec = cli.write("s.yaml", f"op: multiply\ncases: [{cases}]")
    ampcheck.check(multiply(backward=backward), spec, backend="torch", places="cpu")
    assert seen >= {(1, 2), (12, 1), (0, 0)}


def test_ops_that_dispatch_in_python_still_run():
    def kernel(x, y):
        return torch.ops.higher_order.cond(torch.tensor(True), product, torch.add, (x, y))

    assert findings(kernel, example(4, 5, grad=False)) == {}


def test_a_kernel_is_stopped_before_it_copies_the_whole_span(cli):
    def kernel(x, y):
        if x.stride(0) > 1000:
            x.new_empty(len(x) * x.stride(0))
        return x * y

    spec = cli.write("s.yaml", "op: multiply\ncases: [{sets: [ordinary, huge_strides]}]")
    rows = ampcheck.check(kernel, spec, backend="torch", places="cpu", dtypes="fp16")
    found = {(row["case"], row["reason"]) for row in rows if row["status"] != "pass"}
    assert found == {("huge_strides", "no_huge_strides")}


def failing_cases(kernel, args, reference=product):
    found = findings(kernel, args, True, reference)
    return {name.partition("/")[0] for name, reason in found.items() if reason != "refused_input"}


@pytest.mark.slow
def test_compare_lays_out_an_argument_whose_values_stay():
    def masked(x, mask):
        return x * mask

    def kernel(x, mask):
        assert x.is_contiguous()
        return x * as_dense(mask)

    args = example(4, 5, grad=False)[0], torch.ones(4, 5, dtype=torch.bool).tril()
    assert findings(masked, args, True, masked) == {}
    assert failing_cases(kernel, args, masked) == {"strided_2"}


@pytest.mark.slow
def test_compare_lays_out_the_cotangent():
    def forward(x, y):
        assert x.is_contiguous()
        assert y.is_contiguous()
        return x * y

    kernel = multiply(forward, lambda incoming, y: as_dense(incoming) * y)
    assert failing_cases(kernel, example(4, 5)) == {"cotangent_strided", "cotangent_expanded"}


@pytest.mark.parametrize("offset", [ctypes.c_int64, ctypes.c_int32])
def test_compare_finds_an_offset_that_wraps(offset):
    def kernel(x, y):
        starts = [offset(row * x.stride(0)).value for row in range(len(x))]
        return torch.stack([raw(x, 5, start) for start in starts]) * y

    wrong = {"huge_strides/out": "over_budget"} if offset is ctypes.c_int32 else {}
    assert findings(kernel, example(4, 5, grad=False), "huge_strides") == wrong


@pytest.mark.slow
def test_a_compiled_kernel_is_compiled_for_every_layout():
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    def kernel(x, y):
        return torch.empty_like(x).copy_(x * y)

    compiled = torch.compile(kernel, backend=compiler, fullgraph=True, dynamic=False)
    assert findings(compiled, example(3, 4, 5), vary=True) == {}
    assert len(graphs) > torch._dynamo.config.cache_size_limit
