import re
import shlex

import pytest
import torch
from reported import Call, bugs_in, is_as_described, randn
from score import failing, judged
from torch import nn

import ampcheck

SHIPPED = bugs_in("shipped")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def said(rows, name):
    return next(row["detail"] for row in rows if row["tensor"] == f"input:{name}")


def advice(text):
    """The option that a message offers, as keywords."""
    return eval(f"dict({re.search(r'pass `(.*?)`', text)[1]})")


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_bug_is_found_once_replays_and_can_be_excluded(name):
    assert is_as_described(SHIPPED[name])
    reference, faulty, fixed, example, _ = SHIPPED[name].parts()
    assert judged(fixed, reference, example)[1] == ""
    rows, text = judged(faulty, reference, example)
    (case,) = failing(rows)
    assert len(re.findall("^fail:", text, re.MULTILINE)) == 1
    again, _ = judged(faulty, reference, example, vary=case)
    assert [row["rel_l2"] for row in again] == [x["rel_l2"] for x in rows if x["case"] == case]
    assert failing(again) == [case]
    assert not failing(judged(faulty, reference, example, **advice(text))[0])


@pytest.mark.slow
def test_a_failure_says_what_it_needs():
    reference, faulty, _, example, _ = SHIPPED["ragged_width"].parts()
    rows, text = judged(faulty, reference, example)
    assert "It fails when dim 1 of a is 33; passes at 32." in text
    assert "pass `assume=lambda a: a.shape[1] % 32 == 0`" in text
    assert judged(faulty, reference, example)[0] == rows
    assert not failing(judged(faulty, reference, example, vary=False)[0])


@pytest.mark.slow
def test_two_bugs_are_both_found():
    def reference(x, twice=False):
        return x * (1 + twice)

    def kernel(x, twice=False):
        return x * (len(x) > 1)

    _, text = judged(kernel, reference, Call(randn(8, 16)))
    assert "fails when twice is True" in text
    assert "fails when dim 0 of x is 1; passes at 2" in text


def test_a_branch_of_the_launcher():
    def kernel(x):
        return x.sin() * (1 if x.shape[1] != 3000 else 2)

    assert "fails when dim 1 of arg0 is 3000" in judged(kernel, torch.sin, Call(randn(4, 64)))[1]


class Norm(nn.Module):
    def __init__(self, width, counted=lambda n: n):
        super().__init__()
        self.weight, self.width, self.counted = nn.Parameter(torch.ones(width)), width, counted

    def forward(self, x):
        return (
            x * (x.square().sum(-1, True) / self.counted(self.width) + 1e-6).rsqrt() * self.weight
        )


@pytest.mark.slow
def test_a_dimension_of_a_modules_parameters():
    reference, example = nn.RMSNorm(16, 1e-6), Call(torch.randn(4, 16))
    assert judged(Norm(16), reference, example)[1] == ""
    assert (
        "fails when dim 1 of x is 1;"
        in judged(Norm(16, lambda n: n + n % 2), reference, example)[1]
    )
    assert (reference.weight.shape, reference.normalized_shape) == ((16,), (16,))


@pytest.mark.slow
def test_code_that_was_made_for_one_length_is_no_fault():
    class Derived(Norm):
        def forward(self, x):
            return x * (x.square().sum(-1, True) * self.inverse + 1e-6).rsqrt() * self.weight

    width, module = 16, Derived(16)
    module.inverse = 1 / 16
    for kernel, reference, why in [
        (lambda x: x.sum(1) / width, lambda x: x.mean(1), "calls the kernel has it in a variable"),
        (lambda x: x.view(-1, width).sum(1), lambda x: x.sum(1), "has it in a variable"),
        (lambda x: x / x.shape[1] ** 0.5, lambda x: x * 0.25, "the reference has a number"),
        (module, nn.RMSNorm(16, 1e-6), "numbers of its own"),
    ]:
        rows, text = judged(kernel, reference, Call(torch.randn(3, 16)))
        assert text == ""
        assert re.search(f"dim 1 stayed 16, since .*{why}", said(rows, "x"))


