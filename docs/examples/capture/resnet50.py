"""One training step of ResNet-50 in bf16, on two small images of noise: plain, or --autocast."""

import sys

import torch
from transformers import AutoModelForImageClassification

autocast = "--autocast" in sys.argv
dtype = torch.float32 if autocast else torch.bfloat16

torch.manual_seed(0)
model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", dtype=dtype).train()
images, labels = torch.randn(2, 3, 64, 64, dtype=dtype), torch.tensor([281, 207])

with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
    loss = model(images, labels=labels).loss
loss.backward()
print("loss", loss.item())
