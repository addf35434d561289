"""planted.py [--fixed]: a small training loop with a leak of 40,000 bytes a step, and one spike."""

import sys

import torch

model = torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.ReLU())
optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.1), []
for step in range(1, 101):
    inputs = torch.ones(100, 100)  # LEAKS
    optimizer.zero_grad()
    model(inputs).sum().backward()
    if "--fixed" not in sys.argv:
        kept.append(inputs)
    if step == 60:
        torch.empty(20 << 20, dtype=torch.uint8)  # SPIKES
    optimizer.step()