def test_a_refusal_is_reported_with_the_line_that_states_it():
    def kernel(x):
        assert x.shape[1] % 16 == 0
        return x.sin()

    example = Call(randn(4, 64))
    rows, text = judged(kernel, lambda x: x.sin(), example)
    assert not failing(rows)
    assert "It refuses when dim 1 of x is 65." in text
    assert judged(kernel, lambda x: x.sin(), example, strict=True, **advice(text))[1] == ""


def test_a_limit_on_the_length_is_only_in_the_arguments_row():
    def kernel(x):
        assert x.shape[1] <= 2**16
        return x.sin()

    rows, text = judged(kernel, lambda x: x.sin(), Call(randn(4, 64)), strict=True)
    assert text == ""
    assert "the kernel refuses where dim 1 is 69631" in said(rows, "x")


def test_the_kernel_gets_nothing_outside_the_contract():
    def holds(x, weight):
        return x.shape[0] % 4 == 0 and x.is_contiguous() and not x.isnan().any()

    def kernel(x, weight, scale=1.0):
        seen.add((holds(x, weight), tuple(weight.tolist()), scale, len(x)))
        return x * weight * scale

    seen, weight = set(), torch.ones(8)
    options = {"keep": ["weight", "scale"], "assume": holds}
    rows, _ = judged(
        kernel,
        lambda x, weight, scale=1.0: x * weight * scale,
        Call(torch.randn(8, 8), weight),
        **options,
    )
    assert {each[:3] for each in seen} == {(True, (1,) * 8, 1)}
    assert len({each[3] for each in seen}) > 2
    assert {"transposed", "nan"} <= {row["case"] for row in rows if row["reason"] == "excluded"}
    assert "`keep` names it" in said(rows, "weight")


@pytest.mark.slow
def test_each_argument_says_what_was_covered():
    def reference(x, index, hint=True, scale=2.0):
        return x[index] * scale

    rows, _ = judged(reference, reference, Call(randn(8, 16), torch.tensor([1, 5])))
    assert re.search(r"dim 0 was [\d, ]*\b9\b.*; dim 1 was 1, ", said(rows, "x"))
    assert "index has the first and the last index" in said(rows, "index")
    assert "Varied: scale is 1.25" in said(rows, "scale")
    assert "Not varied: the reference gives no other result" in said(rows, "hint")
    rows, _ = judged(lambda x: -x.sin(), lambda x: x.sin(), Call(randn(8)))
    assert "there was no search, since the example has to pass first" in said(rows, "x")


@pytest.mark.slow
def test_effort():
    def cases(effort):
        rows, _ = judged(torch.mul, torch.mul, Call(randn(4, 8), randn(4, 8)), effort=effort)
        return len({row["case"] for row in rows if "=" in row["case"]})

    assert cases(0) == 0 < 2 * cases(1) < cases(2)


def test_a_loop_over_a_very_long_axis_is_cut_off():
    def kernel(x):
        lengths.append(len(x))
        return torch.stack([row.sin() for row in x])

    lengths = []
    rows, text = judged(kernel, lambda x: x.sin(), Call(randn(4, 4)), effort=0.5)
    assert (text, max(lengths)) == ("", 69631)
    assert "69631;" not in said(rows, "x")


def test_a_weight_for_one_head_is_not_taken_for_a_broadcast():
    def kernel(x, weight):
        shapes.add((x.shape[2], len(weight)))
        return x * weight

    shapes = set()
    judged(kernel, lambda x, weight: x * weight, Call(randn(1, 8, 1, 16), randn(1, 16)), effort=0.3)
    assert (2, 2) in shapes
    assert all(heads == rows for heads, rows in shapes)


