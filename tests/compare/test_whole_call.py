"""Every part of a call is judged wherever it lives, and the user's own stays as it was."""

import collections
import contextvars
import copy
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from comparing import BF16, failing_cases, outcomes, randn, rows_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ampcheck
from ampcheck import AuditError, compare
from ampcheck._compare.flatten import _outputs

pytestmark = pytest.mark.filterwarnings("error::ampcheck.AuditWarning")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def with_gradient_times(factor, x):
    return _Scaled.apply(x, factor)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, incoming):
        return incoming * ctx.factor, None


def problems(*args, **options):
    return {name: x for name, x in outcomes(*args, **options).items() if x != "pass"}


def fingerprint(x):
    bits = x.detach().resolve_neg().contiguous().view(-1).view(torch.uint8).tolist()
    return bits, x.shape, x.stride(), x.data_ptr(), x.requires_grad, x._version, x.grad_fn


@dataclasses.dataclass
class Plain:
    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Computed:
    def __init__(self, value):
        self._hidden = value

    @property
    def value(self):
        return self._hidden


def in_module(value):
    module = nn.Module()
    vars(module)["value"] = value
    return module


Named = collections.namedtuple("Named", "first value")
# How to wrap a value, and how to get it back.
NESTS = [
    (lambda x: [0, x], lambda n: n[1]),
    (lambda x: (x, "text"), lambda n: n[0]),
    (lambda x: {"a.b": x, "a": {"b": 1}}, lambda n: n["a.b"]),
    (lambda x: collections.OrderedDict(k=x), lambda n: next(iter(n.values()))),
    (lambda x: collections.UserDict(k=x), lambda n: n["k"]),
    (lambda x: collections.deque([x], 2), lambda n: n[-1]),
    (lambda x: Named(None, x), lambda n: n.value),
    (lambda x: types.SimpleNamespace(value=x), lambda n: n.value),
    (lambda x: types.SimpleNamespace(field_7=x), lambda n: getattr(n, f"field_{3 + 4}")),
    (Plain, lambda n: n.value),
    (Frozen, lambda n: n.value),
    (Computed, lambda n: n.value),
    (in_module, lambda n: n.value),
    (lambda x: type("Constants", (), {"value": (x,)}), lambda n: n.value[0]),
    (lambda x: lambda: x, lambda n: n()),
    (lambda x: lambda value=x: value, lambda n: n()),
    (lambda x: functools.partial(lambda y: y, x), lambda n: n()),
    (lambda x: {"k": x}.get, lambda n: n("k")),
]


def hidden(x, chance):
    """A random nest around x, and the function that finds x in it."""
    layers = chance.choices(NESTS, k=chance.randint(1, 4))
    for wrap, _ in layers:
        x = wrap(x)
    steps = [find for _, find in layers[::-1]]
    return x, lambda nest: functools.reduce(lambda each, find: find(each), steps, nest)


@pytest.mark.parametrize("seed", range(30))
def test_a_fault_is_found_in_any_nest_and_the_originals_stay(seed):
    chance, fault = random.Random(seed), ("value", "gradient", "update")[seed % 3]
    x, weight, bias, state = randn(4, 16), randn(16, grad=True), randn(16), randn(16)
    (a, get_weight), (b, get_bias), (c, get_state) = (
        hidden(each, chance) for each in (weight, bias, state)
    )

    def op(x, a, b, c, fault=None):
        w, shift = with_gradient_times(-3 if fault == "gradient" else 1, get_weight(a)), get_bias(b)
        if fault != "update":
            get_state(c).add_(x[0])
        return x * w + (shift.roll(1) if fault == "value" else shift)

    before = list(map(fingerprint, (x, weight, bias, state)))
    for planted in (None, fault):
        if seed % 2:
            call = functools.partial(op, fault=planted), op, (x, a, b, c)
        else:
            call = (lambda x, f=planted: op(x, a, b, c, f)), (lambda x: op(x, a, b, c)), x
        rows = rows_of(*call)
        kinds = [row["tensor"].partition(":")[0] + ":" * (":" in row["tensor"]) for row in rows]
        assert sorted(kinds) == ["grad:", "out", "out:"]
        wrong = {None: None, "value": "out", "gradient": "grad:", "update": "out:"}[planted]
        assert [r["status"] for r in rows] == ["fail" if k == wrong else "pass" for k in kinds]
        assert list(map(fingerprint, (x, weight, bias, state))) == before
        assert (get_weight(a), get_bias(b), get_state(c)) == (weight, bias, state)
        assert weight.grad is None


