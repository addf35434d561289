"""long.py STEPS [CHILDREN]: shapes that never repeat, a leak, and one spike in the middle."""

import random
import subprocess
import sys

import torch

steps, chance, kept = int(sys.argv[1]), random.Random(0), []
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
for step in range(1, steps + 1):
    optimizer.zero_grad()
    model(torch.ones(chance.randrange(1, 2000), 8)).sum().backward()
    kept.append(torch.ones(10))  # LEAKS
    if step == steps // 2:
        torch.empty(50 << 20, dtype=torch.uint8)  # SPIKES
    optimizer.step()
for _ in range(int(sys.argv[2]) if sys.argv[2:] else 0):
    subprocess.run([sys.executable, "-c", "import asyncio; kept = bytes(7 << 20)"], check=True)
