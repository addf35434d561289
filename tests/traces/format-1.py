import contextlib
import os
import random

import torch

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
kept = []
for _ in range(400):
    optimizer.zero_grad()
    model(torch.empty(random.randrange(1, 99), 8, device="cuda")).sum().backward()
    kept.append(torch.empty(1 << 18, device="cuda"))
    optimizer.step()
if os.fork() == 0:
    os._exit(4)
os.wait()
with contextlib.suppress(torch.OutOfMemoryError):
    torch.empty(700 << 18, device="cuda")