class Layer:
    def __init__(self):
        self.proj, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.unused = torch.empty(1).expand(2**40)

    def reference(self, x):
        return self.norm(self.proj(x).tanh())

    def kernel(self, x, factor=1):
        weight = with_gradient_times(factor, self.proj.weight)
        return self.norm(functional.linear(x, weight, self.proj.bias).tanh())


@pytest.mark.slow
def test_weights_behind_self():
    layer, x = Layer(), torch.randn(32, 8)
    assert not failing_cases(layer.kernel, layer.reference, x)
    wrong = functools.partial(layer.kernel, factor=-3)
    assert problems(wrong, layer.reference, x) == {"grad:proj.weight": "wrong_logic"}
    assert not layer.norm.running_mean.any()
    assert layer.norm.num_batches_tracked == 0
    assert not problems(Layer().kernel, layer.reference, x)


WEIGHTS = {"w": nn.Parameter(torch.linspace(1, 2, 8))}


def test_a_global():
    def kernel(x):
        return x * with_gradient_times(-3, WEIGHTS["w"])

    found = problems(kernel, lambda x: x * WEIGHTS["w"], torch.randn(4, 8))
    assert found == {"grad:WEIGHTS.w": "wrong_logic"}


def test_a_tensor_without_a_known_holder_gets_a_row_and_stays():
    holder, x = contextvars.ContextVar("state"), torch.randn(8)
    holder.set(state := torch.zeros(8))

    def op(x):
        return x * holder.get().add_(1) + torch.from_numpy(np.zeros(8, "f4")).add_(1)

    assert outcomes(op, op, x) == {"out": "pass", "tensor:[8]": "no_counterpart"}
    assert not state.any()


def test_a_result_with_the_name_of_an_input():
    def step(x, state, factor=1):
        state.add_(x)
        return {"y": x.exp(), "state": state * factor}

    args = randn(16), randn(16)
    assert not problems(step, step, args)
    assert set(problems(functools.partial(step, factor=0), step, args)) == {"out:result.state"}


def test_labels_with_dots_do_not_meet():
    def op(given, first="a.b"):
        inner = given["a"]["b"]
        return {
            "y": inner + 1,
            "a.b": (given if first == "a.b" else {"a.b": inner})["a.b"] * 2,
            "a": {"b": inner * 3},
        }

    args = ({"a.b": randn(16), "a": {"b": randn(16)}},)
    assert not problems(op, op, args)
    assert set(problems(functools.partial(op, first="a"), op, args)) == {"out:'a.b'"}


@pytest.mark.parametrize(
    ("kernels", "references", "expected"),
    [
        (
            lambda y: (None, y),
            lambda y: (y, None),
            {"out": "missing_output", "out:1": "no_counterpart"},
        ),
        (
            lambda y: (y, y, y),
            lambda y: (y, (y, y)),
            {"out:1.1": "missing_output", "out:2": "no_counterpart"},
        ),
        (
            lambda y: {"b": y},
            lambda y: {"a": y},
            {"out": "missing_output", "out:b": "no_counterpart"},
        ),
        (lambda y: (y, y + 1), lambda y: y, {"out:1": "no_counterpart"}),
        (lambda y: (y, None), lambda y: y, {}),
        (lambda y: y, lambda y: (y, None), {}),
        (lambda y: [y, -y], lambda y: Named(y, -y), {}),
        (lambda y: Frozen(y), lambda y: Plain(y), {}),
        (lambda y: Computed(-y), lambda y: Computed(y), {"out": "wrong_logic"}),
        (lambda y: (y, 4), lambda y: (y, 3), {"out:1": "not_exact"}),
    ],
)
def test_the_structure_of_the_result(kernels, references, expected):
    assert (
        problems(lambda x: kernels(x.sin()), lambda x: references(x.sin()), randn(16)) == expected
    )


