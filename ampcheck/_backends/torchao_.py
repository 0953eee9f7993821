"""torchao's ops, on PyTorch's transport."""

from typing import Any

import torchao

from ampcheck._backends.bindings.torchao_ import bindings
from ampcheck._backends.pytorch import Torch


class TorchAO(Torch):
    ops = bindings()

    def describe(self) -> dict[str, Any]:
        return {"torchao": torchao.__version__} | super().describe()
