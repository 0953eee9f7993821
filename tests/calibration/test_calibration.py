"""The quick part of the calibration: one seed, and the ops that are cheap to run."""

import pytest
from calibrate import alarms
from correct_kernels import CORRECT
from faulty_kernels import FAULTY

QUICK = ["sum", "mean", "var", "max", "softmax", "rms_norm", "dot", "gelu", "embedding", "linspace"]


def test_the_corpus_is_large_and_each_kernel_is_its_own():
    assert len({(kernel.op, kernel.name) for kernel in FAULTY}) == len(FAULTY) >= 60
    assert len({(kernel.op, kernel.name) for kernel in CORRECT}) == len(CORRECT) >= 30


@pytest.mark.parametrize("op", QUICK)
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