class Rotary(nn.Module):
    def __init__(self, base, kind):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))
        table = base ** -torch.linspace(0, 1, 8)
        self.inv_freq = kind(table)

    def forward(self, x):
        return x * self.weight * (torch.arange(16)[:, None] * self.inv_freq).cos()


@pytest.mark.parametrize("kind", [nn.Buffer, torch.clone, lambda x: nn.Parameter(x, False)])
def test_a_kernels_table_is_its_own(kind):
    reference, x = Rotary(1e4, kind), torch.randn(16, 8)
    assert not problems(Rotary(1e4, kind), reference, x)
    with pytest.raises(AuditError, match="its own inv_freq"):
        compare(Rotary(5e5, kind), reference, x, vary=False)


def test_frozen_weights_and_running_statistics_are_still_given_to_the_kernel():
    def model():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).requires_grad_(False)

    reference, x = model(), torch.randn(32, 8)
    reference(x)
    assert outcomes(model().eval(), reference.eval(), x) == {"out": "pass"}


class Average(nn.Module):
    def __init__(self, state, update):
        super().__init__()
        self.update = update
        if state is not None:
            self.mean = state

    def forward(self, x):
        self.update(self, x.detach().mean(0))
        return x.sin()


def in_place(self, new):
    self.mean.view(-1).lerp_(new, 0.1)


def assigned(self, new):
    self.mean = self.mean.lerp(new, 0.1)


def skipped(self, new):
    pass


@pytest.mark.parametrize("kind", [nn.Buffer, torch.clone])
@pytest.mark.parametrize(("ours", "theirs"), [*itertools.product((in_place, assigned), repeat=2)])
def test_state_however_it_is_updated(kind, ours, theirs):
    reference, x = Average(kind(torch.zeros(8)), ours), torch.randn(16, 8)
    kernel = Average(kind(torch.zeros(8)), theirs)
    states = reference.mean, kernel.mean
    assert outcomes(kernel, reference, x) == {"out": "pass", "out:mean": "pass"}
    assert (reference.mean, kernel.mean) == states
    assert not any(each.any() for each in states)
    kernel.update = skipped
    assert problems(kernel, reference, x) == {"out:mean": "wrong_logic"}
    assert problems(torch.sin, reference, x) == {"out:mean": "no_counterpart"}


def test_an_attribute_that_the_call_makes():
    def router(factor):
        def keep(self, new):
            self.loss = new.square().sum() * factor

        return Average(None, keep)

    x = torch.randn(16, 8)
    assert outcomes(router(1), router(1), x) == {"out": "pass", "out:loss": "pass"}
    assert problems(router(2), router(1), x) == {"out:loss": "wrong_logic"}


def test_a_buffer_in_another_shape():
    reference, x = Average(nn.Buffer(torch.zeros(8)), in_place), torch.randn(16, 8)
    assert not problems(Average(nn.Buffer(torch.zeros(1, 8)), in_place), reference, x)
    for shape, reason in (((1, 8), "wrong_logic"), ((4,), "no_counterpart")):
        kernel = Average(nn.Buffer(torch.zeros(shape)), skipped)
        assert problems(kernel, reference, x) == {"out:mean": reason}


def test_a_references_cache_is_no_result():
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(8).type_as(x).cos()
            return x * self.table

    reference = Cached()
    found = outcomes(lambda x: x * torch.arange(8.0).cos(), reference, torch.randn(4, 8))
    assert (found, reference.table) == ({"out": "pass"}, None)


def test_a_count_of_steps_starts_afresh_in_each_call():
    class Stepper:
        def __init__(self):
            self.steps, self.total = 0, torch.zeros(8)

        def __call__(self, x):
            self.steps += 1
            return self.total.add_(x) / self.steps

    kernel, reference = Stepper(), Stepper()
    assert not problems(kernel, reference, torch.randn(8))
    assert kernel.steps == reference.steps == 0