def test_an_index_that_is_none_gets_no_plain_number():
    def reference(x, rows=None):
        return 2 * (x if rows is None else x[rows])

    def kernel(x, rows=None):
        given.append(rows)
        return reference(x, rows)

    given = []
    judged(kernel, reference, Call(randn(16, 8)), effort=0.3)
    assert set(given) == {None}


def test_a_kernel_that_makes_a_square_of_an_axis_never_gets_the_longest():
    def kernel(x):
        lengths.append(n := x.shape[-1])
        assert len(str(n)) < 5, "this would take gigabytes"  # a number here would be tried
        return (x.float() @ torch.ones(n, n).triu()).to(x.dtype)

    lengths = []
    rows, _ = judged(kernel, lambda x: x.float().cumsum(-1).to(x.dtype), Call(randn(4, 8)))
    assert max(lengths) == 4607
    assert "1025" in said(rows, "x")


def test_nor_does_one_whose_backward_alone_makes_it():
    class Cumsum(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.float().cumsum(-1).to(x.dtype))

        @staticmethod
        def backward(_, dy):
            lengths.append(n := dy.shape[-1])
            assert len(str(n)) < 5, "this would take gigabytes"
            return (dy.float() @ torch.ones(n, n).tril()).to(dy.dtype)

    lengths, example = [], Call(randn(4, 8, grad=True))
    rows, _ = judged(Cumsum.apply, lambda x: x.float().cumsum(-1).to(x.dtype), example)
    assert max(lengths) == 4607
    assert "1025" in said(rows, "x")
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.slow
def test_a_kernel_that_is_loaded_on_first_use_gets_the_same_search_each_time():
    loaded, source = {}, "def blocks(x): return x[:, :777].float().sum(1).to(x.dtype)"

    def kernel(x):
        if not loaded:
            exec(source, loaded)
        return loaded["blocks"](x) if x.shape[1] < 800 else reference(x)

    def reference(x):
        return x.float().sum(1).to(x.dtype)

    example = Call(randn(4, 8))
    first, second = ([row["case"] for row in judged(kernel, reference, example)[0]] for _ in "12")
    assert first == second
    assert "x.shape[0]=1,x.shape[1]=778" in first


