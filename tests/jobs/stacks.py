"""Allocates from awkward places, and prints the stack that Python itself sees at each.

Each allocation comes from a line of its own making, so that it gets a row of its own. ctypes
releases the GIL around the call.
"""

import asyncio
import ctypes
import itertools
import json
import sys
import threading

malloc = ctypes.CDLL(None).malloc
this_frame = sys._getframe
numbers = itertools.count(1)
expected = {}


def stack_of(frame):
    frames = []
    while frame:
        code = frame.f_code
        frames.append({"file": code.co_filename, "line": frame.f_lineno, "function": code.co_name})
        frame = frame.f_back
    return frames[::-1]


def check():
    # The code object dies at once, so its address is soon that of another.
    number = next(numbers)
    source = "\n" * (number % 7) + "malloc(100_000); seen = stack_of(this_frame())"
    names = {}
    exec(compile(source, f"generated{number}.py", "exec"), globals(), names)
    expected[f"generated{number}.py"] = names["seen"]


def generator():
    check()
    yield
    check()


async def coroutine():
    await asyncio.sleep(0)
    check()


class Thing:
    def __init__(self):
        check()

    @property
    def größe_大(self):
        return check()


def nested(depth):
    return nested(depth - 1) if depth else check()


def work():
    # Often enough for the interpreter to specialise the calls.
    for depth in range(40):
        list(generator())
        _ = Thing().größe_大
        _ = [check() for _ in "a"]
        sorted([1], key=lambda _: check())
        nested(depth)
    asyncio.run(coroutine())


threads = [threading.Thread(target=work) for _ in range(3)]
for thread in threads:
    thread.start()
work()
for thread in threads:
    thread.join()
print(json.dumps(expected))