def test_entries_and_numbers_that_a_call_stores():
    def append(x, cache, fault=None):
        cache["k"] = torch.cat([cache["k"], x * (2 if fault == "k" else 1)])
        cache["all"].append(with_gradient_times(-3 if fault == "gradient" else 1, x))
        cache["length"] += 0 if fault == "length" else len(x)
        if fault != "new":
            cache["new"] = x.sum()

    cache = {"k": (old := randn(4, 8)), "all": [], "length": 4}
    args = randn(2, 8, grad=True), cache
    assert not problems(append, append, args)
    for fault, row in {
        "k": "out:cache.k",
        "length": "out:cache.length",
        "gradient": "grad:x",
        "new": "out:cache.new",
    }.items():
        found = rows_of(functools.partial(append, fault=fault), append, args)
        assert row in {each["tensor"] for each in found if each["status"] == "fail"}
    assert cache == {"k": old, "all": [], "length": 4}


def test_a_kernel_may_not_replace_what_the_reference_leaves():
    def kernel(cache):
        y, cache["k"] = cache["k"].sin(), cache["k"] * 2
        return y

    found = outcomes(kernel, lambda cache: cache["k"].sin(), ({"k": randn(8)},))
    assert found == {"out": "input_modified"}


def test_a_gradient_that_the_call_assigns():
    def by_hand(p, x, factor=2):
        p.grad = factor * p.detach() * x

    def by_autograd(p, x):
        (p * p * x).sum().backward()

    args = nn.Parameter(torch.randn(8)), torch.randn(8)
    for reference in (by_hand, by_autograd):
        assert outcomes(by_hand, reference, args) == {"out:p.grad": "pass"}
        assert problems(functools.partial(by_hand, factor=1), reference, args)
    assert not problems(by_autograd, by_hand, args)
    assert args[0].grad is None


@pytest.mark.slow
def test_an_optimizer_as_the_reference():
    p = nn.Parameter(torch.randn(64))
    optimizers = [torch.optim.SGD([p], 0.1, momentum) for momentum in (0.9, 0.9, 0.8)]
    p.grad = torch.randn(64)
    for each in optimizers:
        each.step()
    before = fingerprint(p)
    assert set(outcomes(optimizers[1].step, optimizers[0].step, ()).values()) == {"pass"}
    assert "wrong_logic" in outcomes(optimizers[2].step, optimizers[0].step, ()).values()
    assert fingerprint(p) == before


def test_float64_arguments():
    def op(x, scale, total, factor=1, updates=True):
        total.add_(x.detach().double().sum(0) * updates)
        return (x * with_gradient_times(factor, scale)).float()

    args = torch.randn(16, 8), randn(8, dtype=torch.float64, grad=True), torch.ones(8).double()
    assert outcomes(op, op, args) == dict.fromkeys(("out", "out:total", "grad:scale"), "pass")
    assert set(problems(functools.partial(op, factor=-3), op, args)) == {"grad:scale"}
    assert set(problems(functools.partial(op, updates=False), op, args)) == {"out:total"}

    def needs_all_digits(x, time):
        return x * (time % 1).float()

    args = torch.randn(8), torch.full((8,), 1e9 + 0.25, dtype=torch.float64)
    assert outcomes(lambda x, _: x / 4, needs_all_digits, args) == {"out": "pass"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_audited_with_autograd_off(mode):
    with mode():
        weight, table, x = nn.Parameter(torch.randn(8)), torch.randn(8), torch.randn(4, 8)
        own = table.clone()

        def kernel(x, factor):
            return x * with_gradient_times(factor, weight) * own

        for factor, expected in ((1, {}), (-3, {"grad:weight": "wrong_logic"})):
            call = functools.partial(kernel, factor=factor), lambda x: x * weight * table
            assert problems(*call, x) == expected
        assert not torch.is_grad_enabled()


def test_a_reference_that_needs_autograd_off():
    def step(p, change):
        p.sub_(change)

    args = nn.Parameter(torch.randn(8)), torch.randn(8)
    with torch.no_grad():
        assert outcomes(step, step, args) == {"out:p": "pass"}
        found = outcomes(torch.Tensor.sub_, torch.Tensor.sub_, args)
    assert found["grad:arg0"] == "no_reference_gradient"


def test_a_backward_that_looks_for_the_weights_again():
    model, x = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh()), torch.randn(16, 8)
    kernel = functools.partial(checkpoint, model, use_reentrant=False)
    assert not problems(kernel, model, x.requires_grad_(), vary="normal")


