"""Imitations of reported kernel bugs: how one is written, and a check of each in plain PyTorch.

python tests/search/reported.py MODULE
"""

import copy
import functools
import importlib
import inspect
import sys
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves


class Call:
    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs


@dataclass(frozen=True)
class Bug:
    source: str
    about: str
    make: object

    def parts(self):
        """The reference, the faulty and the fixed kernel, the example and the trigger."""
        torch.manual_seed(0)
        reference, kernel, *calls = self.make()
        calls = (x if isinstance(x, Call) else Call(*x) for x in calls)
        return reference, _version(kernel, True), _version(kernel, False), *calls


def bug(source, about):
    return functools.partial(Bug, source, about)


def bugs_in(module):
    found = vars(importlib.import_module(module)).items()
    return {name: each for name, each in found if isinstance(each, Bug)}


def randn(*shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def _version(kernel, faulty):
    """The kernel without its switch, which a search would otherwise take for an option."""

    def version(*args, **kwargs):
        return kernel(*args, **kwargs, faulty=faulty)

    own = inspect.signature(kernel).parameters
    version.__signature__ = inspect.Signature([x for name, x in own.items() if name != "faulty"])
    return version


def results(function, call):
    """The outputs, the arguments afterwards, and the gradients under seeded cotangents."""
    call = copy.deepcopy(call)
    inputs = [x for x in tree_leaves([call.args, call.kwargs]) if torch.is_tensor(x)]
    found = [x for x in tree_leaves(function(*call.args, **call.kwargs)) if torch.is_tensor(x)]
    ends, leaves = ([x for x in each if x.requires_grad] for each in (found, inputs))
    torch.manual_seed(1)
    incoming = [torch.randn(x.shape).to(x.dtype) for x in ends]
    gradients = torch.autograd.grad(ends, leaves, incoming, materialize_grads=True) if ends else ()
    return [x.detach().double() for x in (*found, *inputs, *gradients)]


def agree(kernel, reference, call):
    def is_close(got, expected):
        room = 0.02 * float(expected.nan_to_num(0, 0, 0).square().mean().nan_to_num().sqrt())
        return got.shape == expected.shape and torch.allclose(got, expected, 0.02, room, True)

    got, expected = results(kernel, call), results(reference, call)
    return len(got) == len(expected) and all(map(is_close, got, expected))


def is_as_described(each):
    """Whether only the faulty kernel is wrong, and only on the trigger."""
    reference, faulty, fixed, *calls = each.parts()
    found = [agree(kernel, reference, call) for kernel in (fixed, faulty) for call in calls]
    return found == [True, True, True, False]


if __name__ == "__main__":
    from reported import bugs_in as imported_bugs

    wrong = [name for name, x in imported_bugs(sys.argv[1]).items() if not is_as_described(x)]
    sys.exit(f"Not as described: {', '.join(wrong)}" if wrong else 0)
