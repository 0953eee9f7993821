"""What the examples and the references share."""

import functools

import torch


def normal(*shape, dtype, mean=0.0, std=1.0):
    return (mean + std * torch.randn(shape)).to(dtype).requires_grad_()


def in_fp32(function):
    """The reference that rounds once. Its results have the dtype of the first argument."""

    @functools.wraps(function)
    def reference(*args):
        found = function(*(x.float() if x.is_floating_point() else x for x in args))
        if isinstance(found, tuple):
            return tuple(each.to(args[0].dtype) for each in found)
        return found.to(args[0].dtype)

    return reference
