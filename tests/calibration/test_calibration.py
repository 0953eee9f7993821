"""The quick part of the calibration: one seed, and the ops that are cheap to run."""

import pytest
from calibrate import alarms
from cause_labels import CAUSES, label_of
from causes import named_causes
from correct_kernels import CORRECT
from faulty_kernels import FAULTY

QUICK = ["sum", "mean", "var", "max", "softmax", "rms_norm", "dot", "gelu", "embedding", "linspace"]


def test_the_corpus_is_large_and_each_kernel_is_its_own():
    assert len({(kernel.op, kernel.name) for kernel in FAULTY}) == len(FAULTY) >= 60
    assert len({(kernel.op, kernel.name) for kernel in CORRECT}) == len(CORRECT) >= 30


@pytest.mark.parametrize("op", QUICK)
@pytest.mark.slow
def test_faults_are_caught_and_correct_kernels_are_not(op):
    found = alarms([kernel for kernel in FAULTY + CORRECT if kernel.op == op], seed=0)
    for kernel, seen in found.items():
        statuses = {status for status, _ in seen}
        if kernel in FAULTY:
            assert statuses & {"warn", "fail"}, kernel.name
        else:
            assert "fail" not in statuses, (kernel.name, seen)
            assert ("warn", True) not in seen, (kernel.name, seen)
    assert found


def test_every_faulty_kernel_has_one_cause():
    assert sorted(CAUSES) == sorted(kernel.name for kernel in FAULTY)


@pytest.mark.parametrize("op", ["mean", "var", "sigmoid", "expm1", "embedding", "rms_norm"])
@pytest.mark.slow
def test_causes_are_named(op):
    found = named_causes([kernel for kernel in FAULTY if kernel.op == op], seed=0)
    named = {kernel.name: label_of(causes) for kernel, causes in found}
    assert named == {kernel.name: CAUSES[kernel.name] for kernel in FAULTY if kernel.op == op}
