"""Leaks in plain Python, each through another kind of holder. Reports what a look must not do."""

import collections
import functools
import gc
import json
import sys
import threading
import time
import weakref

calls = []


class Watchful:
    """Any code of its own that a look ran would show."""

    def __getattr__(self, name):
        calls.append(name)

    def __iter__(self):
        calls.append("iter")

    def __len__(self):
        calls.append("len")

    @property
    def __dict__(self):
        calls.append("dict")


class Slotted:
    __slots__ = ("recent",)


class Registry:
    seen = collections.deque()  # noqa: RUF012


class Loop:
    def __init__(self):
        self.data = bytes(300_000)  # cycle
        self.again = self.__init__


@functools.cache
def remember(index):
    return bytes(50_000)  # cache


def fail():
    local = bytes(50_000)  # traceback
    raise ValueError(len(local))


def serve(stop):
    inbox = []
    while not stop.is_set():
        inbox.append(bytes(50_000))  # thread
        time.sleep(0.004)


def main():
    watchful, slotted, errors, state, words = Watchful(), Slotted(), [], {"log": []}, set()
    slotted.recent, stop = [], threading.Event()
    threading.Thread(target=serve, args=(stop,)).start()
    for index in range(200):
        slotted.recent.append(bytearray(50_000))  # slot
        state["log"].append((index, bytes(50_000)))  # key
        Registry.seen.append(bytes(50_000))  # class
        words.update([f"{index}-{word}" for word in range(1000)])  # objects
        remember(index)
        Loop()
        try:
            fail()
        except ValueError as error:
            errors.append(error)
        if index % 25 == 24:
            gc.collect()
        time.sleep(0.004)
    stop.set()
    watch = weakref.ref(watchful)
    del watchful
    strings = sum(-sys.getsizeof(word) // 16 * -16 for word in words)
    print(json.dumps({"calls": calls, "kept": watch() is not None, "strings": strings}))


gc.set_threshold(0)
main()
