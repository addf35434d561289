"""Trains on two devices, empties the cache, runs out of memory, and prints torch's own counters."""

import json

import torch
from torch import nn


def train(model, shape, device):
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(shape, device=device)).sum().backward()  # BACKWARD
        optimizer.step()
    return model, optimizer


dense = nn.Sequential(nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 10))
convolutional = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
kept = [train(dense, (64, 512), "cuda:0"), train(convolutional, (8, 3, 64, 64), "cuda:1")]

# Device 1's segment is freed while device 0 is current.
torch.empty(90 << 20, dtype=torch.uint8, device="cuda:1")
torch.cuda.empty_cache()
try:
    torch.empty(1 << 40, dtype=torch.uint8, device="cuda:0")
except torch.cuda.OutOfMemoryError:
    kept.append(torch.empty(513, dtype=torch.uint8, device="cuda:0"))  # AFTER THE ERROR

counters = ["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"]
print(json.dumps([[getattr(torch.cuda, name)(device) for name in counters] for device in (0, 1)]))
