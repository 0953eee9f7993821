"""One training step of distilgpt2 in bf16: plain, or with --autocast. --dropout turns that on."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
autocast = "--autocast" in sys.argv

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(
    NAME, dtype=torch.float32 if autocast else torch.bfloat16
)
model.train("--dropout" in sys.argv)
text = "A sum in sixteen bits stalls once its terms are smaller than half a step."
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids

with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
    loss = model(tokens, labels=tokens).loss
loss.backward()
print("loss", loss.item())
