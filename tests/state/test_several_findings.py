"""A row has all its findings, and what is left out has a row."""

import json
import pickle

import numpy as np
import pytest

import ampcheck
from ampcheck._audit.state import _worst_tuning
from ampcheck._errors import is_device_fault
from ampcheck._results import Finding, Reason, Result, Status, Verdict
from ampcheck._results.file import as_row, dumps, results_from
from ampcheck._results.findings import region_of

pytestmark = pytest.mark.filterwarnings("error::ampcheck.AuditWarning")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def x(torch):
    return torch.randn(8, 32, generator=torch.Generator().manual_seed(0)).bfloat16()


def failure(*args, **options):
    with pytest.raises(ampcheck.AuditError) as caught:
        ampcheck.compare(*args, **options)
    return caught.value


def reasons(row):
    return [each["reason"] for each in row["findings"] if each["status"]]


def test_the_worst_finding_decides_in_any_order():
    findings = [
        Finding.of(Reason.RACE, "A race."),
        Finding.of(Reason.INPUT_MODIFIED, tensors=("x", "{y}")),
        Finding(Reason.LAYOUT_IGNORED),
        Finding(Reason.OVER_BUDGET, region=region_of({0: [range(2, 5)]}, 2)),
    ]
    for verdict in (Verdict(tuple(findings)), Verdict(tuple(findings[::-1]))):
        assert (verdict.status, verdict.reason) == ("fail", "input_modified")
        assert (verdict.behind, verdict.caveats) == (("over_budget", "race"), ("layout_ignored",))
        assert verdict.detail == (
            "The kernel changed x, {y}. Also over_budget: More error than rounding explains. The "
            "error is in rows 2 to 4. Also race: A race. "
            "The library has no layouts: it ran contiguous."
        )
        row = as_row(Result("op", "case", "torch", "cpu", "bf16", "out", verdict))
        assert as_row(results_from([json.loads(dumps(row))])[0]) == row


def test_a_plugins_own_reason_keeps_its_status_between_processes():
    sent = Verdict.of(Reason.of("no_licence", Status.SKIPPED), "Buy one.")
    got = pickle.loads(pickle.dumps(sent))
    assert (got.status, got.reason, got.detail) == ("skipped", "no_licence", "Buy one.")


def tripling(torch, factor):
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 3)
        backward = staticmethod(lambda _, g: g.mul_(factor))

    return Triple.apply


def test_a_backward_that_overwrites_its_cotangent_is_still_judged(torch, x):
    args = [x.requires_grad_()]
    right, wrong = (failure(tripling(torch, n), lambda x: x * 3, args, vary=False) for n in (3, 6))
    assert reasons(right.results[1]) == ["input_modified"]
    assert reasons(wrong.results[1]) == ["input_modified", "over_budget"]
    assert "the right result times 2" in str(wrong)
    assert "over_budget" not in str(right)


def test_an_overwritten_input_hides_neither_the_dtype_nor_state(torch, x):
    out = torch.empty(x.shape)

    def kernel(x):
        out.copy_(x * 2)
        x.zero_()
        return out

    (row,) = failure(kernel, lambda x: x * 2, [x], vary=False).results
    assert reasons(row) == ["input_modified", "wrong_dtype", "output_overwritten"]


def test_a_write_outside_hides_no_overwritten_input(torch, x):
    def kernel(x):
        out = x * 2
        x.as_strided([x.numel() + 1], [1]).zero_()
        return out

    (row,) = failure(kernel, lambda x: x * 2, [x], vary=False).results
    assert reasons(row) == ["wrote_outside", "input_modified"]


def only_dense(error):
    def function(x):
        if not x.is_contiguous():
            raise error
        return x * 2

    return function


def test_a_variation_that_the_reference_refuses_has_a_quiet_row(x):
    reference = only_dense(ValueError("not dense"))
    rows = ampcheck.compare(lambda x: x * 2, reference, [x], strict=True)
    (row,) = (row for row in rows if row["case"] == "transposed")
    assert (row["status"], row["reason"]) == ("skipped", "reference_raised")
    assert "ValueError: not dense" in row["detail"]
    with pytest.raises(ValueError, match="the reference raises"):
        ampcheck.compare(lambda x: x * 2, reference, [x], vary="transposed")


