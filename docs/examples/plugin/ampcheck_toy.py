"""A backend for a make-believe accelerator, `npu`, whose memory is a NumPy array."""

from dataclasses import dataclass

import numpy as np

from ampcheck.backend import Backend, Unavailable, Unsupported


@dataclass
class Buffer:
    data: np.ndarray


def mean(x, axis, keepdims):
    if x.data.dtype.name == "bfloat16":
        raise Unsupported("no_kernel", "The toy has no bf16 units. Use fp16.")
    wide = np.mean(x.data, axis, np.float64, keepdims=keepdims)
    return Buffer(np.asarray(wide, x.data.dtype))


class Toy(Backend):
    places = ("npu",)

    def __init__(self, place):
        super().__init__(place)
        if self.index > 0:
            raise Unavailable("no_device", "There is only npu:0.")
        self.ops = {"mean": mean}

    def describe(self):
        return {"toy": "1.0"}

    def upload(self, array):
        return Buffer(array.copy())

    def download(self, tensor):
        return tensor.data

    def place_of(self, tensor):
        return "npu:0"