def test_a_view_of_a_weight_follows_it():
    weight = nn.Parameter(torch.ones(8, 8))
    turned, x = weight.t(), torch.randn(4, 8)

    def kernel(x):
        return x @ turned + 0 * weight.sum()

    assert not problems(kernel, lambda x: functional.linear(x, weight), x, vary="normal")


def test_a_kernels_weight_keeps_its_layout():
    class ColumnMajor(nn.Linear):
        def forward(self, x):
            return x @ self.weight.as_strided((8, 4), (4, 1)) + self.bias

    reference, kernel = nn.Linear(8, 4), ColumnMajor(8, 4)
    kernel.weight = nn.Parameter(torch.randn(8, 4).t())
    assert not problems(kernel, reference, torch.randn(16, 8))


def test_views_of_one_storage_stay_so():
    def shift(source, target):
        target.copy_(source.clone())

    def in_turn(source, target):
        for at in range(len(source)):
            target[at] = source[at]

    memory = randn(33)
    before = fingerprint(memory)
    args = memory[:-1], memory[1:]
    assert not failing_cases(shift, shift, args)
    assert outcomes(in_turn, shift, args)["out:target"] != "pass"
    assert fingerprint(memory) == before


def test_the_parts_of_a_packed_tensor_keep_their_distances_and_guards():
    def kernel(q, k, stray=False):
        assert k.data_ptr() - q.data_ptr() == 2 * 8
        assert q.untyped_storage() is k.untyped_storage()
        if stray:
            q.detach().as_strided((1,), (1,), 16).zero_()
        return q * k

    q, k, _ = randn(4, 24, grad=True).split(8, -1)
    assert outcomes(kernel, torch.mul, (q, k)) == dict.fromkeys(
        ("out", "grad:arg0", "grad:arg1"), "pass"
    )
    assert (
        outcomes(functools.partial(kernel, stray=True), torch.mul, (q, k))["out"] == "wrote_outside"
    )


def test_alignment_and_the_offset_in_the_storage_stay():
    def if_aligned(x):
        return x.sin() * (x.data_ptr() % 16 == 0)

    def from_the_start(x):
        return x.as_strided(x.shape, x.stride(), 0).sin()

    memory = randn(2**12)
    assert not problems(if_aligned, torch.sin, memory[8:])
    assert problems(if_aligned, torch.sin, memory[1:])
    assert not problems(from_the_start, torch.sin, memory[:16])
    assert problems(from_the_start, torch.sin, memory[2048:])


def test_memory_that_two_dtypes_share_gets_a_row():
    def op(x, bits):
        return x.sin(), bits + 1

    x = randn(16)
    assert problems(op, op, (x, x.view(torch.int16))) == {"memory:x": "not_as_given"}


def test_a_negated_view():
    def from_memory(x):
        return (
            x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride()).sin()
        )

    x = torch.randn(16, dtype=torch.complex64).conj().imag
    assert not failing_cases(torch.sin, torch.sin, x)
    assert problems(from_memory, torch.sin, x)


def test_lazy_modules_stay_lazy():
    def model():
        return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyBatchNorm1d())

    reference, other, x = model(), model(), torch.randn(32, 4)
    for kernel in (reference, other):
        found = outcomes(kernel, reference, x)
        assert set(found.values()) == {"pass"}
        assert {"grad:0.weight", "out:2.running_mean"} <= set(found)
    assert problems(lambda x: other(x * 2), reference, x)
    for each in (reference, other):
        assert type(each[0]) is nn.LazyLinear
        assert each(torch.randn(2, 5)).shape == (2, 8)


