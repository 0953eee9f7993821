"""The time and memory of a forward audit by `compare_layers`, beside a float64 forward pass.

    python benchmarks/layer_cost.py WIDTH LAYERS TOKENS
    python benchmarks/layer_cost.py HuggingFaceTB/SmolLM2-135M-Instruct TOKENS [--tensor-cores]

The first makes a Llama with random weights. It needs `transformers`. The model's own forward pass
is not in the audit's time, since a CPU without bf16 instructions takes longer over it than over
one in float64. With `--tensor-cores`, the model's linear layers add as a GPU's do.
"""

import copy
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import ampcheck


def built(*words):
    if len(words) == 1:
        return AutoModelForCausalLM.from_pretrained(words[0], dtype=torch.bfloat16)
    width, layers = map(int, words)
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 4096}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=width // 128)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def seconds(work):
    start = time.thread_time()
    work()
    return time.thread_time() - start


def megabytes(work):
    """The most that it adds. Watching takes turns with the work, so that is not timed."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    work()
    done.set()
    return (max(seen) - seen[0]) / 2**20


def on_tensor_cores(layer, x):
    """As they do, it cuts the sum off to fp32 after each 16 products."""
    total = 0 if layer.bias is None else layer.bias.double()
    for a, b in zip(x.double().split(16, -1), layer.weight.double().split(16, -1), strict=True):
        total = a @ b.T + total
        total.view(torch.int64).bitwise_and_(-1 << 29)
    return total.float().to(x.dtype)


@torch.no_grad()
def main(*words):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    forward = on_tensor_cores if "--tensor-cores" in words else torch.nn.Linear.forward
    *name, tokens = (word for word in words if word != "--tensor-cores")
    model, ids = built(*name).eval(), torch.randint(4096, (1, int(tokens)))
    size = sum(x.nbytes for x in model.parameters()) / 2**20
    ampcheck.compare_layers(*[torch.nn.Tanh()] * 2, torch.randn(64).bfloat16())  # the imports
    wide = copy.deepcopy(model).double()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.safetensors")
        with ampcheck.record(model, path), mock.patch.object(torch.nn.Linear, "forward", forward):
            own = seconds(lambda: model(ids))
        works = lambda: ampcheck.compare_layers(path, model, ids), lambda: wide(ids)
        memory = megabytes(works[0])
        rounds = [[seconds(each) for each in works] for _ in range(5)]
    audit, plain = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(a / b for a, b in rounds)
    print(f"float64 forward {plain:.2f} s, the model's own {own:.1f} s, audit {audit:.2f} s")
    print(f"ratio {statistics.median(ratios):.1f}, from {ratios[0]:.1f} to {ratios[-1]:.1f}")
    print(f"weights {size:.0f} MB, audit {memory:.0f} MB more: {memory / size:.2f} times those")


if __name__ == "__main__":
    main(*sys.argv[1:])
