"""Threads that free each other's tensors inside operators, in bursts and each alone in between."""

import queue
import threading

import torch

boxes = [queue.Queue(), queue.Queue()]


def work(mine, theirs):
    for turn in range(60):
        total = torch.zeros(3, requires_grad=True)
        for _ in range(5 if turn % 2 else 150):
            total = total + 1
        theirs.put(total.sum())
        mine.get().backward()


threads = [threading.Thread(target=work, args=order) for order in (boxes, boxes[::-1])]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