@pytest.mark.parametrize("ending", [None, RuntimeError, KeyboardInterrupt])
def test_all_is_put_back_however_the_call_ends(ending):
    model, scratch = nn.BatchNorm1d(8), torch.zeros(8)
    x = torch.randn(16, 8, requires_grad=True) * 2

    def kernel(x):
        scratch.add_(1).resize_(4)
        model.eval().note = x
        torch.manual_seed(1), random.seed(1), np.random.seed(1)  # noqa: NPY002
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.benchmark = True
        torch.use_deterministic_algorithms(True)
        if ending:
            raise ending
        return x.relu_()

    def state():
        numpys = np.random.get_state()[1].tolist()  # noqa: NPY002
        return (
            [
                fingerprint(each)
                for each in (x, scratch, *model.state_dict(keep_vars=True).values())
            ],
            [
                model.training,
                set(vars(model)),
                torch.get_rng_state().tolist(),
                random.getstate(),
                numpys,
            ],
            [torch.get_float32_matmul_precision(), torch.backends.mkldnn.matmul.fp32_precision],
            [torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()],
        )

    before = state()
    with pytest.raises(KeyboardInterrupt if ending is KeyboardInterrupt else AuditError):
        compare(kernel, lambda x: model(x.relu_()), x, vary=False)
    assert state() == before


def test_check_puts_the_random_state_back_too():
    def kernel(x):
        torch.manual_seed(1)
        return x.relu()

    before = torch.get_rng_state()
    ampcheck.check(kernel, "relu", backend="torch", places="cpu", dtypes="bf16", cases="normal")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_kernels_own_cache_is_still_caught():
    memory = {}

    def kernel(x):
        return memory.setdefault(x.shape, x.sin())

    assert outcomes(kernel, torch.sin, randn(8, 8)) != {"out": "pass"}


def test_also_in_an_op_that_has_state():
    class Stale(Average):
        def forward(self, x):
            self.last = getattr(self, "last", super().forward(x))
            return self.last

    kernel, reference = (kind(torch.zeros(8), assigned) for kind in (Stale, Average))
    assert set(problems(kernel, reference, torch.randn(16, 8))) == {"out"}


def test_an_example_past_the_limit_is_refused_before_anything_runs():
    def never(*_):
        pytest.fail("it ran")

    huge = torch.zeros(1, dtype=BF16).expand(2**20, 2**20)
    for reference, args in ((never, huge), (lambda x: never(huge), randn(1))):
        with pytest.raises(ValueError, match=r"1,099,511,627,776\. That is over the limit of 67,"):
            compare(never, reference, args)
    with pytest.raises(ValueError, match="the reference returns 4,096 elements"):
        compare(never, lambda x: x.outer(x), randn(64), max_elements=1000)


def test_equal_weights_are_paired_by_their_numbers():
    class Stack(nn.Module):
        def __init__(self, name, order):
            super().__init__()
            self.names = [f"{name}{at}" for at in range(40)]
            for at in order:
                setattr(self, self.names[at], nn.Parameter(torch.zeros(2)))

        def forward(self, x):
            return torch.stack([x * at + getattr(self, name) for at, name in enumerate(self.names)])

    kernel, reference = Stack("beta", range(40)[::-1]), Stack("bias", range(40))
    assert not problems(kernel, reference, torch.randn(2))
    assert not problems(copy.deepcopy(reference), reference, torch.randn(2))


def test_numbers_and_host_results_go_to_the_examples_device():
    """The meta device stands in for a GPU."""
    found = _outputs((3, {"lengths": torch.ones(2)}), torch.device("meta"), moves=True)
    assert [found[0].device.type, found[1]["lengths"].device.type] == ["meta", "meta"]
    assert _outputs(torch.ones(2), torch.device("meta"), moves=False).is_cpu


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")
def test_numbers_and_host_tensors_beside_those_on_a_gpu():
    def op(x, lengths):
        assert lengths.is_cpu
        return x[: lengths[0]].sin(), 3, lengths + 1

    found = outcomes(op, op, (torch.randn(8, device="cuda"), torch.tensor([5])))
    assert found == dict.fromkeys(("out", "out:1", "out:2"), "pass")


