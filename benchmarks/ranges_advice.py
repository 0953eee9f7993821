"""Trains distilgpt2 in fp16 at each loss scale, in plain PyTorch, and compares that with fp32.

python benchmarks/ranges_advice.py SCALE... [-- ARGUMENTS OF THE EXAMPLE]
"""

import copy
import runpy
import sys
from pathlib import Path

import torch

SCRIPT = str(Path(__file__).parents[1] / "docs/examples/ranges/distilgpt2.py")
STEPS = 2


def train(original, tokens, dtype, scale):
    """The first step's gradients, and the last loss. Adam works on fp32 copies of the weights."""
    model = copy.deepcopy(original).to(dtype)
    weights = [each for each in model.parameters() if each.requires_grad]
    masters = [each.detach().float().clone() for each in weights]
    optimizer, first = torch.optim.Adam(masters, lr=1e-4), None
    for _ in range(STEPS):
        gradients = torch.autograd.grad(model(tokens, labels=tokens).loss * scale, weights)
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient.float() / scale
        if first is None:
            first = torch.cat([each.grad.flatten() for each in masters])
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
    with torch.no_grad():
        return first, model(tokens, labels=tokens).loss.item()


scales, _, arguments = " ".join(sys.argv[1:]).partition("-- ")
sys.argv = [SCRIPT, *arguments.split(), "--dtype", "float32", "--steps", "0"]
example = runpy.run_path(SCRIPT)
true, loss = train(example["model"], example["tokens"], torch.float32, 1.0)
print(f"In fp32 the loss after {STEPS} steps is {loss:.3f}.")
print("| Scale | Not finite | Lost to zero | Relative L2 error | Loss |")
for scale in map(float, scales.split()):
    got, loss = train(example["model"], example["tokens"], torch.float16, scale)
    broken = (~got.isfinite()).sum() / len(got)
    lost = ((got == 0) & (true != 0)).sum() / true.count_nonzero()
    error = (got - true).double().norm() / true.double().norm()
    print(f"| {scale:g} | {broken:.2%} | {lost:.2%} | {error:.3f} | {loss:.3f} |", flush=True)