def test_a_case_replays_with_any_number_for_an_option():
    def reference(x, shift=2):
        return x.roll(shift, 1)

    def kernel(x, shift=2):
        return x.roll(min(shift, 20), 1)

    example = Call(randn(4, 64))
    assert failing(judged(kernel, reference, example, vary="shift=21")[0]) == ["shift=21"]
    assert not failing(judged(kernel, reference, example, vary="shift=20")[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep": "y"}, "keep: unknown argument 'y'"),
        ({"assume": "x > 0"}, "must be a function"),
        ({"assume": lambda x: len(x) == 3}, "false for the example itself"),
        ({"assume": lambda x, y: True}, "fails on the example: TypeError"),
        ({"effort": -1}, "a number from 0 up"),
        ({"vary": "x.shape[7]=1"}, r"It can vary x\.shape\[0\]"),
        ({"vary": "x.shape[0]=0"}, "no result for the case"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(ValueError, match=words):
        ampcheck.compare(lambda x: x.sin(), lambda x: x.sin(), randn(8), **options)


@pytest.mark.slow
def test_problem_files(cli):
    def model(name, body):
        return (
            f"import torch\nclass {name}(torch.nn.Module):\n def forward(self, x): return {body}\n"
        )

    inputs = "def get_inputs(): return [torch.randn(4, 64)]\ndef get_init_inputs(): return []\n"
    files = (
        cli.write("problem.py", model("Model", "x.sum(1)") + inputs),
        cli.write("solution.py", model("ModelNew", "x[:, : max(x.shape[1] // 32, 1) * 32].sum(1)")),
    )
    ran = cli("compare", *files, "--json", "results.json")
    (row,) = (each for each in ran.rows.values() if each["status"] == "fail")
    assert ran.code == 1
    assert "fails when dim 1 of x is 33; passes at 32" in row["detail"]
    assert cli(*shlex.split(row["command"])[1:]).code == 1
    assert cli("compare", *files, *shlex.split(row["detail"].split("`")[1])).code == 0
    assert cli("compare", *files, "--assume", "x.shape[").code == 2


@pytest.mark.slow
@pytest.mark.parametrize("key", ["reference", "torch_reference"])
def test_a_spec_gets_sizes_indices_and_attributes(cli, key):
    cli.write(
        "ops.py",
        "def reference(x, index, negated=False): return (-x if negated else x)[index]\n"
        "def kernel(x, index, negated=False):\n"
        "    assert 0 <= index.min() and index.max() < len(x)\n"
        "    return x[index] * (x.shape[1] != 1)\n",
    )
    spec = cli.write(
        "take.yaml",
        f"op: take\n{key}: ops.py:reference\nkernel: ops.py:kernel\ndtypes: [bf16]\nplaces: [cpu]\n"
        "cases:\n- name: first\n  search: true\n  gradients: []\n"
        "  inputs: {x: {shape: [8, 16]}, index: {shape: [4], integers: [0, 8]}}\n",
    )
    ran = cli("run", spec, "--backend", "torch", "--json", "results.json")
    failed = {row["case"] for row in ran.rows.values() if row["status"] != "pass"}
    assert {"first:x.shape[1]=1", "first:negated=True"} <= failed
    assert [case for case in failed if not re.search(r"x\.shape\[1\]=1\b|negated", case)] == []
    assert "first:x.shape[0]=1" in {row["case"] for row in ran.rows.values()}
    command = next(x["command"] for x in ran.rows.values() if x["case"] == "first:negated=True")
    assert cli(*shlex.split(command)[1:]).code == 1


def _ctc(logits, labels, frames, lengths):
    return nn.functional.ctc_loss(logits.log_softmax(-1), labels, frames, lengths)


def _sparse(indices, values, x):
    return torch.sparse_coo_tensor(indices, values, (len(x),)).to_dense() * x


@pytest.mark.slow
@pytest.mark.parametrize("op", [_ctc, _sparse])
def test_an_op_that_trusts_its_indices_gets_none_out_of_range(op):
    def kernel(*args):
        ends.append(int(args[op is _ctc].max()) - args[0 if op is _ctc else 2].shape[-1])
        return op(*args)

    lengths = torch.full((2,), 8), torch.full((2,), 3)
    ctc = Call(torch.randn(8, 2, 16, requires_grad=True), torch.randint(1, 16, (2, 3)), *lengths)
    sparse = Call(torch.tensor([[3, 15, 7, 9]]), torch.randn(4), torch.randn(16))
    ends = []
    rows, _ = judged(kernel, op, ctc if op is _ctc else sparse, effort=0.5)
    assert any("=" in row["case"] for row in rows)
    assert max(ends) < 0


@pytest.mark.slow
def test_attention_in_16_bits_reads_its_keys_and_values():
    def kernel(q, k, v):
        whole = slice(max(k.shape[2] // 16, 1) * 16)
        return reference(q, k[:, :, whole], v[:, :, whole])

    def reference(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v)

    rows, text = judged(kernel, reference, Call(*(randn(1, 2, 32, 16) for _ in "qkv")))
    assert failing(rows)
    assert ".shape[2] % 16 == 0" in text


def test_assume_gets_an_option_that_was_left_out():
    def reference(x, twice=False):
        return x * (1 + twice)

    def kernel(x, twice=False):
        return x * 1

    rows, _ = judged(kernel, reference, Call(randn(8)))
    assert [row for row in rows if "kwargs" in (row["command"] or "")] == []
    assert failing(rows)
    assert judged(kernel, reference, Call(randn(8)), assume=lambda x, twice: not twice)[1] == ""


@pytest.mark.slow
def test_terms_that_cancel_only_in_the_reference_are_no_fault():
    def kernel(x):
        return (x.float().cumsum(1) * 0.1)[:, -1] - (x[:, 0].float() / 10)

    def reference(x):
        return x[:, 1:].float().sum(1) / 10

    def biased(x):
        return kernel(x) + 1e-4 * (x.shape[1] == 1)

    example, options = Call(torch.randn(64, 8)), {"assume": lambda x: x.isfinite().all()}
    assert failing(judged(kernel, reference, example, vary="x.shape[1]=1")[0])
    assert not failing(judged(kernel, reference, example, **options)[0])
    assert failing(judged(biased, reference, example, **options)[0])


@pytest.mark.slow
def test_a_long_path_that_drops_its_tail():
    def kernel(x):
        squares, n = x.float() ** 2, x.shape[1]
        return (squares[:, : n // 256 * 256 if n > 4096 else n].sum(1) / n).to(x.dtype)

    rows, _ = judged(kernel, lambda x: (x.float() ** 2).mean(1).to(x.dtype), Call(randn(8, 64)))
    (case,) = failing(rows)
    assert int(case.rpartition("=")[2]) > 4096


@pytest.mark.slow
def test_an_attribute_that_the_kernel_has_and_forgets():
    class Forgets(nn.LeakyReLU):
        def forward(self, x):
            return nn.functional.leaky_relu(x)

    class Derives(nn.LeakyReLU):
        def __init__(self):
            super().__init__()
            self.slopes = torch.tensor(self.negative_slope)

        def forward(self, x):
            return torch.where(x > 0, x, x * self.slopes)

    example = Call(torch.randn(64))
    (case,) = failing(judged(Forgets(), nn.LeakyReLU(), example)[0])
    assert "negative_slope=" in case
    assert not failing(judged(Derives(), nn.LeakyReLU(), example)[0])


@pytest.mark.slow
def test_a_size_that_only_saves_cost_is_not_blamed():
    def kernel(x):
        return x.mean(1) * (1 + (x.shape[1] > 40_000))

    _, text = judged(kernel, lambda x: x.mean(1), Call(torch.rand(32, 64)))
    assert "It fails when dim 1 of x is 40001; passes at 40000." in text
    assert "assume=lambda x: x.shape[1] <= 40000" in text


@pytest.mark.slow
def test_advice_is_a_rule_for_a_size_where_there_is_one_and_adds_to_an_assumption():
    def kernel(x):  # the padding is 0, where it should be -inf
        padded = nn.functional.pad(x.float(), (0, -x.shape[1] % 16))
        return (x.float() - padded.amax(1, True)).to(x.dtype)

    def reference(x):
        return (x.float() - x.float().amax(1, True)).to(x.dtype)

    _, text = judged(kernel, reference, Call(randn(4, 64)), assume=lambda x: x.shape[1] > 30)
    assert "assume=lambda x: (YOUR CONDITION) and x.shape[1] % 16 == 0" in text


def test_a_mended_scalar_passes_its_replay():
    def loss(x):
        return x.float().square().mean().to(x.dtype)

    (row,), text = judged(loss, loss, Call(randn(4, 8)), vary="x.shape[1]=3")
    assert (row["status"], text) == ("pass", "")


def test_an_inf_beside_a_nan_of_the_reference_may_be_a_nan():
    def reference(x):
        return (-x).softmax(-1), (-x).logsumexp(-1)

    def kernel(x):
        top = (-x).amax(-1, True)
        return (-x).softmax(-1), top[:, 0] + (-x - top).exp().sum(-1).log()

    example = Call(torch.randn(4, 8))
    assert not failing(judged(kernel, reference, example, vary="minus_inf")[0])
    alone = lambda x: kernel(x)[1], lambda x: reference(x)[1]
    assert failing(judged(*alone, example, vary="minus_inf")[0])