def test_a_variation_on_which_the_reference_overflows_has_a_quiet_row(x):
    rows = ampcheck.compare(lambda x: x.exp(), lambda x: x.exp(), [x.half()], strict=True)
    assert ("skipped", "reference_unsound") in {(row["status"], row["reason"]) for row in rows}


def test_a_device_fault_on_a_variation_is_an_error(torch, x):
    faulty = only_dense(RuntimeError("CUDA error: an illegal memory access was encountered"))
    starved = only_dense(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"))
    for kernel, reference, reason in (
        (faulty, lambda x: x * 2, "device_fault"),
        (lambda x: x * 2, faulty, "device_fault"),
        (lambda x: x * 2, starved, "out_of_memory"),
    ):
        (row,) = failure(kernel, reference, [x], vary="transposed").results
        assert (row["status"], row["reason"]) == ("error", reason)


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("AcceleratorError", "anything", True),
        ("RuntimeError", "illegal memory access", True),
        ("RuntimeError", "CUDA error: device-side assert triggered", True),
        ("RuntimeError", "Triton Error [CUDA]: misaligned address", True),
        ("CUDADriverError", "CUDA_ERROR_ILLEGAL_INSTRUCTION: an illegal instruction", True),
        ("CUDARuntimeError", "cudaErrorLaunchFailure: unspecified launch failure", True),
        ("RuntimeError", "x must be a contiguous CUDA tensor", False),
        ("OutOfResources", "out of resource: shared memory, Required: 2, Hardware limit: 1", False),
    ],
)
def test_device_faults_are_told_from_refusals(name, message, expected):
    error, wrapper = type(name, (RuntimeError,), {})(message), ValueError("misaligned address")
    assert not is_device_fault(wrapper)
    wrapper.__cause__ = error
    assert is_device_fault(error) == is_device_fault(wrapper) == expected


def test_a_run_of_only_blind_rows_is_not_green(cli):
    cli.write("k.py", "def zeros(x):\n    return x * 0\n")
    cli.write(
        "s.yaml",
        """
        op: sin
        dtypes: fp16
        tolerance: {forward: {atol: 1}}
        cases: [{name: a, inputs: {x: {shape: [64]}}, gradients: []}]
        """,
    )
    words = "run", "s.yaml", "--kernel", "k.py:zeros", "--place", "cpu"
    ran = cli(*words)
    assert (ran.code, "Every row is blind" in ran.said) == (3, True)
    assert cli(*words, "--strict").code == 3
    assert cli("report", *words[1:], "--update-baseline").code == 3
    # Another shard may have the sharp rows, so only their union is held to it.
    assert cli(*words, "--shard", "1/1", "--json", "one.json").code == 0
    assert cli("report", "--from", "one.json").code == 3
    zeros = np.zeros(8, np.float16)
    with pytest.raises(ampcheck.AuditError, match="Every row is blind"):
        ampcheck.assert_accurate(zeros, "sin", zeros)


def test_the_message_has_the_faults_of_every_row(torch, x):
    def kernel(x):
        out = x * (2 if x.is_contiguous() else 3)
        return out.float() if x.is_contiguous() else out

    said = str(failure(kernel, lambda x: x * 2, [x]))
    assert "fail: out: The dtype is float32" in said
    assert "Also wrong_logic, in " in said


def test_what_may_be_overwritten_is_still_judged(torch, x):
    def compared(kernel, names):
        args = [x.clone().requires_grad_()]
        return ampcheck.compare(kernel, lambda x: x * 3, args, may_overwrite=names, vary=False)

    for kernel, names in ((tripling(torch, 3), ["cotangents"]), (lambda x: x.mul_(3), ["x"])):
        rows = compared(kernel, names)
        assert [(row["findings"], row["deterministic"]) for row in rows] == [([], True)] * 2
    wrong = ["wrong_logic", "over_budget"]
    for factor, names, expected in ((6, ["cotangents"], wrong), (3, ["x"], ["input_modified"])):
        with pytest.raises(ampcheck.AuditError) as caught:
            compared(tripling(torch, factor), names)
        assert reasons(caught.value.results[1]) == expected


def test_one_autotune_configurations_fault_hides_no_others():
    stray = Verdict.of(Reason.READ_OUTSIDE, "It reads outside x.")
    each = {"a": Verdict.of(Reason.OVER_BUDGET), "b": stray, "c": Verdict.of(Reason.STEPWISE)}
    assert _worst_tuning(each).reasons == ["read_outside", "over_budget"]