def test_two_optimizers_with_parameters_of_their_own():
    def optimizer(rate):
        p = nn.Parameter(torch.linspace(-1, 1, 16).sin())
        p.grad = torch.randn(16)
        return torch.optim.SGD([p], rate)

    assert set(outcomes(optimizer(0.1).step, optimizer(0.1).step, ()).values()) == {"pass"}
    assert set(outcomes(optimizer(5).step, optimizer(0.1).step, ()).values()) == {"wrong_logic"}


def test_an_output_that_the_reference_resizes():
    def into(x, out):
        torch.mul(x, 2, out=out)

    args = torch.randn(8), torch.empty(0)
    assert problems(lambda x, out: None, into, args) == {"out:out": "wrong_shape"}
    assert args[1].shape == (0,)


def test_a_kernels_frozen_weight_and_its_hooks():
    reference, x = nn.Linear(8, 8), torch.randn(4, 8)
    frozen, hooked = copy.deepcopy(reference), copy.deepcopy(reference)
    frozen.weight.requires_grad_(False)
    assert problems(frozen, reference, x) == {"grad:weight": "no_counterpart"}
    hooked.weight.register_hook(lambda gradient: -3 * gradient)
    assert problems(hooked, reference, x) == {"grad:weight": "wrong_logic"}
    assert not problems(hooked, hooked, x)


def test_a_modules_position_and_a_frozen_scale():
    class Cache(nn.Module):
        def __init__(self, step=4, scale=0.25):
            super().__init__()
            self.position, self.step = 0, step
            self.scale = nn.Parameter(torch.tensor(scale), False)

        def forward(self, x):
            self.position += self.step
            return x * self.scale

    x = torch.randn(8)
    assert not problems(Cache(), Cache(), x)
    assert problems(Cache(step=1), Cache(), x) == {"out:position": "not_exact"}
    assert problems(Cache(scale=0.5), Cache(), x) == {"out": "wrong_logic"}


def test_a_count_of_steps_is_put_back_and_a_count_of_calls_is_not():
    def stepper():
        steps = 0

        def step(x):
            nonlocal steps
            steps += 1
            return x / steps

        return step

    kernel, reference, calls = stepper(), stepper(), collections.Counter()
    assert not problems(kernel, reference, x := torch.randn(8))
    assert torch.equal(kernel(x), x)
    assert torch.equal(reference(x), x)
    assert not problems(torch.sin, lambda x: calls.update("a") or x.sin(), x)
    assert calls["a"] > 1


def test_state_that_backward_writes_gets_a_row():
    def op(x, largest):
        y = x * 2
        if y.requires_grad:
            y.register_hook(
                lambda gradient: largest.copy_(gradient.abs().max()) * gradient / largest
            )
        return y

    args = torch.randn(8, requires_grad=True), torch.zeros(())
    assert problems(op, op, args) == {"out:largest": "no_counterpart"}
    assert args[1] == 0


def test_what_hangs_on_a_result():
    def scaled(x, factor=1):
        y = x * 2
        y.scale = x.abs().amax() * factor
        return y, np.arange(3) * factor, (x * factor for _ in range(1))

    found = problems(functools.partial(scaled, factor=9), scaled, torch.randn(8))
    assert set(found) == {"out:0.1.scale", "out:1", "out:2.0"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_kernel_in_torchscript():
    reference, x = nn.Linear(8, 8), torch.randn(4, 8)
    for kernel in (reference, nn.Linear(8, 8)):
        found = outcomes(torch.jit.script(kernel), reference, x)
        assert found == dict.fromkeys(("out", "grad:weight", "grad:bias"), "pass")


def test_a_copy_of_a_module_that_caches_what_it_derives():
    class Doubled(nn.Linear):
        twice = functools.cached_property(lambda self: 2 * self.weight.detach())

        def forward(self, x):
            return x @ self.twice + self.bias

    reference = Doubled(8, 8)
    assert not problems(copy.deepcopy(reference), reference, torch.randn(4, 8))


def test_a_generator_and_a_tensors_method():
    generator, w = torch.Generator().manual_seed(0), torch.randn(8)
    before = generator.get_state()
    assert not problems(lambda x: x * w + 0 * torch.rand(8, generator=generator), w.mul, w + 1)
    assert torch.equal(generator.get_state(), before)
