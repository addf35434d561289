"""Trains under torch.profiler, and prints the totals of its memory events."""

import json

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile


def train():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 30 * 30, 10)
    )
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 3, 32, 32)).sum().backward()
        optimizer.step()
    return model


if __name__ == "__main__":
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        kept = train()

    events = profiler.profiler.kineto_results.events()
    events = sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns())
    sizes = [event.nbytes() for event in events]
    live = peak = 0
    for size in sizes:
        live += size
        peak = max(peak, live)
    made = [size for size in sizes if size > 0]
    totals = {"allocations": len(made), "allocated_bytes": sum(made)}
    print(json.dumps({**totals, "peak_bytes": peak, "live_bytes": live}))
