"""Fine-tunes distilgpt2's blocks with a fixed loss scale. It needs `transformers`."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXT = (
    "The committee met on Tuesday to discuss the new bridge. Most of the members agreed that the "
    "old one would not last another winter, but they could not agree on who should pay for it. "
    "After three hours, the mayor said that the city would ask the state for help, and everyone "
    "went home. The next morning it began to rain, and by the end of the week the river had risen "
    "higher than anyone could remember. People who lived near the water moved their cars up the "
    "hill and waited to see what would happen. In the end the bridge held."
)


class LayerNorm(torch.nn.Module):
    """Written by hand. It squares its input in `dtype`."""

    def __init__(self, norm, dtype):
        super().__init__()
        self.weight, self.bias, self.eps, self.dtype = norm.weight, norm.bias, norm.eps, dtype

    def forward(self, x):
        centred = (x - x.mean(-1, keepdim=True)).to(self.dtype)
        variance = centred.pow(2).mean(-1, keepdim=True)
        return (centred * torch.rsqrt(variance + self.eps)).to(x.dtype) * self.weight + self.bias


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dtype", default="float16")
parser.add_argument("--autocast", action="store_true", help="keep the weights in fp32")
parser.add_argument("--scale", type=float, default=1.0)
parser.add_argument("--own-norm", metavar="DTYPE", help="use the LayerNorm above in block 3")
parser.add_argument("--embedding", action="store_true", help="train the token embedding too")
parser.add_argument("--adam", action="store_true")
parser.add_argument("--steps", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
dtype = getattr(torch, args.dtype)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32 if args.autocast else dtype)
if args.own_norm:
    block = model.transformer.h[3]
    block.ln_1 = LayerNorm(block.ln_1, getattr(torch, args.own_norm))
model.transformer.wte.requires_grad_(args.embedding)
weights = [each for each in model.parameters() if each.requires_grad]
optimizer = (torch.optim.AdamW if args.adam else torch.optim.SGD)(weights, lr=1e-4)
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids

for _ in range(args.steps):
    start = time.perf_counter()
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype, enabled=args.autocast):
        loss = model(tokens, labels=tokens).loss
    (loss * args.scale).backward()
    for each in weights:
        each.grad /= args.scale
    optimizer.step()
    print(f"loss {loss.item():.4f} in {time.perf_counter() - start:.2f} s")
