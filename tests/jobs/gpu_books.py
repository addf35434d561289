"""Uses of a GPU of 1 GiB whose books are easy to get wrong: gpu_books.py NAME."""

import ctypes
import sys
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "gpu_check"))
from gpu_jobs import pool_on_the_driver

MIB = 1 << 20
kept = []


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def let_nvml_look():
    time.sleep(0.6)


def fragments():
    scratch = [block(100) for _ in range(8)]
    del scratch
    pairs = [(block(98), block(2)) for _ in range(8)]
    kept.extend(small for _, small in pairs)
    del pairs
    let_nvml_look()
    block(300)


def fragments_beside_a_librarys_pool():
    block(1)
    runtime, pointer = ctypes.CDLL(None), ctypes.c_void_p()
    assert runtime.cudaMallocAsync(ctypes.byref(pointer), ctypes.c_size_t(4096), None) == 0
    runtime.cudaFreeAsync(pointer, None)
    fragments()


def graph():
    kept.extend([torch.cuda.CUDAGraph(), block(2)])
    with torch.cuda.graph(kept[0]):
        block(600)
    torch.cuda.empty_cache()
    let_nvml_look()
    block(500)


def own_allocator():
    block(400)
    kept.append(block(100))
    with torch.cuda.use_mem_pool(pool_on_the_driver()):
        kept.append(block(200))
    let_nvml_look()


def too_much():
    kept.append(block(100))
    let_nvml_look()
    block(2000)


def too_much_in_pieces():
    kept.append(block(2))
    let_nvml_look()
    kept.append(block(100))
    block(950)


def small_tensor_in_a_large_segment():
    kept.append(block(912))
    let_nvml_look()
    block(2)


def first_request():
    try:
        block(800)
    finally:
        let_nvml_look()


def matrix_product():
    kept.append(block(800))
    square = torch.empty(8, 8, device="cuda")
    square @ square


def caught_in_python():
    try:
        block(2000)
    except torch.OutOfMemoryError:
        kept.append(block(10))


def large_tensor():
    kept.append(block(100))
    block(3072)
    kept.append(block(10))


globals()[sys.argv[1]]()
