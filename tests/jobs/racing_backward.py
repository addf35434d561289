"""The main thread frees a deep graph in backward(), while another thread causes many searches.

usage: racing_backward.py SECONDS [searcher | trainer]

The word names the thread to delay, with programs/stall.c or programs/slow_free.c preloaded.
"""

import ctypes
import sys
import threading
import time

import torch

M_PERTURB = -6
libraries = ctypes.CDLL(None)
libraries.mallopt(M_PERTURB, 165)  # Freed memory is overwritten from here on.
is_done, kept = False, []


def leak_from_ever_new_lines():
    if "searcher" in sys.argv:
        libraries.stall_this_thread()
    lines = []
    while not is_done:
        lines = [*lines[-11:], compile("kept.append(bytes(20000))", f"{len(kept)}.py", "exec")]
        for line in lines:
            exec(line)
        for _ in range(10):
            torch.empty(1)
            time.sleep(0.001)


helper = threading.Thread(target=leak_from_ever_new_lines)
helper.start()
if "trainer" in sys.argv:
    libraries.start_resting()
weight, deadline = torch.ones(2048, requires_grad=True), time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    loss = weight
    for _ in range(2000):
        loss = loss.relu()
    loss = loss.sum()
    loss.backward()
is_done = True
helper.join()
print("done")
