"""Five faulty jobs and five healthy ones, of other makes than those in workloads/cases."""

import asyncio
import functools
import io
import logging
import queue
import random
import sys
import threading

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def mlp(width=256):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))


def moving_average_keeps_graphs():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    average = {name: weight.clone() for name, weight in model.named_parameters()}
    for _ in range(200):
        model(torch.randn(32, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, weight in model.named_parameters():
            average[name] = torch.lerp(average[name], weight, 0.01)  # moving_average_keeps_graphs


def cached_method_keeps_self():
    class Document:
        def __init__(self):
            self.features = np.random.rand(200, 256)  # cached_method_keeps_self

        @functools.cache  # noqa: B019
        def norm(self):
            return float(np.linalg.norm(self.features))

    for _ in range(400):
        Document().norm()


def producer_outruns_consumer():
    model, pending = mlp(), queue.Queue()

    def consume():
        while (item := pending.get()) is not None:
            item.sum()
            stop.wait(0.01)

    stop = threading.Event()
    threading.Thread(target=consume, daemon=True).start()
    with torch.no_grad():
        for _ in range(1500):
            pending.put(model(torch.randn(64, 256)))  # producer_outruns_consumer


def handler_keeps_records():
    class Recent(logging.Handler):
        def emit(self, record):
            self.__dict__.setdefault("records", []).append(record)

    logging.getLogger("train").addHandler(Recent())
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(300):
        inputs = torch.randn(128, 256)  # handler_keeps_records
        model(inputs).square().mean().backward()
        optimizer.step()
        if step % 5 == 0:
            logging.getLogger("train").warning("batch %s", inputs)


def tasks_never_end():
    async def handle(payload):
        await asyncio.Event().wait()
        return payload

    async def serve():
        tasks = set()
        for _ in range(500):
            payload = torch.rand(64, 256)  # tasks_never_end
            tasks.add(asyncio.create_task(handle(payload)))
            await asyncio.sleep(0.001)

    asyncio.run(serve())


def varying_lengths():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    optimizer = torch.optim.AdamW(layer.parameters())
    for _ in range(150):
        layer(torch.randn(8, random.randint(8, 200), 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def generation_with_a_cache():
    model = mlp()
    with torch.no_grad():
        for _ in range(6):
            cache = torch.zeros(64, 0, 256)
            for _ in range(60):
                cache = torch.cat([cache, model(torch.randn(64, 1, 256))], 1)


def epochs_with_workers_and_checkpoints():
    model, losses = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    data = TensorDataset(torch.randn(4096, 256))
    for _ in range(4):
        for (inputs,) in DataLoader(data, 64, shuffle=True, num_workers=2):
            loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        torch.save(model.state_dict(), io.BytesIO())


def bounded_cache_fills():
    @functools.lru_cache(maxsize=300)
    def image(index):
        return torch.full((3, 64, 64), float(index))

    model = nn.Conv2d(3, 4, 3)
    with torch.no_grad():
        for _ in range(600):
            model(torch.stack([image(random.randrange(1000)) for _ in range(4)]))


def table_is_filled_in_place():
    model, table = mlp(), torch.empty(400, 256, 256)
    with torch.no_grad():
        for index in range(400):
            table[index] = model(torch.randn(256, 256))


random.seed(0)
globals()[sys.argv[1]]()
