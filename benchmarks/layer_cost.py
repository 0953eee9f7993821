"""The time and memory of a forward audit by `compare_layers`, beside a float64 forward pass.

    python benchmarks/layer_cost.py WIDTH LAYERS TOKENS
    python benchmarks/layer_cost.py HuggingFaceTB/SmolLM2-135M-Instruct TOKENS

The first makes a Llama with random weights. It needs `transformers`. The model's own forward pass
is not in the audit's time, since a CPU without bf16 instructions takes longer over it than over
one in float64.
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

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


def measured(work):
    """Its seconds of CPU on this thread, and the most megabytes that it adds."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.thread_time()
    work()
    done.set()
    return time.thread_time() - start, (max(seen) - seen[0]) / 2**20


@torch.no_grad()
def main(*words):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, ids = built(*words[:-1]).eval(), torch.randint(4096, (1, int(words[-1])))
    size = sum(x.nbytes for x in model.parameters()) / 2**20
    ampcheck.compare_layers(*[torch.nn.Tanh()] * 2, torch.randn(64).bfloat16())  # the imports
    with tempfile.TemporaryDirectory() as folder:
        with ampcheck.record(model, path := Path(folder, "run.safetensors")):
            own, _ = measured(lambda: model(ids))
        audit, memory = measured(lambda: ampcheck.compare_layers(path, model, ids))
    _, copy = measured(model.double)
    wide = min(measured(lambda: model(ids))[0] for _ in range(2))
    print(f"float64 forward {wide:.1f} s, the model's own {own:.1f} s")
    print(f"audit {audit:.1f} s: {audit / wide:.1f} times float64")
    print(f"weights {size:.0f} MB, and {copy:.0f} MB more in float64")
    print(f"audit {memory:.0f} MB more: {memory / size:.2f} times the weights")


if __name__ == "__main__":
    main(*sys.argv[1:])
