"""Notices work that no watch can look into."""

import sys

import torch


def compiled_graphs() -> int:
    """How many graphs torch.compile has made in this process."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def in_cuda_graph() -> bool:
    """Tensors have no values then. Reading one ends the script, and a copy would join its graph."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
